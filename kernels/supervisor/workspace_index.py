"""An index of the workspace, which inotify's events keep up to date.

An event is only a reason to look at a name again: what the index holds always comes from the files.
"""

import asyncio
import errno
import os
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import closing, suppress
from itertools import islice
from typing import Protocol

from ..files.entries import UPLOAD_PREFIX
from . import inotify, procfs
from .base import spawn
from .slices import Steps, run_in_slices
from .workspace import (
    FolderCache,
    Status,
    entries_of,
    inode_of,
    join,
    opened_folder,
    pack_status,
    read_status,
    split,
    walk,
)

MAX_ENTRIES = 250_000
RECOUNT_INTERVAL_S = 10.0
_DRAIN_DELAY_S = 0.05
_MAX_PENDING = 2000
_NAMES_PER_STEP = 64
_ROUNDS = 3
_ARRIVED = inotify.CREATE | inotify.MOVED_TO
# Not an event of inotify's: another name of the same file has changed.
_LINK_CHANGED = 1 << 32


class Listener(Protocol):
    """Whoever wants to know of changes to the index."""

    def on_change(self, path: str, old: bytes | None, new: bytes | None) -> None:
        """Note that an entry may have changed. Its packed status is None where it does not exist."""

    def on_overflow(self) -> None:
        """Note that the index has been dropped, so changes will be missed."""


class _TooLarge(Exception):
    """The workspace has more entries than the index may hold, or more folders than can be watched."""


class WorkspaceIndex:
    """The status of every entry of the workspace, as of the last `refresh`.

    Past `MAX_ENTRIES` it holds nothing and `is_complete` is false, until the workspace has shrunk.
    """

    def __init__(self, root: str) -> None:
        self.root = root
        self.listeners: list[Listener] = []
        self.write_listeners: list[Callable[[str], None]] = []
        """Whoever wants the paths of files that were written, even if their size and mtime do not show it."""
        self.folders: dict[str, dict[str, bytes]] = {}
        """The packed statuses in each folder that could be listed, by name. Parents come first."""
        self.unlistable: set[str] = set()
        self._pending: dict[str, dict[str, int]] = {}
        """The events that have not been looked into, by folder and name."""
        self._paths_by_watch: dict[int, str] = {}
        self._watches_by_path: dict[str, int] = {}
        self._changed_inodes: set[int] = set()
        """Files that have changed under one name, and whose other names are still to be found."""
        self._count = 0
        self._may_have_missed = False
        self._updating = asyncio.Lock()
        self._recount_at = 0.0
        self._start()

    def _start(self) -> None:
        self._inotify = inotify.Inotify()
        self._root_events = _ARRIVED
        self._root_status: bytes | None = None
        self.is_complete = True
        self._inotify.on_next_event(self._drain)

    def close(self) -> None:
        """Stop watching, and drop all entries."""
        if self.is_complete:
            self.is_complete, self._count = False, 0
            self._inotify.close()
            for table in (self.folders, self._pending, self._paths_by_watch, self._watches_by_path):
                table.clear()
            self.unlistable.clear()

    @property
    def is_empty(self) -> bool:
        return self.is_complete and not self._count

    def get(self, path: str) -> bytes | None:
        """Return an entry's packed status, or None if there is no such entry."""
        folder, name = split(path)
        return self.folders[folder].get(name) if folder in self.folders else None

    def paths_of(self, inodes: Collection[int]) -> Iterator[str]:
        """Yield every name of these files."""
        for folder, entries in self.folders.items() if inodes else ():
            yield from (join(folder, name) for name, packed in entries.items() if inode_of(packed) in inodes)

    def report_write(self, path: str) -> None:
        for listener in self.write_listeners:
            listener(path)

    async def refresh(self) -> None:
        """Take in every change that was made before this call."""
        await self._update(max_pending=0)
        if not self.is_complete and time.monotonic() >= self._recount_at:
            self._recount_at = float("inf")
            spawn(self._start_again_if_smaller())

    def retry_unlistable(self) -> None:
        """Have the next refresh try the folders that could not be listed, as the cause may have passed."""
        for path in self.unlistable:
            self._look_again_at(path)

    def find_missed_changes(self) -> Steps[None]:
        """Compare every entry with its file, if a change may have raised no event that names it.

        That takes a hard link which is gone again, since an event names only the link that was used.
        """
        if not self._may_have_missed:
            return
        self._may_have_missed = False
        try:
            with closing(FolderCache(self.root)) as cache:
                for folder, entries in list(self.folders.items()):
                    for name in list(entries):
                        with suppress(OSError):
                            descriptor, _ = cache.locate(join(folder, name))
                            if read_status(name, descriptor) != entries.get(name):
                                self._note(folder, name, inotify.ATTRIB)
                        yield None
        except GeneratorExit:
            self._may_have_missed = True
            raise

    # Reading events

    async def _drain(self) -> None:
        """Empty the queue soon. gVisor does not bound it, and would put it in every checkpoint."""
        await asyncio.sleep(_DRAIN_DELAY_S)
        await self._update(_MAX_PENDING)
        if self.is_complete:
            self._inotify.on_next_event(self._drain)

    async def _update(self, max_pending: int) -> None:
        """Read the events that are queued now, and look into them if they name more than `max_pending`."""
        async with self._updating:
            if not self.is_complete:
                return
            try:
                # A folder that is moved meanwhile is in neither place, until the next round.
                for _ in range(1 if max_pending else _ROUNDS):
                    queued = self._inotify.queued_bytes()
                    if not (queued or self._has_work):
                        break
                    await run_in_slices(self._take_in(queued, max_pending))
            except _TooLarge:
                self.close()
                for listener in self.listeners:
                    listener.on_overflow()

    @property
    def _has_work(self) -> bool:
        return bool(self._root_events or self._pending or self._changed_inodes)

    def _take_in(self, queued: int, max_pending: int) -> Steps[None]:
        while queued > 0:
            size, events = self._inotify.read()
            queued -= size
            for event in events:
                self._on_event(*event)
            yield None
        if not max_pending or sum(map(len, self._pending.values())) > max_pending:
            yield from self._look_into_pending()

    def _on_event(self, watch: int, mask: int, name: str) -> None:
        folder = self._paths_by_watch.get(watch)
        if mask & inotify.OVERFLOW:
            self._root_events |= _ARRIVED
        elif folder is None:
            self._may_have_missed = True
        elif not name:
            # The event of any other folder comes from its parent too.
            self._root_events |= 0 if folder else mask
        elif not name.startswith(UPLOAD_PREFIX):
            # A link may have come and gone unseen: by this name, or in a folder that is not watched yet.
            if mask & inotify.DELETE or (
                mask & _ARRIVED and (mask & inotify.IS_FOLDER or name in self._pending.get(folder, ()))
            ):
                self._may_have_missed = True
            self._note(folder, name, mask)

    def _note(self, folder: str, name: str, events: int) -> None:
        names = self._pending.setdefault(folder, {})
        names[name] = names.get(name, 0) | events

    # Looking at the files

    def _look_into_pending(self) -> Steps[None]:
        """Update the entries that have events. All that is left to do is in attributes, at every yield."""
        while self._has_work:
            if events := self._root_events:
                old, self._root_status, self._root_events = self._root_status, read_status(self.root, None), 0
                self._update_contents("", old, self._root_status, events)
            elif self._pending:
                folder, names = self._pending.popitem()
                batch = [names.popitem() for _ in range(min(len(names), _NAMES_PER_STEP))]
                if names:
                    self._pending[folder] = names
                self._look_at(folder, batch)
            else:
                for path in self.paths_of(self._changed_inodes):
                    self._note(*split(path), _LINK_CHANGED)
                self._changed_inodes.clear()
            if self._count > MAX_ENTRIES:
                raise _TooLarge
            yield None

    def _look_at(self, folder: str, batch: list[tuple[str, int]]) -> None:
        if folder not in self.folders:
            return
        found: list[bytes | None] = []
        with suppress(OSError), opened_folder(self.root, folder) as descriptor:
            own = pack_status(os.fstat(descriptor))
            if self._is_indexed_as(folder, own) and Status.unpack(own).is_listable:
                found = [read_status(name, descriptor) for name, _ in batch]
        if not found:
            self._look_again_at(folder)
            return
        # No event tells that a folder's time has moved with its entries.
        if folder and own != self.get(folder):
            self._set(*split(folder), own)
        for (name, events), new in zip(batch, found, strict=True):
            self._update_entry(folder, name, new, events)

    def _is_indexed_as(self, folder: str, packed: bytes) -> bool:
        indexed = self.get(folder) if folder else self._root_status
        return indexed is not None and inode_of(indexed) == inode_of(packed)

    def _look_again_at(self, folder: str) -> None:
        """Have a folder listed anew, as it is not where or what the index took it to be."""
        if folder:
            self._note(*split(folder), _ARRIVED)
        else:
            self._root_events |= _ARRIVED

    def _update_entry(self, folder: str, name: str, new: bytes | None, events: int) -> None:
        old = self.folders[folder].get(name)
        if new == old and not events & (inotify.MOVED_FROM | _LINK_CHANGED):
            # The event may be that of a file which is still open, and once had this name.
            self._may_have_missed = True
        if new or old:
            statuses = [Status.unpack(packed) for packed in (old, new) if packed]
            # A file with the same status too: all that a write through mmap raises is the file's closing.
            if new != old or not statuses[0].is_folder:
                self._set(folder, name, new)
            if old and new and new != old and events & inotify.MODIFY:
                self.report_write(join(folder, name))
            for status in statuses:
                if status.has_other_names and events != _LINK_CHANGED:
                    self._changed_inodes.add(status.inode)
            if statuses[0].is_folder or statuses[-1].is_folder:
                self._update_contents(join(folder, name), old, new, events)

    def _set(self, folder: str, name: str, new: bytes | None) -> None:
        entries = self.folders[folder]
        old = entries.get(name)
        if new:
            entries[name] = new
        else:
            del entries[name]
        self._count += bool(new) - bool(old)
        for listener in self.listeners:
            listener.on_change(join(folder, name), old, new)

    def _update_contents(self, path: str, old: bytes | None, new: bytes | None, events: int) -> None:
        """List a folder anew, unless it is the same one as before, and can still be listed."""
        status = Status.unpack(new) if new else None
        is_same = old and status and inode_of(old) == status.inode and not events & _ARRIVED
        if is_same and status and status.is_listable and path in self.folders:
            return
        self._drop_contents(path)
        if status and status.is_folder and not (status.is_listable and self._list(path, status.inode)):
            self.unlistable.add(path)

    def _drop_contents(self, top: str) -> None:
        paths = [top]
        while paths:
            self.unlistable.discard(path := paths.pop())
            if path not in self.folders:
                continue
            for name, packed in list(self.folders[path].items()):
                self._set(path, name, None)
                if (status := Status.unpack(packed)).is_folder:
                    paths.append(join(path, name))
                elif status.has_other_names:
                    self._changed_inodes.add(status.inode)
            del self.folders[path]
            self._pending.pop(path, None)
            if self._paths_by_watch.get(watch := self._watches_by_path.pop(path)) == path:
                del self._paths_by_watch[watch]

    def _list(self, path: str, inode: int) -> bool:
        """Watch a folder and note all its names. Return whether that could be done."""
        try:
            with opened_folder(self.root, path) as descriptor:
                # It may have been replaced, or moved with a link left in the place of a folder above it.
                place = os.readlink(procfs.path(f"self/fd/{descriptor}"))
                if os.fstat(descriptor).st_ino != inode or place != f"{self.root}/{path}".rstrip("/"):
                    return False
                watch = self._inotify.watch(descriptor)
                names = [entry.name for entry in islice(entries_of(descriptor), MAX_ENTRIES + 1)]
        except OSError as error:
            if error.errno == errno.ENOSPC:
                raise _TooLarge from None
            return False
        if (earlier := self._paths_by_watch.get(watch)) is not None:
            self._look_again_at(earlier)
        self._paths_by_watch[watch], self._watches_by_path[path], self.folders[path] = path, watch, {}
        if names:
            self._pending[path] = dict.fromkeys(names, _ARRIVED)
        return True

    async def _start_again_if_smaller(self) -> None:
        def is_small() -> Steps[bool]:
            for count, _ in enumerate(walk(self.root, set())):
                if count >= MAX_ENTRIES:
                    return False
                yield None
            return True

        if await run_in_slices(is_small()):
            self._start()
        self._recount_at = time.monotonic() + RECOUNT_INTERVAL_S
