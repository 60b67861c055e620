"""A connection to the host of a TCP rule as a byte stream, plain or with TLS.

It reads only when asked to. asyncio's streams would wake the server for each packet of a large result.
"""

import asyncio
import socket
import ssl
from contextlib import suppress

from interpreter.common import limits
from interpreter.egress.request_record import EgressError

_READ_BYTES = 256 * limits.KIB
_RECORD_BYTES = 16 * limits.KIB
_GATHER_S = 0.002


def broke_off() -> EgressError:
    return EgressError("its host broke off", 502)


class ServerStream:
    """A plain connection. A break shows in `read`, as an `EgressError`, after all that came before it."""

    certificate: bytes | None = None
    """The host's verified certificate, as DER, if the connection has TLS."""

    def __init__(self, connection: socket.socket) -> None:
        self._socket, self._loop = connection, asyncio.get_running_loop()
        self._reply_bytes, self._should_gather = 0, False
        self.is_broken = False
        """Whether a write has failed."""

    async def read(self) -> bytes:
        # Each piece costs the sandbox much the same whatever its size, so a long reply goes in large ones.
        await asyncio.sleep(_GATHER_S if self._should_gather else 0)
        try:
            data = await self._loop.sock_recv(self._socket, _READ_BYTES)
        except OSError:
            raise broke_off() from None
        if self.is_broken and not data:
            raise broke_off()
        self._reply_bytes += len(data)
        self._should_gather = self._reply_bytes > _READ_BYTES > len(data)
        return data

    async def write(self, data: bytes) -> None:
        self._reply_bytes = 0
        try:
            await self._loop.sock_sendall(self._socket, data)
        except OSError:
            self.is_broken = True

    def write_eof(self) -> None:
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_WR)

    def close(self) -> None:
        self._socket.close()


class TlsStream(ServerStream):
    """A connection with TLS. Call `shake_hands` first."""

    def __init__(self, connection: socket.socket, context: ssl.SSLContext, name: str) -> None:
        super().__init__(connection)
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        self._tls = context.wrap_bio(self._incoming, self._outgoing, server_hostname=name)

    async def _receive(self) -> None:
        if data := await super().read():
            self._incoming.write(data)
        else:
            self._incoming.write_eof()

    async def shake_hands(self) -> None:
        """Do the handshake and verify the host, or raise `ssl.SSLError`."""
        while self.certificate is None:
            with suppress(ssl.SSLWantReadError):
                self._tls.do_handshake()
                self.certificate = self._tls.getpeercert(binary_form=True) or b""
            await super().write(self._outgoing.read())
            if self.certificate is None:
                await self._receive()

    async def read(self) -> bytes:
        pieces: list[bytes] = []
        while True:
            try:
                while piece := self._tls.read(_RECORD_BYTES):
                    pieces.append(piece)
            except ssl.SSLWantReadError:
                if not pieces:
                    await self._receive()
                    continue
            except (ssl.SSLEOFError, ssl.SSLZeroReturnError):
                pass
            except ssl.SSLError:
                if not pieces:
                    raise broke_off() from None
            return b"".join(pieces)

    async def write(self, data: bytes) -> None:
        with suppress(ssl.SSLError):
            self._tls.write(data)
        await super().write(self._outgoing.read())
