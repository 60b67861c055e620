"""TLS from a sandbox: reading its ClientHello, and answering as the host that it asked for."""

import ssl
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

from interpreter.common import limits
from interpreter.egress.http1 import Stream
from interpreter.egress.request_record import EgressError

HANDSHAKE_RECORD = b"\x16"
_RECORD_BYTES = 16 * limits.KIB
T = TypeVar("T")


async def read_client_hello(stream: Stream) -> tuple[bytes, str | None]:
    """Read a ClientHello, and return the bytes read and its server name. OpenSSL does the parsing."""
    names: list[str | None] = []

    def capture_name(_: object, name: str | None, __: object) -> int:
        names.append(name)
        return ssl.ALERT_DESCRIPTION_INTERNAL_ERROR

    context, incoming, seen = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), ssl.MemoryBIO(), b""
    context.sni_callback = capture_name
    parser = context.wrap_bio(incoming, ssl.MemoryBIO(), server_side=True)
    while len(seen) < limits.MAX_HTTP_HEAD_BYTES:
        if not (data := await stream.read()):
            raise ConnectionResetError
        seen += data
        incoming.write(data)
        try:
            parser.do_handshake()
        except ssl.SSLWantReadError:
            continue
        except ssl.SSLError:
            break
    if not names:
        raise EgressError("it did not begin as TLS 1.2 or later does")
    return seen, names[0]


class TlsServerStream:
    """The server's end of TLS over a stream. The handshake happens in the first read."""

    def __init__(self, stream: Stream, context: ssl.SSLContext) -> None:
        self._stream, self._incoming, self._outgoing = stream, ssl.MemoryBIO(), ssl.MemoryBIO()
        self._tls = context.wrap_bio(self._incoming, self._outgoing, server_side=True)

    async def _flush(self) -> None:
        if self._outgoing.pending:
            await self._stream.write(self._outgoing.read())

    async def _run_with_io(self, step: Callable[[], T]) -> T:
        """Call a TLS operation until it succeeds, moving bytes to and from the stream as it needs."""
        while True:
            with suppress(ssl.SSLWantReadError):
                return step()
            await self._flush()
            if data := await self._stream.read():
                self._incoming.write(data)
            else:
                self._incoming.write_eof()

    async def read(self) -> bytes:
        try:
            pieces = [await self._run_with_io(lambda: self._tls.read(_RECORD_BYTES))]
        except (ssl.SSLEOFError, ssl.SSLZeroReturnError):
            return b""
        with suppress(ssl.SSLWantReadError, ssl.SSLZeroReturnError):
            while pieces[-1] and self._incoming.pending:
                pieces.append(self._tls.read(_RECORD_BYTES))
        return b"".join(pieces)

    async def write(self, data: bytes) -> None:
        self._tls.write(data)
        await self._flush()

    async def send_close_notify(self) -> None:
        with suppress(ssl.SSLError):
            self._tls.unwrap()
        await self._flush()
