"""The documents of organisations, projects, tokens and secrets."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, nullcontext
from typing import Protocol

from sqlalchemy import Connection, delete, insert, select

from interpreter.store import audit, audit_chain
from interpreter.store.database import Database
from interpreter.store.schema import registry

DocumentKey = tuple[str, str]
"""A document's kind and id."""
Listener = Callable[[Mapping[str, str | None]], None]
"""Takes documents of one kind by their ids. None stands for one that is removed."""


class Registry(Protocol):
    """A table of JSON documents by kind and id, which is also kept in memory by those who watch it."""

    @property
    def sharers(self) -> int:
        """How many nodes serve from it."""

    async def watch(self, kind: str, listener: Listener) -> None:
        """Give the listener all documents of a kind now, and each change once it is stored."""

    def locked(self) -> AbstractAsyncContextManager[None]:
        """Keep other nodes from making changes during the block, having heard of all their earlier ones."""

    async def change(
        self, documents: Mapping[DocumentKey, str | None], entries: Sequence[audit_chain.Record]
    ) -> None:
        """Store documents durably, with their audit records. None removes a document."""

    async def audit(self, entries: Sequence[audit_chain.Record]) -> None:
        """Store the audit records of something that changes no document."""


def notify(listeners: Mapping[str, Listener], documents: Mapping[DocumentKey, str | None]) -> None:
    """Give each listener the changed documents of its kind."""
    for kind, listener in listeners.items():
        if changed := {key: document for (of_kind, key), document in documents.items() if of_kind == kind}:
            listener(changed)


class LocalRegistry:
    """A single server's `Registry`."""

    sharers = 1

    def __init__(self, database: Database) -> None:
        self._database = database
        self._listeners: dict[str, Listener] = {}

    async def documents(self, kind: str) -> dict[str, str]:
        query = select(registry.c.id, registry.c.document).where(registry.c.kind == kind)
        return await self._database.transact(lambda connection: dict(connection.execute(query).all()))

    async def watch(self, kind: str, listener: Listener) -> None:
        listener(await self.documents(kind))
        self._listeners[kind] = listener

    def locked(self) -> AbstractAsyncContextManager[None]:
        return nullcontext()

    async def change(
        self, documents: Mapping[DocumentKey, str | None], entries: Sequence[audit_chain.Record]
    ) -> None:
        def write(connection: Connection) -> None:
            for (kind, key), document in documents.items():
                connection.execute(delete(registry).filter_by(kind=kind, id=key))
                if document is not None:
                    connection.execute(insert(registry).values(kind=kind, id=key, document=document))
            audit.append(connection, entries)

        await self._database.transact(write)
        notify(self._listeners, documents)
        # A power cut must not bring back a revoked token.
        await self._database.flush()

    async def audit(self, entries: Sequence[audit_chain.Record]) -> None:
        await audit.AuditTable(self._database).append(entries)
