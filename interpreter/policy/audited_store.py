"""Storage of changes to projects, tokens and secrets, each with its audit record."""

import asyncio
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager
from typing import TypeVar

from pydantic import BaseModel

from interpreter.store import audit_chain
from interpreter.store.registry import DocumentKey, Registry

Document = TypeVar("Document", bound=BaseModel)


class AuditedStore:
    """The stored projects, tokens and secrets. A change takes effect once it is stored, through `watch`."""

    def __init__(self, registry: Registry) -> None:
        self.registry = registry
        self.own_changes = asyncio.Lock()
        """Held by each change that this server makes. Only one that checks nothing takes it alone."""

    @asynccontextmanager
    async def changing(self) -> AsyncIterator[None]:
        """Keep every other change out, from the checks that come before a `commit` to its end."""
        async with self.own_changes, self.registry.locked():
            yield

    async def watch(
        self, kind: str, model: type[Document], apply: Callable[[list[Document], list[str]], None]
    ) -> None:
        """Call `apply` with the new or changed documents of a kind, and the ids of the removed ones."""

        def parse(documents: Mapping[str, str | None]) -> None:
            present = [model.model_validate_json(text) for text in documents.values() if text]
            apply(present, [key for key, text in documents.items() if text is None])

        await self.registry.watch(kind, parse)

    async def commit(
        self, documents: Mapping[DocumentKey, BaseModel | None], *entries: audit_chain.Record
    ) -> None:
        """Store documents with their audit entries, even if the caller is cancelled. None deletes one."""
        encoded = {key: model.model_dump_json() if model else None for key, model in documents.items()}
        task = asyncio.create_task(self.registry.change(encoded, entries))
        try:
            await asyncio.shield(task)
        except asyncio.CancelledError:
            await asyncio.wait([task])
            raise
