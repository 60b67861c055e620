"""The client's side of ZeroMQ's wire protocol, ZMTP 3.0 with no security mechanism.

libzmq would take in a message of any size before saying how large it is, and would put a C parser and a
thread into the one privileged process. Here a message past the limit is skipped as it arrives.
"""

import asyncio
import socket
from collections.abc import Sequence
from contextlib import suppress

from ..link.records import MAX_MESSAGE, MAX_PARTS
from .user import as_user

Address = str | tuple[str, int]

IDENTITY = b"host"
_GREETING = b"\xff" + bytes(8) + b"\x7f\x03\x00" + b"NULL".ljust(20, b"\0") + bytes(32)
_MORE, _LONG, _COMMAND = 1, 2, 4
_SUBSCRIBE_TO_ALL = b"\x01"
_RETRY_S = 0.005


def _frame(flags: int, body: bytes) -> bytes:
    if len(body) < 256:
        return bytes([flags, len(body)]) + body
    return bytes([flags | _LONG]) + len(body).to_bytes(8) + body


def _ready_command(properties: dict[bytes, bytes]) -> bytes:
    fields = (
        bytes([len(name)]) + name + len(value).to_bytes(4) + value for name, value in properties.items()
    )
    return _frame(_COMMAND, b"\x05READY" + b"".join(fields))


class Socket:
    """A DEALER or SUB connection to one of a kernel's ports."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self._writer = reader, writer

    @classmethod
    async def connect(cls, address: Address, *, subscriber: bool) -> "Socket":
        """Connect once the kernel listens. All dealers share an identity, as input requests need."""
        while (streams := await _try_connect(address)) is None:
            await asyncio.sleep(_RETRY_S)
        self = cls(*streams)
        try:
            self._writer.write(_GREETING)
            await self._reader.readexactly(len(_GREETING))
            role = (
                {b"Socket-Type": b"SUB"} if subscriber else {b"Socket-Type": b"DEALER", b"Identity": IDENTITY}
            )
            self._writer.write(_ready_command(role))
            await self._read_frame(MAX_MESSAGE)
        except BaseException:
            self.close()
            raise
        if subscriber:
            self.send([_SUBSCRIBE_TO_ALL])
        return self

    @property
    def unsent_bytes(self) -> int:
        return self._writer.transport.get_write_buffer_size()

    def send(self, parts: Sequence[bytes]) -> None:
        if not self._writer.is_closing():
            self._writer.write(self._encode(parts))

    def _encode(self, parts: Sequence[bytes]) -> bytes:
        return b"".join([*(_frame(_MORE, part) for part in parts[:-1]), _frame(0, parts[-1])])

    async def receive(self) -> tuple[list[bytes], int]:
        """Return the next message's leading parts that fit the limit, and its full size."""
        parts: list[bytes] = []
        size = 0
        while True:
            flags, length, body = await self._read_frame(MAX_MESSAGE - size)
            if flags & _COMMAND:
                continue
            size += length
            if len(parts) >= MAX_PARTS - 1:
                size = max(size, MAX_MESSAGE + 1)
            if size <= MAX_MESSAGE:
                parts.append(body)
            if not flags & _MORE:
                return parts, size

    async def _read_frame(self, max_bytes: int) -> tuple[int, int, bytes]:
        """Return a frame's flags, length and body. A body over `max_bytes` is skipped."""
        flags, length = await self._reader.readexactly(2)
        if flags & _LONG:
            length = int.from_bytes(bytes([length]) + await self._reader.readexactly(7))
        if length <= max_bytes:
            return flags, length, await self._reader.readexactly(length)
        for skipped in range(0, length, 1 << 16):
            await self._reader.readexactly(min(1 << 16, length - skipped))
        return flags, length, b""

    def close(self) -> None:
        self._writer.transport.abort()


async def _try_connect(address: Address) -> tuple[asyncio.StreamReader, asyncio.StreamWriter] | None:
    if isinstance(address, tuple):
        with suppress(ConnectionRefusedError):
            return await asyncio.open_connection(*address)
        return None
    connection = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
    with as_user():
        if connection.connect_ex(address):
            connection.close()
            return None
    return await asyncio.open_unix_connection(sock=connection)
