"""The cluster's `SharedTables`."""

from collections.abc import Callable, Collection, Mapping
from functools import partial

from sqlalchemy import Connection

from interpreter.cluster import entries
from interpreter.cluster.shared_blobs import SharedBlobs
from interpreter.cluster.shared_registry import SharedRegistry
from interpreter.sessions.snapshots import Snapshot
from interpreter.store import audit_chain, blob_references
from interpreter.store.alerts import AlertTable
from interpreter.store.batch_runs import BatchRuns
from interpreter.store.cluster import catalog
from interpreter.store.cluster.database import ClusterDatabase, Lock, take_lock
from interpreter.store.cluster.lists import DirectoryLists
from interpreter.store.rows import SessionRow, SnapshotRow
from interpreter.store.run_keys import RunKeys
from interpreter.store.shared_tables import SnapshotListener
from interpreter.store.usage import UsageTables

SNAPSHOT_KIND = "snapshot"


def blobs_of_snapshot(row: SnapshotRow) -> dict[str, int]:
    snapshot = Snapshot.model_validate_json(row.document)
    return entries.blobs_of_save(snapshot.clone_spec.image, snapshot.saved)


def usage_tables(database: ClusterDatabase) -> UsageTables:
    return UsageTables(database.transact, partial(take_lock, lock=Lock.USAGE))


class ClusterTables:
    """Lists come from the directory. Snapshots are in the registry, so every node has them all in memory."""

    def __init__(self, database: ClusterDatabase, registry: SharedRegistry, blobs: SharedBlobs) -> None:
        self._database, self._registry, self._blobs = database, registry, blobs
        self.open_sessions, self.run_keys = DirectoryLists(database), RunKeys(database.read)
        self.batch_runs, self.usage = BatchRuns(database.transact), usage_tables(database)
        self.alerts = AlertTable(database.transact, partial(take_lock, lock=Lock.ALERTS))

    async def closed_sessions(
        self,
        project_id: str,
        after: float | None,
        limit: int,
        *,
        newest_first: bool,
        reader: str | None = None,
    ) -> list[SessionRow]:
        return await self.open_sessions.closed(
            project_id, after, limit, newest_first=newest_first, reader=reader
        )

    async def open_ids(self, session_ids: Collection[str]) -> set[str]:
        return await self.open_sessions.open_ids(session_ids)

    async def saved_bytes(self) -> dict[str, int]:
        return await self._database.read(blob_references.totals)

    async def watch_snapshots(self, listener: SnapshotListener) -> None:
        def apply(documents: Mapping[str, str | None]) -> None:
            for snapshot_id, document in documents.items():
                listener(snapshot_id, document)

        await self._registry.watch(SNAPSHOT_KIND, apply)

    async def add_snapshot(
        self,
        row: SnapshotRow,
        blobs: Mapping[str, int],
        audit_record: audit_chain.Record,
        check: Callable[[], None],
        account: str = "",
    ) -> None:
        async def commit(refer: Callable[[Connection], None]) -> None:
            async with self._registry.locked():
                check()
                await self._registry.change({(SNAPSHOT_KIND, row.id): row.document}, [audit_record], refer)

        await self._blobs.store(row.id, row.project_id, blobs_of_snapshot(row), commit, account)

    async def delete_snapshot(
        self, snapshot_id: str, project_id: str, audit_record: audit_chain.Record
    ) -> None:
        drop = partial(catalog.set_references, owner_id=snapshot_id, project_id=project_id, blobs={})
        await self._registry.change({(SNAPSHOT_KIND, snapshot_id): None}, [audit_record], drop)
