"""Creates, finds and deletes volumes. A shared folder is found as one too."""

import asyncio
import shutil
import uuid
from contextlib import AsyncExitStack
from dataclasses import dataclass
from pathlib import Path

from interpreter import models
from interpreter.common import limits
from interpreter.common.clock import now
from interpreter.common.tasks import Background, in_thread
from interpreter.errors import Conflict, Forbidden, Invalid, NotFound, TooMany, Unavailable
from interpreter.policy.audited_store import AuditedStore
from interpreter.policy.projects import Projects
from interpreter.policy.roles import Principal
from interpreter.settings import Settings, SharedFolder
from interpreter.store import audit_chain
from interpreter.volumes import shared_folders
from interpreter.volumes.disks import Disks, StoredVolume
from interpreter.volumes.users import OpenSessions, VolumeUsers

VOLUME_KIND = "volume"
_NAMED_IN_ERRORS = 10


@dataclass(frozen=True)
class Volume:
    """A project's own volume, or a shared folder as that project has it."""

    project_id: str
    source: StoredVolume | SharedFolder

    @property
    def name(self) -> str:
        return self.source.name

    @property
    def stored(self) -> StoredVolume | None:
        """None for a shared folder."""
        return self.source if isinstance(self.source, StoredVolume) else None

    def require_writable(self) -> StoredVolume:
        if self.stored is None:
            message = f"{self.name!r} is a shared folder of the operator's, and so is always read-only."
            raise Forbidden("volume_read_only", message)
        return self.stored

    def view(self) -> models.Volume:
        if self.stored:
            return models.Volume(**self.stored.model_dump(), read_only=False)
        return models.Volume(
            id=self.name,
            project_id=self.project_id,
            name=self.name,
            size_mb=None,
            read_only=True,
            created_at=None,
        )


class VolumeCatalog:
    """All projects' volumes, held in memory and stored on each change."""

    def __init__(
        self,
        settings: Settings,
        store: AuditedStore,
        projects: Projects,
        open_sessions: OpenSessions,
        background: Background,
        *,
        can_mount: bool,
    ) -> None:
        self._settings, self._store, self._projects = settings, store, projects
        self._background, self._can_mount = background, can_mount
        self._disks = Disks(settings)
        self.users = VolumeUsers(self._disks, open_sessions)
        self._by_id: dict[str, StoredVolume] = {}
        self._erasing = asyncio.Lock()

    async def load(self) -> None:
        def apply(changed: list[StoredVolume], removed_ids: list[str]) -> None:
            self._by_id.update({volume.id: volume for volume in changed})
            for volume_id in removed_ids:
                self._by_id.pop(volume_id, None)

        await self._store.watch(VOLUME_KIND, StoredVolume, apply)

    @property
    def has_any(self) -> bool:
        return bool(self._by_id or self._settings.shared_folders)

    def require_mountable(self) -> None:
        if not self._can_mount:
            message = (
                f"The {self._settings.backend} backend has no volumes. The runsc and docker backends do."
            )
            raise Conflict("unsupported_by_backend", message)

    # Finding

    def own(self, project_id: str) -> list[StoredVolume]:
        return [volume for volume in self._by_id.values() if volume.project_id == project_id]

    def of_project(self, project_id: str) -> dict[str, Volume]:
        """Return a project's volumes by name. Its own hides a shared folder that has taken its name since."""
        shared = shared_folders.for_project(self._settings.shared_folders, self._projects, project_id)
        sources: list[StoredVolume | SharedFolder] = [*shared, *self.own(project_id)]
        return {source.name: Volume(project_id, source) for source in sources}

    def named(self, project_id: str, name: str) -> Volume:
        volumes = self.of_project(project_id)
        if name in volumes:
            return volumes[name]
        others = sorted(volumes, key=lambda other: (other.lower() != name.lower(), other))[:_NAMED_IN_ERRORS]
        advice = f"The project has: {', '.join(others)}." if others else "Create it with POST /v1/volumes."
        raise NotFound("volume_not_found", f"There is no volume {name[:128]!r}. {advice}")

    def find(self, principal: Principal, id_or_name: str) -> Volume:
        """Return a volume that the principal can see, by its id or name."""
        principal.require_unbound("reach a volume but through its session")
        if (stored := self._by_id.get(id_or_name.lower())) and principal.can_access(stored.project_id):
            return Volume(stored.project_id, stored)
        return self.named(principal.project_id, id_or_name)

    def page(self, principal: Principal, after: str, limit: int) -> models.Page[models.Volume]:
        """Return a page of the principal's project's volumes, by name."""
        principal.require_unbound("list volumes")
        volumes = self.of_project(principal.project_id)
        names = sorted(name for name in volumes if name > after)
        items = [volumes[name].view() for name in names[:limit]]
        return models.Page(items=items, next=names[limit - 1] if len(names) > limit else None)

    async def open(self, volume: Volume) -> Path:
        """Return the host's folder that has a volume's files."""
        if isinstance(volume.source, StoredVolume):
            return await in_thread(self._disks.open, volume.source)
        if await in_thread(volume.source.path.is_dir):
            return volume.source.path
        message = f"The shared folder {volume.name!r} is missing on the host. Tell the server's operator."
        raise Unavailable("volume_unavailable", message, retry_after_s=30)

    async def describe(self, volume: Volume) -> models.Volume:
        """Return a volume as the API shows it, with what it has used of its cap."""
        view = volume.view()
        if view.size_mb is not None:
            free = (await in_thread(shutil.disk_usage, await self.open(volume))).free
            view.used_mb = max(view.size_mb - free // limits.MIB, 0)
        return view

    def full(self, project_id: str) -> list[str]:
        return [volume.name for volume in self.own(project_id) if self._disks.is_known_full(volume)]

    # Changing

    async def create(self, principal: Principal, request: models.VolumeRequest) -> Volume:
        """Create an empty volume. It goes on if the client leaves."""
        principal.require_unbound("create a volume")
        self.require_mountable()
        size_mb, max_mb = request.size_mb or self._settings.default_volume_mb, self._settings.max_volume_mb
        if size_mb > max_mb:
            message = f"size_mb is {size_mb}, above this server's max_volume_mb of {max_mb}. Ask for less."
            raise Invalid("limit_exceeded", message)
        has_quota = self._projects.get(principal.project_id).policy.total_volume_mb is not None
        cap = self._disks.choose_cap(has_size=has_quota or request.size_mb is not None)
        stored = StoredVolume(
            id=str(uuid.uuid4()),
            project_id=principal.project_id,
            name=request.name,
            size_mb=None if cap == "none" else size_mb,
            cap=cap,
            created_at=now(),
        )
        await asyncio.shield(self._background.spawn(self._create(principal, stored)))
        return Volume(stored.project_id, stored)

    def _require_room(self, stored: StoredVolume) -> None:
        if stored.name in self.of_project(stored.project_id):
            raise Conflict(
                "volume_exists", f"There is a volume {stored.name!r}. Use it, or choose another name."
            )
        own, advice = self.own(stored.project_id), "Delete some, or give each user a subpath of one."
        total_mb = sum(volume.size_mb or 0 for volume in [*own, stored])
        self._projects.get(stored.project_id).require_quota("total_volume_mb", lambda: total_mb)
        if len(own) >= limits.MAX_PROJECT_VOLUMES:
            raise TooMany(
                "too_many_volumes", f"A project may have {limits.MAX_PROJECT_VOLUMES} volumes. {advice}"
            )
        if len(self._by_id) >= limits.MAX_VOLUMES:
            raise TooMany("too_many_volumes", f"A server may have {limits.MAX_VOLUMES:,} volumes. {advice}")

    async def _create(self, principal: Principal, stored: StoredVolume) -> None:
        self._require_room(stored)
        # Outside the lock, which tokens and policies need too.
        await in_thread(self._disks.create, stored)
        async with AsyncExitStack() as undo:
            undo.push_async_callback(self._erase_removed)
            undo.push_async_callback(in_thread, self._disks.set_aside, stored)
            async with self._store.changing():
                self._require_room(stored)
                # A write that fails may have been stored all the same, so from here on the folder stays.
                undo.pop_all()
                await self._commit(principal, "volume_created", stored, stored)

    async def _commit(
        self, principal: Principal, kind: str, volume: StoredVolume, document: StoredVolume | None
    ) -> None:
        facts = {"volume": volume.name, "volume_id": volume.id, "size_mb": volume.size_mb}
        entry = audit_chain.entry(kind, volume.project_id, actor=principal.actor, **facts)
        await self._store.commit({(VOLUME_KIND, volume.id): document}, entry)

    async def delete(self, principal: Principal, volume: Volume) -> None:
        """Delete a volume with its files, unless an open session has it. It goes on if the client leaves."""
        await asyncio.shield(self._background.spawn(self._delete(principal, volume.require_writable())))

    async def _delete(self, principal: Principal, stored: StoredVolume) -> None:
        if users := sorted(await self.users.of(stored)):
            message = (
                f"The volume {stored.name!r} is mounted by {len(users):,} open sessions, hibernated or not, "
                f"such as {', '.join(users[:3])}. Delete those first."
            )
            raise Conflict("volume_in_use", message)
        async with self._store.changing(), AsyncExitStack() as undo:
            if stored.id not in self._by_id:
                raise NotFound("volume_not_found", f"The volume {stored.name!r} has just been deleted.")
            # First, so that a crash leaves no files that nothing would erase.
            await in_thread(self._disks.set_aside, stored)
            undo.push_async_callback(in_thread, lambda: self._disks.set_aside(stored, undo=True))
            await self._commit(principal, "volume_deleted", stored, None)
            undo.pop_all()
        await self._erase_removed()

    async def _erase_removed(self) -> None:
        async with self._erasing:
            await in_thread(self._disks.erase_removed, {*self._by_id})

    async def tidy(self) -> None:
        """Finish deletions that a crash cut short, and forget the sessions that have closed."""
        await self._erase_removed()
        await self.users.forget_closed(list(self._by_id.values()))

    async def close(self) -> None:
        await in_thread(self._disks.unmount_all)
