"""Saves a session's changed files in the background, while it goes on running."""

import asyncio
import logging
import time

from interpreter.common.clock import now
from interpreter.errors import RequestError
from interpreter.sessions.control.sandbox_controller import SandboxController
from interpreter.sessions.jobs.active import ActiveJobs
from interpreter.sessions.provisioning.checkpoint_store import CheckpointStore
from interpreter.sessions.provisioning.connected_sandbox import (
    SANDBOX_FAULTS,
    ConnectedSandbox,
    describe_fault,
)
from interpreter.sessions.provisioning.save_writer import SaveWriter
from interpreter.sessions.provisioning.slots import LONGEST_WAIT_S
from interpreter.sessions.state.context import SessionContext
from interpreter.sessions.state.machine import State
from interpreter.sessions.state.saved import SavedState

logger = logging.getLogger(__name__)
PAUSE_AFTER_FAILURE_S = 60
_QUIET_CHECKS, _BETWEEN_CHECKS_S = 4, 0.25


class Autosaver:
    """Adds a layer to the last save. It takes no lock, and a checkpoint ends it unless it is overdue."""

    def __init__(
        self,
        context: SessionContext,
        controller: SandboxController,
        jobs: ActiveJobs,
        checkpoints: CheckpointStore,
    ) -> None:
        self._context, self._record = context, context.record
        self._controller, self._last_save = controller, controller.last_save
        self._jobs, self._checkpoints = jobs, checkpoints
        self._task: asyncio.Task[None] | None = None
        self._retry_at = 0.0
        self._is_awaited_by_checkpoint = False
        self._checked: ConnectedSandbox | None = None
        """The last sandbox that was looked at. A new one may have woken with background work."""

    @property
    def is_running(self) -> bool:
        return self._task is not None and not self._task.done()

    @property
    def _is_possible(self) -> bool:
        # A cell that may be rolled back must leave nothing in a save.
        return (
            self._context.state.is_in(State.RUNNING, State.FROZEN)
            and (self._is_awaited_by_checkpoint or not self._controller.lock.is_held_for_a_save)
            and not self._jobs.rollback_checkpoints()
        )

    def start_if_due(self) -> None:
        """Start a save if the sandbox has had unsaved changes for `autosave_after_s`."""
        record, connected = self._record, self._controller.current
        if connected is None or record.is_ephemeral or record.is_one_shot or self.is_running:
            return
        since = record.unsaved_since or (connected.created_at if connected is not self._checked else None)
        is_due = since and (now() - since).total_seconds() >= self._context.settings.autosave_after_s
        if is_due and self._is_possible and time.monotonic() >= self._retry_at:
            self._task = self._context.background.spawn(self._run(connected))

    async def finish_if_overdue(self) -> None:
        """Wait for a save of changes that are twice `autosave_after_s` old. Call it before a checkpoint.

        Checkpoints that follow each other with no pause would otherwise put every autosave off.
        """
        since = self._record.unsaved_since
        if since is None or (now() - since).total_seconds() < 2 * self._context.settings.autosave_after_s:
            return
        self._is_awaited_by_checkpoint = True
        try:
            self.start_if_due()
            if self._task:
                await asyncio.wait([self._task])
        finally:
            self._is_awaited_by_checkpoint = False

    async def stop(self) -> None:
        """End a save that is under way, for a checkpoint. It begins again when it can."""
        self._checked = None
        if self._task and self._task.cancel():
            await asyncio.wait([self._task])

    async def _run(self, connected: ConnectedSandbox) -> None:
        try:
            async with self._checkpoints.autosave_turns.slot(self._record.project_id, LONGEST_WAIT_S):
                if self._controller.current is connected and self._is_possible:
                    await self._save(connected)
        except Exception as error:
            # A sandbox that has gone is no reason to hold back the next one's saves.
            if self._controller.current is connected and not connected.supervisor.is_lost:
                self._retry_at = time.monotonic() + PAUSE_AFTER_FAILURE_S
                self._last_save.note_change()
                facts = {"session": self._record.id, "why": describe_fault(error)}
                logger.warning("a session could not be autosaved", extra=facts)
            if not isinstance(error, (*SANDBOX_FAULTS, RequestError)):
                raise

    async def _save(self, connected: ConnectedSandbox) -> None:
        record, last_save = self._record, self._last_save
        began_at, changes = now(), last_save.changes
        self._controller.thaw()
        # Asked first: work that ends during the save may have written after its file was read.
        is_quiet = await self._is_quiet(connected)
        if is_quiet and record.saved and record.unsaved_since is None:
            self._checked = connected
            return
        self._context.log.require_writable()
        async with SaveWriter.begin(self._context, self._checkpoints, is_autosave=True) as writer:
            files = await writer.add_files(connected)
            if self._controller.current is not connected or not self._is_possible:
                return
            last_save.replace(self._with_memory_if_current(files, is_quiet=is_quiet))
            last_save.set_unsaved_since(None if is_quiet and changes == last_save.changes else began_at)
            self._checked = connected
            await asyncio.shield(self._context.background.spawn(last_save.make_durable()))

    async def _is_quiet(self, connected: ConnectedSandbox) -> bool:
        """Whether none of the user's code is running in the sandbox, or about to."""
        if any(not (job.is_deferred or job.is_dry_run) for job in self._jobs.unfinished()):
            return False
        # A kernel that is only answering a question looks busy too, which must not cost the saved memory.
        for _ in range(_QUIET_CHECKS - 1 if self._last_save.has_memory else 0):
            if await connected.supervisor.is_idle():
                return True
            await asyncio.sleep(_BETWEEN_CHECKS_S)
        return await connected.supervisor.is_idle()

    def _with_memory_if_current(self, files: SavedState, *, is_quiet: bool) -> SavedState:
        """Carry the last save's memory over to newer files, unless it was code that changed them."""
        earlier = self._record.saved
        if earlier is None or earlier.memory is None:
            return files
        if files.layers == earlier.layers:
            return earlier
        is_increment = files.layers[:-1] == earlier.layers
        return files.changed(memory=earlier.memory) if is_quiet and is_increment else files
