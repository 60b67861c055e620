"""Connections from outside to a service that runs inside a session."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from datetime import datetime

from interpreter.common import limits
from interpreter.egress.http1 import Stream
from interpreter.errors import BadGateway, Invalid, TooMany
from interpreter.kernels.link.endpoints import PROXY_PORT
from interpreter.policy.roles import Principal
from interpreter.sandbox.supervisor import Refused
from interpreter.sandbox.tunnel import Tunnel
from interpreter.sessions.control.sandbox_access import SandboxAccess
from interpreter.sessions.state.context import SessionContext
from interpreter.sessions.state.record import SessionRecord


class _ActivityTracker:
    """A tunnel whose writes count as use of the session. What the service sends by itself does not."""

    def __init__(self, tunnel: Tunnel, record: SessionRecord) -> None:
        self._tunnel, self._record, self.read = tunnel, record, tunnel.read

    async def write(self, data: bytes) -> None:
        self._record.touch()
        await self._tunnel.write(data)


class Ports:
    """Opens and counts connections to a session's ports."""

    def __init__(self, context: SessionContext, access: SandboxAccess) -> None:
        self._context, self._access = context, access
        self.connections = 0

    def require_exposable(self, port: int) -> None:
        """Refuse to make a link to a port of a session that has ended, or to the proxy's."""
        self._context.require_usable()
        if port == PROXY_PORT:
            raise Invalid("invalid_request", f"port: {PROXY_PORT} is the egress proxy's. Serve on another.")

    async def record_link(self, principal: Principal, port: int, expires_at: datetime | None) -> None:
        """Store the audit record of a new link to a port."""
        self._context.log.audit("port_opened", actor=principal.actor, port=port, expires_at=expires_at)
        await self._context.log.commit()

    @asynccontextmanager
    async def connect(self, port: int) -> AsyncIterator[Stream]:
        """Connect to a port, waking the session. A checkpoint cuts the connection without waiting."""
        if self.connections >= limits.MAX_PORT_CONNECTIONS:
            message = f"The session has {limits.MAX_PORT_CONNECTIONS} connections to its ports. Close some."
            raise TooMany("too_many_connections", message, retry_after_s=1)
        self.connections += 1
        try:
            async with self._access.borrow(changes="memory") as supervisor:
                try:
                    tunnel = await supervisor.connect(port)
                except Refused:
                    message = (
                        f"Nothing in the session accepts connections on port {port}. Start the service first."
                    )
                    raise BadGateway("port_closed", message) from None
            async with tunnel:
                yield _ActivityTracker(tunnel, self._context.record)
        finally:
            self.connections -= 1
