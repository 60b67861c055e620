"""The session that Lab works in, reached over HTTP, and its refusals as errors that Lab can show."""

from collections.abc import AsyncIterator, Awaitable, Callable, Collection
from contextlib import asynccontextmanager, suppress
from typing import Any, TypeVar
from urllib.parse import quote, urlencode

import aiohttp
from pydantic_core import from_json
from tornado.web import HTTPError

from interpreter import models
from interpreter.client.connection import Connection
from interpreter.client.session import AsyncSession
from interpreter.errors import NotFound, RequestError, Unauthorized

T = TypeVar("T")
Json = dict[str, Any]

# Someone is waiting for a request. A kernel's socket can wait out a restart of the server unseen.
_RETRY_S, _SOCKET_RETRY_S = 5, 60
_MAY_BE_GONE = (404, 410)


class LabError(HTTPError):
    """A refusal, with Cellblock's code for it and a message for Lab's user."""

    def __init__(self, status: int, code: str, message: str) -> None:
        super().__init__(status, message)
        self.code, self.message = code, message


class RemoteSession:
    """One session's routes. If it ends, Lab goes on in the next session that is given its name."""

    def __init__(self, url: str, token: str, session: models.Session) -> None:
        self._connection = Connection(url, token, _RETRY_S, None)
        self._session, self._token = session, token
        self.url, self.label = self._connection.url, session.name or session.id

    @property
    def id(self) -> str:
        return self._session.id

    def is_token(self, text: str) -> bool:
        return text == self._token

    async def close(self) -> None:
        await self._connection.close()

    async def info(self) -> models.Session:
        """Read the session's state, which does not count as use. Raise if it has ended."""
        async with self._refusals():
            return await self._find_open()

    async def jupyter(self, method: str, route: str, body: object = None, **query: str | int) -> Any:
        """Call one of the session's Jupyter routes, and return the JSON of its reply."""
        return await self._send(method, f"/s/{self.id}{route}", body, query)

    async def native(self, method: str, route: str, body: object = None, **query: str | int) -> Any:
        """Call one of the session's native routes, and return the JSON of its reply."""
        return await self._send(method, f"/v1/sessions/{self.id}{route}", body, query)

    async def download(self, route: str, read: Callable[[aiohttp.ClientResponse], Awaitable[T]]) -> T:
        """GET a Jupyter route, and have `read` take the body. That is never called twice."""
        async with self._refusals():
            return await self._connection.request("GET", f"/s/{self.id}{route}", read, is_repeatable=False)

    async def open_socket(
        self, route: str, protocols: Collection[str]
    ) -> "aiohttp.ClientWebSocketResponse[bool]":
        async with self._refusals():
            return await self._connection.open_socket(f"/s/{self.id}{route}", protocols, _SOCKET_RETRY_S)

    async def command(self, *argv: str) -> None:
        """Run a program in the workspace, and raise what it printed if it fails."""
        async with self._refusals():
            result = await AsyncSession(self._connection, self._session, is_ours=False).command(argv)
        if not result.ok:
            raise LabError(400, "command_failed", str(result).strip()[:500] or f"{argv[0]}: {result.status}")

    async def _send(self, method: str, path: str, body: object, query: dict[str, str | int]) -> Any:
        async with self._refusals():
            target = f"{path}?{urlencode(query)}" if query else path
            reply = await self._connection.send(method, target, body, is_repeatable=method == "GET")
        return from_json(reply) if reply else None

    async def _find_open(self) -> models.Session:
        """Return the session, or the one that has taken its name since it ended."""
        how = "was deleted"
        for key in filter(None, (self.id, self._session.name)):
            with suppress(NotFound):
                found = await self._connection.get(models.Session, f"/v1/sessions/{quote(key, safe='')}")
                if found.state != "closed" and found.project_id == self._session.project_id:
                    self._session = found
                    return found
                if found.id == self.id:
                    how = f"is closed ({found.close_reason})"
        advice = (
            "Create a session with that name, and this Lab goes on in it, with the documents that are open."
            if self._session.name
            else "Start Lab again on another."
        )
        raise LabError(410, "session_closed", f"The session {self.label!r} {how}. {advice}")

    @asynccontextmanager
    async def _refusals(self) -> AsyncIterator[None]:
        """Raise a `RequestError` as a `LabError`. The end of the session is never told as a missing file."""
        asked_id = self.id
        try:
            try:
                yield
            except RequestError as error:
                if error.status in _MAY_BE_GONE and error.code != "file_not_found":
                    await self._find_open()
                if self.id != asked_id:
                    message = f"The session {self.label!r} has ended, and a new one has its name. Try again."
                    raise LabError(409, "session_replaced", message) from None
                raise
        except Unauthorized as error:
            message = f"Cellblock refused Lab's CELLBLOCK_TOKEN. Start Lab with another. {error.message}"
            raise LabError(403, error.code, message) from None
        except RequestError as error:
            # Lab takes a 503 to mean that Jupyter itself is down, and says so in place of the message.
            raise LabError(502 if error.status == 503 else error.status, error.code, error.message) from None
