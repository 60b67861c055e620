"""Reads and writes a volume's files for a client, with no session, and audits what goes in or out."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from functools import lru_cache
from pathlib import Path

from interpreter.common import limits
from interpreter.common.archives.streams import Archive
from interpreter.common.tasks import Background
from interpreter.errors import RequestError
from interpreter.kernels.files.reading import any_may_be_read
from interpreter.models import FileEntry, Page
from interpreter.policy.roles import Principal
from interpreter.store import audit_chain
from interpreter.store.registry import Registry
from interpreter.volumes import shared_folders
from interpreter.volumes.catalog import Volume, VolumeCatalog
from interpreter.volumes.disks import OWNER
from interpreter.volumes.folder import Folder


class VolumeFiles:
    """The files API of all volumes."""

    def __init__(
        self, catalog: VolumeCatalog, registry: Registry, background: Background, max_upload_mb: int
    ) -> None:
        self._catalog, self._registry, self._background = catalog, registry, background
        self._max_upload_mb = max_upload_mb
        # A folder counts its archives under way, and knows when it last looked for dead uploads.
        self._folder_at = lru_cache(limits.MAX_VOLUMES + limits.MAX_SHARED_FOLDERS)(self._new_folder)

    async def _folder(self, volume: Volume) -> Folder:
        return self._folder_at(await self._catalog.open(volume), volume.name, volume.stored is None)

    def _new_folder(self, root: Path, name: str, is_shared: bool) -> Folder:
        check = shared_folders.require_open_to_code if is_shared else any_may_be_read
        return Folder(
            root,
            OWNER,
            name=name,
            max_upload_mb=self._max_upload_mb,
            trust_links=is_shared,
            check=check,
        )

    async def _audit(self, kind: str, by: Principal, volume: Volume, path: str, **facts: object) -> None:
        """Store a record, even if the client hangs up."""
        entry = audit_chain.entry(
            kind, volume.project_id, actor=by.actor, volume=volume.name, path=path, **facts
        )
        # A full disk must not keep people from their files.
        with suppress(RequestError):
            await asyncio.shield(self._background.spawn(self._registry.audit([entry])))

    async def list(self, volume: Volume, path: str, after: str, limit: int) -> Page[FileEntry]:
        return await (await self._folder(volume)).list(path, after, limit)

    @asynccontextmanager
    async def read(
        self, by: Principal, volume: Volume, path: str
    ) -> AsyncIterator[tuple[FileEntry, AsyncIterator[bytes]]]:
        """Open a file, and yield its entry and its content in chunks. The audit record is stored first."""
        async with (await self._folder(volume)).read(path) as (entry, chunks):
            await self._audit("file_downloaded", by, volume, path, size=entry.size)
            yield entry, chunks

    @asynccontextmanager
    async def archive(self, by: Principal, volume: Volume, path: str) -> AsyncIterator[Archive]:
        """Yield a folder's zip. The audit record is stored first."""
        async with (await self._folder(volume)).archive(path) as archive:
            await self._audit(
                "file_downloaded", by, volume, path or ".", archive=True, **dict(archive.totals)
            )
            yield archive

    async def write(
        self, by: Principal, volume: Volume, path: str, size: int | None, chunks: AsyncIterator[bytes]
    ) -> FileEntry:
        """Replace a file with a stream of chunks. If that fails, the old file stays."""
        volume.require_writable()
        try:
            entry = await (await self._folder(volume)).write(path, size, chunks)
        except asyncio.CancelledError:
            await self._audit("file_uploaded", by, volume, path, unconfirmed=True)
            raise
        await self._audit("file_uploaded", by, volume, path, size=entry.size)
        return entry

    async def delete(self, by: Principal, volume: Volume, path: str, *, recursive: bool) -> None:
        """Delete a file, a link or a folder. That must be empty, unless `recursive`."""
        volume.require_writable()
        deleted: list[int] = []
        try:
            await (await self._folder(volume)).delete(path, recursive, on_end=deleted.append)
        finally:
            if any(deleted):
                await self._audit("file_deleted", by, volume, path, recursive=recursive, entries=deleted[0])
