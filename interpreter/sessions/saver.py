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
from interpreter.sessions.control.sandbox_controller import SandboxController
from interpreter.sessions.control.sandbox_lock import LockMode, LockTimeout
from interpreter.sessions.jobs.active import ActiveJobs
from interpreter.sessions.provisioning.checkpoint_store import CheckpointStore, new_blob_name
from interpreter.sessions.provisioning.connected_sandbox import (
    SANDBOX_FAULTS,
    ConnectedSandbox,
    describe_fault,
)
from interpreter.sessions.provisioning.shared_checkpoint import SharedCheckpoint
from interpreter.sessions.state.context import SessionContext
from interpreter.sessions.state.machine import State
from interpreter.sessions.state.saved import CloneSpec, SavedState

logger = logging.getLogger(__name__)
HibernationReason = Literal["request", "idle", "memory_pressure", "shutdown"]
_PAUSE_AFTER_FAILURE_S = 60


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
    ) -> None:
        self._context, self._record, self._state, self._log = (
            context,
            context.record,
            context.state,
            context.log,
        )
        self._controller, self._jobs, self._checkpoints = controller, jobs, checkpoints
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
    async def _saving(self) -> AsyncIterator[ConnectedSandbox]:
        """Yield the sandbox to be saved, and turn its faults into an error for the client."""
        try:
            async with self._controller.saving() as connected:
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

    @asynccontextmanager
    async def state_for_fork(self) -> AsyncIterator[tuple[SharedCheckpoint | SavedState, CloneSpec]]:
        """Yield what a fork starts from. Forks that are asked for together share one checkpoint."""
        asked_at = time.monotonic()
        with ExitStack() as held:
            async with self._locked("checkpoint"):
                state: SharedCheckpoint | SavedState
                if saved := self._record.saved:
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
        memory, files = new_blob_name("memory"), new_blob_name("files")
        with ExitStack() as held:
            async with self._locked("checkpoint"):
                saved = self._record.saved
                blobs = saved.blobs if saved else (memory, files, self._record.template)
                held.enter_context(self._checkpoints.pinned_until_stored(self._log, *blobs))
                if saved is None:
                    async with self._saving() as connected:
                        saved = await self._store_files(connected, files)
                        with await self._checkpoint_and_resume(connected) as checkpoint:
                            saved = await self._add_memory(saved, checkpoint, memory)
                spec = self._record.clone_spec()
                self._record.touch()
            yield saved, spec

    def _require_storable(self) -> None:
        if self._record.is_ephemeral:
            raise Conflict(
                "ephemeral_session", "An ephemeral session is never written to disk. It can be forked."
            )

    async def _store_files(self, connected: ConnectedSandbox, name: str) -> SavedState:
        size, left_out = await self._checkpoints.store_files(
            name, connected.supervisor, self._record.limits.disk_mb
        )
        return SavedState(files=name, files_left_out=left_out, stored_bytes=size)

    async def _add_memory(self, files: SavedState, staged: SharedCheckpoint, name: str) -> SavedState:
        size, template = await self._checkpoints.store_memory(
            name, staged.checkpoint, staged.identity.template
        )
        return files.model_copy(
            update={
                "memory": name,
                "origin": staged.checkpoint.origin,
                "identity": staged.identity.model_copy(update={"template": template}),
                "memory_bytes": staged.memory_bytes,
                "stored_bytes": files.stored_bytes + size,
            }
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

    async def hibernate_if_unused(self, reason: HibernationReason) -> None:
        """Hibernate, unless the session is used before its turn comes. A failure is only logged."""
        try:
            await self._hibernate(reason, unless_used_after=self._record.last_activity)
        except Exception as error:
            is_busy = isinstance(error, RequestError) and error.code == "session_busy"
            if self._record.state == "running" and not is_busy:
                self._retry_at = time.monotonic() + _PAUSE_AFTER_FAILURE_S
                logger.warning("a session stays awake", extra={"session": self._record.id, "why": str(error)})
            if not isinstance(error, RequestError):
                raise

    async def save_for_shutdown(self) -> None:
        """Hibernate, with any running jobs. If that would cost the variables, only back up the files."""
        if self._saves_memory or self._controller.current is None:
            await self._hibernate("shutdown")
            return
        name = new_blob_name("files")
        async with self._locked("exclusive", after_cells=False):
            if self._controller.current:
                with self._checkpoints.pinned_until_stored(self._log, name):
                    async with self._saving() as connected:
                        await self._controller.record_backup(await self._store_files(connected, name))

    async def _hibernate(self, reason: HibernationReason, unless_used_after: datetime | None = None) -> None:
        self._require_storable()
        async with self._locked("exclusive", after_cells=reason != "shutdown"):
            # One may be under way for a client that has left.
            await self._controller.wait_for_startup()
            was_used = unless_used_after not in (None, self._record.last_activity)
            if self._state.is_in(State.HIBERNATED) or was_used:
                return
            self._log.require_writable()
            if self._state.is_in(State.LOST):
                await self._controller.hibernate(None)
            else:
                await self._save_and_hibernate()
            self._log.append_change("hibernated", reason=reason, saves_memory=self._saves_memory)
            logger.info("session hibernated", extra={"session": self._record.id, "reason": reason})

    async def _save_and_hibernate(self) -> None:
        memory, files = new_blob_name("memory"), new_blob_name("files")
        with self._checkpoints.pinned_until_stored(self._log, memory, files, self._record.template):
            async with self._saving() as connected:
                saved = await self._store_files(connected, files)
                if not self._saves_memory:
                    await self._controller.hibernate(saved)
                    return
                async with self._controller.link_paused(connected):
                    with await self._stage(connected) as checkpoint:
                        # Whatever it did from now on would be lost, and would take CPU from the save.
                        connected.sandbox.freeze()
                        saved = await self._add_memory(saved, checkpoint, memory)
                    await self._controller.hibernate(saved)
