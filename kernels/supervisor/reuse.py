"""Puts a sandbox back as it was before its first cell, so that a batch's next run can have it.

Only new files are undone. Anything else that is found to differ is a refusal, and the host then makes a new
sandbox. This keeps one run's accidents from the next. It is no defence against code that means harm.
"""

import os
import stat
from collections.abc import Collection

from . import procfs
from .base import WORKSPACE, CallError
from .journal import Journal
from .kernel import Kernel
from .processes import all_processes
from .user import as_user

_WRITABLE_FOLDERS = (WORKSPACE, "/tmp", "/dev/shm", "/run")
# Past this, a new sandbox is quicker.
_MAX_ENTRIES = 500
_Entries = dict[str, tuple[int, ...]]


def _refusal(why: str) -> CallError:
    return CallError("not_reusable", why)


def _entries() -> _Entries:
    """Return what is in the writable folders, each folder before its content, with what marks a change."""
    found: _Entries = {}
    paths = list(_WRITABLE_FOLDERS)
    for path in paths:
        status = os.lstat(path)
        found[path] = (status.st_mode, status.st_ino)
        if stat.S_ISDIR(status.st_mode):
            paths += (f"{path}/{name}" for name in os.listdir(path))
        else:
            found[path] += (status.st_size, status.st_ctime_ns)
        if len(paths) > _MAX_ENTRIES:
            raise _refusal("it has too many files")
    return found


def _connections_made() -> bytes:
    """Return the count of TCP connections so far. A closed one lingers unseen, and keeps its port taken."""
    with open(procfs.path("self/net/snmp"), "rb") as table:
        names, values = (line.split() for line in table if line.startswith(b"Tcp:"))
    return values[names.index(b"PassiveOpens")]


class Baseline:
    """A sandbox's files, connections and kernel before any of the user's code has run."""

    def __init__(self, kernel: Kernel) -> None:
        self._kernel, self._process = kernel, kernel.process
        try:
            self._connections = _connections_made()
            with as_user():
                self._entries = _entries()
        except (OSError, ValueError) as error:
            raise _refusal(f"it cannot be surveyed: {error}") from None

    def restore(self, journal: Journal, position: int, helpers: Collection[int]) -> None:
        """Remove the new files, or raise `CallError`. `position` is how far the host has read the journal."""
        if (process := self._kernel.process) is None or process is not self._process:
            raise _refusal("its kernel has ended")
        if {found.pid for found in all_processes()} - {*helpers} != {process.child.pid}:
            raise _refusal("code has left a process")
        if _connections_made() != self._connections:
            raise _refusal("code has made a TCP connection")
        process.drain()
        if journal.end != position:
            raise _refusal("output came after the cell's end")
        try:
            with as_user():
                self._remove_new_files()
        except OSError as error:
            raise _refusal(f"a file cannot be removed: {error.strerror}") from None

    def _remove_new_files(self) -> None:
        entries = _entries()
        if not self._entries.items() <= entries.items():
            raise _refusal("code has changed a file that was there before")
        for path in reversed(entries):
            if path not in self._entries:
                (os.rmdir if stat.S_ISDIR(entries[path][0]) else os.unlink)(path)
