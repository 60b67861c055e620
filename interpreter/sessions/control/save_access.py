"""Lends a session's sandbox to be saved or copied: under its lock, and in its project's turn."""

import logging
import time
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from typing import Any

from interpreter.common.tasks import first_of
from interpreter.errors import Conflict, Unavailable
from interpreter.sessions.control.autosave import Autosaver
from interpreter.sessions.control.sandbox_controller import SandboxController
from interpreter.sessions.control.sandbox_lock import LockMode, LockTimeout
from interpreter.sessions.jobs.active import ActiveJobs
from interpreter.sessions.jobs.job import Job
from interpreter.sessions.provisioning.checkpoint_store import CheckpointStore
from interpreter.sessions.provisioning.connected_sandbox import (
    SANDBOX_FAULTS,
    ConnectedSandbox,
    describe_fault,
)
from interpreter.sessions.provisioning.shared_checkpoint import SharedCheckpoint
from interpreter.sessions.provisioning.slots import LONGEST_WAIT_S
from interpreter.sessions.state.context import SessionContext
from interpreter.sessions.state.machine import State

logger = logging.getLogger(__name__)


def _describe(job: Job[Any]) -> str:
    is_waiting: bool = job.model.status == "waiting_for_function"
    return f"the {job.kind} {job.id}" + ", which waits for a function's result" * is_waiting


class SaveAccess:
    """The steps that hibernation, forks, snapshots, dry runs and rollbacks share."""

    def __init__(
        self,
        context: SessionContext,
        controller: SandboxController,
        jobs: ActiveJobs,
        checkpoints: CheckpointStore,
        autosaver: Autosaver,
    ) -> None:
        self._context, self._record, self._state = context, context.record, context.state
        self._controller, self._jobs = controller, jobs
        self._checkpoints, self._autosaver = checkpoints, autosaver

    @asynccontextmanager
    async def locked(self, mode: LockMode, *, after_cells: bool = True) -> AsyncIterator[None]:
        """Wait for the cells that were sent before now, then hold the sandbox's lock.

        Hibernation does not wait for a parked cell. A copy must, as no one would answer the copy's calls.
        """
        wait_s = self._context.settings.busy_wait_s
        deadline = time.monotonic() + wait_s
        cells = [cell for cell in self._jobs.unfinished_cells() if after_cells and not cell.is_deferred]
        try:
            for cell in cells:
                enough = [cell.has_ended, *[cell.is_parked] * (mode == "hibernation")]
                await first_of(*enough, within_s=deadline - time.monotonic())
                if not any(event.is_set() for event in enough):
                    raise LockTimeout
            async with AsyncExitStack() as held:
                while not await self._try_to_lock(held, mode, deadline):
                    pass
                self._record.require_open()
                yield
        except LockTimeout:
            work = next(map(_describe, self._jobs.unfinished()), "a file transfer")
            message = (
                f"The session was still busy after {wait_s:g} s, with {work}. "
                "Wait for that or cancel it, then try again."
            )
            raise Conflict("session_busy", message, retry_after_s=1) from None

    async def _try_to_lock(self, held: AsyncExitStack, mode: LockMode, deadline: float) -> bool:
        """Take the lock, or return False if another save has it. That is waited out past the deadline."""
        try:
            within_s = max(deadline - time.monotonic(), 0.1)
            await held.enter_async_context(self._controller.lock.hold(mode, within_s=within_s))
        except LockTimeout:
            if not self._state.is_in(State.SAVING, State.HIBERNATING):
                raise
            return False
        return True

    @asynccontextmanager
    async def saving(
        self, turn_of: str | None = None, within_s: float | None = LONGEST_WAIT_S
    ) -> AsyncIterator[ConnectedSandbox]:
        """Yield the sandbox when the project's turn comes. Its faults become an error for the client."""
        turn = self._checkpoints.save_turns.slot(turn_of or self._record.project_id, within_s)
        try:
            await self._autosaver.stop()
            async with self._controller.saving() as connected, turn:
                yield connected
        except SANDBOX_FAULTS as error:
            self._record.require_open()
            why = describe_fault(error)
            logger.warning("a session could not be saved", extra={"session": self._record.id, "why": why})
            # The journal's reader may not have come to the loss yet.
            is_lost = self._controller.current is None or self._controller.current.supervisor.is_lost
            after = "Its sandbox was lost." if is_lost else "It goes on running."
            message = f"The session's state could not be saved: {why}. {after}"
            raise Unavailable("save_failed", message, retry_after_s=5) from None

    async def stage(self, connected: ConnectedSandbox) -> SharedCheckpoint:
        """Checkpoint a sandbox whose link is paused. The caller must release the checkpoint."""
        checkpoint = await connected.checkpoint()
        identity = self._record.sandbox_identity.model_copy(update={"paths_in_use": connected.paths_in_use})
        return self._checkpoints.shared(checkpoint, identity)

    def require_storable(self) -> None:
        if self._record.is_ephemeral:
            raise Conflict(
                "ephemeral_session", "An ephemeral session is never written to disk. It can be forked."
            )
