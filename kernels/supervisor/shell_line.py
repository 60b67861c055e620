"""The shell channel of our own kernels, without ZeroMQ, whose threads and polls are slow under gVisor.

Requests go down a socket, as records. Replies come in-band with the rest of the output, and a byte back up
the socket says that a request is over and its output should be read at once.
"""

import asyncio
import socket
from collections.abc import Sequence

from ..link.records import encode_record
from .zmtp import IDENTITY, Socket


class ShellLine(Socket):
    @classmethod
    async def over(cls, own_end: socket.socket) -> "ShellLine":
        return cls(*await asyncio.open_unix_connection(sock=own_end))

    def _encode(self, parts: Sequence[bytes]) -> bytes:
        return encode_record({}, [IDENTITY, *parts])

    async def receive(self) -> tuple[list[bytes], int]:
        """No message, ever: it returns when there is output to read."""
        if not await self._reader.read(4096):
            raise ConnectionResetError
        return [], 0
