"""A reader of inotify's events."""

import ctypes
import fcntl
import os
import struct
import termios
from collections.abc import Iterator

from .base import libc

MODIFY, ATTRIB, CLOSE_WRITE, MOVED_FROM, MOVED_TO, CREATE, DELETE = 0x2, 0x4, 0x8, 0x40, 0x80, 0x100, 0x200
OVERFLOW, IS_FOLDER = 0x4000, 0x4000_0000
_WATCHED = MODIFY | ATTRIB | CLOSE_WRITE | MOVED_FROM | MOVED_TO | CREATE | DELETE
_EVENT = struct.Struct("iIII")
_COUNT = struct.Struct("i")
_READ_SIZE = 64 * 1024


def _checked(result: int) -> int:
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


class Inotify:
    """An inotify instance that reports every change to the entries of the folders that it watches."""

    def __init__(self) -> None:
        self.descriptor = _checked(libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC))

    def close(self) -> None:
        os.close(self.descriptor)

    def watch(self, folder: int, mask: int = _WATCHED) -> int:
        """Watch an open folder. Return the watch's number, which stays the same if the folder is moved."""
        return _checked(libc.inotify_add_watch(self.descriptor, b"/proc/self/fd/%d" % folder, mask))

    def unwatch(self, watch: int) -> None:
        """End a watch, unless it has ended with its folder."""
        libc.inotify_rm_watch(self.descriptor, watch)

    def queued_bytes(self) -> int:
        return int(_COUNT.unpack(fcntl.ioctl(self.descriptor, termios.FIONREAD, bytes(_COUNT.size)))[0])

    def read(self) -> tuple[int, Iterator[tuple[int, int, str]]]:
        """Take some queued events. Return their size in bytes, and each one's watch, mask and name."""
        data = os.read(self.descriptor, _READ_SIZE)
        return len(data), _parse(data)


def _parse(data: bytes) -> Iterator[tuple[int, int, str]]:
    end = 0
    while end < len(data):
        watch, mask, _, length = _EVENT.unpack_from(data, end)
        end += _EVENT.size + length
        yield watch, mask, os.fsdecode(data[end - length : end].rstrip(b"\0"))
