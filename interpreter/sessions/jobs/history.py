"""Finds a session's jobs, running or stored, and follows their events."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any, TypeVar

from pydantic_core import from_json

from interpreter.errors import NotFound
from interpreter.sessions import notes
from interpreter.sessions.idempotency import IdempotencyKey
from interpreter.sessions.jobs.active import ActiveJobs
from interpreter.sessions.jobs.commands import Command
from interpreter.sessions.jobs.executions import Execution
from interpreter.sessions.jobs.job import Job
from interpreter.sessions.messages import Json
from interpreter.sessions.state.context import SessionContext
from interpreter.sessions.state.log import LoggedEvent
from interpreter.store.queries import Store
from interpreter.store.rows import JobRow

SomeJob = TypeVar("SomeJob", bound=Job[Any])
_KINDS: dict[str, type[Job[Any]]] = {Execution.kind: Execution, Command.kind: Command}


class JobHistory:
    """Reads a session's jobs: from memory while they are active, and else from the database."""

    def __init__(self, context: SessionContext, store: Store, active: ActiveJobs) -> None:
        self._context, self._store, self._active = context, store, active
        self._record, self._log = context.record, context.log

    def _from_row(self, row: JobRow) -> Job[Any]:
        return self._active.get(row.id) or _KINDS[row.kind].from_row(self._context, row)

    async def find(self, kind: type[SomeJob], job_id: str) -> SomeJob:
        job = self._active.get(job_id)
        if job is None and (row := await self._store.job(self._record.id, job_id)):
            job = self._from_row(row)
        self._log.require_not_left()
        if not isinstance(job, kind):
            message = (
                f"The session has no {kind.kind} {job_id[:64]!r}. List them; old ones go with retention."
            )
            raise NotFound(f"{kind.kind}_not_found", message)
        return job

    async def find_by_key(self, kind: type[SomeJob], key: IdempotencyKey) -> SomeJob | None:
        """Return the job that an earlier attempt at this request made, if any."""
        job = next((job for job in self._active if job.metadata.idempotency_key == key.value), None)
        if job is None and (row := await self._store.job_by_key(self._record.id, key.value)):
            job = self._from_row(row)
        if job is None:
            return None
        key.require_same_request(job.metadata.fingerprint, f"{job.kind} {job.id}")
        # The fingerprint covers the kind of request.
        assert isinstance(job, kind)
        return job

    async def is_complete(self) -> bool:
        """Whether every job that the session made is still known. Retention and deletion remove them."""
        active = {job.id for job in self._active}
        return len(active | {*await self._store.job_ids(self._record.id)}) == self._record.jobs_made

    async def page(
        self, kind: type[SomeJob], after: int, limit: int, *, only_unfinished: bool = False
    ) -> tuple[list[Any], str | None]:
        """Return the results of the jobs after a job number, and the cursor of the next page."""
        # A job that ends while the rows are read is no longer active, and its row would be stale.
        was_active = {job.id: job for job in self._active}
        rows, has_more = await self._store.jobs_after(
            self._record.id, kind.kind, after, limit, only_unfinished=only_unfinished
        )
        self._log.require_not_left()
        jobs = (was_active.get(row.id) or self._from_row(row) for row in rows)
        return [job.view() for job in jobs], str(rows[-1].number) if has_more else None

    async def latest(self, kind: type[SomeJob], count: int, ended_since: float) -> list[SomeJob]:
        """Return the unfinished jobs, and those of the last `count` that have ended since a Unix time."""
        jobs, after = {job.id: job for job in self._active}, self._record.jobs_made - count
        # The end of a job counts as use of the session.
        has_more = self._record.last_activity.timestamp() >= ended_since
        while has_more:
            rows, has_more = await self._store.jobs_after(self._record.id, kind.kind, after, count)
            for row in rows:
                after = row.number
                if row.id not in jobs and (row.finished_at or ended_since) >= ended_since:
                    jobs[row.id] = self._from_row(row)
        self._log.require_not_left()
        found = (job for job in jobs.values() if isinstance(job, kind))
        return sorted(found, key=lambda job: job.metadata.number)

    async def reload_unfinished(self) -> list[Job[Any]]:
        """Load the jobs that an earlier server left unfinished, with their output replayed from the log."""
        jobs = {row.id: self._from_row(row) for row in await self._store.unfinished_jobs(self._record.id)}
        started = [job.metadata.first_seq for job in jobs.values() if job.metadata.first_seq]
        after = min(started, default=self._log.stored_seq + 1) - 1
        while page := await self._log.read(after):
            after = page[-1].seq
            for event in page:
                if event.job_id in jobs:
                    fields = from_json(event.json)
                    jobs[event.job_id].replay(fields["type"], fields, len(event.json))
                elif event.is_gap:
                    for job in jobs.values():
                        if job.metadata.first_seq and job.metadata.first_seq <= event.seq:
                            job.model.truncated = True
                            job.note(notes.LOG_GAP)
        return list(jobs.values())

    async def events_of(self, job: Job[Any], after: int = 0) -> AsyncGenerator[list[Json], None]:
        """Yield pages of a job's events as `follow` does, but parsed."""
        async with aclosing(self.follow(job, after)) as pages:
            async for page in pages:
                yield [from_json(event.json) for event in page]

    def follow_all(self, after: int) -> AsyncGenerator[list[LoggedEvent], None]:
        """Yield pages of the session's events, up to and including its closing event."""
        return self._log.follow(after, lambda: self._log.last_seq if self._record.state == "closed" else None)

    async def follow(self, job: Job[Any], after: int) -> AsyncGenerator[list[LoggedEvent], None]:
        """Yield pages of a job's events, up to and including its last."""
        after = max(after, job.metadata.first_seq - 1 if job.metadata.first_seq else self._log.stored_seq)
        async with aclosing(self._log.follow(after, lambda: job.metadata.last_seq)) as pages:
            async for page in pages:
                if own := [event for event in page if event.job_id == job.id or event.is_gap]:
                    yield own
