"""Admits a sandbox's connections under TCP rules, and relays those whose protocol the proxy does not know."""

import asyncio
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Protocol

from interpreter.common import limits
from interpreter.egress.http1 import Stream, race
from interpreter.egress.request_record import EgressContext, EgressError, check_rate_limit
from interpreter.egress.service import EgressService
from interpreter.egress.tcp.connection import ConnectionRecord, TcpConnection
from interpreter.egress.tcp.streams import ServerStream, broke_off
from interpreter.policy.tcp_rules import TcpRoute

MAX_CONNECTIONS = 64
"""For one sandbox. It is half of `MAX_EGRESS_CONNECTIONS`, so that idle pools leave room for HTTP."""


class HalfClosable(Stream, Protocol):
    """A stream whose two directions end apart."""

    def write_eof(self) -> None: ...


class TcpProxy:
    """The proxy for one sandbox's TCP rules. `own_port` is that of the server's API."""

    def __init__(self, service: EgressService, context: EgressContext, own_port: int) -> None:
        self.service, self._context, self._own_port = service, context, own_port
        self._open = 0

    @contextmanager
    def admit(
        self, route: TcpRoute | None, record: ConnectionRecord, *, is_brief: bool = False
    ) -> Iterator[TcpConnection]:
        """Yield a connection that is not yet dialled, and afterwards record how it ended.

        One that `is_brief` may go past the limit on open connections.
        """
        with self._context.audit(record) as auditor:
            check_rate_limit(self._context.project, "egress_requests_per_minute")
            if route is None:
                raise EgressError("its rule has been removed")
            if self._open >= MAX_CONNECTIONS and not is_brief:
                raise EgressError(f"the session has {MAX_CONNECTIONS} TCP connections open. Close some", 429)
            connection = TcpConnection(self.service, self._context, route, record, auditor, self._own_port)
            connection.require_allowed()
            self._open += 1
            try:
                yield connection
            finally:
                self._open -= 1

    async def serve(self, prefix: str, client: HalfClosable) -> None:
        """Relay a connection to a rule's port. Raise `ConnectionError` if it must be reset.

        The client cannot be told why in a protocol that is not known. The running jobs get a note.
        """
        route = self._context.project.tcp.get(prefix)
        try:
            with (
                self.admit(route, ConnectionRecord.of(prefix, route)) as connection,
                closing(ServerStream(await connection.dial())) as server,
            ):
                await race(_Relay(connection, client, server).run(), connection.watch())
        except EgressError:
            raise ConnectionAbortedError from None


class _Relay:
    """Copies bytes both ways until both have ended. Either side may speak first."""

    def __init__(self, connection: TcpConnection, client: HalfClosable, server: ServerStream) -> None:
        self._connection, self._client, self._server = connection, client, server
        self._has_client_ended, self._has_server_ended = asyncio.Event(), asyncio.Event()

    async def run(self) -> None:
        await race(self._download(), self._upload())

    async def _upload(self) -> None:
        while data := await self._client.read():
            self._connection.count(sent=len(data))
            await self._server.write(data)
            if self._server.is_broken:
                await self._has_server_ended.wait()
                raise broke_off()
        self._end(self._server, self._has_client_ended)
        await self._has_server_ended.wait()

    async def _download(self) -> None:
        while data := await self._server.read():
            self._connection.count(received=len(data))
            try:
                await self._client.write(data)
            except ConnectionError:
                # A client may leave without reading all, but what it sent must still arrive.
                break
        self._end(self._client, self._has_server_ended)
        await self._has_client_ended.wait()

    def _end(self, reader: HalfClosable, has_ended: asyncio.Event) -> None:
        reader.write_eof()
        has_ended.set()
        # A half-closed connection is in no pool's use.
        self._connection.idle_timeout_s = limits.EGRESS_IDLE_TIMEOUT_S
