"""Lends a session's sandbox to requests that run no code: files, ports and kernel management."""

from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager, nullcontext
from typing import Literal

from interpreter.common import limits
from interpreter.errors import Conflict, TooMany, Unavailable
from interpreter.sandbox.supervisor import LinkLost, Supervisor
from interpreter.sessions.control.sandbox_controller import SandboxController
from interpreter.sessions.state import losses
from interpreter.sessions.state.context import SessionContext
from interpreter.sessions.state.record import SessionRecord

Effect = Literal["nothing", "files", "memory"]
"""What a request may change in the sandbox, and so which part of the last save it puts out of date."""


@contextmanager
def link_faults_as_errors(record: SessionRecord) -> Iterator[None]:
    """Turn a dead or silent sandbox into an error for the client."""
    try:
        yield
    except LinkLost as error:
        record.require_open()
        note = losses.sandbox_lost(record, str(error)).notice.note
        raise Unavailable("sandbox_lost", note, retry_after_s=1) from None
    except TimeoutError:
        message = "The sandbox did not answer in time. Try again; running a cell replaces a stuck sandbox."
        raise Unavailable("sandbox_unresponsive", message, retry_after_s=5) from None


class SandboxAccess:
    """Checks, counts and locks each such request."""

    def __init__(self, context: SessionContext, controller: SandboxController) -> None:
        self._context, self._controller = context, controller
        self._requests = 0

    @asynccontextmanager
    async def borrow(self, *, changes: Effect = "nothing", wake: bool = True) -> AsyncIterator[Supervisor]:
        """Yield the sandbox's supervisor, and count that as use of the session.

        Without `wake`, refuse if it is hibernated, and leave its idle time running.
        """
        record, controller = self._context.record, self._controller
        self._context.require_usable()
        if self._requests >= limits.MAX_SANDBOX_REQUESTS:
            message = (
                f"The session has {limits.MAX_SANDBOX_REQUESTS} requests under way. Wait for one to end."
            )
            raise TooMany("too_many_requests", message, retry_after_s=1)
        self._requests += 1
        try:
            async with controller.lock.hold("shared"):
                if not wake and record.state == "hibernated":
                    raise Conflict("session_hibernated", "The session is hibernated. Resume it to see this.")
                acquire = controller.acquire_for_code if changes == "memory" else controller.acquire
                with link_faults_as_errors(record):
                    supervisor = (await acquire()).supervisor
                    if changes != "nothing":
                        record.advance_revision()
                    with controller.last_save.changing() if changes != "nothing" else nullcontext():
                        yield supervisor
        finally:
            self._requests -= 1
            if wake:
                record.touch()

    async def wake(self, *, allow_loss: bool = False) -> None:
        """Make sure that the session is awake. With `allow_loss`, even if that costs its saved memory."""
        self._context.record.allows_memory_loss = allow_loss
        try:
            async with self.borrow():
                pass
        finally:
            self._context.record.allows_memory_loss = False
