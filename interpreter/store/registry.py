"""The documents of organisations, projects, tokens and secrets."""

from collections.abc import Mapping, Sequence

from sqlalchemy import Connection, delete, insert, select

from interpreter.store import audit, audit_chain
from interpreter.store.database import Database
from interpreter.store.schema import registry

DocumentKey = tuple[str, str]
"""A document's kind and id."""


class Registry:
    """A table of JSON documents, by kind and id."""

    def __init__(self, database: Database) -> None:
        self._transact, self.flush = database.transact, database.flush

    async def documents(self, kind: str) -> list[str]:
        """Return all the documents of one kind."""
        query = select(registry.c.document).where(registry.c.kind == kind)
        return await self._transact(lambda connection: list(connection.scalars(query)))

    async def change(
        self, documents: Mapping[DocumentKey, str | None], entries: Sequence[audit_chain.Record]
    ) -> None:
        """Write documents and their audit records in one transaction. None removes a document."""

        def write(connection: Connection) -> None:
            for (kind, key), document in documents.items():
                connection.execute(delete(registry).filter_by(kind=kind, id=key))
                if document is not None:
                    connection.execute(insert(registry).values(kind=kind, id=key, document=document))
            audit.append(connection, entries)

        await self._transact(write)
