"""Moves a single server's old audit records to the archive, and reads the log across both places.

A segment counts once its row is stored, which is after its file is safe and before its records are deleted.
"""

import asyncio
import json
import time
from datetime import UTC, datetime
from itertools import takewhile
from operator import methodcaller

from sqlalchemy import Connection, func, insert, select

from interpreter.common.limits import MAX_PAGE_ITEMS, MIB
from interpreter.common.tasks import Background, in_thread
from interpreter.errors import Unavailable
from interpreter.store import audit_chain
from interpreter.store.audit import AuditTable, cut_page
from interpreter.store.audit_archive import Archive, Segment
from interpreter.store.audit_chain import BrokenChain, Head
from interpreter.store.audit_filter import AuditFilter, time_span
from interpreter.store.database import Database
from interpreter.store.rows import AuditRow
from interpreter.store.schema import archived_segments

_SEGMENT_BYTES = 4 * MIB
_LONGEST_PAUSE_S = 3600
_columns = archived_segments.c


def _archived_through(connection: Connection) -> int:
    newest = select(func.max(_columns.first_seq)).correlate(None).scalar_subquery()
    return connection.scalar(select(_columns.last_seq).filter_by(first_seq=newest)) or 0


def _is_before(before: datetime, row: AuditRow) -> bool:
    return datetime.fromisoformat(json.loads(row.document)["time"]) < before


class RetainedAudit:
    """A single server's `AuditPages`, and the moving of its old records."""

    def __init__(self, database: Database, archive: Archive) -> None:
        self._database, self._table, self._archive = database, AuditTable(database), archive
        self._reading = asyncio.Lock()
        """Held while a segment is read, so that searches of the archive take one thread between them."""

    async def page(self, wanted: AuditFilter, after: int, limit: int) -> tuple[list[AuditRow], bool]:
        rows: list[AuditRow] = []
        while True:
            through = await self._database.transact(_archived_through)
            for segment in await self._segments(wanted, after, through) if wanted.with_archive else ():
                async with self._reading:
                    rows += await in_thread(self._search, segment, wanted, after)
                if cut_page(rows, limit)[1]:
                    return cut_page(rows, limit)
            after = max(after, through)
            newer, has_more = await self._table.page(wanted, after, limit)
            # Or else some of those rows may have gone to the archive meanwhile.
            if through == await self._database.transact(_archived_through):
                page, is_cut = cut_page([*rows, *newer], limit)
                return page, is_cut or has_more

    async def _segments(self, wanted: AuditFilter, after: int, through: int) -> list[Segment]:
        query = select(archived_segments).where(_columns.last_seq.between(after + 1, through))
        found = await self._database.transact(lambda c: c.execute(query.order_by(_columns.first_seq)).all())
        return [s for s in map(Segment._make, found) if wanted.overlaps(s.earliest, s.latest)]

    def _search(self, segment: Segment, wanted: AuditFilter, after: int) -> list[AuditRow]:
        try:
            documents = self._archive.read(segment)[max(after + 1 - segment.first_seq, 0) :]
            return [
                AuditRow._make([*(record[name] for name in AuditRow._fields[:-1]), document])
                for document in documents
                if wanted.matches(record := json.loads(document))
            ]
        except (BrokenChain, ValueError, KeyError, TypeError) as error:
            why = error if isinstance(error, BrokenChain) else f"The segment {segment.name} was edited."
            raise Unavailable("audit_unreadable", f"The audit log is not intact. {why}") from None

    async def archive_before(self, before: datetime) -> None:
        """Move the records from before a time to the archive."""
        through = await self._database.transact(_archived_through)
        # The last archived row stays, for the next record to follow.
        await self._table.drop_before(through)
        while rows := await self._oldest(through, before):
            # After a power cut, the chain must not go on from before what was archived.
            await self._database.flush()
            segment = await in_thread(self._write, rows, through)
            await self._database.transact(
                methodcaller("execute", insert(archived_segments), segment._asdict())
            )
            await self._table.drop_before(through := segment.last_seq)

    async def _oldest(self, after: int, before: datetime) -> list[AuditRow]:
        """Return the next segment's rows."""
        rows: list[AuditRow] = []
        while sum(len(row.document) for row in rows) < _SEGMENT_BYTES:
            page, has_more = await self._table.page(
                AuditFilter(), rows[-1].seq if rows else after, MAX_PAGE_ITEMS
            )
            rows += (old := list(takewhile(lambda row: _is_before(before, row), page)))
            if len(old) < len(page) or not has_more:
                break
        return rows

    def _write(self, rows: list[AuditRow], after: int) -> Segment:
        """Write a segment. Rows that were tampered with raise, and stay where they are as evidence."""
        records = [json.loads(row.document) for row in rows]
        head = audit_chain.verify(rows, start=Head(after, records[0]["previous"]))
        segment = Segment(rows[0].seq, head.seq, head.hash, *time_span(records))
        self._archive.write(segment, (row.document for row in rows))
        return segment


def start_archiving(audit: RetainedAudit, retention_s: float, background: Background) -> asyncio.Task[None]:
    """Start the loop that archives records once they are `retention_s` old. Cancel the task to stop it."""

    async def archive() -> None:
        await audit.archive_before(datetime.fromtimestamp(max(time.time() - retention_s, 0), UTC))

    return background.repeat("audit_retention", archive, every_s=min(_LONGEST_PAUSE_S, retention_s / 2))
