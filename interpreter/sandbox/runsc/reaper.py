"""Removal of the checkpoints that dead servers have left in the staging area.

A server locks a file beside its staging folder for as long as it lives. Its reaper, a process that waits for
its end, then empties that folder. In case the reaper is killed too, each server that starts does the same for
every folder whose lock is free. Checkpoints that are marked to be kept stay while their data folder exists.

The reaper runs this file as a script, so it imports only the standard library.
"""

import fcntl
import json
import os
import shutil
import stat
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from typing import TextIO

KEEP = ".keep"
"""The name of the file that marks a checkpoint as kept for the next server."""

# A waiting shell takes far less memory than a waiting Python.
_WAIT_THEN_RUN = 'read -r _; exec "$@"'


def is_private_folder(folder: Path) -> bool:
    status = folder.lstat()
    return stat.S_ISDIR(status.st_mode) and status.st_uid == os.geteuid() and not status.st_mode & 0o077


def _lock(folder: Path, operation: int) -> TextIO:
    """Open and lock a staging folder's lock file. Anyone may make files beside it, so check whose it is."""
    path = folder.with_suffix(".lock")
    while True:
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW | os.O_NONBLOCK, 0o600)
        try:
            status = os.fstat(descriptor)
            if not stat.S_ISREG(status.st_mode) or status.st_uid != os.geteuid():
                raise PermissionError(f"{path} is not this user's")
            fcntl.flock(descriptor, operation)
        except OSError:
            os.close(descriptor)
            raise
        if os.fstat(descriptor).st_nlink:
            return os.fdopen(descriptor, "r+")
        # Its last holder removed it while we waited.
        os.close(descriptor)


class Reaper:
    """A server's lock on its staging folder, and the process that empties the folder after it."""

    def __init__(self, folder: Path, owner: Path) -> None:
        """Take the lock for the data folder's `owner`, and start the process. Blocking."""
        self._lock = _lock(folder, fcntl.LOCK_SH)
        json.dump({"format": 1, "owner": str(owner)}, self._lock)
        self._lock.truncate()
        self._process = subprocess.Popen(
            ["/bin/sh", "-c", _WAIT_THEN_RUN, "sh", sys.executable, "-I", "-S", __file__, folder],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            cwd="/",
            start_new_session=True,
        )
        assert self._process.stdin is not None
        self.descriptor = self._process.stdin.fileno()
        """The reaper acts when this is closed everywhere. Pass it to a process that writes a checkpoint."""


def reap(folder: Path) -> None:
    """Remove a staging folder's checkpoints, but for those that are kept, unless a live server holds it."""
    with suppress(OSError), _lock(folder, fcntl.LOCK_EX | fcntl.LOCK_NB) as lock:
        if os.path.lexists(folder) and is_private_folder(folder):
            has_owner = _owner_exists(lock)
            for checkpoint in folder.iterdir():
                if not (has_owner and (checkpoint / KEEP).exists()):
                    shutil.rmtree(checkpoint, ignore_errors=True)
            # This fails if any are kept, and so the lock file stays with them.
            folder.rmdir()
        folder.with_suffix(".lock").unlink()


def _owner_exists(lock: TextIO) -> bool:
    try:
        return Path(json.load(lock)["owner"]).exists()
    except (ValueError, KeyError):
        return True


def reap_all(tmpfs: Path) -> None:
    """Reap every staging folder of this user's. One with no lock file may be a live server's, of 0.1.0."""
    for lock in tmpfs.glob(f"cellblock-{'[0-9a-f]' * 16}.lock"):
        reap(lock.with_suffix(""))


if __name__ == "__main__":
    reap(Path(sys.argv[1]))
