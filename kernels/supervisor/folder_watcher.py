"""A record of the changes in one folder, which is kept until the host takes them."""

import asyncio
import errno
import os
from collections import deque
from contextlib import suppress
from typing import Any, NamedTuple

from ..files import entries
from ..files.entries import REPLACING_SUFFIX, UPLOAD_PREFIX, os_error
from ..files.names import escape
from . import inotify, procfs
from .base import WORKSPACE, CallError, spawn
from .files import open_path, user_access
from .slices import Steps, run_in_slices
from .workspace import entries_of, join, opened_folder, split

# The image never changes, and a volume's folder that is watched and then removed would fail a restore.
_WATCHABLE = (f"{WORKSPACE}/", "/tmp/", "/dev/shm/")
_MOVE_SELF, _IGNORED = 0x800, 0x8000
_KINDS = {
    inotify.CREATE: "create",
    inotify.MOVED_TO: "create",
    inotify.MODIFY: "write",
    inotify.ATTRIB: "chmod",
    inotify.MOVED_FROM: "rename",
    inotify.DELETE: "remove",
}
_MASK = sum(_KINDS) | _MOVE_SELF
_DRAIN_DELAY_S = 0.02


class Limits(NamedTuple):
    """What one watcher may hold."""

    folders: int
    changes: int
    name_chars: int
    """The length of all the untaken changes' names together."""


class _OverLimit(Exception):
    """A watcher has reached one of its limits. The message says which."""


def _resolve(path: str) -> str:
    """Return the real path of a folder that may be watched."""
    with user_access():
        descriptor = open_path(path, os.O_RDONLY | os.O_DIRECTORY)
        try:
            real = os.readlink(procfs.path(f"self/fd/{descriptor}"))
        finally:
            os.close(descriptor)
        if not f"{real}/".startswith(_WATCHABLE):
            raise os_error(errno.EINVAL, "Only folders in the workspace, /tmp and /dev/shm can be watched")
    return real


class FolderWatcher:
    """Turns inotify's events into changes, each a kind and a name below the folder.

    Past a limit it stops watching, and says so once the changes that it holds have been taken.
    """

    def __init__(self, path: str, limits: Limits, *, recursive: bool, with_entries: bool) -> None:
        self._path, self._root, self._limits = path, _resolve(path), limits
        self._is_recursive, self._with_entries = recursive, with_entries
        self._changes: deque[tuple[str, str]] = deque()
        self._name_chars = 0
        self._paths: dict[int, str] = {}
        """The path of each watched folder, by the number of its watch."""
        self._moved: set[int] = set()
        """The watches of folders that were moved, and have not been found again."""
        self._found: set[str] = set()
        """The entries of new folders that were reported from a listing. An event for one may follow."""
        self._upload = ""
        """The scratch name of an upload, if the last event was its move into place."""
        self._failure = ""
        self._reading = asyncio.Lock()
        self.has_news = asyncio.Event()
        """Set while `take` has something to say."""
        with user_access():
            self._inotify = inotify.Inotify()
        self._is_open = True

    async def start(self) -> None:
        try:
            await run_in_slices(self._while_open(self._add_tree("", report=False)))
        except _OverLimit as error:
            raise CallError("over_limit", str(error)) from None
        if not self._paths:
            raise CallError("ENOENT", "The folder is gone")
        self._await_events()

    def close(self) -> None:
        """Stop watching. The changes so far can still be taken."""
        if self._is_open:
            self._is_open = False
            self._inotify.close()
            for table in (self._paths, self._moved, self._found):
                table.clear()

    async def take(self, most: int) -> list[dict[str, Any]]:
        """Remove and return the oldest changes, of all that were made before this call."""
        await self._read_events()
        if self._failure and not self._changes:
            raise CallError("over_limit", self._failure)
        taken = [self._changes.popleft() for _ in range(min(most, len(self._changes)))]
        self._name_chars -= sum(len(name) for _, name in taken)
        if not (self._changes or self._failure):
            self.has_news.clear()
        with user_access():
            return [
                {"kind": kind, "name": escape(name), "entry": self._entry(kind, name)} for kind, name in taken
            ]

    def _entry(self, kind: str, name: str) -> dict[str, Any] | None:
        if self._with_entries and kind not in ("remove", "rename"):
            folder, base = split(name)
            with suppress(OSError), opened_folder(self._root, folder) as descriptor:
                if self._is_at(descriptor, folder):
                    status = os.lstat(base, dir_fd=descriptor)
                    target = entries.link_target(status, base, descriptor)
                    return entries.entry(os.path.join(self._path, name), status, target)
        return None

    def _is_at(self, descriptor: int, path: str) -> bool:
        """Return whether an open folder is at this path, and was not reached through a link."""
        return os.readlink(procfs.path(f"self/fd/{descriptor}")) == f"{self._root}/{path}".rstrip("/")

    # Reading events

    def _await_events(self) -> None:
        if self._is_open:
            self._inotify.on_next_event(self._drain)

    async def _drain(self) -> None:
        """Empty inotify's queue soon, since gVisor does not bound it."""
        await asyncio.sleep(_DRAIN_DELAY_S)
        await self._read_events()
        self._await_events()

    async def _read_events(self) -> None:
        # Shielded, as a call that is abandoned halfway must not lose the events that it has read.
        await asyncio.shield(spawn(self._read_queued_events()))

    async def _read_queued_events(self) -> None:
        async with self._reading:
            try:
                await run_in_slices(self._while_open(self._take_in()))
            except _OverLimit as error:
                self._failure = str(error)
                self.has_news.set()
                self.close()

    def _while_open(self, steps: Steps[None]) -> Steps[None]:
        """Do the steps, but none after `close`: the descriptor's number may be another file's by then."""
        with suppress(StopIteration):
            while self._is_open:
                yield next(steps)
        steps.close()

    def _take_in(self) -> Steps[None]:
        queued = self._inotify.queued_bytes()
        while queued > 0:
            size, events = self._inotify.read()
            queued -= size
            for event in events:
                yield from self._on_event(*event)
                yield None
        if not self._inotify.queued_bytes():
            self._found.clear()
        while self._moved:
            self._inotify.unwatch(self._moved.pop())

    def _on_event(self, watch: int, mask: int, name: str) -> Steps[None]:
        upload, self._upload = self._upload, ""
        if mask & inotify.OVERFLOW:
            raise _OverLimit("The folder changed faster than could be followed")
        if (folder := self._paths.get(watch)) is None:
            return
        if not name:
            self._on_own_event(watch, mask)
        elif name.startswith(UPLOAD_PREFIX):
            self._upload = name if mask & inotify.MOVED_FROM else ""
        elif upload and mask & inotify.MOVED_TO:
            # An upload is renamed into place, but is to look like a plain write.
            if not upload.endswith(REPLACING_SUFFIX):
                self._report_creation(join(folder, name))
            self._report("write", join(folder, name))
        else:
            yield from self._on_entry_event(join(folder, name), mask)

    def _on_own_event(self, watch: int, mask: int) -> None:
        """Handle an event of a watched folder itself. For any but the top one, its parent has one too."""
        if not self._paths[watch] and mask & (_MOVE_SELF | _IGNORED):
            self._report("rename" if mask & _MOVE_SELF else "remove", ".")
            self.close()
        elif mask & _IGNORED:
            del self._paths[watch]

    def _on_entry_event(self, path: str, mask: int) -> Steps[None]:
        kind = _KINDS.get(mask & ~inotify.IS_FOLDER)
        if kind == "create":
            self._report_creation(path)
        elif kind:
            self._report(kind, path)
        if kind in ("remove", "rename"):
            self._found.discard(path)
        if self._is_recursive and mask & inotify.IS_FOLDER:
            if kind == "create":
                yield from self._add_tree(path, report=bool(mask & inotify.CREATE))
            elif kind == "rename":
                for watch in [w for w, at in self._paths.items() if f"{at}/".startswith(f"{path}/")]:
                    del self._paths[watch]
                    self._moved.add(watch)

    def _report_creation(self, path: str) -> None:
        if path in self._found:
            self._found.remove(path)
        else:
            self._report("create", path)

    def _report(self, kind: str, name: str) -> None:
        if self._changes and self._changes[-1] == (kind, name):
            return
        self._name_chars += len(name)
        if len(self._changes) >= self._limits.changes or self._name_chars > self._limits.name_chars:
            raise _OverLimit(f"{len(self._changes):,} changes were waiting to be read, and more came")
        self._changes.append((kind, name))
        self.has_news.set()

    # Watching folders

    def _add_tree(self, top: str, *, report: bool) -> Steps[None]:
        """Watch a folder and, if recursive, all below it. With `report`, what they hold counts as new."""
        folders = [top]
        while folders:
            path = folders.pop()
            # A folder may be gone already, or closed to the user.
            with suppress(OSError), opened_folder(self._root, path) as descriptor:
                if not self._is_at(descriptor, path) or not self._add(descriptor, path):
                    continue
                for entry in entries_of(descriptor) if self._is_recursive else ():
                    if report:
                        self._report_found(join(path, entry.name), entry)
                    if entry.is_dir(follow_symlinks=False):
                        folders.append(join(path, entry.name))
                        self._require_room(len(folders))
                    yield None
            yield None

    def _add(self, descriptor: int, path: str) -> bool:
        """Watch an open folder. Return False if it is watched under this path already."""
        try:
            watch = self._inotify.watch(descriptor, _MASK)
        except OSError as error:
            raise _OverLimit(f"A folder could not be watched ({error.strerror})") from None
        is_new, self._paths[watch] = self._paths.get(watch) != path, path
        self._moved.discard(watch)
        self._require_room(0)
        return is_new

    def _require_room(self, more: int) -> None:
        if len(self._paths) + more > self._limits.folders:
            raise _OverLimit(f"The folder holds more than {self._limits.folders:,} folders")

    def _report_found(self, path: str, entry: os.DirEntry[str]) -> None:
        """Report an entry that was made before its new folder could be watched."""
        self._report("create", path)
        if len(self._found) < self._limits.changes:
            self._found.add(path)
        with suppress(OSError):
            if entry.is_file(follow_symlinks=False) and entry.stat(follow_symlinks=False).st_size:
                self._report("write", path)
