"""Takes a session's state out of its sandbox: as a checkpoint, for a snapshot, or to hibernate."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager
from datetime import datetime
from typing import Literal, NamedTuple

from interpreter.common.tasks import first_of
from interpreter.errors import Conflict, RequestError, Unavailable
from interpreter.sessions.control.autosave import PAUSE_AFTER_FAILURE_S, Autosaver
from interpreter.sessions.control.sandbox_controller import SandboxController
from interpreter.sessions.control.sandbox_lock import LockMode, LockTimeout
from interpreter.sessions.jobs.active import ActiveJobs
from interpreter.sessions.provisioning.checkpoint_store import CheckpointStore
from interpreter.sessions.provisioning.connected_sandbox import (
    SANDBOX_FAULTS,
    ConnectedSandbox,
    describe_fault,
)
from interpreter.sessions.provisioning.save_writer import SaveWriter
from interpreter.sessions.provisioning.shared_checkpoint import SharedCheckpoint
from interpreter.sessions.provisioning.slots import LONGEST_WAIT_S
from interpreter.sessions.state.context import SessionContext
from interpreter.sessions.state.machine import State
from interpreter.sessions.state.notices import COPIES_AUDIENCE
from interpreter.sessions.state.saved import CloneSpec, SavedState

logger = logging.getLogger(__name__)
HibernationReason = Literal["request", "idle", "memory_pressure", "shutdown"]


class _ForkCheckpoint(NamedTuple):
    checkpoint: SharedCheckpoint
    made_at: float
    acquisitions: int


class Saver:
    """Saves one session. Its sandbox is destroyed only once the save is safe, and survives a failed one."""

    def __init__(
        self,
        context: SessionContext,
        controller: SandboxController,
        jobs: ActiveJobs,
        checkpoints: CheckpointStore,
        autosaver: Autosaver,
    ) -> None:
        self._context, self._record, self._state, self._log = (
            context,
            context.record,
            context.state,
            context.log,
        )
        self._controller, self._jobs, self._checkpoints = controller, jobs, checkpoints
        self.autosaver, self._last_save = autosaver, controller.last_save
        self._saves_memory = context.capabilities.saves_memory
        self._last_fork: _ForkCheckpoint | None = None
        self._retry_at = 0.0

    @asynccontextmanager
    async def _locked(self, mode: LockMode, *, after_cells: bool = True) -> AsyncIterator[None]:
        """Wait for the cells that were sent before now, then hold the sandbox's lock."""
        wait_s = self._context.settings.busy_wait_s
        deadline = time.monotonic() + wait_s
        cells = [cell for cell in self._jobs.unfinished_cells() if after_cells and not cell.is_deferred]
        try:
            for cell in cells:
                await first_of(cell.has_ended, within_s=deadline - time.monotonic())
                if not cell.has_ended.is_set():
                    raise LockTimeout
            async with AsyncExitStack() as held:
                while not await self._try_to_lock(held, mode, deadline):
                    pass
                self._record.require_open()
                yield
        except LockTimeout:
            work = next((f"the {job.kind} {job.id}" for job in self._jobs.unfinished()), "a file transfer")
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
    async def _saving(
        self, turn_of: str | None = None, within_s: float | None = LONGEST_WAIT_S
    ) -> AsyncIterator[ConnectedSandbox]:
        """Yield the sandbox when the project's turn comes. Its faults become an error for the client."""
        turn = self._checkpoints.save_turns.slot(turn_of or self._record.project_id, within_s)
        try:
            await self.autosaver.stop()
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

    async def _stage(self, connected: ConnectedSandbox) -> SharedCheckpoint:
        return self._checkpoints.shared(await connected.checkpoint(), self._record.sandbox_identity)

    async def _checkpoint_and_resume(self, connected: ConnectedSandbox) -> SharedCheckpoint:
        with ExitStack() as on_failure:
            async with self._controller.link_paused(connected):
                checkpoint = on_failure.enter_context(await self._stage(connected))
            return checkpoint.share()

    async def checkpoint(self) -> SharedCheckpoint:
        """Copy the running sandbox. The caller holds the sandbox's lock, and must release the checkpoint."""
        async with self._saving() as connected:
            return await self._checkpoint_and_resume(connected)

    async def _save_to_copy(self) -> SavedState | None:
        """Return the last save if a copy can start from that. Otherwise the sandbox is to be copied.

        The first request for a copy after a loss is refused, with the news of it.
        """
        saved = self._record.saved
        if not (saved and saved.memory and self._controller.current is None):
            saved = None
            await self._controller.acquire()
        if self._record.pending_notices.peek(COPIES_AUDIENCE):
            self._log.save()
            self._record.pending_notices.refuse_once(COPIES_AUDIENCE)
        return saved

    @asynccontextmanager
    async def state_for_fork(self) -> AsyncIterator[tuple[SharedCheckpoint | SavedState, CloneSpec]]:
        """Yield what a fork starts from. Forks that are asked for together share one checkpoint."""
        asked_at = time.monotonic()
        with ExitStack() as held:
            async with self._locked("checkpoint"):
                state: SharedCheckpoint | SavedState
                if saved := await self._save_to_copy():
                    state = saved
                    held.enter_context(self._checkpoints.pinned_until_stored(self._log, *saved.blobs))
                else:
                    state = held.enter_context(await self._checkpoint_for_fork(asked_at))
                spec = self._record.clone_spec()
                self._record.touch()
            yield state, spec

    async def _checkpoint_for_fork(self, asked_at: float) -> SharedCheckpoint:
        last = self._last_fork
        is_current = last and last.made_at > asked_at and last.acquisitions == self._controller.acquisitions
        if last and is_current and not last.checkpoint.is_discarded:
            return last.checkpoint.share()
        checkpoint = await self.checkpoint()
        self._last_fork = _ForkCheckpoint(checkpoint, time.monotonic(), self._controller.acquisitions)
        return checkpoint

    @asynccontextmanager
    async def state_for_snapshot(self) -> AsyncIterator[tuple[SavedState, CloneSpec]]:
        """Save the session as blobs. They stay pinned for the block, in which the caller records them."""
        self._require_storable()
        async with AsyncExitStack() as held:
            async with self._locked("checkpoint"):
                if saved := await self._save_to_copy():
                    held.enter_context(self._checkpoints.pinned_until_stored(self._log, *saved.blobs))
                else:
                    saved = await self._save_and_resume(held)
                spec = self._record.clone_spec()
                self._record.touch()
            yield saved, spec

    async def _save_and_resume(self, held: AsyncExitStack) -> SavedState:
        """Save the running sandbox, and make that the session's last save too. `held` keeps its blobs."""
        last_save = self._last_save
        changes, had_jobs = last_save.changes, self._jobs.has_work
        async with self._saving() as connected:
            writer = await held.enter_async_context(SaveWriter.begin(self._context, self._checkpoints))
            files = await writer.add_files(connected.supervisor)
            with await self._checkpoint_and_resume(connected) as checkpoint:
                saved = await writer.add_memory(files, checkpoint)
        if self._controller.current is connected:
            last_save.replace(saved)
            last_save.set_unsaved_since(None)
            if had_jobs or changes != last_save.changes:
                last_save.note_code_runs()
            await last_save.make_durable()
        return saved

    def _require_storable(self) -> None:
        if self._record.is_ephemeral:
            raise Conflict(
                "ephemeral_session", "An ephemeral session is never written to disk. It can be forked."
            )

    async def hibernate_on_request(self) -> None:
        """Hibernate for a client. It goes on if the client leaves."""
        self._context.require_usable()
        await asyncio.shield(self._context.background.spawn(self._hibernate("request")))
        await self._log.commit()

    @property
    def may_hibernate_unasked(self) -> bool:
        """Whether the session can be stored at all, and has not just failed to be."""
        return not self._record.is_ephemeral and time.monotonic() >= self._retry_at

    async def hibernate_if_unused(self, reason: HibernationReason, turn_of: str | None = None) -> None:
        """Hibernate, unless the session is used before its turn comes. A failure is only logged."""
        try:
            await self._hibernate(reason, self._record.last_activity, turn_of)
        except Exception as error:
            is_busy = isinstance(error, RequestError) and error.code == "session_busy"
            if self._record.state == "running" and not is_busy:
                self._retry_at = time.monotonic() + PAUSE_AFTER_FAILURE_S
                logger.warning("a session stays awake", extra={"session": self._record.id, "why": str(error)})
            if not isinstance(error, RequestError):
                raise

    async def save_for_shutdown(self) -> None:
        """Hibernate, with any running jobs. If that would cost the variables, only back up the files."""
        if self._saves_memory or self._controller.current is None:
            await self._hibernate("shutdown")
            return
        async with self._locked("exclusive", after_cells=False):
            if self._controller.current:
                async with (
                    self._saving(within_s=None) as connected,
                    SaveWriter.begin(self._context, self._checkpoints) as writer,
                ):
                    files = await writer.add_files(connected.supervisor)
                    self._last_save.replace(files.changed(is_backup=True))
                    await self._last_save.make_durable()

    async def _hibernate(
        self, reason: HibernationReason, unless_used_after: datetime | None = None, turn_of: str | None = None
    ) -> None:
        self._require_storable()
        async with self._locked("exclusive", after_cells=reason != "shutdown"):
            # One may be under way for a client that has left.
            await self._controller.wait_for_startup()
            was_used = unless_used_after not in (None, self._record.last_activity)
            if self._state.is_in(State.HIBERNATED) or was_used:
                return
            self._log.require_writable()
            if self._state.is_in(State.LOST):
                self._controller.enter_hibernation()
            else:
                # A shutdown saves every session, however long their queue.
                async with self._saving(
                    turn_of, None if reason == "shutdown" else LONGEST_WAIT_S
                ) as connected:
                    await self._save_and_hibernate(connected)
            self._log.append_change("hibernated", reason=reason, saves_memory=self._saves_memory)
            logger.info("session hibernated", extra={"session": self._record.id, "reason": reason})

    async def _save_and_hibernate(self, connected: ConnectedSandbox) -> None:
        async with SaveWriter.begin(self._context, self._checkpoints) as writer:
            saved = await writer.add_files(connected.supervisor)
            if not self._saves_memory:
                await self._controller.hibernate(saved)
                return
            async with self._controller.link_paused(connected):
                with await self._stage(connected) as checkpoint:
                    # Whatever it did from now on would be lost, and would take CPU from the save.
                    connected.sandbox.freeze()
                    saved = await writer.add_memory(saved, checkpoint)
                await self._controller.hibernate(saved)
