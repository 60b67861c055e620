"""The audit table. Nothing changes a row of it, and a row is deleted only once it is sealed elsewhere."""

from collections.abc import Sequence
from datetime import UTC, datetime
from functools import partial
from typing import Any, Protocol

from sqlalchemy import ColumnElement, Connection, bindparam, delete, func, insert, select

from interpreter.store import audit_chain
from interpreter.store.audit_filter import AuditFilter
from interpreter.store.database import AUDIT_LABELS, Database, PreparedStatement, take_page
from interpreter.store.rows import AuditRow
from interpreter.store.schema import audit

_ROWS = select(*(audit.c[name] for name in AuditRow._fields))
_INSERT = PreparedStatement(insert(audit).values({name: bindparam(name) for name in AuditRow._fields}))
_NEWEST = select(func.max(audit.c.seq)).correlate(None).scalar_subquery()
_OLDEST = select(func.min(audit.c.seq)).correlate(None).scalar_subquery()
_HEAD = PreparedStatement(select(audit.c.seq, audit.c.hash).where(audit.c.seq == _NEWEST))
# No index serves every mix of filters, so a search goes in steps that let cells be stored in between.
_ROWS_PER_SEARCH = 5000
_ROWS_PER_DELETION = 500


def append(connection: Connection, entries: Sequence[audit_chain.Record]) -> None:
    """Append audit records in the caller's transaction.

    An action and its record are thus stored together or not at all.
    """
    if entries:
        head = audit_chain.Head(*_HEAD.first(connection) or audit_chain.START)
        if labels := connection.info.get(AUDIT_LABELS):
            entries = [entry | labels for entry in entries]
        _INSERT.run(connection, [row._asdict() for row in audit_chain.link_records(entries, head)])


class AuditPages(Protocol):
    """The audit log as the API reads it. A row's `seq` is its cursor."""

    async def page(self, wanted: AuditFilter, after: int, limit: int) -> tuple[list[AuditRow], bool]:
        """Return a page of the rows that a filter takes, and whether there are more."""


def _as_stored(time: datetime) -> str:
    return time.astimezone(UTC).replace(tzinfo=None).isoformat()


def _in_period(wanted: AuditFilter, time: ColumnElement[Any]) -> list[ColumnElement[bool]]:
    since = [time >= _as_stored(wanted.since)] if wanted.since else []
    return since + ([time < _as_stored(wanted.until)] if wanted.until else [])


def _conditions(wanted: AuditFilter) -> list[ColumnElement[bool]]:
    columns = audit.c
    is_narrow = bool({"session_id", "execution_id"} & wanted.equal.keys())
    # Adding to a column keeps SQLite from choosing its index, which is in another order or is the wider one.
    kind, time = columns.type + "" if is_narrow else columns.type, columns.time + ""
    conditions = [columns[name] == value for name, value in wanted.equal.items()] + _in_period(wanted, time)
    if wanted.types:
        conditions.append(kind.in_(wanted.types))
    if wanted.of_sessions_only:
        conditions.append(columns.session_id.is_not(None))
    if wanted.reader is not None:
        conditions.append(columns.owner_id.is_(None) | (columns.owner_id == wanted.reader))
    return conditions


def _read(
    wanted: AuditFilter, after: int, through: int | None, limit: int, connection: Connection
) -> list[AuditRow]:
    """Return up to `limit` rows and one more, or as many as fill a page and one more."""
    query = _ROWS.where(*_conditions(wanted), audit.c.seq > after).order_by(audit.c.seq).limit(limit + 1)
    with connection.execute(query if through is None else query.where(audit.c.seq <= through)) as result:
        rows = (AuditRow(*row) for row in result)
        return [*take_page(rows, lambda row: len(row.document)), *filter(None, [next(rows, None)])]


def _seqs(wanted: AuditFilter, connection: Connection) -> range:
    """Return a run of numbers that has all the rows of a filter's period."""
    ends = select(_OLDEST, _NEWEST)
    if period := _in_period(wanted, audit.c.time):
        ends = select(func.min(audit.c.seq + 0), func.max(audit.c.seq + 0)).where(*period)
    first, last = connection.execute(ends).one()
    return range(first, last + 1) if first is not None else range(0)


def cut_page(rows: list[AuditRow], limit: int) -> tuple[list[AuditRow], bool]:
    """Return the rows that make one page, and whether any are left over."""
    page = take_page(rows[:limit], lambda row: len(row.document))
    return page, len(page) < len(rows)


class AuditTable:
    """Appending to the audit log, and paging through it."""

    def __init__(self, database: Database) -> None:
        self._transact = database.transact

    async def append(self, entries: Sequence[audit_chain.Record]) -> None:
        await self._transact(lambda connection: append(connection, entries))

    async def page(self, wanted: AuditFilter, after: int, limit: int) -> tuple[list[AuditRow], bool]:
        is_indexed = wanted == AuditFilter(wanted.equal, with_archive=wanted.with_archive)
        if is_indexed or wanted.equal.keys() - {"project_id"}:
            return cut_page(await self._transact(partial(_read, wanted, after, None, limit)), limit)
        seqs = None
        rows: list[AuditRow] = []
        while not cut_page(rows, limit)[1] and (seqs is None or after < seqs.stop - 1):
            rows += await self._transact(partial(_read, wanted, after, after + _ROWS_PER_SEARCH, limit))
            after += _ROWS_PER_SEARCH
            # Most pages are full by now, and need not know where the period's rows begin and end.
            if seqs is None and not cut_page(rows, limit)[1]:
                seqs = await self._transact(partial(_seqs, wanted))
                after = max(after, seqs.start - 1)
        return cut_page(rows, limit)

    async def drop_before(self, seq: int) -> None:
        """Delete the rows before one, which stays for the next record to follow."""
        some = delete(audit).where(audit.c.seq < seq, audit.c.seq < _OLDEST + _ROWS_PER_DELETION)
        while await self._transact(lambda connection: connection.execute(some).rowcount):
            pass
