"""Runs a job on a throwaway copy of the session's sandbox."""

from contextlib import AbstractAsyncContextManager, ExitStack, nullcontext
from typing import Any

from interpreter.sessions import notes
from interpreter.sessions.control.journal_dispatcher import JournalDispatcher
from interpreter.sessions.control.sandbox_lock import SandboxLock
from interpreter.sessions.copier import Copier
from interpreter.sessions.enforcement.session_egress import SessionEgress
from interpreter.sessions.execution.delivery import deliver
from interpreter.sessions.jobs.job import Job
from interpreter.sessions.provisioning.connected_sandbox import ConnectedSandbox
from interpreter.sessions.provisioning.sandbox_factory import SandboxFactory
from interpreter.sessions.state.record import SessionRecord
from interpreter.sessions.usage.meter import UsageMeter


class DryRunner:
    """Checkpoints the sandbox, restores a copy with no network, runs the job there, and destroys the copy."""

    def __init__(
        self,
        record: SessionRecord,
        lock: SandboxLock,
        copier: Copier,
        factory: SandboxFactory,
        dispatcher: JournalDispatcher,
        egress: SessionEgress,
        meter: UsageMeter,
    ) -> None:
        self._record, self._lock, self._copier, self._factory = record, lock, copier, factory
        self._dispatcher, self._egress, self._meter = dispatcher, egress, meter

    async def run(self, job: Job[Any], turn: AbstractAsyncContextManager[object] | None = None) -> None:
        """Run a job on a copy. `turn` is held while the checkpoint is taken, and no longer."""
        if job.model.started_at:
            # Its copy ended with the server that had started it.
            job.lose_sandbox(notes.DRY_RUN_LOST)
            return
        async with (
            turn or nullcontext(),
            self._lock.hold("checkpoint", within_s=job.model.timeout_s, unless=job.has_ended),
        ):
            if job.has_ended.is_set():
                return
            job.metadata.copied_revision = self._record.revision
            checkpoint = await self._copier.checkpoint()
        async with self._factory.throwaway_copy(job.context.record, checkpoint) as copy:
            self._meter.track(self._record, copy)
            dispatcher = self._dispatcher.for_dry_run(job)
            if dispatcher.tracer.is_missing(copy):
                await dispatcher.tracer.start(copy)
            await self._run_on(copy, job, dispatcher)
            if dispatcher.tracer.is_on(copy):
                copy.sandbox.freeze()
                await dispatcher.tracer.read(copy, settle=True)

    async def _run_on(self, copy: ConnectedSandbox, job: Job[Any], dispatcher: JournalDispatcher) -> None:
        def lose_copy(why: str) -> None:
            if not job.has_ended.is_set():
                job.lose_sandbox(notes.sandbox_lost(why))

        async def read_journal() -> None:
            lose_copy(await dispatcher.follow(copy, job.context.log))

        with ExitStack() as readers:
            for reader in (read_journal(), self._egress.for_dry_run(job).serve(copy.supervisor)):
                readers.callback(job.context.background.spawn(reader).cancel)
            lose_copy(await deliver(job, copy.supervisor) or "it died")
