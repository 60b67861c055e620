"""Finds the statements in what a client sends to PostgreSQL. It does no I/O, and changes no byte.

Every text that reaches the server is reported when it is sent. A prepared statement is reported again when it
is run, with the text that was last sent under its name: the server's replies are not read.
"""

import hashlib
from collections.abc import Callable
from typing import TypeVar

from interpreter.common import limits
from interpreter.egress.postgres.messages import HEADER, INT32
from interpreter.egress.request_record import EgressError, Statement

MAX_RECORDED_BYTES = 64 * limits.KIB
MAX_REPEATED_CHARS = 1000
"""How much of a prepared statement is recorded again each time it is run."""
MAX_NAME_BYTES = 1024
_SIGNIFICANT_NAME_BYTES = 63
_REMEMBERED_NAMES = 1000
# Describe, Flush, Sync, Close, Terminate, and COPY's data, end and failure.
_WITHOUT_STATEMENT = {b"D", b"H", b"S", b"C", b"X", b"d", b"c", b"f"}
Value = TypeVar("Value")


def _malformed() -> EgressError:
    return EgressError("it sent something that is not in PostgreSQL's protocol", 400)


def _split_name(data: bytes) -> tuple[bytes, bytes]:
    """Return the name that some bytes start with, as far as the server reads it, and the rest."""
    if (end := data.find(b"\0", 0, MAX_NAME_BYTES + 1)) < 0:
        raise _malformed()
    return data[: min(end, _SIGNIFICANT_NAME_BYTES)], data[end + 1 :]


def _decode(data: bytes) -> str:
    return data.decode(errors="backslashreplace")


def _remember(table: dict[bytes, Value], name: bytes, value: Value) -> None:
    table.pop(name, None)
    table[name] = value
    if len(table) > _REMEMBERED_NAMES:
        del table[next(iter(table))]


class _Text:
    """A statement's text, which arrives in pieces and ends at a zero byte. Only its start is kept."""

    def __init__(self, *, follows_name: bool) -> None:
        self._is_in_name, self._has_ended = follows_name, False
        self._digest, self._start, self._size = hashlib.sha256(), b"", 0

    def feed(self, data: bytes) -> None:
        if self._is_in_name:
            _, zero, data = data.partition(b"\0")
            self._is_in_name = not zero
        if not self._has_ended:
            data, zero, _ = data.partition(b"\0")
            self._digest.update(data)
            self._start += data[: MAX_RECORDED_BYTES - len(self._start)]
            self._size, self._has_ended = self._size + len(data), bool(zero)

    def as_query(self) -> Statement:
        return Statement(
            "query", _decode(self._start), self._digest.hexdigest(), self._size > len(self._start)
        )


class StatementFinder:
    """Follows one client's messages after its login, in bounded memory however long they are."""

    def __init__(self) -> None:
        self._header, self._kind, self._remaining = b"", b"", 0
        self._start = b""
        """The first bytes of the current message, which hold its names."""
        self._text: _Text | None = None
        self._prepared: dict[bytes, Statement] = {}
        self._portals: dict[bytes, Statement] = {}
        self._found: list[Statement] = []
        self._just_prepared: Statement | None = None
        """How a run of the last one found would be reported, if that was prepared since the last Sync."""
        self._handlers: dict[bytes, Callable[[], None]] = {
            b"Q": self._on_query,
            b"P": self._on_parse,
            b"B": self._on_bind,
            b"E": self._on_execute,
            b"F": self._on_function_call,
        }
        self.expects_more = False
        """Whether the client has asked to run a statement, and not yet for the results."""
        self.has_terminated = False
        """Whether the client has said goodbye."""

    def feed(self, data: bytes) -> list[Statement]:
        """Return the statements that these bytes complete, or raise `EgressError`.

        Within one call, a statement that is prepared and run is one query, and its repeats are counted.
        """
        self._found, self._just_prepared, position = [], None, 0
        while position < len(data):
            if not self._kind:
                piece = data[position : position + HEADER.size - len(self._header)]
                self._header += piece
                if len(self._header) == HEADER.size:
                    self._begin_message()
            else:
                piece = data[position : position + self._remaining]
                self._take_body(piece)
            position += len(piece)
            if self._kind and not self._remaining:
                self._end_message()
        return self._found

    def _begin_message(self) -> None:
        kind, length = HEADER.unpack(self._header)
        if length < INT32.size or not (kind in self._handlers or kind in _WITHOUT_STATEMENT):
            raise _malformed()
        self._header, self._kind, self._remaining, self._start = b"", kind, length - INT32.size, b""
        self._text = _Text(follows_name=kind == b"P") if kind in (b"Q", b"P") else None

    def _take_body(self, piece: bytes) -> None:
        self._remaining -= len(piece)
        if self._kind in self._handlers:
            self._start += piece[: 2 * (MAX_NAME_BYTES + 1) - len(self._start)]
        if self._text:
            self._text.feed(piece)

    def _end_message(self) -> None:
        kind, self._kind = self._kind, b""
        if handler := self._handlers.get(kind):
            handler()
        elif kind == b"S":
            # After an error the server skips to here, so what follows may run although a Parse failed.
            self._just_prepared = None
        self.expects_more = kind == b"E"
        self.has_terminated |= kind == b"X"

    def _report(self, statement: Statement) -> None:
        self._just_prepared = None
        if self._found and (last := self._found[-1])._replace(times=1) == statement:
            self._found[-1] = last._replace(times=last.times + 1)
        else:
            self._found.append(statement)

    def _on_query(self) -> None:
        assert self._text is not None
        self._report(self._text.as_query())

    def _on_parse(self) -> None:
        assert self._text is not None
        name, query = _split_name(self._start)[0], self._text.as_query()
        query = query._replace(name=_decode(name))
        text = query.text or ""
        is_truncated = query.is_truncated or len(text) > MAX_REPEATED_CHARS
        run = query._replace(kind="execute", text=text[:MAX_REPEATED_CHARS], is_truncated=is_truncated)
        _remember(self._prepared, name, run)
        self._found.append(query._replace(kind="prepare"))
        self._just_prepared = run

    def _on_bind(self) -> None:
        portal, rest = _split_name(self._start)
        name = _split_name(rest)[0]
        _remember(self._portals, portal, self._prepared.get(name) or Statement("execute", name=_decode(name)))

    def _on_execute(self) -> None:
        portal = _split_name(self._start)[0]
        statement = self._portals.get(portal) or Statement("execute", name=_decode(portal))
        if statement is not self._just_prepared:
            self._report(statement)
            return
        if (last := self._found.pop()).kind == "prepare":
            self._report(last._replace(kind="query"))
        else:
            self._found.append(last._replace(times=last.times + 1))
        self._just_prepared = statement

    def _on_function_call(self) -> None:
        self._report(Statement("function_call", name=str(int.from_bytes(self._start[: INT32.size]))))
