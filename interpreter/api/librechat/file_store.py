"""A user's file store: a session that runs no code, and keeps uploads and results for a day.

LibreChat uploads a file before it says which conversation needs it, and asks for results by id. It has its
own copy of each, and uploads that again if ours is missing or 23 hours old. So a store may drop any file.
"""

import re
from collections import defaultdict
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, suppress
from dataclasses import dataclass
from datetime import datetime
from functools import partial
from typing import Self
from urllib.parse import unquote

from interpreter.api.base_handlers import Services
from interpreter.api.librechat import ids, sessions
from interpreter.api.librechat.ids import Batch
from interpreter.api.librechat.users import ChatPrincipal
from interpreter.common import limits
from interpreter.common.clock import now
from interpreter.errors import NotFound, TooLarge
from interpreter.models import FileEntry, LimitsRequest, SessionUpdate
from interpreter.sessions.session import Session

_KEPT_S = 24 * 3600
# A file's path is the format's version, its batch, its id and its name. One listing thus tells all.
_PATH = re.compile(r"1\.(?P<batch>[\w-]{9})\.(?P<id>[\w-]{21})\.(?P<name>.*)", re.ASCII)
_NEEDS_ESCAPE = re.compile(r"[%/\\\x00-\x1f]")
_MAX_PATH_BYTES = 255
_BLOCK_BYTES = 4 * limits.KIB


def _prefix(batch: Batch, file_id: str | None = None) -> str:
    return f"1.{batch.name}." + ("" if file_id is None else f"{ids.check_id(file_id)}.")


def path_for(batch: Batch, file_id: str, name: str) -> str:
    """Return a file's path in its store. A name that does not fit is left out, as LibreChat has it too."""
    path = _prefix(batch, file_id) + _NEEDS_ESCAPE.sub(lambda found: f"%{ord(found[0]):02X}", name)
    return path if len(path.encode()) <= _MAX_PATH_BYTES else _prefix(batch, file_id)


@dataclass(frozen=True)
class StoredFile:
    """A file in a store."""

    path: str
    batch_name: str
    id: str
    name: str
    size: int
    modified_at: datetime

    @classmethod
    def of(cls, entry: FileEntry) -> Self | None:
        """Read a listing's entry. Return None for what is not a stored file, such as an unfinished upload."""
        if not (found := _PATH.fullmatch(entry.name)):
            return None
        return cls(
            entry.name, found["batch"], found["id"], unquote(found["name"]), entry.size, entry.modified_at
        )


class FileStore:
    """One store, on this node."""

    def __init__(self, services: Services, principal: ChatPrincipal, session: Session) -> None:
        self._services, self._principal, self._session = services, principal, session

    @classmethod
    async def of_batch(cls, services: Services, principal: ChatPrincipal, batch: Batch) -> Self:
        """Return the store that a batch is in, or raise `NotFound`."""
        principal.require_reach(batch)
        if (session := await sessions.find(services, principal, "files", batch.store_key)) is None:
            raise ids.no_such_file()
        return cls(services, principal, session)

    @classmethod
    async def find_or_start(cls, services: Services, principal: ChatPrincipal, key: str) -> Self:
        return cls(
            services, principal, await sessions.find_or_start(services, principal, "files", key, 2 * _KEPT_S)
        )

    async def _list(self, prefix: str, page_items: int = limits.MAX_PAGE_ITEMS) -> list[StoredFile]:
        # A listing is in the order of names, and its cursor is a name in hexadecimal.
        after: str | None = prefix[:-1].encode().hex()
        found: list[FileEntry] = []
        while after is not None and len(found) <= 2 * limits.MAX_LIBRECHAT_STORED_FILES:
            page = await sessions.despite_loss(partial(self._session.files.list, "", after, page_items))
            found += (matching := [entry for entry in page.items if entry.name.startswith(prefix)])
            after = page.next if matching and page.items[-1] is matching[-1] else None
        return list(filter(None, map(StoredFile.of, found)))

    async def files_of(self, batch: Batch) -> list[StoredFile]:
        if not (files := await self._list(_prefix(batch))):
            raise ids.no_such_file()
        return files

    async def find(self, batch: Batch, file_id: str) -> StoredFile:
        if not (files := await self._list(_prefix(batch, file_id), page_items=2)):
            raise ids.no_such_file()
        return files[0]

    def read(self, file: StoredFile) -> AbstractAsyncContextManager[tuple[FileEntry, AsyncIterator[bytes]]]:
        return self._session.files.read(self._principal, file.path)

    async def write(
        self, batch: Batch, file_id: str, name: str, size: int | None, chunks: AsyncIterator[bytes]
    ) -> None:
        """Add a file. Call `make_room` first."""
        await self._session.files.write(self._principal, path_for(batch, file_id, name), size, chunks)

    async def delete(self, file: StoredFile) -> None:
        with suppress(NotFound):
            await self._session.files.delete(self._principal, file.path)

    async def make_room(self, size: int | None) -> None:
        """Drop expired batches, and the oldest until `size` bytes fit. Have the store last another day."""
        disk_mb = self._session.record.limits.disk_mb
        disk = disk_mb * limits.MIB
        if size is not None and size > disk:
            raise TooLarge("disk_full", f"A user's files may have {disk_mb} MB in all (default_disk_mb).")
        room = disk - (min(limits.MAX_LIBRECHAT_BATCH_BYTES, disk // 2) if size is None else size)
        batches: defaultdict[str, list[StoredFile]] = defaultdict(list)
        for file in await self._list("1."):
            batches[file.batch_name].append(file)
        count = 0
        # Whole batches go, as LibreChat takes one of a skill's files for a sign of the rest.
        for files in sorted(batches.values(), key=_written_at, reverse=True):
            room -= sum(file.size + _BLOCK_BYTES for file in files)
            count += len(files)
            is_expired = (now() - _written_at(files)).total_seconds() > _KEPT_S
            if is_expired or room < 0 or count > limits.MAX_LIBRECHAT_STORED_FILES:
                for file in files:
                    await self.delete(file)
        await self._prolong()

    async def _prolong(self) -> None:
        record = self._session.record
        age_s = (now() - record.created_at).total_seconds()
        ttl_s, longer = record.limits.ttl_s, sessions.capped_ttl(self._services, age_s + 2 * _KEPT_S)
        if ttl_s is not None and ttl_s < min(age_s + _KEPT_S, longer):
            update = SessionUpdate(limits=LimitsRequest(ttl_s=longer))
            await self._session.updater.update(self._principal, update)


def _written_at(files: list[StoredFile]) -> datetime:
    return max(file.modified_at for file in files)
