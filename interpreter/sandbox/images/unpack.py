"""Unpacking an untrusted root filesystem. Nothing is ever read or written outside its folder."""

import errno
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path, PurePosixPath
from typing import BinaryIO

from interpreter.errors import SetupError
from interpreter.sandbox.images.tar_reading import Entry, Member, TarStream
from interpreter.sandbox.images.tracking import Tracker

DISK_FULL = (errno.ENOSPC, errno.EDQUOT)
_MAX_LINKS = 40
_MAX_DEPTH = 200
_FOLDER_BYTES = 4096


def resolve_in_root(root: Path, name: str | PurePosixPath) -> Path:
    """Return the host path at which the sandbox would find `name`, following links within `root`."""
    path, pending, links = root, list(reversed(PurePosixPath(name).parts)), 0
    while pending:
        part = pending.pop()
        if part.startswith("/"):
            path = root
        elif part == "..":
            path = path if path == root else path.parent
        elif not (path / part).is_symlink():
            path /= part
        elif (links := links + 1) > _MAX_LINKS:
            raise SetupError(f"In the image, {str(name)!r} leads through a loop of links.")
        else:
            pending += reversed((path / part).readlink().parts)
    return path


def clear_path(root: Path, name: str | PurePosixPath) -> Path:
    """Return the host path for a new entry, having made its folders and removed any file or link there."""
    name = PurePosixPath(name)
    folder = resolve_in_root(root, name.parent)
    if len(folder.parts) - len(root.parts) > _MAX_DEPTH:
        raise SetupError(f"In the image, {str(name)[:200]!r} is over {_MAX_DEPTH} folders deep.")
    _make_folder(folder)
    path = folder / name.name
    if path.is_symlink() or path.is_file():
        path.unlink()
    return path


def _make_folder(path: Path) -> None:
    if not path.exists():
        _make_folder(path.parent)
        path.mkdir()
        path.chmod(0o755)


def _remove(path: Path) -> None:
    """Remove whatever is at a path, following no link."""
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


@contextmanager
def naming_entry(entry: Entry) -> Iterator[None]:
    """Blame an entry for a failure to write it, unless the disk is full."""
    try:
        yield
    except (OSError, ValueError, OverflowError) as error:
        if isinstance(error, OSError) and error.errno in DISK_FULL:
            raise
        why = error.strerror if isinstance(error, OSError) else error
        raise SetupError(f"The archive's entry {entry.path[:200]!r} cannot be unpacked: {why}.") from None


def write_file(member: Member, path: Path) -> None:
    """Write a member's content to a new file, with its mode and its time."""
    with path.open("xb") as file:
        file.writelines(member.content)
    path.chmod(member.entry.mode)
    # Python's compiled files are matched to their sources by this.
    os.utime(path, (member.mtime, member.mtime))


class RootWriter:
    """Adds entries to a new root, and removes them. It changes no file in place, as layers share theirs.

    Every file becomes this user's, which a sandbox sees as root's. Devices and set-id bits are dropped.
    """

    def __init__(self, root: Path, tracker: Tracker) -> None:
        root.mkdir()
        root.chmod(0o755)
        self._root, self._tracker = root, tracker
        self._last_folder: tuple[str, Path] | None = None
        """The name and host path of the last entry's folder. Resolving one is the slow part."""

    def add(self, entry: Entry, make_file: Callable[[Path], None]) -> None:
        """Add an entry in place of what has its path. Only a folder over a folder keeps what is in that."""
        self._tracker.check()
        with naming_entry(entry):
            folder, _, name = entry.path.rpartition("/")
            path = self._folder(folder) / name
            if os.path.lexists(path) and (entry.kind != "folder" or path.is_symlink() or not path.is_dir()):
                self._last_folder = None
                _remove(path)
            if entry.kind == "file":
                make_file(path)
            elif entry.kind == "folder":
                path.mkdir(exist_ok=True)
                path.chmod(entry.mode)
            elif entry.kind == "symlink":
                path.symlink_to(entry.target)
            elif entry.kind == "hardlink":
                os.link(self._link_source(PurePosixPath(entry.target)), path, follow_symlinks=False)

    def _link_source(self, name: PurePosixPath) -> Path:
        if name.name in ("", ".."):
            raise ValueError("it is a hard link to a folder")
        return resolve_in_root(self._root, name.parent) / name.name

    def _folder(self, name: str) -> Path:
        if self._last_folder is None or self._last_folder[0] != name:
            folder = resolve_in_root(self._root, name)
            depth = len(folder.parts) - len(self._root.parts)
            if depth > _MAX_DEPTH:
                raise SetupError(f"In the image, {name[:200]!r} is over {_MAX_DEPTH} folders deep.")
            if not folder.exists():
                # Folders that an entry only implies take room too.
                implied = 1 + sum(not parent.exists() for parent in folder.parents[:depth])
                self._tracker.count(implied * _FOLDER_BYTES, entries=implied)
                _make_folder(folder)
            self._last_folder = name, folder
        return self._last_folder[1]

    def remove(self, folder_name: str, name: str | None) -> None:
        """Remove a name from a folder, or with None all of them. A link to a folder has no names."""
        self._tracker.check()
        self._last_folder, folder = None, self._root
        for part in PurePosixPath(folder_name).parts:
            folder /= part
            if folder.is_symlink() or not folder.is_dir():
                return
        for path in list(folder.iterdir()) if name is None else [folder / name]:
            _remove(path)


def unpack(source: BinaryIO, root: Path) -> None:
    """Extract a tar stream into a new folder, `root`."""
    writer = RootWriter(root, tracker := Tracker())
    for member in TarStream(source, tracker):
        writer.add(member.entry, partial(write_file, member))
