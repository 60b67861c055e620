"""The cluster's images. Each is built once and uploaded, and its name is an entry of the registry."""

import asyncio
import logging
import uuid
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager
from typing import Literal

from pydantic import BaseModel
from sqlalchemy import Connection

from interpreter.cluster import assets, project_images
from interpreter.cluster.assets import Asset
from interpreter.cluster.project_images import ClusterImageSharing
from interpreter.cluster.shared_blobs import SharedBlobs
from interpreter.cluster.stores import ClusterStores
from interpreter.common.tasks import in_thread
from interpreter.errors import ClusterUnavailable, SetupError
from interpreter.policy.roles import DEFAULT_PROJECT
from interpreter.project_images.documents import StoredImage
from interpreter.sandbox import host_tools
from interpreter.sandbox.host_tools import Progress
from interpreter.sandbox.provision import image_library
from interpreter.settings import Settings
from interpreter.store.cluster import catalog, registry
from interpreter.store.cluster.database import Lock

logger = logging.getLogger(__name__)
IMAGE_KIND = "image"


class NamedImage(BaseModel):
    """The build that an image's name stands for."""

    format: Literal[1] = 1
    digest: str
    built_at: int


def _owner_id(name: str) -> str:
    return str(uuid.uuid5(uuid.NAMESPACE_URL, f"cellblock:image:{name}"))


class ClusterImages:
    """Keeps one assets folder's images as the cluster has them."""

    def __init__(
        self,
        settings: Settings,
        stores: ClusterStores,
        blobs: SharedBlobs,
        of_projects: ClusterImageSharing | None = None,
    ) -> None:
        self._assets, self._library = settings.assets, image_library(settings)
        self._database, self._blobs = stores.database, blobs
        self._of_projects = of_projects
        self.named: dict[str, NamedImage] = {}
        self._deleted: set[str] = set()
        self.has_changed = asyncio.Event()

    def apply(self, documents: Mapping[str, str | None]) -> None:
        self.named |= {name: NamedImage.model_validate_json(text) for name, text in documents.items() if text}
        for name in (name for name, text in documents.items() if text is None):
            self.named.pop(name, None)
        self.has_changed.set()

    def hear(self, documents: Mapping[str, str | None]) -> None:
        """Apply the changes that a node is told of, and have `install_all` remove the deleted names."""
        self.apply(documents)
        self._deleted |= {name for name, text in documents.items() if text is None}

    def require_arrived(self, name: str) -> None:
        """Raise if a qualified name that this node cannot find is that of an image on its way here."""
        if self._of_projects:
            self._of_projects.require_arrived(name)
        if name in self.named:
            message = f"This node is still fetching the image {name!r}. Try again."
            raise ClusterUnavailable("image_not_ready", message, retry_after_s=2)

    async def refresh(self) -> None:
        self.apply(await self._database.read(lambda connection: registry.of_kind(connection, IMAGE_KIND)))

    def own(self, name: str) -> NamedImage | None:
        """Return the build that a name stands for in this assets folder."""
        if (image := self._library.find(name)) is None:
            return None
        return NamedImage(digest=image.digest, built_at=assets.build_time(self._assets, image.digest))

    def require_same_build(self, digest: str) -> None:
        """Refuse a build of this folder's own, if the cluster has another with the same contents."""
        for name, named in self.named.items():
            if named.digest == digest and named.built_at != assets.build_time(self._assets, digest):
                raise SetupError(
                    f"{Asset('images', digest).path(self._assets)} is not the cluster's build of the image "
                    f"{name}, so sessions' memory could not move between the two. Give a node an empty "
                    "assets_dir, and import a data folder before the first node starts."
                )

    async def install(self, name: str) -> None:
        """Fetch the cluster's image of this name, and give it the name here."""
        if (named := self.named.get(name)) is None or named == self.own(name):
            return
        await self._blobs.fetch([Asset("images", named.digest).blob])
        if not self._library.root(named.digest).exists():
            raise SetupError(f"The object store has lost the image {name}. Build or import it again.")
        self.require_same_build(named.digest)

        def set_name() -> None:
            with host_tools.locked_scratch(self._library.folder, logger.info) as scratch:
                self._library.set_name(name, named.digest, scratch)

        await in_thread(set_name)

    async def install_all(self) -> None:
        self.has_changed.clear()
        while self._deleted:
            if (name := self._deleted.pop()) not in self.named:
                self._library.remove_name(name)
        for name in list(self.named):
            await self.install(name)

    async def push(self, name: str, progress: Progress, *, only_if_new: bool = False) -> None:
        """Upload an image of this assets folder, and have its name stand for it on all nodes."""
        async with self._locked(progress):
            if not (only_if_new and name in self.named):
                await self._push(name, progress)

    @asynccontextmanager
    async def _locked(self, progress: Progress) -> AsyncIterator[None]:
        async with self._database.locked_for_long(
            Lock.IMAGES, lambda: progress("Waiting for another node, which is building or uploading an image")
        ):
            await self.refresh()
            yield

    async def _push(self, name: str, progress: Progress) -> None:
        if (own := self.own(name)) is None:
            raise SetupError(f"There is no image {name!r}. Make it with `cellblock image build` or `import`.")
        if own == self.named.get(name):
            return
        self.require_same_build(own.digest)
        progress(f"Image {name}: uploading it to the cluster")

        async def commit(refer: Callable[[Connection], None]) -> None:
            def write(connection: Connection) -> None:
                refer(connection)
                registry.write(connection, {(IMAGE_KIND, name): own.model_dump_json()})

            await self._database.transact(write)

        await self._blobs.store(
            _owner_id(name), DEFAULT_PROJECT, {Asset("images", own.digest).blob: 0}, commit
        )
        self.named[name] = own

    async def push_of_project(self, document: str) -> None:
        """Upload the image that a document of a single server's project names, for `cluster import`."""
        image = StoredImage.model_validate_json(document)

        async def commit(refer: Callable[[Connection], None]) -> None:
            await self._database.transact(refer)

        blobs = {Asset("images", image.digest).blob: 0}
        await self._blobs.store(project_images.owner_id(image.id), image.project_id, blobs, commit)

    async def delete(self, name: str, progress: Progress) -> bool:
        """Take a name from all nodes, and return whether the cluster had it."""

        def write(connection: Connection) -> None:
            catalog.set_references(connection, _owner_id(name), DEFAULT_PROJECT, {})
            registry.write(connection, {(IMAGE_KIND, name): None})

        async with self._locked(progress):
            if name in self.named:
                await self._database.transact(write)
            return self.named.pop(name, None) is not None

    async def obtain(self, name: str, progress: Progress) -> None:
        """Have an image before the node starts: the cluster's, or else one that is built here for all nodes.

        One that is here already, and that the cluster lacks, is left for the running node to upload.
        """
        await self.refresh()
        own = self.own(name)
        if own and not self._library.needs_build(name) and self.named.get(name, own) == own:
            return
        if name in self.named:
            progress(f"Image {name}: fetching it from the cluster")
            await self.install(name)
        if name not in self.named or self._library.needs_build(name):
            async with self._locked(progress):
                await self.install(name)
                # Not in a thread, so that Ctrl-C stops it. Nothing else runs yet.
                self._library.ensure(name, progress)
                await self._push(name, progress)
