"""Cells that may leave no trace: a dry run, on a copy; and one that is rolled back if it fails."""

from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager, ExitStack, nullcontext
from typing import Any

from interpreter.errors import RequestError
from interpreter.sandbox.contract import CannotRestore
from interpreter.sandbox.journal import Entry
from interpreter.sandbox.supervisor import Supervisor
from interpreter.sessions import notes
from interpreter.sessions.attachment import FAULTS, Attachment, Copy, reason
from interpreter.sessions.dispatch import Dispatcher, apply_to_dry_run
from interpreter.sessions.facilities import Facilities
from interpreter.sessions.gate import Gate
from interpreter.sessions.jobs.books import Undo
from interpreter.sessions.jobs.executions import Execution
from interpreter.sessions.jobs.job import Job, Scope
from interpreter.sessions.keeper import SandboxKeeper, follow_journal, start_faults
from interpreter.sessions.oversight.masking import Masker
from interpreter.sessions.oversight.outlet import Outlet
from interpreter.sessions.record import HeldOutput
from interpreter.sessions.saving.revival import Arrival, Heritage, revive
from interpreter.sessions.saving.saver import Saver

Abandon = Callable[[Supervisor, str], None]
Deliver = Callable[[Job[Any], Supervisor, Abandon], Awaitable[None]]


class Trials:
    def __init__(
        self,
        scope: Scope,
        facilities: Facilities,
        keeper: SandboxKeeper,
        saver: Saver,
        gate: Gate,
        dispatcher: Dispatcher,
        outlet: Outlet,
    ) -> None:
        self._outlet = outlet
        self._record, self._log, self._facilities = scope.record, scope.log, facilities
        self._keeper, self._saver, self._gate, self._dispatcher = keeper, saver, gate, dispatcher

    async def _restore(self, copy: Copy) -> Attachment:
        return (await revive(self._facilities, self._record, Heritage(copy))).attachment

    async def dry_run(
        self, cell: Job[Any], deliver: Deliver, turn: AbstractAsyncContextManager[object] | None = None
    ) -> None:
        """The copy's link serves this one job, and its proxy refuses all. `turn` is held while it is made."""
        if cell.model.started_at:
            cell.lose_sandbox(notes.DRY_RUN_LOST)
            return
        async with (
            turn or nullcontext(),
            self._gate.enter("copy", within_s=cell.model.timeout_s, unless=cell.has_ended),
        ):
            if cell.has_ended.is_set():
                return
            copy = await self._saver.copy()
        with ExitStack() as cleanup:
            with copy, start_faults(self._record.id):
                room = await self._facilities.admission.admit(
                    self._record.limits.memory_mb, copy.memory_bytes
                )
                cleanup.callback(room.leave)
                attachment = await self._restore(copy)
                cleanup.callback(self._facilities.launcher.dismiss, attachment)
                attachment.sandbox.end_with_server(True)
                attachment.supervisor.open_journal(attachment.journal_end)
            room.meter = attachment.sandbox.memory_bytes
            await self._run_on_copy(cell, attachment.supervisor, deliver)

    async def _run_on_copy(self, job: Job[Any], supervisor: Supervisor, deliver: Deliver) -> None:
        held: list[HeldOutput] = []
        masker = Masker(held, self._outlet.project.policy.mask)

        def abandon(_: Supervisor, why: str) -> None:
            if not job.has_ended.is_set():
                job.lose_sandbox(notes.sandbox_lost(why))

        def apply(entry: Entry) -> None:
            for masked in masker.apply(entry):
                apply_to_dry_run(job, masked)

        async def read() -> None:
            abandon(supervisor, await follow_journal(supervisor, job.scope.log, apply))

        with ExitStack() as cleanup:
            for work in (read(), self._outlet.for_trial(job).serve(supervisor)):
                cleanup.callback(self._facilities.background.spawn(work).cancel)
            await deliver(job, supervisor, abandon)

    async def guard(self, cell: Execution, deliver: Deliver) -> None:
        """A new server carries on with the same checkpoint, which is staged outside this process."""
        async with self._gate.enter("sole", within_s=cell.model.timeout_s, unless=cell.has_ended):
            with ExitStack() as held:
                copy = await self._copy_before(cell)
                if copy:
                    held.enter_context(copy)
                    held.enter_context(self._facilities.vault.pinned(copy.imprint.template))
                if not cell.has_stopped.is_set():
                    await deliver(cell, (await self._keeper.attachment()).supervisor, self._keeper.abandon)
                if not cell.has_ended.is_set():
                    await self._roll_back(cell, copy)
                    await self._log.commit(patiently=True)

    async def _copy_before(self, cell: Execution) -> Copy | None:
        if cell.model.started_at and (undo := cell.books.undo):
            checkpoint = self._facilities.backend.staged(undo.checkpoint)
            return Copy(checkpoint, undo.imprint, self._facilities.background) if checkpoint else None
        copy = await self._saver.copy()
        untold = {audience: losses.copy() for audience, losses in self._record.untold.items()}
        cell.books.undo = Undo(checkpoint=copy.checkpoint.id, imprint=copy.imprint, untold=untold)
        return copy

    async def _roll_back(self, cell: Execution, copy: Copy | None) -> None:
        assert cell.books.undo is not None
        try:
            if copy is None:
                raise CannotRestore("the copy from before the cell went with the host's restart")
            with self._facilities.launcher.on_trial(await self._restore(copy)) as attachment:
                self._record.require_open()
            await self._keeper.replace(Arrival(attachment))
        except (*FAULTS, RequestError) as error:
            if not cell.has_ended.is_set():
                self._dispatcher.fail_rollback(
                    cell, reason(error), has_sandbox=self._keeper.current is not None
                )
        else:
            if not cell.has_ended.is_set():
                self._dispatcher.complete_rollback(cell)
