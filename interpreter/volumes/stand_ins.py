"""Empty stand-ins for removed files that a saved sandbox has open. All of it blocks.

gVisor opens each such file again as it restores a sandbox, and gives up if one is missing. A stand-in is
there only for that moment. It is root's and closed to code, so no other session reads it or writes to it.
"""

import os
import stat
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from interpreter.volumes.disks import OWNER
from interpreter.volumes.paths import Place, resolve

_MARK_NS = 1
"""A stand-in's time of modification. By that one is known even if a server has died and left it."""


def _with_parents(paths: Iterable[str]) -> list[str]:
    """Return the paths and their folders, parents first. A folder's ends with a slash."""
    found = set()
    for path in paths:
        found.update([path, *(path[: at + 1] for at, character in enumerate(path) if character == "/")])
    return sorted(found)


def _is_stand_in(status: os.stat_result) -> bool:
    return (status.st_uid, status.st_mtime_ns) == (0, _MARK_NS) and not status.st_mode & 0o077


def _status(place: Place) -> os.stat_result:
    return os.lstat(place.name, dir_fd=place.folder)


def find_missing(root: Path, paths: Iterable[str]) -> list[str]:
    """Return those of these paths under `root` that are gone, or have only a stand-in. Parents come first."""

    def is_missing(path: str) -> bool:
        try:
            with resolve(root, path.rstrip("/"), "none", follow_last=False) as place:
                status = _status(place)
        except OSError:
            return True
        return _is_stand_in(status) or stat.S_ISDIR(status.st_mode) != path.endswith("/")

    return list(filter(is_missing, _with_parents(paths)))


def create(root: Path, missing: list[str]) -> None:
    """Make the stand-ins that `find_missing` asks for. Raise `OSError` if something else has one's place."""
    for path in missing:
        with resolve(root, path.rstrip("/"), "none", follow_last=False) as place:
            with suppress(FileExistsError):
                if path.endswith("/"):
                    os.mkdir(place.name, 0o700, dir_fd=place.folder)
                else:
                    os.mknod(place.name, stat.S_IFREG | 0o600, dir_fd=place.folder)
            status = _status(place)
            if status.st_uid == 0 and not status.st_mode & 0o077:
                _mark(place)
            elif stat.S_ISDIR(status.st_mode) != path.endswith("/") or stat.S_ISLNK(status.st_mode):
                raise FileExistsError
    # Adding to a folder has changed its time.
    for path in (path for path in missing if path.endswith("/")):
        with resolve(root, path.rstrip("/"), "none", follow_last=False) as place:
            if _status(place).st_uid == 0:
                _mark(place)


def _mark(place: Place) -> None:
    os.utime(place.name, ns=(_MARK_NS, _MARK_NS), dir_fd=place.folder, follow_symlinks=False)


def remove(root: Path, missing: list[str]) -> None:
    """Remove the stand-ins, but not what has replaced one meanwhile."""
    for path in reversed(missing):
        with suppress(OSError), resolve(root, path.rstrip("/"), "none", follow_last=False) as place:
            if _is_stand_in(status := _status(place)) and stat.S_ISREG(status.st_mode):
                os.unlink(place.name, dir_fd=place.folder)
            elif stat.S_ISDIR(status.st_mode) and status.st_uid == 0 and not status.st_mode & 0o077:
                _remove_folder(place)


def _remove_folder(place: Place) -> None:
    try:
        os.rmdir(place.name, dir_fd=place.folder)
    except OSError:
        # An upload has put a file in it.
        os.chown(place.name, *OWNER, dir_fd=place.folder, follow_symlinks=False)
