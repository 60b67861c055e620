"""Deletes a folder with all that is in it, however deep, in bounded memory and with few descriptors."""

import errno
import os
import stat
from collections.abc import Generator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from .entries import OPEN_FOLDER, os_error
from .names import escape

_OPEN_LEVELS = 64
_NAMES_AT_ONCE = 1000
_MAX_REFILLS = 100
_MAX_MISSES = 100_000
_MOVED_PREFIX = ".cellblock-deleting-"
_MOUNTED = "Another file system is mounted there"


class _Level(NamedTuple):
    """A folder that is being emptied."""

    descriptor: int
    name: str
    names: list[str]


class Removal:
    """One recursive deletion. It follows no link, stays on one file system, and stops at the first failure.

    With `unlock`, folders that their owner may not change are made writable first.
    """

    def __init__(self, *, unlock: bool = False) -> None:
        self._unlock = unlock
        self._levels: list[_Level] = []
        self._refills = self._misses = 0
        self.deleted = 0
        """How many files, links and folders are gone."""

    def remove(self, parent: int, name: str) -> Generator[bool | None, None, None]:
        """Delete a name in an open folder, whatever its type."""
        if self._delete_if_simple(parent, name):
            return
        top = self._open(parent, name)
        try:
            yield from self.empty(top)
        finally:
            os.close(top)
        os.rmdir(name, dir_fd=parent)
        self.deleted += 1

    def empty(self, top: int) -> Generator[bool | None, None, None]:
        """Delete all that is in an open folder."""
        levels = self._levels = [_Level(top, "", [])]
        try:
            while True:
                level = levels[-1]
                if not level.names:
                    with os.scandir(level.descriptor) as entries:
                        level.names.extend(entry.name for entry in islice(entries, _NAMES_AT_ONCE))
                if level.names:
                    self._take(level.names.pop())
                elif len(levels) > 1:
                    self._leave()
                else:
                    return
                yield None
        finally:
            while len(levels) > 1:
                os.close(levels.pop().descriptor)

    def _take(self, name: str) -> None:
        """Delete a name in the innermost folder, or go into it."""
        folder, top = self._levels[-1].descriptor, self._levels[0].descriptor
        try:
            if self._delete_if_simple(folder, name):
                return
            self._levels.append(_Level(self._open(folder, name), name, []))
            if len(self._levels) > _OPEN_LEVELS:
                # Its turn comes from the top. Coming back up by ".." could be misled by a rename.
                os.close(self._levels.pop().descriptor)
                os.rename(name, _MOVED_PREFIX + os.urandom(8).hex(), src_dir_fd=folder, dst_dir_fd=top)
        except (FileNotFoundError, NotADirectoryError) as error:
            # It was deleted or replaced meanwhile, and the folder is listed again before it is left. But a
            # damaged file system may list a name for ever.
            self._misses += 1
            if self._misses > _MAX_MISSES:
                raise self._failure(os_error(errno.EIO), name) from error
        except OSError as error:
            raise self._failure(error, name) from None

    def _leave(self) -> None:
        """Delete the innermost folder, which was found empty."""
        descriptor, name, _ = self._levels.pop()
        os.close(descriptor)
        try:
            with suppress(FileNotFoundError, NotADirectoryError):
                os.rmdir(name, dir_fd=self._levels[-1].descriptor)
                self.deleted += 1
        except OSError as error:
            self._refills += 1
            if error.errno != errno.ENOTEMPTY or self._refills > _MAX_REFILLS:
                raise self._failure(error, name) from None

    def _delete_if_simple(self, folder: int, name: str) -> bool:
        """Delete anything but a folder that has entries. Return whether it is gone."""
        try:
            os.unlink(name, dir_fd=folder)
        except IsADirectoryError:
            try:
                os.rmdir(name, dir_fd=folder)
            except OSError as error:
                if error.errno in (errno.ENOTEMPTY, errno.EEXIST):
                    return False
                raise os_error(errno.EBUSY, _MOUNTED) if error.errno == errno.EBUSY else error from None
        self.deleted += 1
        return True

    def _open(self, parent: int, name: str) -> int:
        place = os.open(name, os.O_PATH | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=parent)
        try:
            if (status := os.fstat(place)).st_dev != os.fstat(parent).st_dev:
                raise os_error(errno.EBUSY, _MOUNTED)
            if self._unlock and status.st_mode & stat.S_IRWXU != stat.S_IRWXU:
                # By its descriptor, since the name may be a link's by now.
                with suppress(OSError):
                    Path(f"/proc/self/fd/{place}").chmod(stat.S_IMODE(status.st_mode) | stat.S_IRWXU)
            return os.open(".", OPEN_FOLDER, dir_fd=place)
        finally:
            os.close(place)

    def _failure(self, error: OSError, name: str) -> OSError:
        path = escape("/".join([*(level.name for level in self._levels[1:]), name]))
        return OSError(error.errno, f"{error.strerror}, at {path[-200:]!r} in it")
