"""Passes a PostgreSQL connection's traffic after the login, and has each statement audited first."""

import asyncio

from interpreter.common import limits
from interpreter.egress.http1 import Stream, race
from interpreter.egress.postgres.messages import READY_FOR_QUERY
from interpreter.egress.postgres.statements import StatementFinder
from interpreter.egress.request_record import EgressError, check_rate_limit
from interpreter.egress.tcp.connection import TcpConnection
from interpreter.egress.tcp.streams import ServerStream

_SLICE_BYTES = 64 * limits.KIB
"""How much is parsed and audited at once, which bounds how long the event loop is held."""
_GATHER_S = 0.01
"""The pause in which a pipeline, such as `executemany`, sends more rows that can share an audit record."""


class Relay:
    """The two directions of one connection. The server's bytes pass in bulk, with no look at each row."""

    def __init__(self, connection: TcpConnection, client: Stream, server: ServerStream) -> None:
        self._connection, self._client, self._server = connection, client, server
        self._finder = StatementFinder()
        self._tail = READY_FOR_QUERY[0]
        self._is_answered = True

    @property
    def is_between_messages(self) -> bool:
        """Whether the client was last sent a ReadyForQuery, so that it can take a message of the proxy's."""
        return self._tail in READY_FOR_QUERY

    @property
    def is_query_abandoned(self) -> bool:
        """Whether the server may be at work for a client that did not say goodbye."""
        return not (self._is_answered or self._finder.has_terminated)

    async def run(self, early_upload: bytes, early_download: bytes) -> None:
        """Relay until either side has left. The arguments are what each had sent beyond the login."""
        await race(self._download(early_download), self._upload(early_upload), self._connection.watch())

    async def _upload(self, data: bytes) -> None:
        while data := data or await self._client.read():
            piece, data = data[:_SLICE_BYTES], data[_SLICE_BYTES:]
            await self._check(piece)
            self._is_answered = False
            await self._server.write(piece)
            if self._finder.expects_more and len(piece) < _SLICE_BYTES // 2:
                await asyncio.sleep(_GATHER_S)
        if self._finder.has_terminated:
            # The server hangs up when it has done all that came before the goodbye.
            self._connection.idle_timeout_s = limits.EGRESS_IDLE_TIMEOUT_S
            await self._connection.watch()

    async def _check(self, piece: bytes) -> None:
        connection, statements = self._connection, self._finder.feed(piece)
        connection.count(sent=len(piece))
        if statements:
            connection.secret()
            for _ in statements:
                check_rate_limit(connection.project, "statements_per_minute")
            await connection.auditor.record_statements(statements)
            connection.restart_size_limits()

    async def _download(self, data: bytes) -> None:
        try:
            while data := data or await self._server.read():
                self._connection.count(received=len(data))
                size = len(self._tail)
                self._tail = (self._tail + data[-size:])[-size:]
                self._is_answered = self.is_between_messages
                await self._client.write(data)
                data = b""
            self._is_answered = True
            raise EgressError("its host closed the connection", 502)
        except (EgressError, ConnectionError):
            if not self._finder.has_terminated:
                raise
