"""Describes files and lists folders, as the files API shows them."""

import errno
import os
import posixpath
import stat
from contextlib import suppress
from typing import Any

from .names import escape

UPLOAD_PREFIX = ".cellblock-upload-"
REPLACING_SUFFIX = "-replacing"
"""Ends the scratch name of an upload whose file exists already, so that a watcher can tell."""
OPEN_FOLDER = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
OPEN_FILE = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY
"""Does not block, even if the name has become a FIFO's."""
MAX_LISTED_FOLDER = 100_000
_MAX_LINK_TARGET = 1024
_TYPES = {stat.S_IFREG: "file", stat.S_IFDIR: "directory", stat.S_IFLNK: "symlink"}


def os_error(number: int, message: str | None = None) -> OSError:
    return OSError(number, message or os.strerror(number))


def require_regular(status: os.stat_result) -> None:
    if stat.S_ISDIR(status.st_mode):
        raise os_error(errno.EISDIR)
    if not stat.S_ISREG(status.st_mode):
        raise os_error(errno.EINVAL, "Not a regular file")


def require_room(descriptor: int, size: int | None) -> None:
    """Refuse a file of this size if the descriptor's file system has no room for it."""
    space = os.fstatvfs(descriptor)
    if size and size > (free := space.f_bavail * space.f_frsize):
        raise os_error(errno.ENOSPC, f"No space left: the file has {size} bytes and {free} are free")


def write_all(descriptor: int, data: bytes) -> None:
    while data:
        data = data[os.write(descriptor, data) :]


def link_target(status: os.stat_result, name: str, folder: int | None = None) -> str | None:
    """Return where a name leads, if its status is a link's."""
    if stat.S_ISLNK(status.st_mode):
        with suppress(OSError):
            return escape(os.readlink(name, dir_fd=folder))[:_MAX_LINK_TARGET]
    return None


def entry(path: str, status: os.stat_result, target: str | None = None) -> dict[str, Any]:
    """Return the fields of the API's `FileEntry`."""
    return {
        "name": escape(posixpath.basename(path)),
        "path": escape(path),
        "type": _TYPES.get(stat.S_IFMT(status.st_mode), "other"),
        "size": status.st_size,
        # User code can set any time, and the host must be able to represent it.
        "modified_at": min(max(status.st_mtime, 0), 10**10),
        "mode": stat.S_IMODE(status.st_mode),
        "uid": status.st_uid,
        "link_target": target,
    }


def page(folder: int, path: str, after: str, limit: int, *, follow: bool = False) -> dict[str, Any]:
    """Return a page of an open folder's entries, named as below `path`, and the cursor of the next page.

    With `follow`, a link stands for what it leads to, wherever that is, and a broken one is left out.
    """
    names, items = _names_after(folder, after), []
    for _, name in names[:limit]:
        with suppress(OSError if follow else FileNotFoundError):
            status = os.stat(name, dir_fd=folder, follow_symlinks=follow)
            items.append(entry(posixpath.join(path, name), status, link_target(status, name, folder)))
    return {"items": items, "next": names[limit - 1][0] if len(names) > limit else None}


def _names_after(folder: int, after: str) -> list[tuple[str, str]]:
    """Return the sorted cursors and names that follow `after`.

    A cursor is a name's bytes in hex, since a name need not be text.
    """
    names = []
    with os.scandir(folder) as entries:
        for count, found in enumerate(entries):
            if count >= MAX_LISTED_FOLDER:
                raise os_error(errno.EINVAL, f"The folder has more than {MAX_LISTED_FOLDER} entries")
            cursor = os.fsencode(found.name).hex()
            if cursor > after and not found.name.startswith(UPLOAD_PREFIX):
                names.append((cursor, found.name))
    return sorted(names)
