"""Requests to a server, sent again where that is safe, and event streams that resume."""

import asyncio
import os
import socket
import ssl
import uuid
import weakref
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Collection, Mapping
from contextlib import asynccontextmanager, suppress
from typing import Any, TypeVar

import aiohttp
from pydantic_core import to_json
from yarl import URL

from interpreter import __version__
from interpreter.client.replies import Model, parse, refusal, server_sent
from interpreter.client.retries import Patience, is_worth_retrying
from interpreter.errors import Invalid, NoConnection, RequestError

Outcome = TypeVar("Outcome")
_Pools = dict[tuple[int, asyncio.AbstractEventLoop], aiohttp.ClientSession]

_CONNECT_TIMEOUT_S = 10
_CANCEL_WAIT_S = 10
_whole = aiohttp.ClientResponse.read
_kept: set[object] = set()
"""Cancellations under way; and a forked parent's connections, which must not be closed from here."""


def _socket_that_notices_silence(address: tuple[Any, ...]) -> socket.socket:
    """A request may wait an hour for its cell, so no timeout could tell that the host is gone."""
    made = socket.socket(*address[:3])
    made.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in (("TCP_KEEPIDLE", 30), ("TCP_KEEPINTVL", 10), ("TCP_KEEPCNT", 3)):
        if hasattr(socket, name):
            made.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
    return made


def _close_forgotten(pools: _Pools) -> None:
    for (pid, loop), http in pools.items():
        _kept.add(http)
        if pid == os.getpid() and loop.is_running():
            closing = asyncio.run_coroutine_threadsafe(http.close(), loop)
            closing.add_done_callback(lambda _, http=http: _kept.discard(http))  # type: ignore[misc]


class Connection:
    def __init__(self, url: str, token: str, retry_s: float, tls: ssl.SSLContext | None) -> None:
        self.url, self._token, self._retry_s, self._tls = str(URL(url)).rstrip("/"), token, retry_s, tls
        self._pools: _Pools = {}
        self._has_reached = False
        weakref.finalize(self, _close_forgotten, self._pools)

    def _http(self) -> aiohttp.ClientSession:
        if (place := (os.getpid(), asyncio.get_running_loop())) not in self._pools:
            self._pools[place] = aiohttp.ClientSession(
                connector=aiohttp.TCPConnector(
                    limit=0, ssl=self._tls or True, socket_factory=_socket_that_notices_silence
                ),
                headers={"Authorization": f"Bearer {self._token}", "User-Agent": f"cellblock/{__version__}"},
                timeout=aiohttp.ClientTimeout(total=None, connect=_CONNECT_TIMEOUT_S),
                cookie_jar=aiohttp.DummyCookieJar(),
            )
        return self._pools[place]

    async def close(self) -> None:
        if http := self._pools.pop((os.getpid(), asyncio.get_running_loop()), None):
            await http.close()

    @asynccontextmanager
    async def _attempt(
        self, method: str, path: str, also_fine: Collection[int] = (), **options: Any
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        url = URL(self.url + path, encoded=True)
        try:
            async with self._http().request(method, url, allow_redirects=False, **options) as response:
                self._has_reached = True
                if response.status >= 300 and response.status not in also_fine:
                    raise refusal(
                        await response.read(), response.status, response.headers.get("Retry-After", "")
                    )
                yield response
        except aiohttp.ClientError as error:
            was_sent = not isinstance(error, aiohttp.ClientConnectorError | aiohttp.ConnectionTimeoutError)
            self._has_reached |= was_sent
            message = f"No answer from {self.url} ({error}). Start `cellblock serve`, or set CELLBLOCK_URL."
            # A server that was never there is more likely a wrong URL than a restart.
            wait_s = 0 if self._has_reached else None
            raise NoConnection(
                "no_connection" if was_sent else "unreachable", message, retry_after_s=wait_s
            ) from None

    async def request(
        self,
        method: str,
        path: str,
        read: Callable[[aiohttp.ClientResponse], Awaitable[Outcome]],
        *,
        is_repeatable: bool,
        data: Callable[[], object] = lambda: None,
        **options: Any,
    ) -> Outcome:
        """`data` gives the body anew for each attempt."""
        patience = Patience(self._retry_s)
        while True:
            try:
                async with self._attempt(method, path, data=data(), **options) as response:
                    return await read(response)
            except RequestError as error:
                if not is_worth_retrying(
                    error, is_repeatable=is_repeatable, was_sent=error.code != "unreachable"
                ):
                    raise
                await patience.pause_after(error)

    async def get(self, model: type[Model], path: str, /, **query: str | int) -> Model:
        return parse(model, await self.request("GET", path, _whole, is_repeatable=True, params=query))

    async def pages(self, page: type[Model], path: str, /, **query: str) -> list[Any]:
        items: list[Any] = []
        while True:
            found: Any = await self.get(page, path, limit=1000, **query)
            items += found.items
            if found.next is None:
                return items
            query["after"] = found.next

    async def send(
        self, method: str, path: str, body: object = None, *, is_repeatable: bool = False
    ) -> bytes:
        encoded = _encode(body)
        return await self.request(method, path, _whole, is_repeatable=is_repeatable, data=lambda: encoded)

    async def send_once(
        self, path: str, body: object, headers: Mapping[str, str] = {}, also_fine: Collection[int] = ()
    ) -> bytes:
        """However often it has to be sent, it happens once. If the caller is cancelled, so is the work."""
        key, encoded = uuid.uuid4().hex, _encode(body)
        options = {"headers": {**headers, "Idempotency-Key": key}, "also_fine": also_fine}
        try:
            return await self.request(
                "POST", path, _whole, is_repeatable=True, data=lambda: encoded, **options
            )
        except asyncio.CancelledError:
            await self.call_off("/v1/cancel", {"idempotency_key": key})
            raise

    async def call_off(self, path: str, body: object = None) -> None:
        """One try, which goes on even if the caller is cancelled again."""

        async def attempt() -> None:
            with suppress(RequestError, TimeoutError):
                async with asyncio.timeout(_CANCEL_WAIT_S), self._attempt("POST", path, data=_encode(body)):
                    pass

        _kept.add(task := asyncio.create_task(attempt()))
        task.add_done_callback(_kept.discard)
        await asyncio.shield(task)

    async def events(self, model: type[Model], path: str, after: int = 0) -> AsyncGenerator[Model, None]:
        """Each once, in order, across any break."""
        patience = Patience(self._retry_s)
        while True:
            try:
                headers = {"Accept": "text/event-stream", "Last-Event-ID": str(after)}
                async with self._attempt("GET", path, headers=headers) as response:
                    async for fields in server_sent(response.content.iter_any()):
                        if b"id" not in fields:
                            raise refusal(fields[b"data"], 503, "0")
                        after = int(fields[b"id"])
                        yield parse(model, fields[b"data"])
                        patience.renew()
                return
            except RequestError as error:
                if not is_worth_retrying(error, is_repeatable=True, was_sent=True):
                    raise
                await patience.pause_after(error)


def _encode(body: object) -> bytes | None:
    if body is None or isinstance(body, bytes):
        return body
    try:
        return to_json(body)
    except ValueError as error:
        raise Invalid("invalid_request", f"The request cannot be sent as JSON: {error}") from None
