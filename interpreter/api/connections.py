"""Limits on connections that have shown no valid token, which anyone who can reach the port can make."""

import asyncio
from collections.abc import Awaitable
from ipaddress import IPv6Address, IPv6Network
from typing import Any
from weakref import WeakSet

from tornado import httputil
from tornado.http1connection import HTTP1Connection, HTTP1ServerConnection
from tornado.httpserver import HTTPServer
from tornado.iostream import IOStream

from interpreter.common import limits


def client_of(address: str) -> str:
    """Return the client that an address counts as. One IPv6 host commonly has a whole /64."""
    if ":" not in address:
        return address
    parsed = IPv6Address(address)
    return str(parsed.ipv4_mapped or IPv6Network((int(parsed), 64), strict=False))


class AnonymousConnections:
    """The connections that owe a valid token. Each is closed at its deadline, or to make room for another."""

    def __init__(self) -> None:
        self._clients: dict[IOStream, str] = {}
        self._deadlines: dict[str, dict[IOStream, asyncio.TimerHandle]] = {}
        """Each client's connections, the oldest first."""
        self._authenticated: WeakSet[IOStream] = WeakSet()

    def add(self, stream: IOStream, address: str) -> None:
        """Start a connection's time anew.

        At the cap, the client with the most loses its oldest. To refuse the new one would lock everyone out.
        """
        self.discard(stream)
        if len(self._clients) >= limits.MAX_ANONYMOUS_CONNECTIONS:
            busiest = max(self._deadlines.values(), key=len)
            self._close(next(iter(busiest)))
        client = self._clients[stream] = client_of(address)
        deadline = asyncio.get_running_loop().call_later(limits.ANONYMOUS_TIMEOUT_S, self._expire, stream)
        self._deadlines.setdefault(client, {})[stream] = deadline

    def discard(self, stream: IOStream) -> None:
        if (client := self._clients.pop(stream, None)) is not None:
            self._deadlines[client].pop(stream).cancel()
            if not self._deadlines[client]:
                del self._deadlines[client]

    def mark_authenticated(self, stream: IOStream) -> None:
        """Lift the limits for the rest of this request, and for the connection's waits between requests."""
        self.discard(stream)
        self._authenticated.add(stream)

    def await_request(self, stream: IOStream, address: str) -> None:
        """Note that a connection is new, or has finished a request."""
        if stream in self._authenticated:
            self.discard(stream)
        else:
            self.add(stream, address)

    def _expire(self, stream: IOStream) -> None:
        if stream.closed() or not stream.writing():
            self._close(stream)
            return
        # The console's files need no token, and may be on their way over a slow line.
        deadline = asyncio.get_running_loop().call_later(limits.CLIENT_IDLE_TIMEOUT_S, self._close, stream)
        self._deadlines[self._clients[stream]][stream] = deadline

    def _close(self, stream: IOStream) -> None:
        self.discard(stream)
        stream.close()


class _Request(httputil.HTTPMessageDelegate):
    """One request, which owes a token of its own: a reverse proxy sends many clients' on one connection."""

    def __init__(
        self,
        inner: httputil.HTTPMessageDelegate,
        connection: HTTP1Connection,
        anonymous: AnonymousConnections,
    ) -> None:
        self._inner, self._connection, self._anonymous = inner, connection, anonymous

    def headers_received(
        self,
        start_line: httputil.RequestStartLine | httputil.ResponseStartLine,
        headers: httputil.HTTPHeaders,
    ) -> Awaitable[None] | None:
        self._anonymous.add(self._connection.stream, _address_of(self._connection))
        return self._inner.headers_received(start_line, headers)

    def data_received(self, chunk: bytes) -> Awaitable[None] | None:
        return self._inner.data_received(chunk)

    def finish(self) -> None:
        self._inner.finish()

    def on_connection_close(self) -> None:
        self._inner.on_connection_close()


def _address_of(connection: HTTP1Connection) -> str:
    context: Any = connection.context
    return str(context.remote_ip)


class GuardedServer(HTTPServer):
    """Tornado's server, which tells `anonymous` of each connection's progress."""

    anonymous: AnonymousConnections

    def start_request(
        self, server_conn: object, request_conn: httputil.HTTPConnection
    ) -> httputil.HTTPMessageDelegate:
        assert isinstance(request_conn, HTTP1Connection)
        self.anonymous.await_request(request_conn.stream, _address_of(request_conn))
        return _Request(super().start_request(server_conn, request_conn), request_conn, self.anonymous)

    def on_close(self, server_conn: object) -> None:
        assert isinstance(server_conn, HTTP1ServerConnection)
        self.anonymous.discard(server_conn.stream)
        super().on_close(server_conn)
