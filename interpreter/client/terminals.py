"""The SDK's calls on a session's terminals, async and blocking."""

import asyncio
import os
import re
from collections.abc import AsyncGenerator, Generator, Mapping, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Self
from urllib.parse import quote

import aiohttp
from pydantic_core import from_json

from interpreter.client.awaitable_context import awaitable_context
from interpreter.client.blocking import Blocking, handle, iterator, method, wait
from interpreter.client.responses import parse
from interpreter.client.retries import Backoff
from interpreter.errors import Gone, Invalid, NoConnection, NotFound, RequestError
from interpreter.models import Page
from interpreter.models import terminals as models

if TYPE_CHECKING:
    from interpreter.client.connection import Connection

_MAX_KEPT_CHARS = 4_000_000
_QUOTED_CHARS = 500


class _OutputReader:
    """Reads a terminal's WebSocket. After any break, it goes on from the last output that it saw."""

    def __init__(self, connection: "Connection", path: str) -> None:
        self._connection, self._path = connection, path
        self._socket: aiohttp.ClientWebSocketResponse[bool] | None = None
        self._position = 0
        self.ending: models.TerminalEnded | None = None

    async def next(self) -> str:
        """Wait for the next output. Return "" once the terminal has ended."""
        backoff = Backoff(self._connection.retry_s)
        while self.ending is None:
            self._socket = self._socket or await self._connect()
            message = await self._socket.receive()
            if message.type is not aiohttp.WSMsgType.TEXT:
                await self.close()
                await backoff.pause_after(NoConnection("no_connection", "The terminal's connection broke."))
            elif (kind := from_json(message.data)["type"]) == "output":
                output = parse(models.TerminalOutput, message.data.encode())
                self._position = output.position
                return output.data
            elif kind == "ended":
                self.ending = parse(models.TerminalEnded, message.data.encode())
                await self.close()
        return ""

    async def _connect(self) -> "aiohttp.ClientWebSocketResponse[bool]":
        connection, path = self._connection, f"{self._path}?after={self._position}"
        try:
            return await connection.open_socket(path, [], connection.retry_s)
        except RequestError as error:
            if error.code == "socket_refused":
                # aiohttp drops a refusal's body. Half a handshake gets the same one, and else a 400.
                with suppress(Invalid):
                    read, headers = aiohttp.ClientResponse.read, {"Upgrade": "websocket"}
                    await connection.request("GET", path, read, is_repeatable=False, headers=headers)
            raise

    async def close(self) -> None:
        if socket := self._socket:
            self._socket = None
            await socket.close()


class AsyncTerminal:
    """A handle to a terminal. It reads from the start of the scrollback, and gives each piece of output once.

    Leaving a `with` block closes a terminal that was opened with no name, and detaches from any other.
    """

    def __init__(self, connection: "Connection", found: models.Terminal, *, is_ours: bool) -> None:
        self._connection, self._is_temporary = connection, is_ours and found.name is None
        self.id, self.name = found.id, found.name
        self._path = f"/v1/sessions/{found.session_id}/terminals/{found.id}"
        self._reader, self._unread = _OutputReader(connection, self._path), ""

    def __repr__(self) -> str:
        return f"<Terminal {self.name or self.id}>"

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await (self.close() if self._is_temporary else self.detach())

    def __aiter__(self) -> AsyncGenerator[str, None]:
        return self.output()

    async def write(self, text: str) -> None:
        r"""Type text. Enter is "\r" or "\n", and Ctrl-C is "\x03"."""
        await self._connection.send("POST", f"{self._path}/input", {"data": text})

    async def read(self, timeout_s: float | None = None) -> str:
        """Return the next output, or "" once the terminal has ended. Raise `TimeoutError` if none comes."""
        if not self._unread:
            async with asyncio.timeout(timeout_s):
                return await self._reader.next()
        text, self._unread = self._unread, ""
        return text

    async def read_until(self, expected: str | re.Pattern[str], timeout_s: float | None = 30) -> str:
        """Return the output up to the end of a text, or of a compiled pattern's match.

        Raise `TimeoutError`, or `EOFError` if the terminal ends first. That output can then still be read.
        """
        pattern = re.compile(re.escape(expected)) if isinstance(expected, str) else expected
        try:
            async with asyncio.timeout(timeout_s):
                while not (found := pattern.search(self._unread)):
                    if not await self._read_ahead():
                        raise EOFError(
                            f"The terminal ended before it showed {expected!r}. {self._last_words}"
                        )
        except TimeoutError:
            raise TimeoutError(
                f"The terminal did not show {expected!r} in time. {self._last_words}"
            ) from None
        text, self._unread = self._unread[: found.end()], self._unread[found.end() :]
        return text

    async def _read_ahead(self) -> bool:
        text = await self._reader.next()
        self._unread = (self._unread + text)[-_MAX_KEPT_CHARS:]
        return bool(text)

    @property
    def _last_words(self) -> str:
        return f"Its unread output ends with {self._unread[-_QUOTED_CHARS:]!r}."

    async def output(self) -> AsyncGenerator[str, None]:
        """Yield the output as it comes, until the terminal ends."""
        while text := await self.read():
            yield text

    async def wait(self, timeout_s: float | None = None) -> int | None:
        """Wait for the terminal to end, and return its exit code if it has one. Its output stays unread."""
        async with asyncio.timeout(timeout_s):
            while await self._read_ahead():
                pass
        assert self._reader.ending is not None
        return self._reader.ending.exit_code

    async def resize(self, rows: int, cols: int) -> None:
        """Change the terminal's size."""
        await self._connection.send("PATCH", self._path, {"rows": rows, "cols": cols}, is_repeatable=True)

    async def info(self) -> models.Terminal:
        """Return the terminal's status and size."""
        return await self._connection.get(models.Terminal, self._path)

    async def detach(self) -> None:
        """Drop the connection, and leave the terminal running. A later read goes on where this left off."""
        await self._reader.close()

    async def close(self) -> None:
        """End the terminal's processes. It is no error if it is gone already."""
        await self.detach()
        with suppress(NotFound, Gone):
            await self._connection.send("DELETE", self._path, is_repeatable=True)


class AsyncTerminals:
    """A session's terminals, at `session.terminals`."""

    def __init__(self, connection: "Connection", session_path: str) -> None:
        self._connection, self._path = connection, f"{session_path}/terminals"

    @awaitable_context
    async def open(
        self,
        command: str | Sequence[str | os.PathLike[str]] | None = None,
        *,
        name: str | None = None,
        cwd: str | None = None,
        env: Mapping[str, str] | None = None,
        rows: int = 24,
        cols: int = 80,
    ) -> AsyncTerminal:
        """Open a terminal, or get the running one of that name. With no command, it has a shell."""
        argv = (
            ["/bin/bash", "-c", command]
            if isinstance(command, str)
            else command and [*map(os.fspath, command)]
        )
        body = {"argv": argv, "name": name, "cwd": cwd, "env": dict(env or {}), "rows": rows, "cols": cols}
        opened = parse(models.Terminal, await self._connection.post_idempotent(self._path, body))
        return AsyncTerminal(self._connection, opened, is_ours=True)

    @awaitable_context
    async def get(self, id_or_name: str) -> AsyncTerminal:
        """Return a handle to a terminal that was opened earlier, by any client."""
        path = f"{self._path}/{quote(id_or_name or ' ', safe='')}"
        return AsyncTerminal(
            self._connection, await self._connection.get(models.Terminal, path), is_ours=False
        )

    async def list(self) -> list[models.Terminal]:
        """List the running terminals, and the last few that have ended."""
        return (await self._connection.get(Page[models.Terminal], self._path)).items


class Terminal(Blocking[AsyncTerminal]):
    __doc__ = AsyncTerminal.__doc__

    def __init__(self, inner: AsyncTerminal) -> None:
        super().__init__(inner)
        self.id, self.name = inner.id, inner.name

    def __repr__(self) -> str:
        return repr(self._inner)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        wait(self._inner.__aexit__())

    def __iter__(self) -> Generator[str, None, None]:
        return self.output()

    write = method(AsyncTerminal.write)
    read = method(AsyncTerminal.read)
    read_until = method(AsyncTerminal.read_until)
    output = iterator(AsyncTerminal.output)
    wait = method(AsyncTerminal.wait)
    resize = method(AsyncTerminal.resize)
    info = method(AsyncTerminal.info)
    detach = method(AsyncTerminal.detach)
    close = method(AsyncTerminal.close)


class Terminals(Blocking[AsyncTerminals]):
    __doc__ = AsyncTerminals.__doc__

    open = handle(AsyncTerminals.open, Terminal)
    get = handle(AsyncTerminals.get, Terminal)
    list = method(AsyncTerminals.list)
