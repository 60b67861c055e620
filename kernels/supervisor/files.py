"""The files API. Every path is resolved and opened with the user's rights."""

import errno
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from ..link.channels import Channel
from .base import WORKSPACE, CallError
from .file_names import escape
from .user import as_user
from .workspace import UPLOAD_PREFIX

_CHUNK = 256 * 1024
_MAX_LISTED_FOLDER = 100_000
_MAX_LINK_TARGET = 1024
_TYPES = {stat.S_IFREG: "file", stat.S_IFDIR: "directory", stat.S_IFLNK: "symlink"}


@contextmanager
def user_access() -> Iterator[None]:
    """Act with the user's rights, and turn an `OSError` into a `CallError` named after its errno."""
    try:
        with as_user():
            yield
    except OSError as error:
        raise CallError(errno.errorcode.get(error.errno or 0, "EIO"), error.strerror or str(error)) from None


def _os_error(number: int, message: str | None = None) -> OSError:
    return OSError(number, message or os.strerror(number))


def _open(path: str, flags: int) -> int:
    # Non-blocking, or a FIFO in the workspace would hang PID 1.
    descriptor = os.open(os.path.join(WORKSPACE, path), flags | os.O_NONBLOCK | os.O_NOCTTY)
    # To us /proc/self is the supervisor, which no check of the user's rights would protect.
    if os.fstat(descriptor).st_dev == os.stat("/proc").st_dev:
        os.close(descriptor)
        raise _os_error(errno.EACCES, "Files under /proc are not served")
    return descriptor


def _link_target(path: str) -> str | None:
    with suppress(OSError):
        return escape(os.readlink(os.path.join(WORKSPACE, path)))[:_MAX_LINK_TARGET]
    return None


def _entry(path: str, status: os.stat_result) -> dict[str, Any]:
    is_link = stat.S_ISLNK(status.st_mode)
    return {
        "name": escape(os.path.basename(path)),
        "path": escape(path.removeprefix(f"{WORKSPACE}/")),
        "type": _TYPES.get(stat.S_IFMT(status.st_mode), "other"),
        "size": status.st_size,
        # User code can set any time, and the host must be able to represent it.
        "modified_at": min(max(status.st_mtime, 0), 10**10),
        "mode": stat.S_IMODE(status.st_mode),
        "uid": status.st_uid,
        "link_target": _link_target(path) if is_link else None,
    }


def _require_regular(status: os.stat_result) -> None:
    if stat.S_ISDIR(status.st_mode):
        raise _os_error(errno.EISDIR)
    if not stat.S_ISREG(status.st_mode):
        raise _os_error(errno.EINVAL, "Not a regular file")


async def send_file(channel: Channel, path: str) -> None:
    """Reply with a file's entry, then send exactly that many bytes, unless the file shrinks meanwhile."""
    with user_access():
        descriptor = _open(path, os.O_RDONLY)
    try:
        with user_access():
            status = os.fstat(descriptor)
            _require_regular(status)
        channel.send_record({"result": _entry(path, status)})
        left = status.st_size
        while left and (data := os.read(descriptor, min(left, _CHUNK))):
            left -= len(data)
            await channel.write(data)
    finally:
        os.close(descriptor)


async def receive_file(channel: Channel, path: str, size: int | None) -> dict[str, Any]:
    """Store an upload and return its entry.

    A first reply says that the bytes may come. The old file is replaced only when all have come.
    """
    with user_access():
        target = os.path.realpath(os.path.join(WORKSPACE, path))
        if path.endswith("/"):
            raise _os_error(errno.EISDIR)
        mode = 0o644
        with suppress(FileNotFoundError):
            _require_regular(existing := os.stat(target))
            mode = stat.S_IMODE(existing.st_mode)
            os.close(_open(target, os.O_WRONLY))
        folder = os.path.dirname(target)
        os.makedirs(folder, exist_ok=True)
        scratch = os.path.join(folder, UPLOAD_PREFIX + os.urandom(8).hex())
        descriptor = os.open(scratch, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode)
    try:
        with user_access():
            space = os.fstatvfs(descriptor)
            if size and size > (free := space.f_bavail * space.f_frsize):
                raise _os_error(errno.ENOSPC, f"No space left: the file has {size} bytes and {free} are free")
        channel.send_record({"result": {}})
        while data := await channel.read():
            with user_access():
                _write_all(descriptor, data)
        with user_access():
            os.rename(scratch, target)
            return _entry(target, os.fstat(descriptor))
    finally:
        os.close(descriptor)
        with suppress(OSError), as_user():
            os.unlink(scratch)


def _write_all(descriptor: int, data: bytes) -> None:
    while data:
        data = data[os.write(descriptor, data) :]


@contextmanager
def _opened(path: str, flags: int) -> Iterator[int]:
    with user_access():
        descriptor = _open(path, flags)
        try:
            yield descriptor
        finally:
            os.close(descriptor)


def append(path: str, data: bytes) -> None:
    with _opened(path, os.O_WRONLY | os.O_APPEND) as descriptor:
        _require_regular(os.fstat(descriptor))
        _write_all(descriptor, data)


def describe(path: str, *, follow: bool) -> dict[str, Any]:
    """Return a path's entry: its name, type, size and so on."""
    with _opened(path, os.O_PATH if follow else os.O_PATH | os.O_NOFOLLOW) as descriptor:
        return _entry(path, os.fstat(descriptor))


def make_folder(path: str) -> None:
    with user_access():
        os.makedirs(os.path.join(WORKSPACE, path), exist_ok=True)


def move(path: str, to: str, *, replace: bool) -> None:
    source, target = os.path.join(WORKSPACE, path), os.path.join(WORKSPACE, to)
    with user_access():
        if not replace and os.path.lexists(target):
            raise _os_error(errno.EEXIST, "The new name is taken")
        os.rename(source, target)


def delete(path: str) -> None:
    """Delete a file, a link or an empty folder."""
    path = os.path.join(WORKSPACE, path)
    with user_access():
        (os.rmdir if stat.S_ISDIR(os.lstat(path).st_mode) else os.unlink)(path)


def list_folder(path: str, after: str, limit: int, *, follow: bool) -> dict[str, Any]:
    """Return a page of a folder's entries, and the cursor of the next page.

    With `follow`, a link stands for what it leads to, and a broken one is left out.
    """
    folder, items = os.path.normpath(os.path.join(WORKSPACE, path)), []
    with _opened(path, os.O_RDONLY | os.O_DIRECTORY) as descriptor:
        names = _names_after(descriptor, after)
        for _, name in names[:limit]:
            with suppress(OSError if follow else FileNotFoundError):
                status = os.stat(name, dir_fd=descriptor, follow_symlinks=follow)
                items.append(_entry(os.path.join(folder, name), status))
    return {"items": items, "next": names[limit - 1][0] if len(names) > limit else None}


def _names_after(descriptor: int, after: str) -> list[tuple[str, str]]:
    """Return the sorted cursors and names that follow `after`.

    A cursor is a name's bytes in hex, since a name need not be text.
    """
    names = []
    with os.scandir(descriptor) as entries:
        for count, entry in enumerate(entries):
            if count >= _MAX_LISTED_FOLDER:
                raise _os_error(errno.EINVAL, f"The folder has more than {_MAX_LISTED_FOLDER} entries")
            cursor = os.fsencode(entry.name).hex()
            if cursor > after and not entry.name.startswith(UPLOAD_PREFIX):
                names.append((cursor, entry.name))
    return sorted(names)
