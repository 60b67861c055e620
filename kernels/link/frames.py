"""The encoding and decoding of the link's frames."""

import struct
import zlib
from enum import IntEnum
from typing import NamedTuple

MAX_PAYLOAD = 64 * 1024
_HEADER = struct.Struct(">BQII")  # kind, epoch, channel, length
_CHECKSUM = struct.Struct(">I")
MAX_FRAME = _HEADER.size + MAX_PAYLOAD + _CHECKSUM.size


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


class Frame(NamedTuple):
    """The link's unit of transfer, sent with a header and a CRC-32."""

    kind: FrameKind
    epoch: int
    channel: int = 0
    payload: bytes = b""

    def encode(self) -> bytes:
        body = _HEADER.pack(self.kind, self.epoch, self.channel, len(self.payload)) + self.payload
        return body + _CHECKSUM.pack(zlib.crc32(body))


def frame_prefix(kind: FrameKind, epoch: int) -> bytes:
    """Return the bytes that begin every frame of this kind and epoch."""
    return struct.pack(">BQ", kind, epoch)


class Decoder:
    """An incremental parser of frames."""

    def __init__(self) -> None:
        self._buffer = bytearray()

    def feed(self, data: bytes) -> None:
        self._buffer += data

    def next_frame(self) -> Frame | None:
        """Return the next whole frame, or None.

        A bad frame is consumed before the error is raised, so decoding can go on.
        """
        buffer = self._buffer
        if buffer[:1] == b"\0":
            del buffer[: len(buffer) - len(buffer.lstrip(b"\0"))]
        if len(buffer) < _HEADER.size:
            return None
        kind, epoch, channel, length = _HEADER.unpack_from(buffer)
        if not FrameKind.HELLO <= kind <= max(FrameKind) or length > MAX_PAYLOAD:
            del buffer[: _HEADER.size]
            raise ProtocolError(f"not a frame header: kind {kind}, length {length}")
        end = _HEADER.size + length
        if len(buffer) < end + _CHECKSUM.size:
            return None
        body = bytes(buffer[:end])
        (checksum,) = _CHECKSUM.unpack_from(buffer, end)
        del buffer[: end + _CHECKSUM.size]
        if checksum != zlib.crc32(body):
            raise ProtocolError("a frame failed its checksum")
        return Frame(FrameKind(kind), epoch, channel, body[_HEADER.size :])
