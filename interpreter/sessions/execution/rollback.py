"""Runs a cell after a checkpoint, and goes back to that checkpoint if the cell fails."""

import logging
from contextlib import ExitStack

from interpreter.errors import RequestError
from interpreter.sandbox.contract import CannotRestore
from interpreter.sessions.control.journal_dispatcher import JournalDispatcher
from interpreter.sessions.control.sandbox_controller import SandboxController
from interpreter.sessions.copier import Copier
from interpreter.sessions.execution.delivery import run_in_session
from interpreter.sessions.jobs.executions import Execution
from interpreter.sessions.jobs.metadata import RollbackPoint
from interpreter.sessions.provisioning.checkpoint_store import CheckpointStore
from interpreter.sessions.provisioning.connected_sandbox import SANDBOX_FAULTS, describe_fault
from interpreter.sessions.provisioning.restore import RestoreSource
from interpreter.sessions.provisioning.sandbox_factory import SandboxFactory
from interpreter.sessions.provisioning.shared_checkpoint import SharedCheckpoint
from interpreter.sessions.state import losses

logger = logging.getLogger(__name__)


class RollbackRunner:
    """Runs the cells that have `rollback_on_error`, each with the sandbox to itself."""

    def __init__(
        self,
        controller: SandboxController,
        copier: Copier,
        factory: SandboxFactory,
        checkpoints: CheckpointStore,
        dispatcher: JournalDispatcher,
    ) -> None:
        self._controller, self._copier, self._factory = controller, copier, factory
        self._checkpoints, self._dispatcher = checkpoints, dispatcher

    async def run(self, cell: Execution) -> None:
        """Checkpoint, run, and roll back on failure. A new server can resume this at any step."""
        async with self._controller.lock.hold(
            "exclusive", within_s=cell.model.timeout_s, unless=cell.has_ended
        ):
            with ExitStack() as held:
                if checkpoint := await self._checkpoint_before(cell):
                    held.enter_context(checkpoint)
                    held.enter_context(self._checkpoints.pinned(*checkpoint.blobs))
                if not cell.has_stopped.is_set():
                    connected = await self._controller.acquire_for_code()
                    await run_in_session(cell, connected.supervisor, self._controller)
                if not cell.has_ended.is_set():
                    await self._roll_back(cell, checkpoint)
                    await cell.context.log.commit(retry_forever=True)

    async def _checkpoint_before(self, cell: Execution) -> SharedCheckpoint | None:
        """Take the checkpoint, or find the one that an earlier server staged. A reboot loses that one."""
        if cell.model.started_at and (point := cell.metadata.rollback_point):
            return self._checkpoints.find_staged(point.checkpoint, point.identity)
        staged = await self._copier.checkpoint()
        if not cell.context.record.is_ephemeral:
            staged.checkpoint.keep_for_next_server()
        notices = cell.context.record.pending_notices.copy_of()
        cell.metadata.rollback_point = RollbackPoint(
            checkpoint=staged.checkpoint.id, identity=staged.identity, pending_notices=notices
        )
        return staged

    async def _roll_back(self, cell: Execution, checkpoint: SharedCheckpoint | None) -> None:
        why_not = await self._restore(cell, checkpoint)
        # The session may have closed meanwhile.
        if cell.has_ended.is_set():
            return
        if why_not is None:
            self._dispatcher.report_rollback(cell)
        elif self._controller.current is None:
            why = "it died during a cell that could not be rolled back"
            self._dispatcher.announce_sandbox_loss(losses.sandbox_lost(cell.context.record, why))
        cell.end_rollback(why_not)

    async def _restore(self, cell: Execution, checkpoint: SharedCheckpoint | None) -> str | None:
        """Replace the sandbox with one from the checkpoint. If that fails, return why."""
        try:
            if checkpoint is None:
                raise CannotRestore("the copy from before the cell went with the host's restart")
            restored = await self._factory.create(cell.context.record, RestoreSource(checkpoint))
            await self._controller.replace(restored)
            for note in restored.notes:
                cell.note(note)
        except (*SANDBOX_FAULTS, RequestError) as error:
            return describe_fault(error)
        except Exception:
            logger.exception("a rollback failed unexpectedly", extra={"job": cell.id})
            return "the server met an unexpected fault"
        return None
