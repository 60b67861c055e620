"""The tables that all nodes of a cluster share. A single server has them in its own databases."""

from collections.abc import Callable, Collection, Mapping, Sequence
from itertools import chain
from typing import Protocol

from interpreter.store import audit_chain
from interpreter.store.alerts import AlertTable
from interpreter.store.batch_runs import BatchRuns
from interpreter.store.queries import Store
from interpreter.store.rows import HibernatedRow, SessionRow, SnapshotRow
from interpreter.store.run_keys import RunKeys
from interpreter.store.usage import UsageTables

SnapshotListener = Callable[[str, str | None], None]
"""Takes a snapshot's id and its document, which is None once it is deleted."""


class SessionLists(Protocol):
    """Pages of a project's sessions, in order of age. `after` is the creation time of the previous one.

    Lists of open sessions may leave out those that are loaded on this node. With a `reader`, they leave out
    the private sessions that this user may not see.
    """

    async def page(
        self,
        project_id: str,
        after: float | None,
        limit: int,
        *,
        newest_first: bool,
        only_e2b: bool = False,
        only_notebooks: bool = False,
        reader: str | None = None,
    ) -> list[SessionRow]: ...

    async def summaries(
        self, project_id: str, after: float, limit: int, reader: str | None = None
    ) -> list[HibernatedRow]: ...


class SharedTables(Protocol):
    """Lists of sessions, snapshots, runs' keys, batches, usage, alerts, and what each project has saved."""

    @property
    def open_sessions(self) -> SessionLists: ...

    @property
    def run_keys(self) -> RunKeys: ...

    @property
    def batch_runs(self) -> BatchRuns: ...

    @property
    def usage(self) -> UsageTables: ...

    @property
    def alerts(self) -> AlertTable: ...

    async def closed_sessions(
        self,
        project_id: str,
        after: float | None,
        limit: int,
        *,
        newest_first: bool,
        reader: str | None = None,
    ) -> list[SessionRow]: ...

    async def open_ids(self, session_ids: Collection[str]) -> set[str]:
        """Return those of these ids whose sessions are open."""

    async def saved_bytes(self) -> dict[str, int]: ...

    async def watch_snapshots(self, listener: SnapshotListener) -> None:
        """Tell the listener of every snapshot, now and whenever one comes or goes."""

    async def add_snapshot(
        self,
        row: SnapshotRow,
        blobs: Mapping[str, int],
        audit_record: audit_chain.Record,
        check: Callable[[], None],
        account: str = "",
    ) -> None:
        """Store a snapshot durably. `check` may refuse it, for what other nodes have added meanwhile."""

    async def delete_snapshot(
        self, snapshot_id: str, project_id: str, audit_record: audit_chain.Record
    ) -> None: ...


class LocalTables:
    """A single server's `SharedTables`."""

    def __init__(self, on_disk: Store, others: Sequence[Store]) -> None:
        self._store, self._all = on_disk, [on_disk, *others]
        self.open_sessions, self.run_keys = on_disk.hibernated, on_disk.run_keys
        self.batch_runs, self.usage, self.alerts = on_disk.batch_runs, on_disk.usage, on_disk.alerts
        self._listener: SnapshotListener

    async def closed_sessions(
        self,
        project_id: str,
        after: float | None,
        limit: int,
        *,
        newest_first: bool,
        reader: str | None = None,
    ) -> list[SessionRow]:
        pages = [
            await s.closed_sessions(project_id, after, limit, newest_first=newest_first, reader=reader)
            for s in self._all
        ]
        return sorted(chain(*pages), key=lambda row: row.created_at, reverse=newest_first)[:limit]

    async def open_ids(self, session_ids: Collection[str]) -> set[str]:
        return await self._store.open_ids(session_ids)

    async def saved_bytes(self) -> dict[str, int]:
        return await self._store.saved_bytes()

    async def watch_snapshots(self, listener: SnapshotListener) -> None:
        self._listener = listener
        for row in await self._store.snapshots():
            listener(row.id, row.document)

    async def add_snapshot(
        self,
        row: SnapshotRow,
        blobs: Mapping[str, int],
        audit_record: audit_chain.Record,
        check: Callable[[], None],
        account: str = "",
    ) -> None:
        await self._store.add_snapshot(row, blobs, audit_record, account)
        self._listener(row.id, row.document)
        await self._store.flush()

    async def delete_snapshot(
        self, snapshot_id: str, project_id: str, audit_record: audit_chain.Record
    ) -> None:
        await self._store.delete_snapshot(snapshot_id, project_id, audit_record)
        self._listener(snapshot_id, None)
