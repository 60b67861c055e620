"""Finding the files that may be written through mmap, which changes no time and raises no event.

Such a file is mapped, or is open for reading and writing. Once it is neither, its closing is an event.
"""

import asyncio
import os
import re
import signal
import subprocess
import sys
from contextlib import suppress

from .processes import Launcher
from .slices import Steps, run_in_slices

# The kernel's O_LARGEFILE, which marks what was opened by name: no socket or pipe has it.
_OPENED_BY_NAME = 0o400000 if os.uname().machine == "aarch64" else 0o100000
_FLAGS = re.compile(rb"^flags:\s*(\d+)", re.MULTILINE)
_MAX_DESCRIPTORS = 4000
_HELPER_TIMEOUT_S = 5
# gVisor shows where a descriptor leads only to a process whose real id is its owner's, as ours must never be.
_HELPER = """
import os, sys
for path in sys.argv[2:]:
    try:
        found = os.stat(path)
    except OSError:
        continue
    if found.st_dev == int(sys.argv[1]):
        print(found.st_ino)
"""


def _read(path: str) -> bytes:
    try:
        with open(path, "rb", buffering=0) as file:
            return file.readall()
    except OSError:
        return b""


def _pids() -> list[str]:
    return [name for name in os.listdir("/proc") if name.isdigit() and name != "1"]


def _mapped(device: int) -> Steps[set[int]]:
    """Return the inodes on a device that are mapped shared, from a descriptor that could write."""
    shared = rb"^\S+ .(.).s \S+ %02x:%02x (\d+) " % (os.major(device), os.minor(device))
    inodes: set[int] = set()
    for pid in _pids():
        found = re.findall(shared, _read(f"/proc/{pid}/maps"), re.MULTILINE)
        inodes.update(int(inode) for access, inode in found if access == b"w")
        # It may have been written before mprotect made it read-only. Only the slower smaps tells.
        if any(int(inode) not in inodes for _, inode in found):
            details = re.findall(
                shared + rb"(?s:.*?)^VmFlags:(.*)", _read(f"/proc/{pid}/smaps"), re.MULTILINE
            )
            inodes.update(int(inode) for _, inode, flags in details if b"mw" in flags.split())
        yield None
    return inodes


def _read_write_descriptors() -> Steps[list[str]]:
    """Return the paths in /proc of the descriptors of files that are open for both reading and writing."""
    paths = []
    for pid in _pids():
        with suppress(OSError):
            for number in os.listdir(f"/proc/{pid}/fdinfo"):
                found = _FLAGS.search(_read(f"/proc/{pid}/fdinfo/{number}"))
                if (
                    found
                    and int(found[1], 8) & (os.O_ACCMODE | _OPENED_BY_NAME) == os.O_RDWR | _OPENED_BY_NAME
                ):
                    paths.append(f"/proc/{pid}/fd/{number}")
                yield None
    return paths


class MappableFiles:
    """The finder of such files in the workspace."""

    def __init__(self, root: str, launcher: Launcher) -> None:
        self._root, self._launcher = root, launcher
        self.helpers: set[int] = set()
        """The processes that are looking, which are none of the user's activity."""

    async def find(self) -> set[int]:
        """Return their inodes."""
        device = os.stat(self._root).st_dev
        inodes: set[int] = set()
        # Descriptors first, since a file is mapped before it is closed.
        if descriptors := await run_in_slices(_read_write_descriptors()):
            # The user's own limit on processes may leave no room for one.
            with suppress(OSError, subprocess.SubprocessError):
                inodes = await self._inodes_of(descriptors[:_MAX_DESCRIPTORS], device)
        return inodes | await run_in_slices(_mapped(device))

    async def _inodes_of(self, descriptors: list[str], device: int) -> set[int]:
        reading, writing = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        with open(reading, "rb", buffering=0) as output:
            argv = [sys.executable, "-I", "-S", "-c", _HELPER, str(device), *descriptors]
            stdio = (os.open(os.devnull, os.O_RDONLY), writing, os.open(os.devnull, os.O_WRONLY))
            helper = self._launcher.start(argv, {}, "/", stdio)
            self.helpers.add(helper.pid)
            try:
                # All that it prints fits in the pipe.
                await asyncio.wait_for(helper.exited.wait(), _HELPER_TIMEOUT_S)
            finally:
                self.helpers.remove(helper.pid)
                if not helper.exited.is_set():
                    helper.signal_group(signal.SIGKILL)
            return set(map(int, re.findall(rb"\d{1,20}", output.read(1 << 16) or b"")))
