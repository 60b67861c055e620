"""Turning entries of the workspace into the bytes of a tar archive, within a size limit."""

import errno
import hashlib
import os
import stat
from collections.abc import Collection, Iterable
from itertools import groupby

from . import tar_format
from .slices import Steps
from .tar_format import BLOCK, padding
from .workspace import FolderCache, Status

CHUNK = 256 * 1024
# A running process may have put a link or a FIFO in a file's place.
OPEN_FLAGS = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK
_MAX_OPEN = 32
_GONE = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.EINVAL, errno.ENXIO)


def is_archived(status: Status) -> bool:
    """Return whether an entry is of a kind that archives hold, unlike a FIFO or a socket."""
    return stat.S_IFMT(status.mode) in (stat.S_IFREG, stat.S_IFDIR, stat.S_IFLNK)


class LayerWriter:
    """The writer of one archive, into a buffer that its owner empties whenever a step asks for a pause."""

    def __init__(self, root: str, max_bytes: int, mappable: Collection[int]) -> None:
        self.buffer = bytearray()
        self.members = 0
        self.left_out: set[str] = set()
        """The files that the user cannot read or that do not fit, like a huge sparse one."""
        self.missing: list[tuple[str, Status]] = []
        """The files that were no longer where they were looked for."""
        self.digests: dict[int, bytes] = {}
        """The digests of what was written of the `mappable` files, by inode."""
        self._bytes_left = max_bytes - len(tar_format.END)
        self._mappable = mappable
        self._first_names: dict[int, str] = {}
        self._folders = FolderCache(root)
        self._descriptors: list[int] = []

    def close(self) -> None:
        self._close_files()
        self._folders.close()

    def begin_increment(self, removed: bytes) -> Steps[None]:
        """Write an increment's first member. The caller has made sure that it fits."""
        self._begin(
            tar_format.header(tar_format.INCREMENT, tar_format.FILE, 0, len(removed), 0), len(removed)
        )
        self.members = 0
        for start in range(0, len(removed), CHUNK):
            self.buffer += removed[start : start + CHUNK]
            yield len(self.buffer) >= CHUNK
        self.buffer += bytes(padding(len(removed)))

    def add(self, entries: Iterable[tuple[str, str, Status]], *, is_exact: bool = True) -> Steps[None]:
        """Write entries, each given as its path in the archive, its path now, and its status.

        With `is_exact`, a file that has been replaced by one of another size counts as missing.
        """
        for path, source, status in entries:
            try:
                if stat.S_ISREG(status.mode) and status.inode not in self._first_names:
                    yield from self._add_file(path, source, status, is_exact)
                elif is_archived(status):
                    self._add_header(path, source, status)
            except OSError as error:
                if error.errno in _GONE:
                    self.missing.append((path, status))
                else:
                    self.left_out.add(path)
            yield len(self.buffer) >= CHUNK

    def _begin(self, header: bytes, size: int) -> None:
        if (needed := len(header) + size + -size % BLOCK) > self._bytes_left:
            raise OSError(errno.EFBIG, "no room")
        self._bytes_left -= needed
        self.members += 1
        self.buffer += header

    def _add_header(self, path: str, source: str, status: Status) -> None:
        if status.is_folder:
            kind, target = tar_format.FOLDER, ""
        elif status.inode in self._first_names:
            kind, target = tar_format.HARD_LINK, self._first_names[status.inode]
        else:
            folder, name = self._folders.locate(source)
            kind, target = tar_format.SYMLINK, os.readlink(name, dir_fd=folder)
        self._begin(tar_format.header(path, kind, stat.S_IMODE(status.mode), 0, status.modified_s, target), 0)

    def _add_file(self, path: str, source: str, status: Status, is_exact: bool) -> Steps[None]:
        """Write a file's header and contents. Any error is raised before the first byte.

        Under gVisor, system calls take most of a small file's time, so it gets only two of its own.
        """
        if len(self._descriptors) >= _MAX_OPEN:
            self._close_files()
        folder, name = self._folders.locate(source)
        self._descriptors.append(descriptor := os.open(name, OPEN_FLAGS, dir_fd=folder))
        size, mode, modified_s = status.size, status.mode, status.modified_s
        data = _read(descriptor, size + 1, 0) if 0 < size < CHUNK else None
        if data is None or len(data) != size:
            now = os.fstat(descriptor)
            if not stat.S_ISREG(now.st_mode) or (is_exact and now.st_ino != status.inode):
                raise OSError(errno.ENOENT, "replaced")
            data, size, mode, modified_s = None, now.st_size, now.st_mode, now.st_mtime_ns // 10**9
        self._begin(tar_format.header(path, tar_format.FILE, stat.S_IMODE(mode), size, modified_s), size)
        if status.links > 1:
            self._first_names[status.inode] = path
        digest = hashlib.sha256() if status.inode in self._mappable else None
        for start in range(0, size, CHUNK):
            if start:
                yield True
            # The header has promised this many bytes, even if the file shrinks.
            length = min(CHUNK, size - start)
            self.buffer += (piece := data or _read(descriptor, length, start).ljust(length, b"\0"))
            if digest:
                digest.update(piece)
        self.buffer += bytes(-size % BLOCK)
        if digest:
            self.digests[status.inode] = digest.digest()
        # While it is open, a large file that is deleted frees no room.
        if data is None:
            self._close_files()

    def _close_files(self) -> None:
        """Close the files that were read, with one call for each run of consecutive descriptors."""
        for _, run in groupby(enumerate(self._descriptors), lambda pair: pair[1] - pair[0]):
            descriptors = [descriptor for _, descriptor in run]
            os.closerange(descriptors[0], descriptors[-1] + 1)
        self._descriptors.clear()


def _read(descriptor: int, length: int, start: int) -> bytes:
    try:
        return os.pread(descriptor, length, start)
    except OSError:
        return b""


def digest_of(path: str) -> Steps[bytes | None]:
    """Return the digest of a file's contents, or None if it cannot be read."""
    digest = hashlib.sha256()
    try:
        with open(os.open(path, OPEN_FLAGS), "rb", buffering=0) as file:
            for _ in range(0, os.fstat(file.fileno()).st_size, CHUNK):
                digest.update(file.read(CHUNK) or b"")
                yield None
    except OSError:
        return None
    return digest.digest()
