"""What the API can do with images: list and describe them, and pull, upload and delete a project's own."""

import asyncio
import re
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path

from interpreter import models
from interpreter.common import limits
from interpreter.common.tasks import Background, in_thread
from interpreter.errors import (
    ClusterUnavailable,
    Conflict,
    Forbidden,
    Invalid,
    NotFound,
    RequestError,
    SetupError,
    TooLarge,
)
from interpreter.models.images import IMAGE_NAME
from interpreter.policy.access_control import AccessControl
from interpreter.policy.roles import Principal
from interpreter.project_images.catalog import ProjectImageCatalog
from interpreter.project_images.documents import IMAGE_KIND, IMPORT_KIND, StoredImage, qualified
from interpreter.project_images.importer import INTERRUPTED, Importer
from interpreter.project_images.job import ImportJob, Upload, client_error
from interpreter.project_images.sharing import ImageSharing
from interpreter.sandbox.contract import Backend
from interpreter.sandbox.images import layer_store
from interpreter.sandbox.images.library import HasLibrary, ImageLibrary
from interpreter.sandbox.images.pulling import Pull
from interpreter.sandbox.images.references import allowed_registries
from interpreter.settings import Settings
from interpreter.store import audit_chain

_TIDY_EVERY_S, _LAST_REPLIES_S, _SHUTDOWN_WAIT_S = 60, 10, 10


class ProjectImages:
    """Lists, imports and deletes images for the API. Each call is for the principal's own project."""

    def __init__(
        self,
        settings: Settings,
        backend: Backend,
        access_control: AccessControl,
        sharing: ImageSharing,
        data_folder: Path,
    ) -> None:
        self._settings, self._backend, self._sharing = settings, backend, sharing
        self._store, self._projects = access_control.store, access_control.projects
        self._registries = allowed_registries(settings.image_registries)
        self._library = backend.library if isinstance(backend, HasLibrary) else None
        self._background = Background()
        self._catalog = ProjectImageCatalog(self._store, self._projects, sharing, self._library, data_folder)
        self._importer = Importer(self._store, self._catalog, sharing, self._background)

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Load the names, clear what a killed server has left, and stop all imports when the block ends."""
        await self._catalog.load()
        await self._importer.load()
        if self._library:
            await in_thread(layer_store.remove_abandoned, self._library.folder)
        with suppress(ClusterUnavailable):
            await self._tidy()
        every_s = min(_TIDY_EVERY_S, self._settings.collect_after_s / 2)
        loop = self._background.repeat("project_images", self._tidy, every_s=every_s)
        try:
            yield
        finally:
            loop.cancel()
            self._importer.stop_all()
            await self._background.finish(_SHUTDOWN_WAIT_S)

    async def stop_imports(self) -> None:
        """Begin a shutdown: refuse new imports, and give the running ones a moment to tell their clients."""
        self._importer.stop_all()
        if running := [job.task for job in self._importer.jobs.values()]:
            await asyncio.wait(running, timeout=_LAST_REPLIES_S)

    async def _tidy(self) -> None:
        await self._importer.claim()
        await self._importer.tidy()
        await self.delete_orphans()

    # Reading

    def page(self, principal: Principal, after: str, limit: int) -> models.Page[models.Image]:
        """Return a page of the server's images and the project's, by name, without the failed imports."""
        names = {name for name in self._backend.image_names() if "/" not in name}
        if not principal.session_id:
            records = self._importer.records.values()
            names |= {r.name for r in records if r.project_id == principal.project_id and not r.error}
            names |= {image.name for image in self._catalog.own(principal.project_id)}
        found = sorted(name for name in names if name > after)
        views = (self._view(principal, name, with_failure=False) for name in found[:limit])
        return models.Page(items=list(filter(None, views)), next=found[limit - 1] if found[limit:] else None)

    async def describe(self, principal: Principal, name: str) -> models.Image:
        image_id = qualified(principal.project_id, name)
        await self._importer.forward_if_elsewhere(image_id)
        if (view := self._view(principal, name, with_failure=True)) is None:
            raise _not_found(name)
        if view.state == "importing" and not self._importer.is_running(image_id):
            view.state, view.error = "failed", INTERRUPTED
        return view

    def _view(self, principal: Principal, name: str, *, with_failure: bool) -> models.Image | None:
        if principal.session_id:
            return self._server_view(name)
        image_id = qualified(principal.project_id, name)
        stored, record = self._catalog.by_id.get(image_id), self._importer.records.get(image_id)
        view = self._own_view(stored) if stored else None
        if record is None or (record.error and not with_failure):
            return view or self._server_view(name)
        view = view or models.Image(
            name=name, languages=[], is_default=False, project_id=record.project_id, source=record.source
        )
        view.state, view.error = "failed" if record.error else "importing", record.error
        if not record.error and (job := self._importer.jobs.get(image_id)):
            view.progress = job.tracker.progress.model_copy()
        return view

    def _own_view(self, image: StoredImage) -> models.Image:
        fields = image.model_dump() | {"digest": f"sha256:{image.digest}"}
        return models.Image(**fields, is_default=image.name == self._settings.default_image)

    def _server_view(self, name: str) -> models.Image | None:
        if "/" in name or (image := self._backend.find_image(name)) is None:
            return None
        view = models.Image(
            name=name,
            languages=image.languages,
            is_default=name == self._settings.default_image,
            digest=f"sha256:{image.digest}",
            workdir=image.workdir,
            python_problem=image.python_problem,
        )
        if self._library and self._library.root(image.digest).exists():
            manifest = self._library.manifest(image.digest)
            view.size_bytes, view.created_at = manifest.size_bytes, manifest.created_at
            view.source, view.source_digest = manifest.source, manifest.source_digest
        return view

    # Changing

    def _require_library(self, principal: Principal) -> ImageLibrary:
        principal.require_unbound("import an image")
        if self._library is None:
            raise Conflict(
                "unsupported_by_backend",
                f"The {self._settings.backend} backend takes no images through the API, as its nodes pull "
                "their own. Its operator can add one to kubernetes_images.",
            )
        return self._library

    async def pull(self, principal: Principal, request: models.PullRequest) -> models.Image:
        """Pull an image. It goes on if the client leaves."""
        library = self._require_library(principal)
        try:
            pull = await in_thread(Pull.check, request.source, request.credentials, self._registries)
        except SetupError as refusal:
            if (error := client_error(refusal)).code == "registry_not_allowed":
                await self._audit_refusal(principal, request, error)
            raise error from None
        job = ImportJob(principal, request.name, pull, request.source, request.python, not request.wait)
        job = await self._importer.start(job, library)
        if request.wait:
            return self._own_view(await self._importer.wait(job))
        return await self.describe(principal, request.name)

    async def _audit_refusal(
        self, principal: Principal, request: models.PullRequest, error: RequestError
    ) -> None:
        detail = models.ErrorDetail(code=error.code, message=error.message)
        facts = {"actor": principal.actor, "image": request.name, "source": request.source, "error": detail}
        entry = audit_chain.entry("image_import_failed", principal.project_id, **facts)
        await self._store.registry.audit([entry])

    async def upload(
        self,
        principal: Principal,
        name: str,
        python: str | None,
        size: int | None,
        chunks: AsyncIterator[bytes],
    ) -> models.Image:
        library = self._require_library(principal)
        if not re.fullmatch(IMAGE_NAME, name):
            message = f"{name[:100]!r} cannot name an image: use up to 63 of a-z, 0-9, '.', '_' and '-'."
            raise Invalid("invalid_request", message)
        if (size or 0) > limits.MAX_IMAGE_BYTES:
            raise TooLarge("image_too_large", f"An image may have {limits.MAX_IMAGE_BYTES >> 30} GB.")
        job = ImportJob(principal, name, Upload(size), None, python, is_polled=False)
        return self._own_view(await self._importer.upload(job, library, chunks))

    async def delete(self, principal: Principal, name: str) -> None:
        """Take a name from its image, and stop its import. Its files go once nothing needs them."""
        principal.require_unbound("delete an image")
        await asyncio.shield(asyncio.create_task(self._delete(principal, name)))

    async def _delete(self, principal: Principal, name: str) -> None:
        image_id = qualified(principal.project_id, name)
        await self._importer.forward_if_elsewhere(image_id)
        if job := self._importer.jobs.get(image_id):
            job.stop(Conflict("import_cancelled", f"The image {name!r} was deleted during its import."))
            await asyncio.wait([job.task])
        async with self._store.changing():
            if image_id in self._catalog.by_id or image_id in self._importer.records:
                await self._remove([image_id], principal.actor)
            elif job is None and self._server_view(name):
                message = f"{name!r} is the server's. Its operator can run `cellblock image delete {name}`."
                raise Forbidden("image_read_only", message)
            elif job is None:
                raise _not_found(name)
        await self._importer.claim()

    async def _remove(self, image_ids: list[str], actor: object) -> None:
        images = [image for key in image_ids if (image := self._catalog.by_id.get(key))]
        entries = [
            audit_chain.entry(
                "image_deleted", i.project_id, actor=actor, image=i.name, digest=f"sha256:{i.digest}"
            )
            for i in images
        ]
        keys = [*((IMAGE_KIND, image.id) for image in images), *((IMPORT_KIND, key) for key in image_ids)]
        await self._sharing.commit(dict.fromkeys(keys), *entries)

    async def delete_orphans(self, principal: Principal | None = None) -> None:
        """Delete the images of projects that have been deleted. Their imports fail by themselves."""

        def orphans() -> list[str]:
            images = self._catalog.by_id.values()
            return [image.id for image in images if image.project_id not in self._projects.by_id]

        if orphans():
            async with self._store.changing():
                await self._remove(orphans(), principal and principal.actor)
            await self._importer.claim()


def _not_found(name: str) -> NotFound:
    return NotFound("image_not_found", f"There is no image {name[:128]!r}. List them with GET /v1/images.")
