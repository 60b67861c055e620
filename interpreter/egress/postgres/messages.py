"""The framing of PostgreSQL's messages, and those that the proxy reads or writes whole."""

import struct
from collections.abc import Mapping, Sequence

from interpreter.common import limits
from interpreter.egress.http1 import Stream
from interpreter.egress.request_record import EgressError

VERSION_3_0 = 3 << 16
CANCEL_REQUEST, SSL_REQUEST, GSS_REQUEST = 80877102, 80877103, 80877104
INT32 = struct.Struct(">I")
HEADER = struct.Struct(">cI")
"""A message's type, and its length, which counts itself."""
READY_FOR_QUERY = tuple(b"Z\0\0\0\5" + status for status in (b"I", b"T", b"E"))
_MAX_LOGIN_MESSAGE_BYTES = 64 * limits.KIB


class ServerError(EgressError):
    """An error that the server sent. Its SQLSTATE is passed on, since clients act on that."""

    def __init__(self, reason: str, sqlstate: bytes) -> None:
        super().__init__(reason, 502)
        self.sqlstate = sqlstate


def not_postgres() -> EgressError:
    return EgressError("its host did not answer as PostgreSQL does", 502)


def message(kind: bytes, body: bytes) -> bytes:
    """Frame a message. The first of a connection has an empty `kind`."""
    return kind + INT32.pack(len(body) + INT32.size) + body


def request(code: int, body: bytes = b"") -> bytes:
    """Frame the first message of a connection."""
    return message(b"", INT32.pack(code) + body)


def startup(parameters: Mapping[bytes, bytes]) -> bytes:
    return request(VERSION_3_0, b"".join(b"%b\0%b\0" % pair for pair in parameters.items()) + b"\0")


def negotiate_version(unknown_options: Sequence[bytes]) -> bytes:
    """Tell a client that the version is 3.0, with none of the protocol's options that it asked for."""
    names = b"".join(name + b"\0" for name in unknown_options)
    return message(b"v", INT32.pack(VERSION_3_0) + INT32.pack(len(unknown_options)) + names)


def fatal_error(text: str, error: EgressError) -> bytes:
    """Return the ErrorResponse that ends a connection."""
    # connection_failure, configuration_limit_exceeded, and sqlserver_rejected_establishment_of_sqlconnection.
    sqlstate = b"08006" if error.status >= 500 else b"53400" if error.status == 429 else b"08004"
    if isinstance(error, ServerError):
        sqlstate = error.sqlstate
    said = text.replace("\0", "").encode(errors="replace")
    return message(b"E", b"SFATAL\0VFATAL\0C%b\0M%b\0\0" % (sqlstate, said))


def error_fields(body: bytes) -> dict[bytes, bytes]:
    """Return an ErrorResponse's fields by their letters."""
    return {field[:1]: field[1:] for field in body.split(b"\0") if field}


class Reader:
    """Reads exact amounts from a stream. `rest` holds what came beyond them."""

    def __init__(self, stream: Stream) -> None:
        self._stream, self.rest = stream, b""

    async def exactly(self, size: int) -> bytes:
        """Return the next bytes, or raise `EOFError`."""
        while len(self.rest) < size:
            if not (data := await self._stream.read()):
                raise EOFError
            self.rest += data
        data, self.rest = self.rest[:size], self.rest[size:]
        return data

    async def login_message(self) -> tuple[bytes, bytes]:
        """Return the type and body of a server's next message during a login, or raise `EgressError`."""
        try:
            kind, length = HEADER.unpack(await self.exactly(HEADER.size))
            if not INT32.size <= length <= _MAX_LOGIN_MESSAGE_BYTES:
                raise not_postgres()
            return kind, await self.exactly(length - INT32.size)
        except EOFError:
            raise EgressError("its host hung up during the login", 502) from None
