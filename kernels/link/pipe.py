"""The interface of the byte pipe under a link, and its implementation on two file descriptors."""

import asyncio
import errno
import fcntl
import os
from collections.abc import Callable
from typing import Protocol

_READ_SIZE = 1 << 20
_DEFAULT_PIPE_SIZE, _LARGE_PIPE_SIZE = 64 * 1024, 1 << 20
_LARGE_FOR_S = 2


class BytePipe(Protocol):
    """A two-way byte stream between the host and a supervisor."""

    def listen(self, on_data: Callable[[bytes], None]) -> None:
        """Deliver bytes as they come, then `b""` once at the end. A later call replaces the listener."""

    async def write(self, data: bytes) -> None:
        """Write all of `data`. Raise `OSError` if the other end is gone."""

    def close(self) -> None:
        """Close this end, leaving the other alive. No write may be under way."""


async def ready(descriptor: int, *, writing: bool = False) -> None:
    """Wait until a descriptor is readable or, with `writing`, writable."""
    loop = asyncio.get_running_loop()
    watch, unwatch = (
        (loop.add_writer, loop.remove_writer) if writing else (loop.add_reader, loop.remove_reader)
    )
    is_ready = asyncio.Event()
    watch(descriptor, is_ready.set)
    try:
        await is_ready.wait()
    finally:
        unwatch(descriptor)


async def write_all(descriptor: int, data: bytes) -> None:
    """Write all of `data` to a non-blocking descriptor."""
    view = memoryview(data)
    while view:
        try:
            view = view[os.write(descriptor, view) :]
        except BlockingIOError:
            await ready(descriptor, writing=True)


class DescriptorPipe:
    """A `BytePipe` that owns one descriptor for reading and one for writing."""

    def __init__(self, reading: int, writing: int) -> None:
        self._reading, self._writing = reading, writing
        self._closed = False
        self._shrinking: asyncio.TimerHandle | None = None
        os.set_blocking(reading, False)
        os.set_blocking(writing, False)

    def listen(self, on_data: Callable[[bytes], None]) -> None:
        loop = asyncio.get_running_loop()
        if self._closed:
            loop.call_soon(on_data, b"")
        else:
            loop.add_reader(self._reading, self._read, on_data)

    def _read(self, on_data: Callable[[bytes], None]) -> None:
        try:
            data = os.read(self._reading, _READ_SIZE)
        except BlockingIOError:
            return
        except ConnectionResetError:
            data = b""
        if not data:
            asyncio.get_running_loop().remove_reader(self._reading)
        self._note_traffic(len(data))
        on_data(data)

    async def write(self, data: bytes) -> None:
        if self._closed:
            raise BrokenPipeError
        self._note_traffic(len(data))
        await write_all(self._writing, data)

    def _note_traffic(self, size: int) -> None:
        """Enlarge the pipes for a while if this much would fill one. Linux rations large pipes."""
        if size >= _DEFAULT_PIPE_SIZE // 2 and self._shrinking is None:
            self._resize(_LARGE_PIPE_SIZE)
            self._shrink_later()

    def _shrink_later(self) -> None:
        self._shrinking = asyncio.get_running_loop().call_later(_LARGE_FOR_S, self._shrink)

    def _shrink(self) -> None:
        self._shrinking = None
        if errno.EBUSY in self._resize(_DEFAULT_PIPE_SIZE):
            self._shrink_later()

    def _resize(self, size: int) -> list[int | None]:
        """Resize both pipes, and return the errors. Only the host can, and only if they are pipes."""
        errors = []
        for descriptor in (self._reading, self._writing):
            try:
                fcntl.fcntl(descriptor, fcntl.F_SETPIPE_SZ, size)
            except OSError as error:
                errors.append(error.errno)
        return errors

    def close(self) -> None:
        if not self._closed:
            self._closed = True
            if self._shrinking:
                self._shrinking.cancel()
            asyncio.get_running_loop().remove_reader(self._reading)
            os.close(self._reading)
            os.close(self._writing)
