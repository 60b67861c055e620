"""The workspace's entries, as the index and the archives see them. Paths are relative, and "" is the root."""

import os
import stat
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from ..files.entries import UPLOAD_PREFIX

_STATUS = struct.Struct("QIIQqIq")
_INODE = struct.Struct("Q")
_READ_AND_SEARCH = stat.S_IRUSR | stat.S_IXUSR


class Status(NamedTuple):
    """The fields of an entry's status that are saved, or show that it has changed."""

    inode: int
    mode: int
    links: int
    size: int
    modified_s: int
    modified_ns: int
    """The part below a second."""
    changed_ns: int

    @classmethod
    def unpack(cls, packed: bytes) -> "Status":
        return cls._make(_STATUS.unpack(packed))

    @property
    def version(self) -> tuple[int, ...]:
        """The size, and the other fields that most writes change."""
        return self.size, self.modified_s, self.modified_ns, self.inode

    @property
    def is_folder(self) -> bool:
        return stat.S_ISDIR(self.mode)

    @property
    def is_listable(self) -> bool:
        return stat.S_ISDIR(self.mode) and self.mode & _READ_AND_SEARCH == _READ_AND_SEARCH

    @property
    def has_other_names(self) -> bool:
        return self.links > 1 and not stat.S_ISDIR(self.mode)


def pack_status(found: os.stat_result) -> bytes:
    """Return a `Status` as bytes, which take a third of the memory, and no garbage collection."""
    modified = divmod(found.st_mtime_ns, 10**9)
    return _STATUS.pack(
        found.st_ino, found.st_mode, found.st_nlink, found.st_size, *modified, found.st_ctime_ns
    )


def inode_of(packed: bytes) -> int:
    inode: int = _INODE.unpack_from(packed)[0]
    return inode


def read_status(name: str, folder: int | None) -> bytes | None:
    """Return the packed status of a name in an open folder, or None if there is none to be had."""
    try:
        return pack_status(os.lstat(name, dir_fd=folder))
    except OSError:
        return None


def join(folder: str, name: str) -> str:
    return f"{folder}/{name}" if folder else name


def split(path: str) -> tuple[str, str]:
    folder, _, name = path.rpartition("/")
    return folder, name


def open_folder(root: str, path: str) -> int:
    return os.open(f"{root}/{path}" if path else root, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)


@contextmanager
def opened_folder(root: str, path: str) -> Iterator[int]:
    descriptor = open_folder(root, path)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def entries_of(folder: int) -> Iterator[os.DirEntry[str]]:
    """Yield an open folder's entries, but for unfinished uploads."""
    with os.scandir(folder) as entries:
        yield from (entry for entry in entries if not entry.name.startswith(UPLOAD_PREFIX))


def walk(root: str, unlistable: set[str]) -> Iterator[tuple[str, os.DirEntry[str]]]:
    """Yield every entry with its path, parents first. Add the folders that cannot be listed to a set."""
    folders = [""]
    while folders:
        folder = folders.pop()
        try:
            with opened_folder(root, folder) as descriptor:
                for entry in entries_of(descriptor):
                    yield (path := join(folder, entry.name)), entry
                    if entry.is_dir(follow_symlinks=False):
                        folders.append(path)
        except OSError:
            unlistable.add(folder)


class FolderCache:
    """The last folder that was opened. Entries come folder by folder, and a short name is found faster."""

    def __init__(self, root: str) -> None:
        self._root = root
        self._path: str | None = None
        self._descriptor = -1

    def locate(self, path: str) -> tuple[int, str]:
        """Return the descriptor of a path's folder, which lasts until the next call, and its name in that."""
        folder, _, name = path.rpartition("/")
        if folder != self._path:
            self.close()
            self._descriptor, self._path = open_folder(self._root, folder), folder
        return self._descriptor, name

    def close(self) -> None:
        if self._path is not None:
            os.close(self._descriptor)
            self._path = None
