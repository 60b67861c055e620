"""Storage of changes to projects, tokens and secrets, each with its audit record."""

import asyncio
from collections.abc import Callable, Mapping
from typing import TypeVar

from pydantic import BaseModel

from interpreter.store import audit_chain
from interpreter.store.registry import DocumentKey, Registry

Document = TypeVar("Document", bound=BaseModel)


class AuditedStore:
    """The stored projects, tokens and secrets. A change is stored before it takes effect."""

    def __init__(self, registry: Registry) -> None:
        self._registry = registry
        self.lock = asyncio.Lock()
        """The lock that a change holds, from its checks to its end."""

    async def load(self, kind: str, model: type[Document]) -> list[Document]:
        """Return all stored documents of a kind."""
        return list(map(model.model_validate_json, await self._registry.documents(kind)))

    async def commit(
        self,
        documents: Mapping[DocumentKey, BaseModel | None],
        *entries: audit_chain.Record,
        on_stored: Callable[[], object],
    ) -> None:
        """Store documents with their audit entries, and then call `on_stored` to update memory.

        A document that is None is deleted. The change is completed even if the caller is cancelled.
        """

        async def store_and_apply() -> None:
            encoded = {key: model.model_dump_json() if model else None for key, model in documents.items()}
            await self._registry.change(encoded, entries)
            on_stored()
            # A power cut must not bring back a revoked token.
            await self._registry.flush()

        task = asyncio.create_task(store_and_apply())
        try:
            await asyncio.shield(task)
        except asyncio.CancelledError:
            await asyncio.wait([task])
            raise
