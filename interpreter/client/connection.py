"""HTTP requests to a server, retried where that is safe, and event streams that resume."""

import asyncio
import os
import socket
import ssl
import time
import uuid
import weakref
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Collection, Mapping
from contextlib import asynccontextmanager, suppress
from typing import Any, TypeVar

import aiohttp
from pydantic_core import to_json
from yarl import URL

from interpreter import __version__
from interpreter.client.responses import Model, error_from_response, parse, parse_sse
from interpreter.client.retries import Backoff, is_worth_retrying
from interpreter.errors import Invalid, NoConnection, RequestError

T = TypeVar("T")
_Pools = dict[tuple[int, asyncio.AbstractEventLoop], aiohttp.ClientSession]

_CONNECT_TIMEOUT_S = 10
_CANCEL_WAIT_S = 10
_NEVER_ARRIVED = ("unreachable", "node_unreachable", "node_draining")
_read_body = aiohttp.ClientResponse.read
_retained: set[object] = set()
"""Objects kept from the garbage collector.

They are cancellations under way, and a forked parent's connections, which must not be closed from here.
"""


def _keepalive_socket(address: tuple[Any, ...]) -> socket.socket:
    """Create a socket that uses TCP keep-alive to notice a host that is gone.

    A request may wait an hour for its cell, so no timeout could tell.
    """
    sock = socket.socket(*address[:3])
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in (("TCP_KEEPIDLE", 30), ("TCP_KEEPINTVL", 10), ("TCP_KEEPCNT", 3)):
        if hasattr(socket, name):
            sock.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
    return sock


def _close_abandoned_pools(pools: _Pools) -> None:
    """Close this process's pools of a `Connection` that was garbage-collected without being closed."""
    for (pid, loop), http in pools.items():
        _retained.add(http)
        if pid == os.getpid() and loop.is_running():
            closing = asyncio.run_coroutine_threadsafe(http.close(), loop)
            closing.add_done_callback(lambda _, http=http: _retained.discard(http))  # type: ignore[misc]


class Connection:
    """The SDK's HTTP transport, with a connection pool for each process and event loop."""

    def __init__(self, url: str, token: str, retry_s: float, tls: ssl.SSLContext | None) -> None:
        self.url, self._token, self._retry_s, self._tls = str(URL(url)).rstrip("/"), token, retry_s, tls
        self._pools: _Pools = {}
        self._has_reached_server = False
        weakref.finalize(self, _close_abandoned_pools, self._pools)

    def _http(self) -> aiohttp.ClientSession:
        if (key := (os.getpid(), asyncio.get_running_loop())) not in self._pools:
            self._pools[key] = aiohttp.ClientSession(
                connector=aiohttp.TCPConnector(
                    limit=0, ssl=self._tls or True, socket_factory=_keepalive_socket
                ),
                headers={"Authorization": f"Bearer {self._token}", "User-Agent": f"cellblock/{__version__}"},
                timeout=aiohttp.ClientTimeout(total=None, connect=_CONNECT_TIMEOUT_S),
                cookie_jar=aiohttp.DummyCookieJar(),
            )
        return self._pools[key]

    async def close(self) -> None:
        """Close the pool of this process and event loop."""
        if http := self._pools.pop((os.getpid(), asyncio.get_running_loop()), None):
            await http.close()

    @asynccontextmanager
    async def _attempt(
        self, method: str, path: str, accepted_statuses: Collection[int] = (), **options: Any
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        """Send a request once and yield its response. Any failure is raised as a `RequestError`."""
        url = URL(self.url + path, encoded=True)
        try:
            async with self._http().request(method, url, allow_redirects=False, **options) as response:
                self._has_reached_server = True
                if response.status >= 300 and response.status not in accepted_statuses:
                    raise error_from_response(
                        await response.read(), response.status, response.headers.get("Retry-After", "")
                    )
                yield response
        except aiohttp.ClientError as error:
            was_sent = not isinstance(error, aiohttp.ClientConnectorError | aiohttp.ConnectionTimeoutError)
            self._has_reached_server |= was_sent
            message = f"No answer from {self.url} ({error}). Start `cellblock serve`, or set CELLBLOCK_URL."
            # A server that was never there is more likely a wrong URL than a restart.
            wait_s = 0 if self._has_reached_server else None
            raise NoConnection(
                "no_connection" if was_sent else "unreachable", message, retry_after_s=wait_s
            ) from None

    async def request(
        self,
        method: str,
        path: str,
        read: Callable[[aiohttp.ClientResponse], Awaitable[T]],
        *,
        is_repeatable: bool,
        data: Callable[[], object] = lambda: None,
        **options: Any,
    ) -> T:
        """Send a request, retrying where that is safe, and return what `read` makes of the response.

        `is_repeatable` says that it does no harm if it arrives twice. `data` gives the body anew for each
        attempt.
        """
        backoff, headers = Backoff(self._retry_s), options.get("headers", {})
        first_sent_at: float | None = None
        while True:
            sent_at = time.monotonic()
            if "Idempotency-Key" in headers:
                # By this a cluster knows whether a node that has died may have had the request.
                headers["Idempotency-Age"] = (
                    f"{sent_at - first_sent_at + 0.001:.3f}" if first_sent_at else "0"
                )
            try:
                async with self._attempt(method, path, data=data(), **options) as response:
                    return await read(response)
            except RequestError as error:
                was_sent = error.code not in _NEVER_ARRIVED
                if not is_worth_retrying(error, is_repeatable=is_repeatable, was_sent=was_sent):
                    raise
                if was_sent and error.status != 429:
                    first_sent_at = first_sent_at or sent_at
                await backoff.pause_after(error)

    async def open_socket(
        self, path: str, protocols: Collection[str], retry_s: float
    ) -> "aiohttp.ClientWebSocketResponse[bool]":
        """Open a WebSocket. A server that is away is tried again for up to `retry_s`."""
        url, backoff = URL(self.url + path, encoded=True), Backoff(retry_s)
        while True:
            try:
                return await self._http().ws_connect(url, protocols=protocols, max_msg_size=0)
            except aiohttp.ClientError as error:
                if isinstance(error, aiohttp.WSServerHandshakeError) and error.status < 500:
                    refusal = RequestError("socket_refused", f"A WebSocket was refused: HTTP {error.status}.")
                    refusal.status = error.status
                    raise refusal from None
                message = f"No answer from {self.url} ({error})."
                await backoff.pause_after(NoConnection("unreachable", message))

    async def get(self, model: type[Model], path: str, /, **query: str | int) -> Model:
        """GET a path, and parse the response as `model`."""
        return parse(model, await self.request("GET", path, _read_body, is_repeatable=True, params=query))

    async def get_all_pages(self, page: type[Model], path: str, /, **query: str) -> list[Any]:
        """Return the items of every page of a listing."""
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
        """Send a body, as JSON unless it is bytes, and return the response's body."""
        encoded = _encode(body)
        return await self.request(method, path, _read_body, is_repeatable=is_repeatable, data=lambda: encoded)

    async def post_idempotent(
        self,
        path: str,
        body: object,
        headers: Mapping[str, str] = {},
        accepted_statuses: Collection[int] = (),
        read: Callable[[aiohttp.ClientResponse], Awaitable[bytes]] = _read_body,
    ) -> bytes:
        """POST with an idempotency key, so that the work happens once however often it is sent.

        If the caller is cancelled, so is the work.
        """
        key, encoded = uuid.uuid4().hex, _encode(body)
        options = {"headers": {**headers, "Idempotency-Key": key}, "accepted_statuses": accepted_statuses}
        try:
            return await self.request("POST", path, read, is_repeatable=True, data=lambda: encoded, **options)
        except asyncio.CancelledError:
            await self.post_cancel("/v1/cancel", {"idempotency_key": key})
            raise

    async def post_cancel(self, path: str, body: object = None) -> None:
        """POST a cancellation once, ignoring errors. It goes on even if the caller is cancelled again."""

        async def attempt() -> None:
            with suppress(RequestError, TimeoutError):
                async with asyncio.timeout(_CANCEL_WAIT_S), self._attempt("POST", path, data=_encode(body)):
                    pass

        _retained.add(task := asyncio.create_task(attempt()))
        task.add_done_callback(_retained.discard)
        await asyncio.shield(task)

    async def events(self, model: type[Model], path: str, after: int = 0) -> AsyncGenerator[Model, None]:
        """Yield a stream's events, each once and in order, reconnecting after any break."""
        backoff = Backoff(self._retry_s)
        while True:
            try:
                headers = {"Accept": "text/event-stream", "Last-Event-ID": str(after)}
                async with self._attempt("GET", path, headers=headers) as response:
                    async for fields in parse_sse(response.content.iter_any()):
                        if b"id" not in fields:
                            raise error_from_response(fields[b"data"], 503, "0")
                        after = int(fields[b"id"])
                        yield parse(model, fields[b"data"])
                        backoff.reset()
                return
            except RequestError as error:
                if not is_worth_retrying(error, is_repeatable=True, was_sent=True):
                    raise
                await backoff.pause_after(error)


def _encode(body: object) -> bytes | None:
    if body is None or isinstance(body, bytes):
        return body
    try:
        return to_json(body)
    except ValueError as error:
        raise Invalid("invalid_request", f"The request cannot be sent as JSON: {error}") from None
