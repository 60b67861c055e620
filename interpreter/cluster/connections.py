"""The connections over which a node forwards requests. They are reused, and cut when their node dies."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from urllib.parse import urlsplit

import h11

from interpreter.cluster.membership import Membership
from interpreter.cluster.peers import CONNECT_TIMEOUT_S, Peers, unreachable
from interpreter.common.limits import KIB
from interpreter.egress.http1 import HttpConnection
from interpreter.store.cluster.nodes import NodeRow

_MOST_IDLE, _IDLE_S = 32, 60
_READ_BYTES = 256 * KIB


class _Connection:
    """A `Stream` to a node, with HTTP on it."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self._writer = reader, writer
        self.http = HttpConnection(h11.CLIENT, self)
        self.used_at = time.monotonic()

    @property
    def is_fresh(self) -> bool:
        return (
            not (self._reader.at_eof() or self._writer.is_closing())
            and time.monotonic() - self.used_at < _IDLE_S
        )

    async def read(self) -> bytes:
        return await self._reader.read(_READ_BYTES)

    async def write(self, data: bytes) -> None:
        self._writer.write(data)
        await self._writer.drain()

    def cut(self) -> None:
        self._writer.transport.abort()


class _Pool:
    """The connections to one run of one node."""

    def __init__(self, gone: asyncio.Event) -> None:
        self.idle: list[_Connection] = []
        self.busy: set[_Connection] = set()
        self.watcher = asyncio.create_task(gone.wait())
        self.watcher.add_done_callback(self._cut_all)

    def _cut_all(self, _: object) -> None:
        for connection in [*self.idle, *self.busy]:
            connection.cut()


class Connections:
    """A node's connections to all the others."""

    def __init__(self, membership: Membership, peers: Peers) -> None:
        self._membership, self._tls = membership, peers.tls
        self._pools: dict[str, _Pool] = {}

    @property
    def busy_with(self) -> list[str]:
        """The ids of the nodes to which a request is being forwarded."""
        return [node_id for node_id, pool in self._pools.items() if pool.busy]

    @asynccontextmanager
    async def to(self, node: NodeRow) -> AsyncIterator[HttpConnection]:
        """Yield a connection to a node, or raise `unreachable` having sent it nothing."""
        if (pool := self._pools.get(node.id)) is None or pool.watcher.done():
            self._pools = {key: other for key, other in self._pools.items() if not other.watcher.done()}
            pool = self._pools[node.id] = _Pool(self._membership.gone(node.id))
        while pool.idle and not pool.idle[-1].is_fresh:
            pool.idle.pop().cut()
        connection = pool.idle.pop() if pool.idle else await self._connect(node)
        pool.busy.add(connection)
        try:
            if pool.watcher.done():
                raise unreachable(node)
            yield connection.http
        finally:
            pool.busy.discard(connection)
            if len(pool.idle) < _MOST_IDLE and connection.http.start_next_request():
                connection.used_at = time.monotonic()
                pool.idle.append(connection)
            else:
                connection.cut()

    async def _connect(self, node: NodeRow) -> _Connection:
        url = urlsplit(node.url)
        tls, port = (self._tls, 443) if url.scheme == "https" else (None, 80)
        try:
            async with asyncio.timeout(CONNECT_TIMEOUT_S):
                return _Connection(
                    *await asyncio.open_connection(url.hostname, url.port or port, ssl=tls, limit=_READ_BYTES)
                )
        except OSError:
            raise unreachable(node) from None

    def close(self) -> None:
        for pool in self._pools.values():
            pool.watcher.cancel()
