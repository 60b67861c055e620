"""Keeps the projects' names for images, with their quotas, and has the library find images by them."""

import asyncio
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable
from pathlib import Path

from interpreter.common import limits
from interpreter.common.tasks import in_thread
from interpreter.errors import TooMany
from interpreter.policy.audited_store import AuditedStore
from interpreter.policy.projects import Projects
from interpreter.project_images.documents import IMAGE_KIND, StoredImage
from interpreter.project_images.sharing import ImageSharing
from interpreter.sandbox import assets
from interpreter.sandbox.images.library import ImageLibrary


def _size(images: Iterable[StoredImage]) -> int:
    return sum({image.digest: image.size_bytes for image in images}.values())


class ProjectImageCatalog:
    """All projects' images, held in memory."""

    def __init__(
        self,
        store: AuditedStore,
        projects: Projects,
        sharing: ImageSharing,
        library: ImageLibrary | None,
        data_folder: Path,
    ) -> None:
        self._store, self._projects, self._sharing = store, projects, sharing
        self._library, self._data_folder = library, data_folder
        self.by_id: dict[str, StoredImage] = {}
        self._by_project: dict[str, list[StoredImage]] = {}
        self._sizes: dict[str, int] = {}
        self._freed_by_replacing: dict[str, int] = {}
        self._claiming = asyncio.Lock()

    async def load(self) -> None:
        await self._store.watch(IMAGE_KIND, StoredImage, self._apply)

    def _apply(self, changed: list[StoredImage], removed_ids: list[str]) -> None:
        self.by_id.update({image.id: image for image in changed})
        for image_id in removed_ids:
            self.by_id.pop(image_id, None)
        images, by_project = self.by_id.values(), defaultdict(list)
        for image in images:
            by_project[image.project_id].append(image)
        # Each of these is replaced whole, as the threads of imports read them.
        self._by_project = dict(by_project)
        self._sizes = {project_id: _size(own) for project_id, own in by_project.items()}
        names = Counter(image.digest for image in images)
        self._freed_by_replacing = {i.id: i.size_bytes for i in images if names[i.digest] == 1}
        digests = {image.id: image.digest for image in images}
        if self._library:
            self._library.set_project_names(digests)
            self._sharing.follow(digests)

    def own(self, project_id: str) -> list[StoredImage]:
        return self._by_project.get(project_id, [])

    def require_free_name(self, project_id: str, image_id: str) -> None:
        """Raise if a new name would be one too many."""
        if image_id in self.by_id:
            return
        if len(self.own(project_id)) >= limits.MAX_PROJECT_IMAGES:
            message = f"A project may have {limits.MAX_PROJECT_IMAGES:,} images. Delete some."
            raise TooMany("too_many_images", message)
        if len(self.by_id) >= limits.MAX_IMAGES:
            raise TooMany("too_many_images", f"A server may have {limits.MAX_IMAGES:,} images. Delete some.")

    def require_quota(self, project_id: str, image_id: str, new_bytes: int) -> None:
        """Raise if the project has no room for so many bytes in place of an image. Safe in any thread."""
        kept = self._sizes.get(project_id, 0) - self._freed_by_replacing.get(image_id, 0)
        self._require_within_quota(project_id, kept + new_bytes)

    def require_room(self, image: StoredImage) -> None:
        self.require_free_name(image.project_id, image.id)
        others = (other for other in self.own(image.project_id) if other.id != image.id)
        size = _size([*others, image])
        self._projects.get(image.project_id).note_usage("total_image_mb", size / limits.MIB)
        self._require_within_quota(image.project_id, size)

    def _require_within_quota(self, project_id: str, size: int) -> None:
        limit = self._projects.get(project_id).policy.total_image_mb
        if limit is not None and size > limit * limits.MIB:
            # With no time to try again after, or a client would send the whole image again and again.
            raise TooMany(
                "quota_exceeded",
                f"That image would take the project past its total_image_mb of {limit:,}. "
                "Delete the images that it no longer needs.",
            )

    async def claim(self, unnamed: Collection[str] = ()) -> None:
        """Keep the named images, and these, from collection, also by servers that share the assets."""
        if self._library is None:
            return
        async with self._claiming:
            folder = self._library.folder.parent
            if digests := {*unnamed, *(image.digest for image in self.by_id.values())}:
                await in_thread(assets.claim, folder, self._data_folder, digests)
            else:
                await in_thread(assets.release, folder, self._data_folder)
