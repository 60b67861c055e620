"""The cluster's `Registry`, of which every node keeps a copy in memory."""

import asyncio
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import asynccontextmanager

from sqlalchemy import Connection

from interpreter.cluster.audit_sealing import AuditSealer
from interpreter.cluster.membership import Membership
from interpreter.cluster.peers import Peers
from interpreter.policy.projects import PROJECT_KIND, project_in_use
from interpreter.store import audit_chain
from interpreter.store.cluster import directory, nodes, registry
from interpreter.store.cluster.database import ClusterDatabase, Lock
from interpreter.store.cluster.nodes import NodeRow
from interpreter.store.cluster.registry import Changes
from interpreter.store.registry import DocumentKey, Listener, notify

# A node that does not answer in time hears of the change with its next heartbeat.
_TELLING_S = 1.5


class SharedRegistry:
    """A change is stored in PostgreSQL, and then told to every live node before its request is answered."""

    def __init__(
        self, database: ClusterDatabase, membership: Membership, peers: Peers, audit: AuditSealer
    ) -> None:
        self._database, self._membership, self._peers, self._audit = database, membership, peers, audit
        self._listeners: dict[str, Listener] = {}
        self._turn = asyncio.Lock()
        self._revision: int | None = None
        self._revisions: dict[DocumentKey, int] = {}
        """The revision of each document that this node has."""
        self._unwatched: dict[str, dict[str, str | None]] = {}

    @property
    def sharers(self) -> int:
        return 1 + sum(node.is_serving for node in self._membership.others())

    async def watch(self, kind: str, listener: Listener) -> None:
        if self._revision is None:
            await self.catch_up()
        listener(self._unwatched.pop(kind, {}))
        self._listeners[kind] = listener

    async def catch_up(self) -> None:
        known = self._revision
        self._apply(await self._database.read(lambda connection: registry.since(connection, known)))

    async def catch_up_if_behind(self) -> None:
        if self._membership.registry_revision > (self._revision or 0):
            await self.catch_up()

    async def hear(self, changes: Changes) -> None:
        """Apply one revision's changes, or fetch all that this node has missed."""
        if changes.revision == (self._revision or 0) + 1:
            self._apply(changes)
        elif changes.revision > (self._revision or 0):
            await self.catch_up()

    def _apply(self, changes: Changes) -> None:
        """Apply what is news. Later revisions may have been heard of since these were read."""
        known = -1 if self._revision is None else self._revision
        news = [
            c for c in changes.changes if c.revision > max(known, self._revisions.get((c.kind, c.id), -1))
        ]
        documents = {(change.kind, change.id): change.document for change in news}
        if changes.is_everything:
            listed = {(change.kind, change.id) for change in changes.changes}
            documents |= {
                key: None
                for key, at in self._revisions.items()
                if key not in listed and at <= changes.revision
            }
        self._revisions.update({(change.kind, change.id): change.revision for change in news})
        for (kind, key), document in documents.items():
            if document is None:
                self._revisions.pop((kind, key), None)
            if kind not in self._listeners:
                self._unwatched.setdefault(kind, {})[key] = document
        self._revision = max(known, changes.revision)
        notify(self._listeners, documents)

    @asynccontextmanager
    async def locked(self) -> AsyncIterator[None]:
        # One at a time, or those who wait could take every connection from the one who has the lock.
        async with self._turn, self._database.locked(Lock.REGISTRY):
            await self.catch_up()
            yield

    async def change(
        self,
        documents: Mapping[DocumentKey, str | None],
        entries: Sequence[audit_chain.Record],
        first: Callable[[Connection], None] = lambda _: None,
    ) -> None:
        """Store documents with their audit records. `first` runs in the same transaction."""

        def write(connection: Connection) -> tuple[Changes, list[NodeRow]]:
            first(connection)
            for (kind, key), document in documents.items():
                if kind == PROJECT_KIND and document is None and not directory.close_project(connection, key):
                    raise project_in_use()
            return registry.write(connection, documents), nodes.list_all(connection)

        changes, everyone = await self._database.transact(write)
        try:
            await self.hear(changes)
            await self._audit.append(entries)
        finally:
            others = [node for node in everyone if node.is_live and node.id != self._membership.id]
            await self._peers.call_each(
                {node: {"changes": changes} for node in others}, "hear_changes", _TELLING_S
            )

    async def audit(self, entries: Sequence[audit_chain.Record]) -> None:
        await self._audit.append(entries)
