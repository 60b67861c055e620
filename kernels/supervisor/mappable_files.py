"""Finding the files that may be written through mmap, which changes no time and raises no event.

Such a file is mapped, or is open for reading and writing. Once it is neither, its closing is an event.
"""

import os
import re
from collections.abc import Iterator
from contextlib import suppress

from . import procfs
from .user_helpers import UserHelpers
from .workspace_index import WorkspaceIndex

_FLAGS = re.compile(rb"^flags:\s*(\d+)", re.MULTILINE)


def _read(path: str) -> bytes:
    with open(path, "rb", buffering=0) as file:
        return file.readall()


def _open_for_both(pid: int, device: int) -> Iterator[int]:
    """Yield the inodes on a device that a process has open for both reading and writing."""
    for number in os.listdir(f"/proc/{pid}/fd"):
        with suppress(OSError):
            if (found := os.stat(f"/proc/{pid}/fd/{number}")).st_dev == device:
                flags = _FLAGS.search(_read(f"/proc/{pid}/fdinfo/{number}"))
                if flags and int(flags[1], 8) & os.O_ACCMODE == os.O_RDWR:
                    yield found.st_ino


def _mapped(pid: int, device: int) -> Iterator[int]:
    """Yield the inodes on a device that a process has mapped shared, from a descriptor that could write."""
    shared = rb"^\S+ .(.).s \S+ %02x:%02x (\d+) " % (os.major(device), os.minor(device))
    found = re.findall(shared, _read(f"/proc/{pid}/maps"), re.MULTILINE)
    yield from (int(inode) for access, inode in found if access == b"w")
    # It may have been written before mprotect made it read-only. Only the slower smaps tells.
    if any(access != b"w" for access, _ in found):
        details = re.findall(shared + rb"(?s:.*?)^VmFlags:(.*)", _read(f"/proc/{pid}/smaps"), re.MULTILINE)
        yield from (int(inode) for _, inode, flags in details if b"mw" in flags.split())


def _inodes(pids: list[int], device: int) -> set[int]:
    inodes: set[int] = set()
    for pid in pids:
        # Descriptors first, since a file is mapped before it is closed.
        for find in (_open_for_both, _mapped):
            with suppress(OSError):
                inodes.update(find(pid, device))
    return inodes


class MappableFiles:
    """The finder of such files in the workspace."""

    def __init__(self, index: WorkspaceIndex, helpers: UserHelpers) -> None:
        self._index, self._helpers = index, helpers
        self._latest: set[int] = set()

    async def find(self) -> set[int]:
        """Return their inodes, or the last answer again if the helper was killed or stopped."""
        pids = list(procfs.pids("/proc"))
        if not pids or self._index.is_empty:
            return set()
        device = os.stat(self._index.root).st_dev
        if (found := await self._helpers.ask(lambda: _inodes(pids, device))) is not None:
            self._latest = found
        return self._latest
