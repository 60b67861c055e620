"""Reads all that is in a folder, as batches of items for an archive. docs/reference/link.md has the items."""

import errno
import os
import stat
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from typing import Any, NamedTuple

from .entries import OPEN_FILE, OPEN_FOLDER, UPLOAD_PREFIX, os_error

_BATCH_ITEMS = 500
_BATCH_BYTES = 256 * 1024
_LEFT_OUT_FOR = {
    errno.EACCES: "unreadable",
    errno.EPERM: "unreadable",
    # Another process holds a lease on it.
    errno.EAGAIN: "unreadable",
    errno.ENOENT: "gone",
    errno.ESTALE: "gone",
    # Each of these says that the name is now of another type.
    errno.ELOOP: "gone",
    errno.ENOTDIR: "gone",
    errno.ENXIO: "gone",
    errno.EINVAL: "gone",
}
"""The errors that concern one entry. Any other fails the whole archive."""


Check = Callable[[os.stat_result], None]
"""Raises `OSError` for a file or a folder that must not be read."""


def any_may_be_read(_: os.stat_result) -> None:
    pass


class Limits(NamedTuple):
    """The largest folder that is read."""

    max_entries: int
    max_depth: int
    max_bytes: int
    max_path_bytes: int
    max_all_paths_bytes: int


class _Found(NamedTuple):
    """A name in a folder that is open until the walk goes on."""

    folder: int
    name: str
    depth: int
    status: os.stat_result | str
    """Its status, or else the reason that it is left out."""


class _Level(NamedTuple):
    """A folder that the walk is in."""

    descriptor: int
    path_bytes: int
    names: list[str]


def _too_large(what: str) -> OSError:
    return os_error(errno.EFBIG, f"The folder has {what}, which is the limit for an archive")


def _reason(error: OSError) -> str:
    if error.errno not in _LEFT_OUT_FOR:
        raise error
    return _LEFT_OUT_FOR[error.errno]


class _Walk:
    """One pass over a tree, by name and parents first. It stays on one file system."""

    def __init__(self, top: int, limits: Limits, check: Check) -> None:
        self._check = check
        self._top, self._limits, self._device = top, limits, os.fstat(top).st_dev
        self._levels: list[_Level] = []
        self._all_paths_bytes = 0
        self.entries = self.size = 0

    def run(self) -> Generator[_Found | None, None, None]:
        levels = self._levels
        try:
            yield from self._enter(os.open(".", OPEN_FOLDER, dir_fd=self._top), 0)
            while levels:
                if not (level := levels[-1]).names:
                    os.close(levels.pop().descriptor)
                    continue
                name, depth = level.names.pop(), len(levels) - 1
                status, inner = self._look_at(level.descriptor, name)
                if inner is not None:
                    yield from self._enter(inner, level.path_bytes + len(os.fsencode(name)) + 1)
                yield _Found(level.descriptor, name, depth, status)
        finally:
            while levels:
                os.close(levels.pop().descriptor)

    def _look_at(self, folder: int, name: str) -> tuple[os.stat_result | str, int | None]:
        """Return a name's status or the reason to leave it out, and its descriptor if it is a folder."""
        if name.startswith(UPLOAD_PREFIX):
            return "upload", None
        try:
            self._check(status := os.lstat(name, dir_fd=folder))
            inner = os.open(name, OPEN_FOLDER, dir_fd=folder) if stat.S_ISDIR(status.st_mode) else None
        except OSError as error:
            return _reason(error), None
        if inner is not None and os.fstat(inner).st_dev != self._device:
            os.close(inner)
            return "mount", None
        if stat.S_ISREG(status.st_mode):
            self.size += status.st_size
            if self.size > self._limits.max_bytes:
                raise _too_large(f"more than {self._limits.max_bytes:,} bytes")
        elif stat.S_ISLNK(status.st_mode):
            self._count_path(status.st_size)
        elif inner is None:
            return "special", None
        return status, inner

    def _enter(self, descriptor: int, path_bytes: int) -> Iterator[None]:
        limits, names = self._limits, list[str]()
        self._levels.append(_Level(descriptor, path_bytes, names))
        with os.scandir(descriptor) as entries:
            for entry in entries:
                self.entries += 1
                if self.entries > limits.max_entries:
                    raise _too_large(f"more than {limits.max_entries:,} entries")
                if len(self._levels) > limits.max_depth:
                    raise _too_large(f"more than {limits.max_depth:,} levels")
                self._count_path(path_bytes + len(os.fsencode(entry.name)))
                names.append(entry.name)
                yield None
        names.sort(reverse=True)

    def _count_path(self, size: int) -> None:
        self._all_paths_bytes += size
        if size > self._limits.max_path_bytes:
            raise _too_large(f"a path of more than {self._limits.max_path_bytes:,} bytes")
        if self._all_paths_bytes > self._limits.max_all_paths_bytes:
            raise _too_large(f"more than {self._limits.max_all_paths_bytes:,} bytes of paths")


class FolderReader:
    """Reads an open folder. The caller takes the batch whenever `read` yields True, and at its end."""

    def __init__(self, folder: int, limits: Limits, check: Check = any_may_be_read) -> None:
        self._folder, self._limits, self._check = folder, limits, check
        self._items: list[dict[str, Any]] = []
        self._data = bytearray()

    def measure(self) -> Generator[bool | None, None, dict[str, int]]:
        """Count the entries and bytes without reading a file, so that too large a folder is refused early."""
        walk = _Walk(self._folder, self._limits, self._check)
        with closing(walk.run()) as steps:
            for _ in steps:
                yield None
        return {"entries": walk.entries, "size": walk.size}

    def read(self) -> Generator[bool | None, None, None]:
        """Add every entry to the batch, with the contents of files."""
        with closing(_Walk(self._folder, self._limits, self._check).run()) as steps:
            for found in steps:
                if found:
                    yield from self._add(found)
                yield self._is_full

    def take_batch(self) -> tuple[list[dict[str, Any]], bytes]:
        """Return the items since the last call, and the bytes that those of type `data` count."""
        batch = self._items, bytes(self._data)
        self._items, self._data = [], bytearray()
        return batch

    @property
    def _is_full(self) -> bool:
        return len(self._items) >= _BATCH_ITEMS or len(self._data) >= _BATCH_BYTES

    def _add(self, found: _Found) -> Iterator[bool]:
        if isinstance(status := found.status, str):
            self._leave_out(found, status)
        elif stat.S_ISDIR(status.st_mode):
            self._add_entry("directory", found, status)
        elif stat.S_ISLNK(status.st_mode):
            try:
                target = os.readlink(found.name, dir_fd=found.folder)
            except OSError as error:
                self._leave_out(found, _reason(error))
            else:
                self._add_entry("symlink", found, status, target=os.fsencode(target).hex())
        else:
            yield from self._add_file(found)

    def _add_file(self, found: _Found) -> Iterator[bool]:
        try:
            descriptor = os.open(found.name, OPEN_FILE, dir_fd=found.folder)
        except OSError as error:
            self._leave_out(found, _reason(error))
            return
        try:
            if not stat.S_ISREG((before := os.fstat(descriptor)).st_mode):
                self._leave_out(found, "gone")
                return
            self._add_entry("file", found, before, size=(left := before.st_size))
            while left and (data := os.read(descriptor, min(left, _BATCH_BYTES))):
                left -= len(data)
                self._items.append({"type": "data", "size": len(data)})
                self._data += data
                if left:
                    yield self._is_full
            after = os.fstat(descriptor)
            if left or (after.st_size, after.st_mtime_ns) != (before.st_size, before.st_mtime_ns):
                self._items.append({"type": "changed"})
        finally:
            os.close(descriptor)

    def _add_entry(self, kind: str, found: _Found, status: os.stat_result, **fields: object) -> None:
        mode, modified_s = stat.S_IMODE(status.st_mode), status.st_mtime_ns // 10**9
        self._add_item(kind, found, mode=mode, modified_s=modified_s, **fields)

    def _leave_out(self, found: _Found, why: str) -> None:
        self._add_item("left_out", found, why=why)

    def _add_item(self, kind: str, found: _Found, **fields: object) -> None:
        name = os.fsencode(found.name).hex()
        self._items.append({"type": kind, "depth": found.depth, "name": name, **fields})
