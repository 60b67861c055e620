"""Detection of the files that a job created, modified or deleted in the workspace."""

import asyncio
import os
import time
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import NamedTuple

from .base import WORKSPACE, libc
from .user import as_user

MAX_SCANNED = 20_000
MAX_REPORTED = 1000
UPLOAD_PREFIX = ".cellblock-upload-"
_INSTALLED_PACKAGES = f"{WORKSPACE}/.local"
_ENTRIES_PER_BATCH = 200
# IN_MODIFY, IN_ATTRIB, IN_CLOSE_WRITE, IN_MOVED_FROM, IN_MOVED_TO, IN_CREATE, IN_DELETE
_WATCHED_EVENTS = 0x2 | 0x4 | 0x8 | 0x40 | 0x80 | 0x100 | 0x200


class FileStat(NamedTuple):
    """The fields of a file's status that show whether it has changed."""

    size: int
    modified_ns: int
    inode: int


class WorkspaceScan(NamedTuple):
    """The workspace's files at one time. It is incomplete if there were too many to scan."""

    files: dict[str, FileStat]
    is_complete: bool
    taken_ns: int


class ChangeTracker:
    """A cache of the workspace's latest scan.

    It scans again only when inotify has reported something, so a full workspace does not slow every cell.
    """

    def __init__(self) -> None:
        self._inotify: int = libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)
        self._latest: WorkspaceScan | None = None
        self._scanning = asyncio.Lock()

    async def current_scan(self) -> WorkspaceScan:
        """Return an up-to-date scan of the workspace."""
        async with self._scanning:
            # An incomplete scan has left folders unwatched.
            if self._has_events() or self._latest is None or not self._latest.is_complete:
                self._latest = None
                self._latest = await self._scan()
            return self._latest

    def _has_events(self) -> bool:
        try:
            os.read(self._inotify, 1 << 16)
        except BlockingIOError:
            return False
        return True

    async def _scan(self) -> WorkspaceScan:
        # A new instance has no backlog, however many events the old one held.
        os.close(self._inotify)
        self._inotify = libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)
        files: dict[str, FileStat] = {}
        entries, taken_ns = self._walk(), time.time_ns()
        for _ in range(MAX_SCANNED // _ENTRIES_PER_BATCH):
            with as_user():
                batch = list(islice(entries, _ENTRIES_PER_BATCH))
            files.update((path, file_stat) for path, file_stat in batch if file_stat)
            if len(batch) < _ENTRIES_PER_BATCH:
                return WorkspaceScan(files, True, taken_ns)
            await asyncio.sleep(0)
        return WorkspaceScan(files, False, taken_ns)

    def _walk(self) -> Iterator[tuple[str, FileStat | None]]:
        folders = [WORKSPACE]
        for folder in folders:
            libc.inotify_add_watch(self._inotify, os.fsencode(folder), _WATCHED_EVENTS)
            with suppress(OSError), os.scandir(folder) as entries:
                for entry in entries:
                    file_stat = None
                    if entry.is_dir(follow_symlinks=False):
                        if entry.name != "__pycache__" and entry.path != _INSTALLED_PACKAGES:
                            folders.append(entry.path)
                    elif not entry.name.startswith(UPLOAD_PREFIX):
                        with suppress(OSError):
                            status = entry.stat(follow_symlinks=False)
                            file_stat = FileStat(status.st_size, status.st_mtime_ns, status.st_ino)
                    yield entry.path[len(WORKSPACE) + 1 :], file_stat


def compare(before: WorkspaceScan, after: WorkspaceScan) -> tuple[list[dict[str, object]], bool]:
    """Return the changes between two scans, and whether that list is complete."""
    if before is after:
        return [], True
    changes = []
    for path, file_stat in after.files.items():
        if path in before.files:
            if file_stat != before.files[path]:
                changes.append((path, file_stat.size, "modified"))
        elif before.is_complete or file_stat.modified_ns >= before.taken_ns:
            changes.append((path, file_stat.size, "created"))
    if after.is_complete:
        changes += [(path, 0, "deleted") for path in before.files.keys() - after.files.keys()]
    reported: list[dict[str, object]] = [
        {"path": path, "size": size, "change": change}
        for path, size, change in sorted(changes)[:MAX_REPORTED]
    ]
    return reported, before.is_complete and after.is_complete and len(changes) <= MAX_REPORTED
