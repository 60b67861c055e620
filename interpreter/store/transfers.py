"""Copies a session's rows out of a node's database and into it, and removes them when it has left."""

from collections.abc import Sequence

from sqlalchemy import Connection, delete, func, insert, select

from interpreter.store import blob_references, hibernated
from interpreter.store.database import Database, PreparedStatement, take_page
from interpreter.store.retention import delete_histories
from interpreter.store.rows import EventRow, JobRow, SessionRow
from interpreter.store.schema import events, jobs, sessions

_JOBS_PER_READ = 500
_PUT_JOB = PreparedStatement(insert(jobs).prefix_with("OR REPLACE"))
_PUT_EVENT = PreparedStatement(insert(events).prefix_with("OR REPLACE"))


class Transfers:
    """The queries that move a session between nodes. Each is short, so that live sessions go on writing."""

    def __init__(self, database: Database) -> None:
        self._database, self._transact = database, database.transact

    async def session_ids(self) -> list[str]:
        return await self._transact(lambda connection: list(connection.scalars(select(sessions.c.id))))

    async def current(self, session_id: str) -> tuple[SessionRow | None, list[JobRow]]:
        """Return a session's row and its unfinished jobs, as they are at one moment."""
        unfinished = select(jobs).filter_by(session_id=session_id, finished_at=None).order_by(jobs.c.number)

        def read(connection: Connection) -> tuple[SessionRow | None, list[JobRow]]:
            row = connection.execute(select(sessions).filter_by(id=session_id)).first()
            return SessionRow(*row) if row else None, [JobRow(*job) for job in connection.execute(unfinished)]

        return await self._transact(read)

    async def count_events(self, session_id: str, after: int) -> int:
        query = select(func.count()).where(events.c.session_id == session_id, events.c.seq > after)
        return await self._transact(lambda connection: connection.scalar(query) or 0)

    async def finished_jobs(self, session_id: str, seqs: range, after_number: int) -> list[JobRow]:
        """Return a page of the jobs whose last event is among `seqs`."""
        has_ended_there = jobs.c.last_seq.between(seqs.start, seqs.stop - 1)
        query = select(jobs).where(jobs.c.session_id == session_id, jobs.c.number > after_number)
        query = query.where(has_ended_there).order_by(jobs.c.number).limit(_JOBS_PER_READ)

        def read(connection: Connection) -> list[JobRow]:
            with connection.execute(query) as rows:
                return take_page((JobRow(*row) for row in rows), lambda job: len(job.bulk or job.document))

        return await self._transact(read)

    async def put(self, new_jobs: Sequence[JobRow], new_events: Sequence[EventRow]) -> None:
        def write(connection: Connection) -> None:
            _PUT_JOB.run(connection, [job._asdict() for job in new_jobs])
            _PUT_EVENT.run(connection, [event._asdict() for event in new_events])

        await self._transact(write)

    async def remove(self, session_id: str) -> None:
        """Remove all of a session's rows. Its own goes first, so that no one finds half of it."""

        def remove_session(connection: Connection) -> None:
            statement = delete(sessions).filter_by(id=session_id).returning(sessions.c.project_id)
            if project_id := connection.scalar(statement):
                blob_references.replace(connection, session_id, project_id, {})
                hibernated.replace(connection, session_id, None, ())

        await self._transact(remove_session)
        await delete_histories(self._database, [session_id])
