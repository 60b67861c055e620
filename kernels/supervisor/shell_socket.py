"""The shell channel of the built-in kernels, without ZeroMQ, whose threads and polls are slow under gVisor.

Requests go down a socket, as records. Replies come in-band with the rest of the output, and a byte back up
the socket says that a request is over and its output should be read at once.
"""

import asyncio
import socket
from collections.abc import Sequence

from ..link.records import encode_record
from .zmtp import IDENTITY, Socket


class ShellSocket(Socket):
    """The supervisor's end of a built-in kernel's shell channel."""

    @classmethod
    async def from_socket(cls, own_end: socket.socket) -> "ShellSocket":
        return cls(*await asyncio.open_unix_connection(sock=own_end))

    def _encode(self, parts: Sequence[bytes]) -> bytes:
        return encode_record({}, [IDENTITY, *parts])

    async def receive(self) -> tuple[list[bytes], int]:
        """Wait until the kernel has output to read. The message returned is always empty."""
        if not await self._reader.read(4096):
            raise ConnectionResetError
        return [], 0
