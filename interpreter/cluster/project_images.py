"""Shares the projects' images across a cluster. The node that imports one uploads it, and all fetch it."""

import asyncio
import logging
import uuid
from collections.abc import Mapping

from pydantic import BaseModel
from sqlalchemy import Connection

from interpreter.cluster.assets import Asset
from interpreter.cluster.membership import Membership
from interpreter.cluster.shared_blobs import SharedBlobs
from interpreter.cluster.shared_registry import SharedRegistry
from interpreter.common.tasks import Background, in_thread
from interpreter.errors import ClusterUnavailable, Conflict, RequestError
from interpreter.project_images.documents import IMAGE_KIND, StoredImage
from interpreter.project_images.sharing import ImageSharing
from interpreter.sandbox.images.library import ImageLibrary
from interpreter.sessions.state.coordinator import Elsewhere, SessionMoving
from interpreter.store import audit_chain
from interpreter.store.cluster import catalog
from interpreter.store.registry import DocumentKey

logger = logging.getLogger(__name__)


def owner_id(image_id: str) -> str:
    """Return the id under which a qualified name refers to its image in the object store."""
    return str(uuid.uuid5(uuid.NAMESPACE_URL, f"cellblock:project-image:{image_id}"))


class ClusterImageSharing(ImageSharing):
    """Uploads the images that this node imports, and fetches those that other nodes have imported."""

    def __init__(
        self,
        library: ImageLibrary,
        registry: SharedRegistry,
        blobs: SharedBlobs,
        membership: Membership,
        background: Background,
    ) -> None:
        self._library, self._registry, self._blobs = library, registry, blobs
        self._membership, self._background = membership, background
        self.node_id = membership.id
        self.has_changed = asyncio.Event()
        self._digests: Mapping[str, str] = {}
        self._fetches: dict[str, asyncio.Event] = {}
        self._failures: dict[str, RequestError] = {}

    async def upload(self, digest: str) -> None:
        await self._blobs.offer([Asset("images", digest).blob])

    async def commit(
        self, documents: Mapping[DocumentKey, BaseModel | None], *entries: audit_chain.Record
    ) -> None:
        def refer(connection: Connection) -> None:
            for (kind, image_id), image in documents.items():
                if kind == IMAGE_KIND:
                    blobs = {Asset("images", image.digest).blob: 0} if isinstance(image, StoredImage) else {}
                    catalog.set_references(connection, owner_id(image_id), image_id.partition("/")[0], blobs)

        encoded = {key: model.model_dump_json() if model else None for key, model in documents.items()}
        try:
            await asyncio.shield(self._background.spawn(self._registry.change(encoded, entries, refer)))
        except catalog.Collected:
            message = "The image could not be stored. Try again."
            raise ClusterUnavailable("object_store_unavailable", message, retry_after_s=1) from None

    def follow(self, digests: Mapping[str, str]) -> None:
        self._digests = digests
        self.has_changed.set()

    async def is_other_live_node(self, node_id: str) -> bool:
        # It may have only just joined.
        if node_id != self.node_id and not self._membership.is_other_live_node(node_id):
            await self._membership.survey()
        return self._membership.is_other_live_node(node_id)

    async def forward_to(self, node_id: str) -> None:
        if await self.is_other_live_node(node_id):
            raise Elsewhere(node_id)

    def require_arrived(self, image_id: str) -> None:
        """Have a request for an image that this node lacks wait for it, and then start again."""
        if (digest := self._digests.get(image_id)) is None:
            return
        if failure := self._failures.pop(digest, None):
            raise failure
        message = f"This node is still fetching the image {image_id.partition('/')[2]!r}. Try again."
        waiting = SessionMoving("image_not_ready", message, retry_after_s=2)
        waiting.is_over, waiting.did_nothing = self._start_fetch(digest), True
        raise waiting

    async def fetch_missing(self) -> None:
        self.has_changed.clear()
        for digest in {*self._digests.values()}:
            if digest in self._digests.values() and not self._library.root(digest).exists():
                await self._start_fetch(digest).wait()

    def _start_fetch(self, digest: str) -> asyncio.Event:
        if digest not in self._fetches:
            self._fetches[digest] = asyncio.Event()
            self._background.spawn(self._fetch(digest))
        return self._fetches[digest]

    async def _fetch(self, digest: str) -> None:
        self._failures.pop(digest, None)
        try:
            await self._blobs.fetch([Asset("images", digest).blob])
            if not self._library.root(digest).exists():
                raise Conflict("image_missing", "The object store has lost the image. Import it again.")
            await in_thread(self._library.share_files_with_similar, digest)
        except RequestError as error:
            logger.warning("an image could not be fetched", extra={"digest": digest, "why": error.message})
            self._failures[digest] = error
        finally:
            self._fetches.pop(digest).set()
