"""Picks a range of lines out of a file's bytes as they arrive, and counts all of them."""

import codecs
import io

from interpreter.common.limits import MIB
from interpreter.errors import TooLarge

MAX_READ_CHARS = 8 * MIB


class LineRange:
    """The lines from `first` to `last`, counted from 1. Each kind of line end becomes a newline."""

    def __init__(self, first: int | None, last: int | None) -> None:
        self._first, self._last = first or 1, last
        self._decoder = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder("utf-8")(), translate=True)
        self._text = io.StringIO()
        self._ended_lines, self._is_in_line = 0, False

    def feed(self, data: bytes, *, is_last: bool = False) -> None:
        """Take the next bytes. Raises `UnicodeDecodeError` if they are not UTF-8."""
        if not (text := self._decoder.decode(data, is_last)):
            return
        to_skip = max(self._first - 1 - self._ended_lines, 0)
        to_end = None if self._last is None else self._last - self._ended_lines
        if to_skip <= (ends := text.count("\n")) and (to_end is None or to_end > to_skip):
            end = len(text) if to_end is None or to_end > ends else _after_lines(text, to_end)
            self._text.write(text[_after_lines(text, to_skip) : end])
        self._ended_lines, self._is_in_line = self._ended_lines + ends, not text.endswith("\n")
        # An editor that was given only a part would save only that.
        if self._text.tell() > MAX_READ_CHARS:
            message = f"One read may have {MAX_READ_CHARS:,} characters. Give start_line and end_line."
            raise TooLarge("answer_too_large", message)

    def finish(self) -> dict[str, object]:
        self.feed(b"", is_last=True)
        return {"content": self._text.getvalue(), "total_lines": self._ended_lines + self._is_in_line}


def _after_lines(text: str, count: int) -> int:
    """Return the index after a text's first lines, which must all have their ends."""
    return len(text) - len(text.split("\n", count)[-1])
