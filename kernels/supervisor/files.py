"""The files API. Every path is resolved and opened with the user's rights."""

import errno
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from ..files import entries
from ..files.entries import (
    REPLACING_SUFFIX,
    UPLOAD_PREFIX,
    os_error,
    require_regular,
    require_room,
    write_all,
)
from ..link.channels import Channel
from ..link.frames import MAX_BULK_PAYLOAD
from .base import WORKSPACE, CallError
from .user import as_user


@contextmanager
def errors_as_refusals() -> Iterator[None]:
    """Turn an `OSError` into a `CallError` named after its errno."""
    try:
        yield
    except OSError as error:
        raise CallError(errno.errorcode.get(error.errno or 0, "EIO"), error.strerror or str(error)) from None


@contextmanager
def user_access() -> Iterator[None]:
    """Act with the user's rights, and turn an `OSError` into a `CallError`."""
    with errors_as_refusals(), as_user():
        yield


def open_path(path: str, flags: int) -> int:
    """Open a path as a client gave it. Call this with the user's rights."""
    # Non-blocking, or a FIFO in the workspace would hang PID 1.
    descriptor = os.open(os.path.join(WORKSPACE, path), flags | os.O_NONBLOCK | os.O_NOCTTY)
    # To us /proc/self is the supervisor, which no check of the user's rights would protect.
    if os.fstat(descriptor).st_dev == os.stat("/proc").st_dev:
        os.close(descriptor)
        raise os_error(errno.EACCES, "Files under /proc are not served")
    return descriptor


def _entry(path: str, status: os.stat_result) -> dict[str, Any]:
    target = entries.link_target(status, os.path.join(WORKSPACE, path))
    return entries.entry(path.removeprefix(f"{WORKSPACE}/"), status, target)


async def send_file(channel: Channel, path: str) -> None:
    """Reply with a file's entry, then send exactly that many bytes, unless the file shrinks meanwhile."""
    with user_access():
        descriptor = open_path(path, os.O_RDONLY)
    try:
        with user_access():
            status = os.fstat(descriptor)
            require_regular(status)
        channel.send_record({"result": _entry(path, status)})
        left = status.st_size
        while left and (data := os.read(descriptor, min(left, MAX_BULK_PAYLOAD))):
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
            raise os_error(errno.EISDIR)
        mode, suffix = 0o644, ""
        with suppress(FileNotFoundError):
            require_regular(existing := os.stat(target))
            mode, suffix = stat.S_IMODE(existing.st_mode), REPLACING_SUFFIX
            os.close(open_path(target, os.O_WRONLY))
        folder = os.path.dirname(target)
        os.makedirs(folder, exist_ok=True)
        scratch = os.path.join(folder, UPLOAD_PREFIX + os.urandom(8).hex() + suffix)
        descriptor = os.open(scratch, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode)
    try:
        with user_access():
            require_room(descriptor, size)
        channel.send_record({"result": {}})
        while data := await channel.read():
            with errors_as_refusals():
                write_all(descriptor, data)
        with user_access():
            # The umask has taken bits from the old file's mode.
            if stat.S_IMODE(os.fstat(descriptor).st_mode) != mode:
                os.fchmod(descriptor, mode)
            os.rename(scratch, target)
            return _entry(target, os.fstat(descriptor))
    finally:
        os.close(descriptor)
        with suppress(OSError), as_user():
            os.unlink(scratch)


@contextmanager
def _opened(path: str, flags: int) -> Iterator[int]:
    with user_access():
        descriptor = open_path(path, flags)
        try:
            yield descriptor
        finally:
            os.close(descriptor)


def append(path: str, data: bytes) -> None:
    with _opened(path, os.O_WRONLY | os.O_APPEND) as descriptor:
        require_regular(os.fstat(descriptor))
        write_all(descriptor, data)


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
            raise os_error(errno.EEXIST, "The new name is taken")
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
    shown = f"{os.path.normpath(os.path.join(WORKSPACE, path)).rstrip('/')}/".removeprefix(f"{WORKSPACE}/")
    with _opened(path, os.O_RDONLY | os.O_DIRECTORY) as descriptor:
        return entries.page(descriptor, shown, after, limit, follow=follow)
