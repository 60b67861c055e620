"""The reads and writes of sessions, jobs, events and snapshots, in portable SQL."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, TypeVar

from sqlalchemy import (
    ColumnElement,
    Connection,
    Select,
    Table,
    bindparam,
    delete,
    func,
    insert,
    select,
    update,
)

from interpreter.store import audit, audit_chain, blob_references, hibernated, retention, schema
from interpreter.store.alerts import AlertTable
from interpreter.store.batch_runs import BatchRuns
from interpreter.store.database import Database, PreparedStatement, take_page
from interpreter.store.rows import EventRow, JobRow, SessionLookups, SessionRow, SnapshotRow
from interpreter.store.run_keys import RunKeys
from interpreter.store.schema import CLOSED_BUT_NOT_DELETED, events, jobs, sessions, snapshots
from interpreter.store.transfers import Transfers
from interpreter.store.usage import UsageTables

Row = TypeVar("Row")


def _update_or_insert(table: Table, *changing: str) -> tuple[PreparedStatement, PreparedStatement]:
    """Return a table's UPDATE, of the `changing` columns only, and its INSERT.

    Setting a column rewrites its indexes, even if its value stays.
    """
    change = update(table).where(table.c.id == bindparam("row_id"))
    return PreparedStatement(change.values({name: bindparam(name) for name in changing})), PreparedStatement(
        insert(table)
    )


# Built once: these run for every cell.
_UPSERTS = {
    "sessions": _update_or_insert(sessions, "closed_at", "close_reason", "last_seq", "document", "readers"),
    "jobs": _update_or_insert(
        jobs, "idempotency_key", "first_seq", "last_seq", "finished_at", "document", "bulk"
    ),
}
_INSERT_EVENTS = PreparedStatement(insert(events))
_EVENTS_AFTER = (
    select(events)
    .where(events.c.session_id == bindparam("session"), events.c.seq > bindparam("after"))
    .order_by(events.c.seq)
    .limit(bindparam("count"))
)
_CLOSED = select(sessions).where(sessions.c.closed_at.is_not(None))
_CLOSED_BY_ID = _CLOSED.where(sessions.c.id == bindparam("wanted"))
_CLOSED_BY_NAME = (
    _CLOSED.where(sessions.c.project_id == bindparam("project"), sessions.c.name == bindparam("wanted"))
    .order_by(sessions.c.created_at.desc())
    .limit(1)
)


def _upsert(connection: Connection, table: str, row: SessionRow | JobRow) -> None:
    change, add = _UPSERTS[table]
    values = row._asdict()
    if not change.run(connection, [{**values, "row_id": row.id}]):
        add.run(connection, [values])


class Store:
    """The queries on one database."""

    def __init__(self, database: Database, disk_audit: audit.AuditTable | None = None) -> None:
        """Wrap a database. One in memory passes `disk_audit`, so that its audit records reach the disk."""
        self._transact, self._disk_audit = database.transact, disk_audit
        self._database, self.flush, self.sealer = database, database.flush, database.sealer
        self.hibernated = hibernated.HibernatedSessions(database)
        self.run_keys = RunKeys(database.transact)
        self.batch_runs = BatchRuns(database.transact)
        self.usage, self.alerts = UsageTables(database.transact), AlertTable(database.transact)
        self.transfers = Transfers(database)
        self.references = blob_references.BlobReferences(database)
        self.saved_bytes = self.references.saved_bytes

    async def _select(self, make: Callable[..., Row], query: Select[Any]) -> list[Row]:
        return await self._transact(lambda connection: [make(*row) for row in connection.execute(query)])

    async def write(
        self,
        session: SessionRow,
        changed_jobs: Sequence[JobRow],
        new_events: Sequence[EventRow],
        audit_records: Sequence[audit_chain.Record],
        lookups: SessionLookups | None = None,
    ) -> None:
        """Store a session's row, changed jobs, new events and audit records in one transaction.

        The logs, the jobs and the position in the sandbox's journal thus always agree. Pass `lookups`
        whenever they may differ from the stored ones.
        """
        if audit_records and self._disk_audit:
            await self._disk_audit.append(audit_records)
            audit_records = ()

        def write(connection: Connection) -> None:
            _upsert(connection, "sessions", session)
            for job in changed_jobs:
                _upsert(connection, "jobs", job)
            if new_events:
                _INSERT_EVENTS.run(connection, [event._asdict() for event in new_events])
            audit.append(connection, audit_records)
            if lookups:
                blob_references.replace(
                    connection, session.id, session.project_id, lookups.blobs, lookups.account
                )
                hibernated.replace(connection, session.id, lookups.hibernated, lookups.aliases)

        self.references.note_new(lookups.blobs if lookups else ())
        await self._transact(write)

    async def active_sessions(self) -> list[SessionRow]:
        """Return the open sessions that a new server must take over: the awake, and any with jobs left."""
        awake = select(sessions.c.id).where(
            sessions.c.closed_at.is_(None), sessions.c.id.not_in(select(schema.hibernated.c.id))
        )
        busy = select(jobs.c.session_id).where(jobs.c.finished_at.is_(None))
        rows = await self._select(SessionRow, select(sessions).where(sessions.c.id.in_(awake.union(busy))))
        return [row for row in rows if row.closed_at is None]

    async def open_ids(self, session_ids: Collection[str]) -> set[str]:
        """Return those of these ids whose sessions are open."""
        query = select(sessions.c.id).where(sessions.c.closed_at.is_(None))
        return {*await self._select(str, query)} & {*session_ids} if session_ids else set()

    async def closed_session(self, project_id: str, id_or_name: str) -> SessionRow | None:
        """Find a closed session: by id in any project, or else this project's newest of that name."""

        def read(connection: Connection) -> SessionRow | None:
            for query in (_CLOSED_BY_ID, _CLOSED_BY_NAME):
                if row := connection.execute(query, {"project": project_id, "wanted": id_or_name}).first():
                    return SessionRow(*row)
            return None

        return await self._transact(read)

    async def closed_sessions(
        self,
        project_id: str,
        after: float | None,
        limit: int,
        *,
        newest_first: bool,
        reader: str | None = None,
    ) -> list[SessionRow]:
        """Return a page of a project's closed sessions, without the deleted ones.

        `after` is the creation time of the previous page's last session.
        """
        age = sessions.c.created_at
        query = select(sessions).where(sessions.c.project_id == project_id, CLOSED_BUT_NOT_DELETED)
        query = query.where(schema.is_for_reader(sessions, reader))
        if after is not None:
            query = query.where(age < after if newest_first else age > after)
        return await self._select(
            SessionRow, query.order_by(age.desc() if newest_first else age).limit(limit)
        )

    async def snapshots(self) -> list[SnapshotRow]:
        return await self._select(SnapshotRow, select(snapshots))

    async def add_snapshot(
        self, row: SnapshotRow, blobs: Mapping[str, int], audit_record: audit_chain.Record, account: str = ""
    ) -> None:
        def add(connection: Connection) -> None:
            connection.execute(insert(snapshots).values(row._asdict()))
            blob_references.replace(connection, row.id, row.project_id, blobs, account)
            audit.append(connection, [audit_record])

        self.references.note_new(blobs)
        await self._transact(add)

    async def delete_snapshot(
        self, snapshot_id: str, project_id: str, audit_record: audit_chain.Record
    ) -> None:
        def remove(connection: Connection) -> None:
            connection.execute(delete(snapshots).where(snapshots.c.id == snapshot_id))
            blob_references.replace(connection, snapshot_id, project_id, {})
            audit.append(connection, [audit_record])

        await self._transact(remove)

    async def _jobs(self, session_id: str, condition: ColumnElement[bool]) -> list[JobRow]:
        query = select(jobs).where(jobs.c.session_id == session_id, condition).order_by(jobs.c.number)
        return await self._select(JobRow, query)

    async def job(self, session_id: str, job_id: str) -> JobRow | None:
        return next(iter(await self._jobs(session_id, jobs.c.id == job_id)), None)

    async def job_ids(self, session_id: str) -> list[str]:
        return await self._select(str, select(jobs.c.id).where(jobs.c.session_id == session_id))

    async def job_by_key(self, session_id: str, key: str) -> JobRow | None:
        return next(iter(await self._jobs(session_id, jobs.c.idempotency_key == key)), None)

    async def unfinished_jobs(self, session_id: str) -> list[JobRow]:
        return await self._jobs(session_id, jobs.c.finished_at.is_(None))

    async def jobs_after(
        self, session_id: str, kind: str, after: int, limit: int, *, only_unfinished: bool = False
    ) -> tuple[list[JobRow], bool]:
        """Return a page of a session's jobs of one kind, and whether there are more."""
        query = select(jobs).where(
            jobs.c.session_id == session_id, jobs.c.kind == kind, jobs.c.number > after
        )
        if only_unfinished:
            query = query.where(jobs.c.finished_at.is_(None))

        def read(connection: Connection) -> tuple[list[JobRow], bool]:
            with connection.execute(query.order_by(jobs.c.number).limit(limit + 1)) as result:
                rows = (JobRow(*row) for row in result)
                page = take_page(rows, lambda job: len(job.document) + len(job.bulk or ""))
                return page[:limit], len(page) > limit or next(rows, None) is not None

        return await self._transact(read)

    async def events_after(self, session_id: str, after: int, limit: int) -> list[EventRow]:
        """Return a page of the events that follow a sequence number."""

        def read(connection: Connection) -> list[EventRow]:
            with connection.execute(
                _EVENTS_AFTER, {"session": session_id, "after": after, "count": limit}
            ) as rows:
                return take_page((EventRow(*row) for row in rows), lambda event: len(event.document))

        return await self._transact(read)

    async def trim_log(self, session_id: str, to_bytes: int) -> int:
        """Drop the oldest events, and the outputs of the jobs that they end. Return the size left."""
        in_session = events.c.session_id == session_id

        def trim(connection: Connection) -> int:
            kept = cut = 0
            query = select(events.c.seq, events.c.size).where(in_session).order_by(events.c.seq.desc())
            with connection.execute(query) as newest_first:
                for seq, size in newest_first:
                    # The newest stays whatever its size: someone is probably waiting for it.
                    if kept and kept + size > to_bytes:
                        cut = seq
                        break
                    kept += size
            connection.execute(delete(events).where(in_session, events.c.seq <= cut))
            ended = update(jobs).where(jobs.c.session_id == session_id, jobs.c.last_seq <= cut)
            connection.execute(ended.where(jobs.c.bulk.is_not(None)).values(bulk=None))
            return kept

        return await self._transact(trim)

    async def log_size(self, session_id: str) -> int:
        query = select(func.coalesce(func.sum(events.c.size), 0)).where(events.c.session_id == session_id)
        return (await self._select(int, query))[0]

    async def sweep(self, older_than: float, deleted_before: float) -> None:
        await retention.sweep(self._database, older_than, deleted_before)

    async def drop_histories(self, closed_before: float, forget_before: float) -> None:
        await retention.drop_histories(self._database, closed_before, forget_before)
