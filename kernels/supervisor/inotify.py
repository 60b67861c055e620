"""A reader of inotify's events."""

import asyncio
import ctypes
import fcntl
import os
import struct
import termios
from collections.abc import Callable, Coroutine, Iterator

from . import procfs
from .base import libc, spawn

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
        self._descriptor = _checked(libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC))

    def close(self) -> None:
        asyncio.get_running_loop().remove_reader(self._descriptor)
        os.close(self._descriptor)

    def on_next_event(self, handler: Callable[[], Coroutine[None, None, None]]) -> None:
        """Run `handler` in the background, once, as soon as an event is queued."""
        loop = asyncio.get_running_loop()

        def start() -> None:
            loop.remove_reader(self._descriptor)
            spawn(handler())

        loop.add_reader(self._descriptor, start)

    def watch(self, folder: int, mask: int = _WATCHED) -> int:
        """Watch an open folder. Return the watch's number, which stays the same if the folder is moved."""
        return _checked(
            libc.inotify_add_watch(self._descriptor, procfs.path(f"self/fd/{folder}").encode(), mask)
        )

    def unwatch(self, watch: int) -> None:
        """End a watch, unless it has ended with its folder."""
        libc.inotify_rm_watch(self._descriptor, watch)

    def queued_bytes(self) -> int:
        return int(_COUNT.unpack(fcntl.ioctl(self._descriptor, termios.FIONREAD, bytes(_COUNT.size)))[0])

    def read(self) -> tuple[int, Iterator[tuple[int, int, str]]]:
        """Take some queued events. Return their size in bytes, and each one's watch, mask and name."""
        data = os.read(self._descriptor, _READ_SIZE)
        return len(data), _parse(data)


def _parse(data: bytes) -> Iterator[tuple[int, int, str]]:
    end = 0
    while end < len(data):
        watch, mask, _, length = _EVENT.unpack_from(data, end)
        end += _EVENT.size + length
        yield watch, mask, os.fsdecode(data[end - length : end].rstrip(b"\0"))
