"""Dry runs of held code, for approvers. Nothing of one enters the session's log, which runners can read."""

import asyncio
from typing import Any

from pydantic_core import to_json

from interpreter.common import limits
from interpreter.models import Preview
from interpreter.sessions import notes
from interpreter.sessions.facilities import Facilities
from interpreter.sessions.jobs.commands import Command
from interpreter.sessions.jobs.executions import Execution
from interpreter.sessions.jobs.job import Job, Scope
from interpreter.sessions.log import SessionLog
from interpreter.sessions.results import text
from interpreter.sessions.runner import Runner


class _Unstored(SessionLog):
    async def _put(self, *_: object) -> None:
        """It is dropped."""


class Previews:
    def __init__(self, scope: Scope, facilities: Facilities, runner: Runner) -> None:
        self._scope, self._facilities, self._runner = scope, facilities, runner
        self._one_at_a_time = asyncio.Lock()
        self._under_way: dict[str, tuple[Job[Any], asyncio.Task[None]]] = {}

    def _double(self, job: Job[Any]) -> Job[Any]:
        scope, facilities = self._scope, self._facilities
        record = scope.record.model_copy(update={"untold": {}})
        log = _Unstored(record, 0, facilities.store, 2**62, facilities.background)
        changes = {"approval": None, "timeout_s": min(job.model.timeout_s, limits.PREVIEW_TIMEOUT_S)}
        if isinstance(job, Execution):
            changes |= {"dry_run": True, "rollback_on_error": False, "allow_input": False}
        model, books = job.model.model_copy(update=changes, deep=True), job.books.model_copy(deep=True)
        return type(job)(Scope(record, log, scope.settings), model, books)

    def begin(self, job: Job[Any]) -> None:
        if not self._facilities.saves_memory:
            job.books.preview = Preview(status=None, text=notes.NO_PREVIEW)
        elif job.books.preview is None:
            double = self._double(job)
            self._under_way[job.id] = double, self._facilities.background.spawn(self._make(job, double))

    async def _make(self, job: Job[Any], double: Job[Any]) -> None:
        try:
            async with self._one_at_a_time:
                await self._runner.preview(double)
        finally:
            del self._under_way[job.id]
        if job.is_held:
            job.books.preview = _as_preview(double, self._scope.settings.max_text_chars)
            job.save()

    async def ready(self, job: Job[Any]) -> None:
        if job.id in self._under_way:
            await asyncio.wait([self._under_way[job.id][1]], timeout=limits.PREVIEW_TIMEOUT_S)

    def stop(self, job: Job[Any]) -> None:
        if job.id in self._under_way:
            self._under_way[job.id][0].stop("cancel")

    async def stop_all(self) -> None:
        """The next server makes them again."""
        if tasks := [task for _, task in self._under_way.values()]:
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)


def _as_preview(double: Job[Any], budget: int) -> Preview:
    model = double.model
    status = model.status if model.started_at else None
    if isinstance(double, Command):
        return Preview(status=status, text=text.render_command(model, budget), files=model.files)
    fits = len(to_json(model.outputs)) <= limits.PREVIEW_BYTES
    return Preview(status=status, text=model.text, outputs=model.outputs if fits else [], files=model.files)
