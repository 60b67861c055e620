"""Gives each job a task that sees it through: the wait for an approver, the run, and its stored end."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from opentelemetry import trace

from interpreter.common.tasks import first_of
from interpreter.observability import telemetry
from interpreter.sessions import notes
from interpreter.sessions.closing import SessionCloser
from interpreter.sessions.enforcement.approvals import Approvals
from interpreter.sessions.execution.previews import Previews
from interpreter.sessions.execution.runner import JobRunner, ending_on_fault
from interpreter.sessions.jobs.active import ActiveJobs
from interpreter.sessions.jobs.executions import Execution
from interpreter.sessions.jobs.job import Job
from interpreter.sessions.state.context import SessionContext


class JobScheduler:
    """Adds a session's jobs to its active ones, runs them, and removes them when their end is stored."""

    def __init__(
        self,
        context: SessionContext,
        jobs: ActiveJobs,
        runner: JobRunner,
        approvals: Approvals,
        previews: Previews,
        closer: SessionCloser,
    ) -> None:
        self._context, self._jobs, self._runner = context, jobs, runner
        self._approvals, self._previews, self._closer = approvals, previews, closer
        self._tasks: set[asyncio.Task[None]] = set()
        self._is_kept_open = False

    @property
    def has_work(self) -> bool:
        """Whether any job is queued or running. One that is held for an approver or parked does not count."""
        return any(job.needs_sandbox for job in self._jobs)

    def add(self, job: Job[Any]) -> None:
        """Take a new job, if there is room for it. The caller must then `start` it, without awaiting."""
        self._jobs.require_room_for(job)
        self._jobs.add(job)

    def reload(self, job: Job[Any]) -> None:
        """Take a job that an earlier server left unfinished. It starts with `resume`."""
        self._jobs.add(job)
        if job.is_held:
            self._approvals.reopen(job)
        if isinstance(job, Execution) and job.relay and job.client is not None:
            # Its notebook will reconnect, and come for the rest.
            job.relay.clients.mailbox(job.client)

    def resume(self) -> None:
        """Start the reloaded jobs. Those that had been running get the sandbox's lock back first."""
        for job in sorted(self._jobs, key=lambda job: job.model.started_at is None):
            self.start(job)
        if self._context.record.is_one_shot and not self._jobs:
            self._closer.close("finished")

    @contextmanager
    def kept_open(self) -> Iterator[None]:
        """Let a one-shot session take more jobs during the block. Another server or node would close it."""
        self._is_kept_open = True
        try:
            yield
        finally:
            self._is_kept_open = False
            if not (self._jobs.unfinished() or self._context.log.move):
                self._closer.close("finished")

    def start(self, job: Job[Any]) -> None:
        """Start a job's task. Cells overtake one that is held, unless they come from the same notebook."""
        ahead = None
        with ending_on_fault(job):
            ahead = self._deferred_cell_ahead(job)
            job.is_deferred = job.is_held or ahead is not None
            if job.is_held:
                self._previews.start(job)
        task = self._context.background.spawn(self._see_through(job, ahead))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    def _deferred_cell_ahead(self, job: Job[Any]) -> Execution | None:
        """Return the latest earlier cell from the same notebook that is deferred."""
        if not isinstance(job, Execution) or job.client is None or job.model.started_at:
            return None
        cells = reversed(self._jobs.sent_by(job.client, job.model.kernel_id))
        return next((c for c in cells if c.is_deferred and c.metadata.number < job.metadata.number), None)

    async def _see_through(self, job: Job[Any], ahead: Execution | None) -> None:
        with ending_on_fault(job):
            await self._wait_while_deferred(job, ahead)
            await self._runner.run(job)
        if self._context.record.is_one_shot and not self._is_kept_open:
            self._closer.close("finished")
        await self._context.log.commit(retry_forever=True)
        self._jobs.remove(job)
        _report(job, self._context.record.project_id)

    async def _wait_while_deferred(self, job: Job[Any], ahead: Execution | None) -> None:
        try:
            if (approval := job.model.approval) and (pending := self._approvals.find(approval.id)):
                await self._approvals.wait(pending)
            self._previews.cancel(job)
            if ahead:
                await first_of(ahead.has_ended, job.has_ended)
        finally:
            job.is_deferred = False

    def _cells_with_checkpoints(self) -> list[Execution]:
        cells = (cell for cell in self._jobs.unfinished_cells() if not cell.is_deferred)
        return [cell for cell in cells if cell.model.dry_run or cell.model.rollback_on_error]

    def unsavable(self) -> list[Job[Any]]:
        """List the jobs that could not go on from a save: with no memory in it, all that are not held."""
        if self._context.capabilities.saves_memory:
            return [*self._cells_with_checkpoints()]
        return [job for job in self._jobs.unfinished() if not job.is_deferred]

    def cancel_unsavable(self, note: str = notes.CANCELLED_BY_SHUTDOWN) -> None:
        """Cancel dry runs and cells that may be rolled back, which cannot be saved in mid-run."""
        for cell in reversed(self._cells_with_checkpoints()):
            cell.note(note)
            cell.stop("cancel")

    async def suspend(self) -> None:
        """Wait for those cells to end, then stop following the other jobs. The next server resumes them."""
        for cell in self._cells_with_checkpoints():
            await first_of(cell.has_ended, within_s=self._context.settings.start_timeout_s)
        await self.stop_following()

    async def stop_following(self) -> None:
        await self._previews.suspend()
        if tasks := list(self._tasks):
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)


def _report(job: Job[Any], project_id: str) -> None:
    """Count a job that has ended in the metrics, and end its span."""
    model = job.model
    telemetry.JOBS.labels(project_id, job.kind, model.status).inc()
    if model.started_at:
        telemetry.JOB_TIME.labels(project_id, job.kind).observe(model.usage.wall_ms / 1000)
    facts = {"project_id": project_id, "session_id": model.session_id, "execution_id": job.id}
    job.span.set_attributes({f"cellblock.{k}": v for k, v in {**facts, "status": model.status}.items()})
    if model.status != "ok":
        job.span.set_status(trace.StatusCode.ERROR)
    job.span.end()
