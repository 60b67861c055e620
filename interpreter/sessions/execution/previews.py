"""Dry runs of held code, for approvers. Nothing of one enters the session's log, which runners can read."""

import asyncio
import uuid
from typing import Any, NamedTuple

from pydantic_core import to_json

from interpreter.common import limits
from interpreter.models import Preview
from interpreter.sessions import notes
from interpreter.sessions.execution.runner import JobRunner
from interpreter.sessions.jobs.commands import Command
from interpreter.sessions.jobs.executions import Execution
from interpreter.sessions.jobs.job import Job
from interpreter.sessions.results import text
from interpreter.sessions.state.context import SessionContext


class _RunningPreview(NamedTuple):
    job_copy: Job[Any]
    task: asyncio.Task[None]


class Previews:
    """Dry-runs a copy of each held job, one at a time, and keeps the result in the job's metadata."""

    def __init__(self, context: SessionContext, runner: JobRunner) -> None:
        self._context, self._runner = context, runner
        self._one_at_a_time = asyncio.Lock()
        self._running: dict[str, _RunningPreview] = {}

    def _copy_of(self, job: Job[Any]) -> Job[Any]:
        changes = {"approval": None, "timeout_s": min(job.model.timeout_s, limits.PREVIEW_TIMEOUT_S)}
        if isinstance(job, Execution):
            changes |= {"dry_run": True, "rollback_on_error": False, "allow_input": False}
        model, metadata = job.model.model_copy(update=changes, deep=True), job.metadata.model_copy(deep=True)
        return type(job)(self._context.scratch_copy(), model, metadata)

    def start(self, job: Job[Any]) -> None:
        """Start a held job's preview, unless it has one."""
        if not self._context.capabilities.saves_memory:
            job.metadata.preview = Preview(status=None, text=notes.NO_PREVIEW)
        elif job.metadata.preview is None:
            job_copy = self._copy_of(job)
            task = self._context.background.spawn(self._run(job, job_copy))
            self._running[job.id] = _RunningPreview(job_copy, task)

    def start_again(self, job: Job[Any]) -> None:
        """Replace a held job's preview with one of the session as it is now, unless one is being made."""
        self._context.require_usable()
        self._context.require_checkpoints("make a dry run")
        if job.id not in self._running:
            job.metadata.preview = None
            job.save()
            self.start(job)

    async def _run(self, job: Job[Any], job_copy: Job[Any]) -> None:
        try:
            async with self._one_at_a_time:
                await self._runner.preview(job_copy)
        finally:
            del self._running[job.id]
        if job.is_held:
            job.metadata.preview = _as_preview(job_copy, self._context.settings.max_text_chars)
            job.metadata.copied_revision = job_copy.metadata.copied_revision
            job.save()

    async def wait_for(self, job: Job[Any]) -> None:
        """Wait a limited time for a job's preview, if one is being made."""
        if running := self._running.get(job.id):
            await asyncio.wait([running.task], timeout=limits.PREVIEW_TIMEOUT_S)

    def cancel(self, job: Job[Any]) -> None:
        if running := self._running.get(job.id):
            running.job_copy.stop("cancel")

    async def suspend(self) -> None:
        """Drop all previews that are being made. The next server makes them again."""
        if tasks := [running.task for running in self._running.values()]:
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)


def _as_preview(job_copy: Job[Any], budget: int) -> Preview:
    model, is_command = job_copy.model, isinstance(job_copy, Command)
    preview = Preview(status=None, text=text.render_command(model, budget) if is_command else model.text)
    if model.started_at:
        preview.id, preview.status = str(uuid.uuid4()), model.status
        preview.files, preview.files_complete = model.files, job_copy.has_all_file_changes
        has_volumes = any(not mount.read_only for mount in job_copy.context.record.volumes)
        preview.unchecked = notes.unchecked(
            model.status,
            model.timeout_s,
            preview.files_complete,
            has_volumes=has_volumes,
            functions=[] if is_command else model.functions,
        )
        if not is_command and len(to_json(model.outputs)) <= limits.PREVIEW_BYTES:
            preview.outputs = model.outputs
    return preview
