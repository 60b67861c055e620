"""Stores projects' names for images on a single server. A cluster overrides this to share the images too."""

from collections.abc import Mapping

from pydantic import BaseModel

from interpreter.policy.audited_store import AuditedStore
from interpreter.store import audit_chain
from interpreter.store.registry import DocumentKey


class ImageSharing:
    """Stores names, and brings images and requests to the nodes that need them."""

    node_id = ""

    def __init__(self, store: AuditedStore) -> None:
        self._store = store

    async def upload(self, digest: str) -> None:
        """Put an image where all nodes can fetch it."""

    async def commit(
        self, documents: Mapping[DocumentKey, BaseModel | None], *entries: audit_chain.Record
    ) -> None:
        """Store documents as `AuditedStore` does, and keep just the uploads that they name."""
        await self._store.commit(documents, *entries)

    def follow(self, digests: Mapping[str, str]) -> None:
        """Hear which digest each qualified name now stands for."""

    async def is_other_live_node(self, node_id: str) -> bool:
        return False

    async def forward_to(self, node_id: str) -> None:
        """Have the request served by a node instead, if that is another and is alive."""
