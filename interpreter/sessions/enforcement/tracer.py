"""Keeps a session's sandbox traced while its project's policy asks for that, and reads the trace."""

import asyncio
import logging
from contextlib import suppress
from typing import Any

from interpreter.common.clock import now
from interpreter.errors import Conflict, RequestError, Unavailable
from interpreter.models.policy import Policy
from interpreter.policy.projects import Projects
from interpreter.sandbox.contract import SandboxError
from interpreter.sandbox.trace import Tracing
from interpreter.sessions.enforcement.resource_samples import ResourceSamples
from interpreter.sessions.enforcement.trace_attribution import Attribution
from interpreter.sessions.enforcement.trace_audit import TraceAudit
from interpreter.sessions.jobs.active import ActiveJobs, DryRunJobs
from interpreter.sessions.jobs.job import Job
from interpreter.sessions.provisioning.connected_sandbox import ConnectedSandbox
from interpreter.sessions.state.context import SessionContext

logger = logging.getLogger(__name__)


def cannot_trace(backend: str) -> Conflict:
    message = (
        f"The policy's trace, and its alert process_burst, need gVisor's own trace, which the {backend} "
        "backend cannot reach. Do without, or use a server on the runsc backend."
    )
    return Conflict("unsupported_by_backend", message)


class Tracer:
    """The trace of a session's sandboxes, or of one dry run's copy."""

    def __init__(self, context: SessionContext, jobs: ActiveJobs, projects: Projects) -> None:
        self._context, self._log, self._jobs, self._projects = context, context.log, jobs, projects
        self._audit, self.samples = TraceAudit(context), ResourceSamples(context.log)
        self._is_dry_run = isinstance(jobs, DryRunJobs)
        self._attribution, self._sandbox_id = Attribution(), ""
        self._cursor = None if self._is_dry_run else context.record.trace_cursor
        self._is_stored = True
        self._turn = asyncio.Lock()

    def for_dry_run(self, job: Job[Any]) -> "Tracer":
        tracer = Tracer(job.context, DryRunJobs(job), self._projects)
        # Or dry runs would be a way round the session's rate.
        if job.context is self._context:
            tracer._audit = self._audit
        return tracer

    @property
    def policy(self) -> Policy:
        # The project may be deleted before its last session's sandbox is gone.
        project = self._projects.by_id.get(self._context.record.project_id)
        return project.policy if project else Policy()

    @staticmethod
    def is_on(connected: ConnectedSandbox) -> bool:
        return bool((tracing := connected.sandbox.tracing) and tracing.is_on)

    def is_missing(self, connected: ConnectedSandbox) -> bool:
        tracing = connected.sandbox.tracing
        return self.policy.needs_trace and not (tracing and tracing.is_on and not tracing.has_broken_off)

    async def start(self, connected: ConnectedSandbox) -> None:
        """Start the trace if it is missing, or raise: no code may run without it."""
        if (tracing := connected.sandbox.tracing) is None:
            raise cannot_trace(self._context.settings.backend)
        if tracing.is_on:
            # This puts the interruption on record.
            await self.read(connected)
        async with self._turn:
            if not self.is_missing(connected):
                return
            try:
                await tracing.start()
            except SandboxError as error:
                message = (
                    f"The project's policy needs a trace, which could not be started: {error}. Try again."
                )
                raise Unavailable("trace_unavailable", message, retry_after_s=5) from None
        if self.policy.trace:
            self._log.audit("trace_started")

    async def stop(self, connected: ConnectedSandbox) -> None:
        async with self._turn:
            if (tracing := connected.sandbox.tracing) and not self.policy.needs_trace:
                await tracing.stop()

    def note_jobs(self, connected: ConnectedSandbox) -> None:
        """Note the jobs that run now, or ran a moment ago, for the events that are still to be read."""
        if connected.sandbox.id != self._sandbox_id:
            self._attribution, self._sandbox_id = Attribution(), connected.sandbox.id
        self._attribution.note(job for job in self._jobs if job.is_dry_run == self._is_dry_run)

    async def read(
        self, connected: ConnectedSandbox, *, settle: bool = False, ended_job: str | None = None
    ) -> None:
        """Record what the sandbox has done so far. With `settle`, keep nothing back for a later record."""
        self.note_jobs(connected)
        attribution = self._attribution
        async with self._turn:
            if (tracing := connected.sandbox.tracing) and tracing.is_on:
                # While the log cannot be written, the collector keeps what it can, and counts the rest.
                with suppress(RequestError):
                    await self._read(connected, tracing, attribution, settle)
            running = [job.id for job in self._jobs.running()]
            self._audit.record_dropped(
                at_once=settle, execution_id=ended_job or next(reversed(running), None)
            )
        if settle:
            self.samples.record()
        if ended_job:
            attribution.note_end(ended_job, now().timestamp())

    async def _read(
        self, connected: ConnectedSandbox, tracing: Tracing, attribution: Attribution, settle: bool
    ) -> None:
        # Naming a batch's cursor lets the collector forget it.
        if not self._is_stored:
            await self._log.commit()
            self._is_stored = True
        try:
            batch = await tracing.read(self._cursor, settle=settle)
        except SandboxError as error:
            logger.warning("a trace was interrupted", extra={"session": self._context.record.id})
            self._log.audit("trace_interrupted", reason=str(error))
            await tracing.stop()
            return
        if batch.events or batch.dropped:
            if attribution is self._attribution:
                self.note_jobs(connected)
            self._cursor, self._is_stored = batch.cursor, False
            if not self._is_dry_run:
                self._context.record.trace_cursor = batch.cursor
            self._audit.record(
                batch, attribution, self.policy, **{"dry_run": True} if self._is_dry_run else {}
            )

    def retire(self, connected: ConnectedSandbox) -> None:
        """Destroy a sandbox in the background, once all that it did is on record."""
        if not self.is_on(connected):
            connected.destroy_in_background()
            return

        async def read_then_destroy() -> None:
            try:
                await self.read(connected, settle=True)
            finally:
                await connected.destroy()

        connected.sandbox.freeze()
        self.note_jobs(connected)
        self._context.background.spawn(read_then_destroy())
