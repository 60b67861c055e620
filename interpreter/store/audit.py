"""The audit table. Nothing changes a row of it, and only a cluster's node deletes any, once sealed."""

import sqlite3
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from pathlib import Path
from typing import Protocol

from sqlalchemy import Connection, delete, func, insert, select

from interpreter.errors import SetupError
from interpreter.store import audit_chain
from interpreter.store.database import AUDIT_LABELS, Database, PreparedStatement, take_page
from interpreter.store.rows import AuditRow
from interpreter.store.schema import audit

_INSERT = PreparedStatement(insert(audit))
_NEWEST = select(func.max(audit.c.seq)).correlate(None).scalar_subquery()
_HEAD = PreparedStatement(select(audit.c.seq, audit.c.hash).where(audit.c.seq == _NEWEST))
_ROWS_PER_READ = 200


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

    async def page(
        self, equal: Mapping[str, str], after: int, limit: int, *, of_sessions_only: bool = False
    ) -> tuple[list[AuditRow], bool]: ...


class AuditTable:
    """Appending to the audit log, and paging through it."""

    def __init__(self, database: Database) -> None:
        self._transact = database.transact

    async def append(self, entries: Sequence[audit_chain.Record]) -> None:
        await self._transact(lambda connection: append(connection, entries))

    async def page(
        self, equal: Mapping[str, str], after: int, limit: int, *, of_sessions_only: bool = False
    ) -> tuple[list[AuditRow], bool]:
        """Return a page of the rows whose columns have the values in `equal`, and whether there are more."""
        query = select(audit).filter_by(**equal).where(audit.c.seq > after)
        if of_sessions_only:
            query = query.where(audit.c.session_id.is_not(None))

        def read(connection: Connection) -> tuple[list[AuditRow], bool]:
            with connection.execute(query.order_by(audit.c.seq).limit(limit + 1)) as result:
                rows = (AuditRow(*row) for row in result)
                page = take_page(rows, lambda row: len(row.document))
                return page[:limit], len(page) > limit or next(rows, None) is not None

        return await self._transact(read)

    async def drop_before(self, seq: int) -> None:
        """Delete the rows before one, which stays for the next record to follow."""
        await self._transact(lambda connection: connection.execute(delete(audit).where(audit.c.seq < seq)))


def read_file(path: Path) -> Iterator[AuditRow]:
    """Yield every audit row from a database file, whether or not its server runs.

    The reads are short, so that they do not hold up the server's WAL checkpoints.
    """
    if not path.is_file():
        raise SetupError(f"There is no database at {path}. Give the server's --data-dir.")
    query, after = (
        f"SELECT {', '.join(AuditRow._fields)} FROM audit WHERE seq > ? ORDER BY seq LIMIT ?",
        -(2**63),
    )
    try:
        with closing(sqlite3.connect(f"{path.as_uri()}?mode=ro", uri=True)) as database:
            while rows := database.execute(query, (after, _ROWS_PER_READ)).fetchall():
                yield from (AuditRow(*row) for row in rows)
                after = rows[-1][0]
    except sqlite3.Error as error:
        raise SetupError(f"Cannot read the audit log in {path}: {error}.") from None
