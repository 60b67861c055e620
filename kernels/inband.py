"""The in-band packet format, which carries a kernel's own output inside its stdout pipe.

Through ZeroMQ, output waits for other threads: it is lost in a crash, stuck while C code holds the GIL,
dropped in a flood, and out of order with what child processes print. A plain write has none of these faults.
Each packet is one atomic write that starts with a random marker; all other bytes are raw output.
"""

import struct
from collections.abc import Iterator
from enum import IntEnum
from typing import NamedTuple

MARKER_VARIABLE = "CELLBLOCK_INBAND_MARKER"
REPLY_TAG = b"shell."
"""The tag prefix of a message for the shell channel. All other messages are for iopub."""
_PIPE_BUF = 4096
_HEADER = struct.Struct(">BBH")  # kind, the tag's length, the data's length


class PacketKind(IntEnum):
    """What a packet holds. `RAW` stands for the bytes between packets."""

    RAW = 0
    # The tag of text is its request's id, or empty for whichever cell is running.
    STDOUT = 1
    STDERR = 2
    # The pieces of one Jupyter message share a tag.
    MESSAGE_PIECE = 3
    MESSAGE_END = 4
    # These say where in the print buffer a run of text starts.
    STDOUT_RUN = 5
    STDERR_RUN = 6


class Packet(NamedTuple):
    """A decoded packet, or a run of raw output."""

    kind: int
    tag: bytes
    data: bytes


def encode(marker: bytes, kind: PacketKind, tag: bytes, data: bytes) -> Iterator[bytes]:
    """Yield the packets that carry `data`, each small enough for one atomic write."""
    max_piece = _PIPE_BUF - len(marker) - _HEADER.size - len(tag)
    for start in range(0, len(data), max_piece):
        piece = data[start : start + max_piece]
        more_follows = kind is PacketKind.MESSAGE_END and start + max_piece < len(data)
        yield (
            marker
            + _HEADER.pack(PacketKind.MESSAGE_PIECE if more_follows else kind, len(tag), len(piece))
            + tag
            + piece
        )


class Splitter:
    """An incremental parser that splits a kernel's stdout into packets and raw output."""

    def __init__(self, marker: bytes) -> None:
        self._marker = marker
        self._held = b""

    def split(self, data: bytes) -> list[Packet]:
        """Take more bytes, and return the packets and raw output that are now complete."""
        data, marker = self._held + data, self._marker
        packets = []
        position = 0
        while True:
            found = data.find(marker, position)
            raw_end = found if found >= 0 else self._partial_marker_start(data, position)
            if raw_end > position:
                packets.append(Packet(PacketKind.RAW, b"", data[position:raw_end]))
                position = raw_end
            tag_start = found + len(marker) + _HEADER.size
            if found < 0 or tag_start > len(data):
                break
            kind, tag_length, length = _HEADER.unpack_from(data, found + len(marker))
            data_start = tag_start + tag_length
            if data_start + length > len(data):
                break
            position = data_start + length
            packets.append(Packet(kind, data[tag_start:data_start], data[data_start:position]))
        self._held = data[position:]
        return packets

    def _partial_marker_start(self, data: bytes, position: int) -> int:
        """Return where a marker may begin at the end of `data`, or else its length."""
        for start in range(max(position, len(data) - len(self._marker) + 1), len(data)):
            if self._marker.startswith(data[start:]):
                return start
        return len(data)

    def rest(self) -> bytes:
        """Take the raw bytes that were held back because they could be the start of a marker."""
        if len(self._held) >= len(self._marker):
            return b""
        held, self._held = self._held, b""
        return held
