"""Renders streams as a terminal would: without escape codes, and with a progress bar's last frame only."""

import re
from collections import deque
from dataclasses import dataclass, field

# Colours and other CSI codes, titles and links, then any other escape or control character.
_CODES = re.compile(
    r"\x1b\[[0-?]{0,64}[ -/]?[@-~]|\x1b\][^\x07\x1b\n]{0,2048}(?:\x07|\x1b\\)|\x1b[()][0-9A-Z]|\x1b[@-_]?"
    r"|[\x00-\x07\x0b\x0c\x0e-\x1f\x7f]"
)
_CURSOR_UP = re.compile(r"\x1b\[1?[AF]")
_MOVES = re.compile(r"(\r+|\x08+)")
_REACHABLE_ROWS = 16


def strip_codes(text: str) -> str:
    return _CODES.sub("", text)


@dataclass
class _Row:
    text: str = ""
    is_placed: bool = False
    has_ended: bool = False


@dataclass
class _Cursor:
    """One stream's position, so that a bar on stderr stays one line while stdout goes on."""

    rows: deque[_Row] = field(default_factory=lambda: deque([_Row()], _REACHABLE_ROWS))
    height: int = 0
    overwrites: bool = False

    @property
    def row(self) -> _Row:
        return self.rows[-1 - self.height]


class Terminal:
    """A screen that follows carriage returns, backspaces and cursor-up codes."""

    def __init__(self) -> None:
        self._rows: list[_Row] = []
        self._cursors: dict[str, _Cursor] = {}

    def show(self, block: str) -> None:
        """Add text that is not part of a stream, on lines of its own."""
        self._rows.append(_Row(strip_codes(block).replace("\r", "").replace("\b", "")))

    def write(self, stream: str, text: str) -> None:
        cursor = self._cursors.setdefault(stream, _Cursor())
        for index, stretch in enumerate(_CURSOR_UP.split(text)):
            if index:
                cursor.height = min(cursor.height + 1, len(cursor.rows) - 1)
                cursor.overwrites = True
            for piece in _MOVES.split(strip_codes(stretch).replace("\r\n", "\n")):
                if piece.startswith("\r"):
                    cursor.overwrites = True
                elif piece.startswith("\b"):
                    cursor.row.text = cursor.row.text[: -len(piece)]
                elif piece:
                    self._write_lines(cursor, piece)

    def _write_lines(self, cursor: _Cursor, text: str) -> None:
        first, *rest = text.rsplit("\n", _REACHABLE_ROWS)
        # Lines that no cursor can come back to stay joined, so that a long output costs few steps.
        first, newline, joined = first.partition("\n")
        self._put(cursor, first)
        for line in [joined] * bool(newline) + rest:
            self._place(cursor.row)
            cursor.row.has_ended = True
            cursor.overwrites = cursor.height > 0
            if cursor.height:
                cursor.height -= 1
            else:
                cursor.rows.append(_Row())
            self._put(cursor, line)

    def _put(self, cursor: _Cursor, text: str) -> None:
        if text:
            cursor.row.text = text if cursor.overwrites else cursor.row.text + text
            cursor.overwrites = False
            self._place(cursor.row)

    def _place(self, row: _Row) -> None:
        if not row.is_placed:
            row.is_placed = True
            self._rows.append(row)

    def text(self) -> str:
        final_newline = "\n" if self._rows and self._rows[-1].has_ended else ""
        return "\n".join(row.text for row in self._rows) + final_newline
