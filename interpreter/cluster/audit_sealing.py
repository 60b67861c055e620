"""Seals a node's audit records into the object store, a segment at a time."""

import asyncio
import json
from collections.abc import Sequence
from contextlib import closing

from interpreter.cluster.stores import ClusterStores
from interpreter.common.tasks import in_thread
from interpreter.store import audit_chain
from interpreter.store.audit import AuditPages, AuditTable
from interpreter.store.audit_filter import EVERYTHING, time_span
from interpreter.store.cluster import audit_segments
from interpreter.store.cluster.audit_segments import Segment
from interpreter.store.database import Database
from interpreter.store.rows import AuditRow

SEGMENT_HEADER = b'{"format":1}\n'
MAX_RECORDS = 10_000


class AuditSealer:
    """Copies one database's audit chain to the cluster, under the name `chain`."""

    def __init__(
        self, stores: ClusterStores, local: Database, chain: str, records: AuditPages | None = None
    ) -> None:
        """`records` is the whole chain, if the database has only its end."""
        self._stores, self._local, self._table, self._chain = stores, local, AuditTable(local), chain
        self._records = records or self._table
        self._sealed_through: int | None = None
        self._sealing = asyncio.Lock()
        self.is_wanted = asyncio.Event()
        """Set when records should not wait for the next regular round."""

    async def append(self, entries: Sequence[audit_chain.Record]) -> None:
        await self._table.append(entries)
        self.is_wanted.set()

    async def seal(self) -> None:
        """Seal all records so far, and drop them from this node."""
        async with self._sealing:
            self.is_wanted.clear()
            has_more = True
            while has_more:
                if self._sealed_through is None:
                    self._sealed_through = await self._stores.database.read(
                        lambda c: audit_segments.sealed_through(c, self._chain)
                    )
                rows, has_more = await self._records.page(EVERYTHING, self._sealed_through, MAX_RECORDS)
                if rows:
                    # If this fails, only PostgreSQL knows whether the segment counts.
                    self._sealed_through = None
                    await self._store(rows)
                    self._sealed_through = rows[-1].seq
                    await self._table.drop_before(rows[-1].seq)

    async def _store(self, rows: list[AuditRow]) -> None:
        stores, segment = self._stores, Segment(self._chain, rows[0].seq, rows[-1].seq, rows[-1].hash)
        subjects = {
            subject
            for row in rows
            for subject in (row.project_id, row.session_id, row.execution_id)
            if subject
        }

        def write() -> tuple[float, float]:
            with closing(stores.scratch.create(segment.name)) as writer:
                writer.write(SEGMENT_HEADER + "".join(f"{row.document}\n" for row in rows).encode())
                writer.finish(is_durable=False)
            return time_span([json.loads(row.document) for row in rows])

        # After a power cut, the chain must not go on from before what was sealed.
        await self._local.flush()
        try:
            span = await in_thread(write)
            await stores.objects.put(segment.key, stores.scratch.folder / segment.name)
        finally:
            stores.scratch.delete(segment.name)
        await stores.database.transact(
            lambda connection: audit_segments.append(connection, segment, subjects, span)
        )
