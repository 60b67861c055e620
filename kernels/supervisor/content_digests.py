"""Digests of the workspace's files, to tell a write through mmap from a file that was only opened for one.

Under gVisor the two raise the same event, when the file is closed, and neither changes a time. The digest
must be there beforehand, so it is taken of files that have just changed, as far as that is cheap.
"""

import asyncio
import heapq
import os
import stat
import zlib
from collections.abc import Iterable

from .slices import Steps, run_in_slices
from .workspace import Status
from .workspace_index import WorkspaceIndex

MAX_FILES, MAX_BYTES = 64, 16 << 20
"""How much of what has changed is read after a job, or before one."""
_CHUNK = 256 * 1024


class ContentDigests:
    """A listener to the index, which keeps a digest for each file that it could afford to read."""

    def __init__(self, index: WorkspaceIndex) -> None:
        self._index = index
        self._digests: dict[str, int] = {}
        self._unread: dict[str, int] = {}
        """The sizes of the files that have changed since the last `read_changed`, by path."""
        self._reading = asyncio.Lock()
        index.listeners.append(self)

    def on_change(self, path: str, old: bytes | None, new: bytes | None) -> None:
        status = Status.unpack(new) if new else None
        if path in self._digests and not (old and status and Status.unpack(old).version == status.version):
            del self._digests[path]
        if status and stat.S_ISREG(status.mode) and 0 < status.size <= MAX_BYTES:
            self._unread[path] = status.size
        else:
            self._unread.pop(path, None)

    def on_overflow(self) -> None:
        self._digests.clear()
        self._unread.clear()

    async def read_changed(self) -> None:
        """Digest the files that have had events, and report those whose contents alone have changed."""
        async with self._reading:
            if not self._unread:
                return
            unread, self._unread = self._unread, {}
            # Files with a digest must be compared. Of the others, the larger are likelier to be mapped.
            paths = heapq.nlargest(MAX_FILES, unread, key=lambda path: (path in self._digests, unread[path]))
            chosen, room = [], MAX_BYTES
            for path in paths:
                if unread[path] <= room:
                    room -= unread.pop(path)
                    chosen.append(path)
            for path in unread:
                self._digests.pop(path, None)
            await run_in_slices(self._read(chosen))

    def _read(self, paths: Iterable[str]) -> Steps[None]:
        for path in paths:
            indexed = self._index.get(path)
            digest = yield from _digest(f"{self._index.root}/{path}", indexed)
            before = self._digests.pop(path, None)
            if digest is not None and indexed == self._index.get(path):
                self._digests[path] = digest
                if before not in (None, digest):
                    self._index.report_write(path)


def _digest(path: str, indexed: bytes | None) -> Steps[int | None]:
    """Return a file's CRC, up to the size that the index has for it, or None if it cannot be read."""
    size, digest = Status.unpack(indexed).size if indexed else 0, 0
    try:
        # A running process may have put a link or a FIFO in the file's place.
        descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
        try:
            for start in range(0, min(size, MAX_BYTES), _CHUNK):
                digest = zlib.crc32(os.pread(descriptor, _CHUNK, start), digest)
                yield None
        finally:
            os.close(descriptor)
    except OSError:
        return None
    return digest
