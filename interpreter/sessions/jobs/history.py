"""Finds a session's jobs, running or stored, and follows their events."""

from collections.abc import AsyncGenerator, Mapping
from contextlib import aclosing
from typing import Any, TypeVar

from pydantic_core import from_json

from interpreter.errors import Conflict, NotFound
from interpreter.sessions import notes
from interpreter.sessions.jobs.commands import Command
from interpreter.sessions.jobs.executions import Execution
from interpreter.sessions.jobs.job import Job, Scope
from interpreter.sessions.log import Logged
from interpreter.sessions.messages import Json
from interpreter.store.queries import Store
from interpreter.store.rows import JobRow

SomeJob = TypeVar("SomeJob", bound=Job[Any])
_KINDS: dict[str, type[Job[Any]]] = {Execution.kind: Execution, Command.kind: Command}


class History:
    def __init__(self, scope: Scope, store: Store, live: Mapping[str, Job[Any]]) -> None:
        self._scope, self._store, self._live = scope, store, live
        self._record, self._log = scope.record, scope.log

    def _from_row(self, row: JobRow, live: Mapping[str, Job[Any]]) -> Job[Any]:
        return self._live.get(row.id) or live.get(row.id) or _KINDS[row.kind].from_row(self._scope, row)

    async def find(self, kind: type[SomeJob], job_id: str) -> SomeJob:
        job = self._live.get(job_id)
        if job is None and (row := await self._store.job(self._record.id, job_id)):
            job = self._from_row(row, {})
        if not isinstance(job, kind):
            message = (
                f"The session has no {kind.kind} {job_id[:64]!r}. List them; old ones go with retention."
            )
            raise NotFound(f"{kind.kind}_not_found", message)
        return job

    async def by_key(self, kind: type[SomeJob], key: str, asked: str) -> SomeJob | None:
        job = next((job for job in self._live.values() if job.books.idempotency_key == key), None)
        if job is None and (row := await self._store.job_by_key(self._record.id, key)):
            job = self._from_row(row, {})
        if job is None:
            return None
        if not isinstance(job, kind) or job.books.fingerprint != asked:
            message = (
                f"This Idempotency-Key was used for another request, {job.kind} {job.id}. Use a new key."
            )
            raise Conflict("idempotency_conflict", message)
        return job

    async def page(self, kind: type[SomeJob], after: int, limit: int) -> tuple[list[Any], str | None]:
        # A job that ends while the rows are read leaves the live ones, and its row would be stale.
        live = dict(self._live)
        rows, has_more = await self._store.jobs_after(self._record.id, kind.kind, after, limit)
        return [self._from_row(row, live).view() for row in rows], str(rows[-1].number) if has_more else None

    async def reload_unfinished(self) -> list[Job[Any]]:
        """With the output that they had produced, folded again from the log."""
        jobs = {row.id: self._from_row(row, {}) for row in await self._store.unfinished_jobs(self._record.id)}
        started = [job.books.first_seq for job in jobs.values() if job.books.first_seq]
        after = min(started, default=self._log.stored_seq + 1) - 1
        while page := await self._log.read(after):
            after = page[-1].seq
            for event in page:
                if event.job_id in jobs:
                    fields = from_json(event.json)
                    jobs[event.job_id].replay(fields["type"], fields, len(event.json))
                elif event.is_gap:
                    for job in jobs.values():
                        if job.books.first_seq and job.books.first_seq <= event.seq:
                            job.model.truncated = True
                            job.note(notes.LOG_GAP)
        return list(jobs.values())

    async def events_of(self, job: Job[Any], after: int = 0) -> AsyncGenerator[list[Json], None]:
        """As `follow`, parsed."""
        async with aclosing(self.follow(job, after)) as pages:
            async for page in pages:
                yield [from_json(event.json) for event in page]

    def follow_all(self, after: int) -> AsyncGenerator[list[Logged], None]:
        """Ends after the session's closing event."""
        return self._log.follow(after, lambda: self._log.last_seq if self._record.state == "closed" else None)

    async def follow(self, job: Job[Any], after: int) -> AsyncGenerator[list[Logged], None]:
        """Ends after the job's last event."""
        after = max(after, job.books.first_seq - 1 if job.books.first_seq else self._log.stored_seq)
        async with aclosing(self._log.follow(after, lambda: job.books.last_seq)) as pages:
            async for page in pages:
                if own := [event for event in page if event.job_id == job.id or event.is_gap]:
                    yield own
