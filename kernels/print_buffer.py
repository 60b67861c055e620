"""A ring buffer in shared memory, through which a kernel's prints reach the supervisor with no system call.

It holds runs of text. Each starts with a separator, and is announced by an in-band packet that gives its
position. A run thus has its place among all else that goes down the pipe: its text comes before whatever
follows that packet. The supervisor has its own descriptor, so a kernel's crash loses nothing.
"""

import mmap
import os
import struct

SIZE = 256 * 1024
SEPARATOR = b"\xff"
"""It occurs in no UTF-8 text. Bytes that hold it must go down the pipe."""
_POSITION = struct.Struct("Q")
_WRITTEN, _READ = 0, 1
_HEADER_SIZE = 2 * _POSITION.size


def create() -> int:
    """Return the descriptor of a new, empty buffer."""
    descriptor = os.memfd_create("prints")
    # Or any process could open it through the supervisor's /proc.
    os.fchmod(descriptor, 0)
    os.ftruncate(descriptor, _HEADER_SIZE + SIZE)
    return descriptor


class Writer:
    """The kernel's end. Only one thread may use it at a time."""

    def __init__(self, descriptor: int) -> None:
        memory = memoryview(mmap.mmap(descriptor, _HEADER_SIZE + SIZE))
        self._positions, self._ring = memory[:_HEADER_SIZE].cast("Q"), memory[_HEADER_SIZE:]

    def start_run(self, text: bytes) -> bytes | None:
        """Start a run with some text. Return the data of its packet, or None if there is no room."""
        position = self._positions[_WRITTEN] + len(SEPARATOR)
        return _POSITION.pack(position) if self.append(SEPARATOR + text) else None

    def append(self, text: bytes) -> bool:
        """Add text to the last run, and return whether there was room."""
        positions, size = self._positions, len(text)
        written = positions[_WRITTEN]
        if written + size - positions[_READ] > SIZE:
            return False
        start = written % SIZE
        if start + size <= SIZE:
            self._ring[start : start + size] = text
        else:
            self._ring[start:], self._ring[: start + size - SIZE] = text[: SIZE - start], text[SIZE - start :]
        positions[_WRITTEN] = written + size
        return True


class Reader:
    """The supervisor's end. It maps nothing, as code could cut the file short, and trusts no position."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._fetched = bytearray()
        self.position = 0
        """How much has been taken or skipped."""
        self._released = 0

    def fetch(self) -> None:
        """Copy what has been written. Call it after reading the pipe, and before handling those packets."""
        written = _position_in(os.pread(self._descriptor, _POSITION.size, 0))
        fetched = self.position + len(self._fetched)
        size, start = min(written, self.position + SIZE) - fetched, fetched % SIZE
        for offset, length in ((start, min(size, SIZE - start)), (0, start + size - SIZE)):
            if length > 0:
                self._fetched += os.pread(self._descriptor, length, _HEADER_SIZE + offset)

    def take(self) -> bytes:
        """Take what has been fetched of the current run."""
        end = self._fetched.find(SEPARATOR)
        text = bytes(self._fetched if end < 0 else self._fetched[:end])
        self._skip(len(text))
        return text

    def start_run(self, packet_data: bytes) -> None:
        """Go on to the run that a packet announces. An interrupt may have left one before it unannounced."""
        if 0 <= (size := _position_in(packet_data) - self.position) <= len(self._fetched):
            self._skip(size)

    def _skip(self, size: int) -> None:
        del self._fetched[:size]
        self.position += size

    def release(self) -> None:
        """Let the kernel write over what has been taken."""
        if self._released != self.position:
            self._released = self.position
            os.pwrite(self._descriptor, _POSITION.pack(self.position), _READ * _POSITION.size)


def _position_in(data: bytes) -> int:
    return int(_POSITION.unpack(data)[0]) if len(data) == _POSITION.size else 0
