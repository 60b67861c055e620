"""What a client sends first: a request to cancel, or the settings that it wants for a new connection."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from interpreter.egress.http1 import Stream
from interpreter.egress.postgres import messages
from interpreter.egress.postgres.messages import INT32, Reader
from interpreter.egress.request_record import EgressError
from interpreter.policy.tcp_rules import TcpRoute

_MAX_STARTUP_BYTES = 10_000
"""PostgreSQL's own limit."""
_SETTING_NAME = re.compile(rb"[A-Za-z][A-Za-z0-9_.$]{0,127}")
_RESERVED = {b"user", b"database", b"replication", b"options", b"role", b"session_authorization"}
_FALSE = (b"false", b"off", b"no", b"0")
_WORD = re.compile(rb"(?:\\.|[^\s\\])+", re.DOTALL)
_SANDBOX_USER = b"user"
"""The name that a client sends when it is given none."""


class Startup(NamedTuple):
    """A client's StartupMessage, checked against its rule."""

    settings: dict[bytes, bytes]
    """The run-time settings to pass on, such as `application_name`."""
    reply: bytes
    """What the client must be told first, if it asked for a later version of the protocol."""
    names_another_user: bool


async def read_first_message(client: Stream, reader: Reader) -> tuple[int, bytes]:
    """Return the code and body of a client's first message, or a code of 0 if it is none.

    Offers of encryption are declined, as this side of the connection never leaves the machine.
    """
    offers = {messages.SSL_REQUEST, messages.GSS_REQUEST}
    while True:
        (length,) = INT32.unpack(await reader.exactly(INT32.size))
        if not 2 * INT32.size <= length <= _MAX_STARTUP_BYTES:
            return 0, b""
        data = await reader.exactly(length - INT32.size)
        if (code := int.from_bytes(data[: INT32.size])) not in offers:
            return code, data[INT32.size :]
        offers.remove(code)
        await client.write(b"N")


def _settings_in(options: bytes) -> Iterator[tuple[bytes, bytes]]:
    """Yield the settings in `options`, which is a command line for the server's process."""
    words = (re.sub(rb"\\(.)", rb"\1", word, flags=re.DOTALL) for word in _WORD.findall(options))
    for word in words:
        name, equals, value = (next(words, b"") if word == b"-c" else word[2:]).partition(b"=")
        if not (word.startswith((b"-c", b"--")) and equals):
            raise EgressError("its `options` may hold only settings, as in -c search_path=public")
        yield name.replace(b"-", b"_"), value


def parse(code: int, body: bytes, route: TcpRoute) -> Startup:
    """Parse a StartupMessage, or raise `EgressError` if it asks for what the rule does not give."""
    fields = body.split(b"\0")
    if code >> 16 != 3 or len(fields) % 2 or fields[-2:] != [b"", b""]:
        raise EgressError("it did not begin as version 3 of PostgreSQL's protocol does", 400)
    asked = dict(zip(fields[:-2:2], fields[1:-2:2], strict=True))
    user, database = asked.pop(b"user", b""), asked.pop(b"database", b"")
    # A client that is given no database sends its user's name.
    if database not in (b"", user, route.database.encode()):
        raise EgressError(f"its rule leads only to the database {route.database}")
    if asked.pop(b"replication", _FALSE[0]).lower() not in _FALSE:
        raise EgressError("a replication connection cannot be audited")
    unknown_options = [name for name in asked if name.startswith(b"_pq_.")]
    settings = dict(_settings_in(asked.pop(b"options", b"")))
    settings |= {name: value for name, value in asked.items() if name not in unknown_options}
    for name in settings:
        if name.lower() in _RESERVED:
            raise EgressError(f"it may not choose its `{name.decode().lower()}`: its rule decides the login")
        if not _SETTING_NAME.fullmatch(name):
            raise EgressError("one of its settings has no valid name", 400)
    is_current = code == messages.VERSION_3_0 and not unknown_options
    return Startup(
        settings,
        reply=b"" if is_current else messages.negotiate_version(unknown_options),
        names_another_user=user not in (b"", _SANDBOX_USER, route.user.encode()),
    )
