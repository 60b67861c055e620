"""Connections from outside to a service that runs inside a session."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from interpreter.common import limits
from interpreter.egress.wire import Stream
from interpreter.errors import BadGateway, Invalid, TooMany
from interpreter.kernels.link.ends import PROXY_PORT
from interpreter.sandbox.supervisor import Refused
from interpreter.sandbox.tunnel import Tunnel
from interpreter.sessions.facilities import Visit
from interpreter.sessions.record import SessionRecord, now


class _InUse:
    """What a client sends counts as use of the session. A service that talks to no one does not."""

    def __init__(self, tunnel: Tunnel, record: SessionRecord) -> None:
        self._tunnel, self._record, self.read = tunnel, record, tunnel.read

    async def write(self, data: bytes) -> None:
        self._record.last_activity = now()
        await self._tunnel.write(data)


class Ports:
    def __init__(self, record: SessionRecord, visit: Visit) -> None:
        self._record, self._visit = record, visit
        self.connections = 0

    @staticmethod
    def check(port: int) -> None:
        if port == PROXY_PORT:
            raise Invalid("invalid_request", f"port: {PROXY_PORT} is the egress proxy's. Serve on another.")

    @asynccontextmanager
    async def connect(self, port: int) -> AsyncIterator[Stream]:
        """It wakes the session. A checkpoint does not wait for it, and cuts it."""
        if self.connections >= limits.MAX_PORT_CONNECTIONS:
            message = f"The session has {limits.MAX_PORT_CONNECTIONS} connections to its ports. Close some."
            raise TooMany("too_many_connections", message, retry_after_s=1)
        self.connections += 1
        try:
            async with self._visit() as supervisor:
                try:
                    tunnel = await supervisor.connect(port)
                except Refused:
                    message = (
                        f"Nothing in the session accepts connections on port {port}. Start the service first."
                    )
                    raise BadGateway("port_closed", message) from None
            async with tunnel:
                yield _InUse(tunnel, self._record)
        finally:
            self.connections -= 1
