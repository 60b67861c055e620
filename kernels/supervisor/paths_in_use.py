"""Finds what the user's processes have open in their volumes, which must exist when they are restored."""

import os
import stat
from collections.abc import Iterator
from contextlib import suppress

from . import procfs
from .user_helpers import UserHelpers

_VOLUMES = "/mnt/volumes/"


def _paths_of(pid: int) -> Iterator[str]:
    """Yield a process's open files, mapped files and working folder. A folder's path ends with a slash."""
    for link in ("cwd", "exe", *(f"fd/{number}" for number in os.listdir(f"/proc/{pid}/fd"))):
        with suppress(OSError):
            if (path := os.readlink(f"/proc/{pid}/{link}")).startswith(_VOLUMES):
                yield path + "/" * stat.S_ISDIR(os.stat(f"/proc/{pid}/{link}").st_mode)
    with open(f"/proc/{pid}/maps", errors="surrogateescape") as maps:
        yield from (line.rstrip("\n").split(maxsplit=5)[-1] for line in maps if _VOLUMES in line)


def _all_paths() -> set[str]:
    found: set[str] = set()
    for pid in procfs.pids("/proc"):
        # It may end meanwhile, or have hidden itself.
        with suppress(OSError):
            found.update(path for path in _paths_of(pid) if path.startswith(_VOLUMES))
    return found


async def find(helpers: UserHelpers, most: int) -> list[str]:
    """Return up to `most` paths, from /mnt/volumes."""
    found = await helpers.ask(_all_paths) or set()
    # gVisor itself sees to a file that code has deleted.
    paths = (
        path.removeprefix(_VOLUMES) for path in map(str, found) if not path.rstrip("/").endswith(" (deleted)")
    )
    return sorted(path for path in paths if path and path.isprintable())[:most]
