"""Reads a session's trace between the ends of its jobs, and follows changes of its project's policy."""

import asyncio
from contextlib import suppress

from interpreter.errors import RequestError
from interpreter.sessions.control.sandbox_access import SandboxAccess
from interpreter.sessions.control.sandbox_controller import SandboxController
from interpreter.sessions.enforcement.tracer import Tracer
from interpreter.sessions.provisioning.connected_sandbox import ConnectedSandbox
from interpreter.sessions.state.context import SessionContext
from interpreter.sessions.state.machine import State


class TracePoller:
    """Does so at each of the server's ticks. That is no use of the session, and never wakes it."""

    def __init__(
        self, context: SessionContext, controller: SandboxController, access: SandboxAccess, tracer: Tracer
    ) -> None:
        self._state, self._background = context.state, context.background
        self._controller, self._access, self._tracer = controller, access, tracer
        self._polling: asyncio.Task[None] | None = None
        self._read_frozen_at: int | None = None
        """The controller's count of acquisitions, if the trace was last read with the sandbox frozen."""

    def poll(self) -> None:
        connected, tracer = self._controller.current, self._tracer
        is_read = self._state.is_in(State.FROZEN) and self._read_frozen_at == self._controller.acquisitions
        if connected is None or is_read:
            return
        is_wanted = tracer.is_on(connected) or (tracer.is_missing(connected) and connected.sandbox.tracing)
        if is_wanted and (self._polling is None or self._polling.done()):
            self._polling = self._background.spawn(self._poll(connected))

    async def _poll(self, connected: ConnectedSandbox) -> None:
        tracer, is_frozen = self._tracer, self._state.is_in(State.FROZEN)
        if not tracer.policy.needs_trace:
            await tracer.stop(connected)
        elif tracer.is_on(connected):
            self._read_frozen_at = self._controller.acquisitions if is_frozen else None
            if is_frozen:
                tracer.samples.pause()
            elif tracer.policy.trace:
                tracer.samples.take(connected.sandbox)
            await tracer.read(connected, settle=is_frozen)
        elif self._state.is_in(State.RUNNING):
            # Code that is running already is traced from here on. New code starts the trace itself.
            with suppress(RequestError):
                async with self._access.borrow(wake=False):
                    if self._controller.current is connected:
                        await tracer.start(connected)

    async def catch_up(self) -> None:
        """Record all that the sandbox has done until now, for someone who is about to read the audit log."""
        if (connected := self._controller.current) and self._tracer.is_on(connected):
            await self._tracer.read(connected)
            self._tracer.samples.record()
