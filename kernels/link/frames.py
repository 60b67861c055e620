"""The encoding and decoding of the link's frames."""

import struct
import zlib
from enum import IntEnum
from typing import NamedTuple

from .byte_queue import ByteQueue

MAX_PAYLOAD = 64 * 1024
MAX_BULK_PAYLOAD = 512 * 1024
"""The limit for DATA on a bulk channel, which version 2 has."""
_HEADER = struct.Struct(">BQII")  # kind, epoch, channel, length
_CHECKSUM = struct.Struct(">I")
MAX_FRAME = _HEADER.size + MAX_BULK_PAYLOAD + _CHECKSUM.size
# A pipe changes no byte. All that a checksum must tell is a frame that was cut short and filled with zeros.
_BULK_END = b"\xff" * _CHECKSUM.size


class ProtocolError(Exception):
    """The peer broke the link's rules."""


class FrameKind(IntEnum):
    """A frame's type."""

    # Zero is padding, which may stand between frames.
    HELLO = 1
    WELCOME = 2
    OPEN = 3
    DATA = 4
    END = 5
    RESET = 6
    CREDIT = 7
    QUIESCE = 8
    OPEN_BULK = 9


_KINDS = {kind.value: kind for kind in FrameKind}


def _ending(header: bytes, payload: bytes) -> bytes:
    """Return a frame's last bytes: its CRC-32 or, for a payload of bulk size, a constant."""
    if len(payload) > MAX_PAYLOAD:
        return _BULK_END
    return _CHECKSUM.pack(zlib.crc32(payload, zlib.crc32(header)))


class Frame(NamedTuple):
    """The link's unit of transfer, sent with a header and a checksum."""

    kind: FrameKind
    epoch: int
    channel: int = 0
    payload: bytes = b""

    def encode(self) -> bytes:
        header = _HEADER.pack(self.kind, self.epoch, self.channel, len(self.payload))
        return b"".join((header, self.payload, _ending(header, self.payload)))


def frame_prefix(kind: FrameKind, epoch: int) -> bytes:
    """Return the bytes that begin every frame of this kind and epoch."""
    return struct.pack(">BQ", kind, epoch)


class Decoder:
    """An incremental parser of frames."""

    def __init__(self) -> None:
        self._queue = ByteQueue()
        self._header = b""
        """The header of a frame whose payload has not all arrived."""

    def feed(self, data: bytes) -> None:
        self._queue.put(data)

    def next_frame(self) -> Frame | None:
        """Return the next whole frame, or None.

        A bad frame is consumed before the error is raised, so decoding can go on.
        """
        queue = self._queue
        if not self._header:
            queue.skip_zeros()
            if queue.size < _HEADER.size:
                return None
            self._header = queue.take(_HEADER.size)
        header = self._header
        kind, epoch, channel, length = _HEADER.unpack(header)
        if kind not in _KINDS or length > (MAX_BULK_PAYLOAD if kind == FrameKind.DATA else MAX_PAYLOAD):
            self._header = b""
            raise ProtocolError(f"not a frame header: kind {kind}, length {length}")
        if queue.size < length + _CHECKSUM.size:
            return None
        self._header, payload = b"", queue.take(length)
        if queue.take(_CHECKSUM.size) != _ending(header, payload):
            raise ProtocolError("a frame failed its checksum")
        return Frame(_KINDS[kind], epoch, channel, payload)
