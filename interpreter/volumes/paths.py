"""Resolves paths inside a folder that untrusted code is changing, without ever leaving it.

The kernel is given one name at a time, in an open folder, and never follows a link or "..". So this works on
any Linux and under any seccomp profile, where `openat2` may be missing or forbidden. All of it blocks.
"""

import errno
import os
import posixpath
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Literal, NamedTuple

from interpreter.kernels.files.entries import OPEN_FOLDER, os_error
from interpreter.kernels.files.names import escape
from interpreter.kernels.files.reading import Check, any_may_be_read

Owner = tuple[int, int]
"""A user's id and a group's, on the host."""
Links = Literal["none", "downward", "inside"]
"""Which relative links are followed: none, those that stay in the link's own folder, or in the root."""

MAX_DEPTH = 256
MAX_LINKS = 40
MAX_NAME_BYTES = 255
_FOLDER_MODE = 0o755
_LEADS_OUT = "It leads out of the volume"


class Place(NamedTuple):
    """Where a path has led: a name in an open folder. The name is "." for that folder itself."""

    folder: int
    """A descriptor that serves only as a `dir_fd`."""
    name: str
    path: str
    """The path from the root, through no link."""


class _Step(NamedTuple):
    name: str
    floor: int
    """The depth above which ".." may not go."""
    refusal: str


def give(descriptor: int, mode: int, owner: Owner | None) -> None:
    """Set the mode and the owner of a new file or folder, whatever the server's umask and user."""
    os.fchmod(descriptor, mode)
    status = os.fstat(descriptor)
    if owner and owner != (status.st_uid, status.st_gid):
        os.fchown(descriptor, *owner)


@contextmanager
def opened(name: str, flags: int, folder: int) -> Iterator[int]:
    descriptor = os.open(name, flags, dir_fd=folder)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def sync_folder(folder: int) -> None:
    """Flush a folder's entries to disk, unless the server may not read it."""
    with suppress(PermissionError), opened(".", OPEN_FOLDER, folder) as readable:
        os.fsync(readable)


def _check(path: str) -> None:
    """Refuse what is wrong whatever the folder holds, before any folder is made for it."""
    if path.startswith("/") and path.strip("/"):
        raise os_error(errno.EINVAL, "A path starts at the top of the volume. Leave out the first slash")
    if posixpath.normpath(path).split("/")[0] == "..":
        raise os_error(errno.EINVAL, _LEADS_OUT)
    names = [name for name in os.fsencode(path).split(b"/") if name]
    if any(len(name) > MAX_NAME_BYTES for name in names):
        raise os_error(errno.ENAMETOOLONG)
    if len(names) > MAX_DEPTH:
        raise _too_deep()


def _too_deep() -> OSError:
    return os_error(errno.ENAMETOOLONG, f"A path may have {MAX_DEPTH} levels")


class _Resolution:
    """The resolution of one path. It keeps every folder on the way open, so ".." is the one before."""

    def __init__(self, root: Path, links: Links, owner: Owner | None, check: Check) -> None:
        self._links, self._owner, self._check = links, owner, check
        self._folders = [os.open(root, os.O_PATH | os.O_DIRECTORY)]
        self._names: list[str] = []
        self._steps: list[_Step] = []
        self._links_followed = 0

    def close(self) -> None:
        while self._folders:
            os.close(self._folders.pop())

    def run(self, path: str, *, follow_last: bool, make_folders: bool) -> Place:
        self._put_first(path, 0, _LEADS_OUT)
        while self._steps:
            name, floor, refusal = self._steps.pop()
            if name == "..":
                if len(self._names) <= floor:
                    raise os_error(errno.EINVAL, refusal)
                os.close(self._folders.pop())
                self._names.pop()
            elif name == ".":
                continue
            elif self._steps:
                self._go_through(name, make_folders)
            elif follow_last and (target := self._target_of(name)) is not None:
                self._follow(name, target)
            else:
                return Place(self._folders[-1], name, "/".join([*self._names, name]))
        return Place(self._folders[-1], ".", "/".join(self._names))

    def _put_first(self, path: str, floor: int, refusal: str) -> None:
        # An empty name is kept as ".", so that a last slash asks for a folder.
        self._steps += [_Step(name or ".", floor, refusal) for name in reversed(path.split("/"))]

    def _target_of(self, name: str) -> str | None:
        try:
            return os.readlink(name, dir_fd=self._folders[-1])
        except OSError as error:
            if error.errno in (errno.EINVAL, errno.ENOENT):
                return None
            raise

    def _go_through(self, name: str, make_folders: bool) -> None:
        if len(self._names) >= MAX_DEPTH:
            raise _too_deep()
        try:
            descriptor = os.open(name, os.O_PATH | os.O_NOFOLLOW, dir_fd=self._folders[-1])
        except FileNotFoundError:
            if not make_folders:
                raise
            self._make_folder(name)
            descriptor = os.open(name, os.O_PATH | os.O_NOFOLLOW, dir_fd=self._folders[-1])
        # From here on only the descriptor is asked, as the name may already be another's.
        self._folders.append(descriptor)
        self._check(status := os.fstat(descriptor))
        if stat.S_ISDIR(mode := status.st_mode):
            self._names.append(name)
            return
        if not stat.S_ISLNK(mode):
            raise os_error(errno.ENOTDIR)
        target = os.readlink("", dir_fd=descriptor)
        os.close(self._folders.pop())
        self._follow(name, target)

    def _make_folder(self, name: str) -> None:
        parent = self._folders[-1]
        try:
            os.mkdir(name, _FOLDER_MODE, dir_fd=parent)
        except FileExistsError:
            return
        try:
            with opened(name, OPEN_FOLDER, parent) as made:
                give(made, _FOLDER_MODE, self._owner)
                os.fsync(made)
        except OSError:
            # Code could not use a folder that is the server's.
            with suppress(OSError):
                os.rmdir(name, dir_fd=parent)
            raise
        sync_folder(parent)

    def _follow(self, name: str, target: str) -> None:
        self._links_followed += 1
        if self._links_followed > MAX_LINKS:
            raise os_error(errno.ELOOP)
        link = f"{escape(name)!r} is a symbolic link"
        if self._links == "none":
            raise os_error(errno.EINVAL, f"{link}, and this path may have none")
        # The target is not shown: in a shared folder it may be a path of the host.
        if target.startswith("/"):
            raise os_error(errno.EINVAL, f"{link} to an absolute path, which is not followed")
        if self._links == "inside":
            self._put_first(target, 0, f"{link} that leads out of the volume")
        else:
            refusal = f"{link} that leads out of its own folder. Use the path of what it leads to"
            self._put_first(target, len(self._names), refusal)


@contextmanager
def resolve(
    root: Path,
    path: str,
    links: Links,
    *,
    follow_last: bool = True,
    make_folders: bool = False,
    owner: Owner | None = None,
    check: Check = any_may_be_read,
) -> Iterator[Place]:
    """Yield the place of a path below `root`. Its last name need not exist. `check` sees those before.

    That name may become a link at any moment, so use it only in calls that do not follow one.
    """
    _check(path)
    resolution = _Resolution(root, links, owner, check)
    try:
        yield resolution.run(path, follow_last=follow_last, make_folders=make_folders)
    finally:
        resolution.close()
