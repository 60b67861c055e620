"""Copies a session's sandbox, which goes on running: as a checkpoint, for a fork, or for a snapshot."""

import time
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager
from typing import NamedTuple

from interpreter.sessions.control.autosave import Autosaver
from interpreter.sessions.control.sandbox_controller import SandboxController
from interpreter.sessions.control.save_access import SaveAccess
from interpreter.sessions.jobs.active import ActiveJobs
from interpreter.sessions.provisioning.checkpoint_store import CheckpointStore
from interpreter.sessions.provisioning.connected_sandbox import (
    ConnectedSandbox,
)
from interpreter.sessions.provisioning.save_writer import SaveWriter
from interpreter.sessions.provisioning.shared_checkpoint import SharedCheckpoint
from interpreter.sessions.state.context import SessionContext
from interpreter.sessions.state.notices import COPIES_AUDIENCE
from interpreter.sessions.state.saved import CloneSpec, SavedState


class _ForkCheckpoint(NamedTuple):
    checkpoint: SharedCheckpoint
    made_at: float
    acquisitions: int


class Copier:
    """Makes the copies of one session."""

    def __init__(
        self,
        context: SessionContext,
        controller: SandboxController,
        access: SaveAccess,
        jobs: ActiveJobs,
        checkpoints: CheckpointStore,
        autosaver: Autosaver,
    ) -> None:
        self._context, self._record, self._log = context, context.record, context.log
        self._controller, self._access = controller, access
        self._jobs, self._checkpoints, self._autosaver = jobs, checkpoints, autosaver
        self._last_fork: _ForkCheckpoint | None = None

    async def _checkpoint_and_resume(self, connected: ConnectedSandbox) -> SharedCheckpoint:
        with ExitStack() as on_failure:
            async with self._controller.link_paused(connected):
                checkpoint = on_failure.enter_context(await self._access.stage(connected))
            return checkpoint.share()

    async def checkpoint(self) -> SharedCheckpoint:
        """Copy the running sandbox. The caller holds the sandbox's lock, and must release the checkpoint."""
        await self._autosaver.finish_if_overdue()
        async with self._access.saving() as connected:
            return await self._checkpoint_and_resume(connected)

    async def _save_to_copy(self) -> SavedState | None:
        """Return the last save if a copy can start from that. Otherwise the sandbox is to be copied.

        The first request for a copy after a loss is refused, with the news of it.
        """
        if self._controller.current is None and not self._controller.last_save.has_memory:
            # Restoring it may bring a loss to light.
            await self._controller.acquire()
        if self._record.pending_notices.peek(COPIES_AUDIENCE):
            self._log.save()
            self._record.pending_notices.refuse_once(COPIES_AUDIENCE)
        return None if self._controller.current else self._record.saved

    @asynccontextmanager
    async def state_for_fork(self) -> AsyncIterator[tuple[SharedCheckpoint | SavedState, CloneSpec]]:
        """Yield what a fork starts from. Forks that are asked for together share one checkpoint."""
        asked_at = time.monotonic()
        with ExitStack() as held:
            async with self._access.locked("checkpoint"):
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
        self._access.require_storable()
        async with AsyncExitStack() as held:
            async with self._access.locked("checkpoint"):
                if saved := await self._save_to_copy():
                    held.enter_context(self._checkpoints.pinned_until_stored(self._log, *saved.blobs))
                else:
                    saved = await self._save_and_resume(held)
                spec = self._record.clone_spec()
                self._record.touch()
            yield saved, spec

    async def _save_and_resume(self, held: AsyncExitStack) -> SavedState:
        """Save the running sandbox, and make that the session's last save too. `held` keeps its blobs."""
        last_save = self._controller.last_save
        changes, had_jobs = last_save.changes, self._jobs.has_work
        async with self._access.saving() as connected:
            writer = await held.enter_async_context(SaveWriter.begin(self._context, self._checkpoints))
            files = await writer.add_files(connected)
            with await self._checkpoint_and_resume(connected) as checkpoint:
                saved = await writer.add_memory(files, checkpoint)
        if self._controller.current is connected:
            last_save.replace(saved)
            last_save.set_unsaved_since(None)
            if had_jobs or changes != last_save.changes:
                last_save.note_code_runs()
            await last_save.make_durable()
        return saved
