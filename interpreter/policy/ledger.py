"""Changes to projects, tokens and secrets: each is stored with its audit record before it takes effect."""

import asyncio
from collections.abc import Callable, Mapping
from typing import TypeVar

from pydantic import BaseModel

from interpreter.store import chain
from interpreter.store.registry import Key, Registry

Document = TypeVar("Document", bound=BaseModel)


class Ledger:
    def __init__(self, registry: Registry) -> None:
        self._registry = registry
        self.turn = asyncio.Lock()
        """Held from a change's checks to its end."""

    async def load(self, kind: str, model: type[Document]) -> list[Document]:
        return list(map(model.model_validate_json, await self._registry.documents(kind)))

    async def change(
        self, documents: Mapping[Key, BaseModel | None], *entries: chain.Record, then: Callable[[], object]
    ) -> None:
        """`then` brings memory into line, even if the caller leaves."""

        async def carry_out() -> None:
            encoded = {key: model.model_dump_json() if model else None for key, model in documents.items()}
            await self._registry.change(encoded, entries)
            then()
            # A power cut must not bring back a revoked token.
            await self._registry.flush()

        changing = asyncio.create_task(carry_out())
        try:
            await asyncio.shield(changing)
        except asyncio.CancelledError:
            await asyncio.wait([changing])
            raise
