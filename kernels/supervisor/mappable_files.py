"""Finding the files that may be written through mmap, which changes no time and raises no event.

Such a file is mapped, or is open for reading and writing. Once it is neither, its closing is an event.
"""

import asyncio
import json
import os
import re
import resource
import signal
from collections.abc import Iterator
from contextlib import suppress
from typing import NoReturn

from ..link.pipe import ready
from .processes import send_signal
from .user import GID, UID
from .workspace_index import WorkspaceIndex

_FLAGS = re.compile(rb"^flags:\s*(\d+)", re.MULTILINE)
_HELPER_TIMEOUT_S = 5
_HELPER_EXIT_S = 1
_READ_SIZE = 64 * 1024


def _read(path: str) -> bytes:
    with open(path, "rb", buffering=0) as file:
        return file.readall()


def _open_for_both(pid: str, device: int) -> Iterator[int]:
    """Yield the inodes on a device that a process has open for both reading and writing."""
    for number in os.listdir(f"/proc/{pid}/fd"):
        with suppress(OSError):
            if (found := os.stat(f"/proc/{pid}/fd/{number}")).st_dev == device:
                flags = _FLAGS.search(_read(f"/proc/{pid}/fdinfo/{number}"))
                if flags and int(flags[1], 8) & os.O_ACCMODE == os.O_RDWR:
                    yield found.st_ino


def _mapped(pid: str, device: int) -> Iterator[int]:
    """Yield the inodes on a device that a process has mapped shared, from a descriptor that could write."""
    shared = rb"^\S+ .(.).s \S+ %02x:%02x (\d+) " % (os.major(device), os.minor(device))
    found = re.findall(shared, _read(f"/proc/{pid}/maps"), re.MULTILINE)
    yield from (int(inode) for access, inode in found if access == b"w")
    # It may have been written before mprotect made it read-only. Only the slower smaps tells.
    if any(access != b"w" for access, _ in found):
        details = re.findall(shared + rb"(?s:.*?)^VmFlags:(.*)", _read(f"/proc/{pid}/smaps"), re.MULTILINE)
        yield from (int(inode) for _, inode, flags in details if b"mw" in flags.split())


def _report_as_user(pids: list[str], device: int, output: int) -> NoReturn:
    """Be the helper: become the user for good, and write the inodes as JSON."""
    try:
        signal.set_wakeup_fd(-1)
        os.closerange(0, output)
        os.closerange(output + 1, resource.getrlimit(resource.RLIMIT_NOFILE)[0])
        os.setresgid(GID, GID, GID)
        os.setresuid(UID, UID, UID)
        inodes: set[int] = set()
        for pid in pids:
            # Descriptors first, since a file is mapped before it is closed.
            for find in (_open_for_both, _mapped):
                with suppress(OSError):
                    inodes.update(find(pid, device))
        with open(output, "w") as pipe:
            pipe.write(json.dumps([*inodes]))
    finally:
        os._exit(0)


class MappableFiles:
    """The finder of such files in the workspace.

    gVisor shows a process's files only to one whose real id is the same. The user could signal us if we took
    that, so a forked helper looks.
    """

    def __init__(self, index: WorkspaceIndex) -> None:
        self._index = index
        self._latest: set[int] = set()
        self.helpers: set[int] = set()
        """The processes that are looking, which are none of the user's activity."""

    async def find(self) -> set[int]:
        """Return their inodes, or the last answer again if the helper was killed or stopped."""
        pids = [name for name in os.listdir("/proc") if name.isdigit() and name != "1"]
        if not pids or self._index.is_empty:
            return set()
        with suppress(OSError, ValueError):
            self._latest = set(json.loads(await self._ask_helper(pids)))
        return self._latest

    async def _ask_helper(self, pids: list[str]) -> bytes:
        device, (reading, writing) = os.stat(self._index.root).st_dev, os.pipe()
        with open(reading, "rb", buffering=0) as pipe:
            try:
                if (helper := os.fork()) == 0:
                    _report_as_user(pids, device, writing)
            finally:
                os.close(writing)
            self.helpers.add(helper)
            answer = b""
            try:
                async with asyncio.timeout(_HELPER_TIMEOUT_S):
                    while True:
                        await ready(reading)
                        if not (data := pipe.read(_READ_SIZE)):
                            return answer
                        answer += data
            except BaseException:
                send_signal(helper, signal.SIGKILL)
                raise
            finally:
                asyncio.get_running_loop().call_later(_HELPER_EXIT_S, self.helpers.discard, helper)
