"""A byte stream that outlives the connections that carry it, for a sandbox that is a pod.

Kubernetes drops what is in flight when an attach ends, so each end numbers its packets and keeps them until
they are acknowledged. It also copies a container's stdout to the node's log, so the sandbox's data is
encrypted with a key that arrives on stdin, which is not logged.
"""

import asyncio
import binascii
import hashlib
import struct
import zlib
from collections import deque
from collections.abc import Awaitable, Callable
from enum import IntEnum
from typing import NamedTuple

MAX_PAYLOAD = 96 * 1024
WINDOW = 1 << 20
KEY_BYTES = 32
POLL = struct.Struct(f">{KEY_BYTES}sd")  # the key; the seconds that the sandbox may live with no more polls
STATUS = struct.Struct(">QQ")  # memory in bytes, CPU time in ms
_HEADER = struct.Struct(">BQQQ")  # kind, stream, sequence, received
_CHECKSUM = struct.Struct(">I")
_MIN_LINE, _MAX_LINE = _HEADER.size, 2 * MAX_PAYLOAD


class PacketKind(IntEnum):
    """A packet's type."""

    DATA = 1
    ACKNOWLEDGE = 2
    RESEND = 3
    POLL = 4
    STATUS = 5


class Packet(NamedTuple):
    """The stream's unit of transfer: one line of base64, with a CRC-32."""

    kind: PacketKind
    stream: int
    sequence: int
    """How many `DATA` packets come before this one."""
    received: int
    """How many of the peer's `DATA` packets the sender has."""
    payload: bytes = b""

    def encode(self) -> bytes:
        body = _HEADER.pack(self.kind, self.stream, self.sequence, self.received) + self.payload
        return binascii.b2a_base64(body + _CHECKSUM.pack(zlib.crc32(body)))


def _parse(line: bytes) -> Packet | None:
    try:
        raw = binascii.a2b_base64(line, strict_mode=True)
        body, (checksum,) = raw[: -_CHECKSUM.size], _CHECKSUM.unpack(raw[-_CHECKSUM.size :])
        kind, stream, sequence, received = _HEADER.unpack_from(body)
        packet = Packet(PacketKind(kind), stream, sequence, received, body[_HEADER.size :])
    except (ValueError, struct.error):
        return None
    return packet if checksum == zlib.crc32(body) else None


class PacketDecoder:
    """An incremental parser of packets. It skips a line that is damaged or too long."""

    def __init__(self) -> None:
        self._partial = bytearray()

    def feed(self, data: bytes) -> list[Packet]:
        *lines, rest = data.split(b"\n")
        if lines:
            lines[0], self._partial = bytes(self._partial) + lines[0], bytearray()
        self._partial += rest[: _MAX_LINE - len(self._partial)]
        return [packet for line in lines if _MIN_LINE < len(line) < _MAX_LINE and (packet := _parse(line))]


class Stream:
    """One end's state for the time that one server holds a sandbox. Packets in, bytes out, and no I/O."""

    def __init__(self, stream_id: int, key: bytes, *, is_host: bool) -> None:
        self.id, self.key, self._is_host = stream_id, key, is_host
        self._unacknowledged: deque[bytes] = deque()
        self._acknowledged = self._next_to_send = self._received = 0
        self._held_bytes = self._unreported_bytes = 0
        self._control: dict[PacketKind, bytes] = {}

    @property
    def is_full(self) -> bool:
        return self._held_bytes >= WINDOW

    def _apply_key(self, sequence: int, data: bytes) -> bytes:
        """Encrypt or decrypt a payload. A key is for one stream, so no two payloads share a keystream."""
        keystream = hashlib.shake_128(self.key + sequence.to_bytes(8)).digest(len(data))
        return (int.from_bytes(data, "little") ^ int.from_bytes(keystream, "little")).to_bytes(
            len(data), "little"
        )

    def send(self, data: bytes) -> None:
        for start in range(0, len(data), MAX_PAYLOAD):
            payload = data[start : start + MAX_PAYLOAD]
            sequence = self._acknowledged + len(self._unacknowledged)
            self._unacknowledged.append(payload if self._is_host else self._apply_key(sequence, payload))
        self._held_bytes += len(data)

    def send_control(self, kind: PacketKind, payload: bytes = b"") -> None:
        """Queue a packet that goes ahead of data and is never resent. It replaces one of its kind."""
        self._control[kind] = payload

    def output(self) -> bytes:
        """Return the next packet to write, or nothing."""
        sequence = self._next_to_send
        if self._control:
            kind, payload = self._control.popitem()
        elif (index := sequence - self._acknowledged) < len(self._unacknowledged):
            kind, payload = PacketKind.DATA, self._unacknowledged[index]
            self._next_to_send += 1
        else:
            return b""
        self._unreported_bytes = 0
        return Packet(kind, self.id, sequence, self._received, payload).encode()

    def receive(self, packet: Packet) -> bytes:
        """Apply a packet of this stream, and return the data in it that is next in order."""
        while self._unacknowledged and self._acknowledged < packet.received:
            self._held_bytes -= len(self._unacknowledged.popleft())
            self._acknowledged += 1
        if packet.kind is PacketKind.RESEND or self._next_to_send < self._acknowledged:
            self._next_to_send = self._acknowledged
        if packet.kind in (PacketKind.POLL, PacketKind.STATUS) and packet.sequence > self._received:
            self.send_control(PacketKind.RESEND)
        if packet.kind is not PacketKind.DATA or packet.sequence != self._received:
            return b""
        self._received += 1
        self._unreported_bytes += len(packet.payload)
        if self._unreported_bytes >= WINDOW // 4:
            self.send_control(PacketKind.ACKNOWLEDGE)
        return self._apply_key(packet.sequence, packet.payload) if self._is_host else packet.payload


class ResumablePipe:
    """A `BytePipe` on a `Stream`. Each end's subclass connects it."""

    def __init__(self, stream: Stream) -> None:
        self._stream = stream
        self._on_data: Callable[[bytes], None] = lambda _: None
        self._has_output, self._has_room = asyncio.Event(), asyncio.Event()
        self._has_ended = False

    def listen(self, on_data: Callable[[bytes], None]) -> None:
        self._on_data = on_data
        if self._has_ended:
            asyncio.get_running_loop().call_soon(on_data, b"")

    async def write(self, data: bytes) -> None:
        while self._stream.is_full and not self._has_ended:
            self._has_room.clear()
            await self._has_room.wait()
        if self._has_ended:
            raise BrokenPipeError
        self._stream.send(data)
        self._has_output.set()

    def close(self) -> None:
        self._has_ended = True
        self._has_room.set()

    def _end(self) -> None:
        """Tell the listener that the other end is gone."""
        if not self._has_ended:
            self._has_ended = True
            self._has_room.set()
            self._on_data(b"")

    def _send_control(self, kind: PacketKind, payload: bytes) -> None:
        self._stream.send_control(kind, payload)
        self._has_output.set()

    def _receive(self, packet: Packet) -> None:
        if (data := self._stream.receive(packet)) and not self._has_ended:
            self._on_data(data)
        self._has_output.set()
        self._has_room.set()

    async def _write_packets(self, write: Callable[[bytes], Awaitable[None]]) -> None:
        """Write packets to a connection until it fails."""
        while True:
            self._has_output.clear()
            while line := self._stream.output():
                await write(line)
            await self._has_output.wait()
