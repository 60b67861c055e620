"""Open Terminal's replacements, which can be narrowed to some lines, or be made in many places at once."""

import bisect
import re
from typing import Annotated

from pydantic import Field

from interpreter.api.open_terminal.handlers import Arguments
from interpreter.api.tools.rewriting import MAX_FILE_BYTES
from interpreter.errors import Invalid, TooLarge

LineNumber = Annotated[int, Field(ge=1)]


class Replacement(Arguments):
    """One change to a file's text."""

    target: str = Field(min_length=1)
    """The exact text to find."""
    replacement: str
    start_line: LineNumber | None = None
    """Look only from this line on."""
    end_line: LineNumber | None = None
    """Look only up to this line."""
    allow_multiple: bool = False
    """Replace every match. Otherwise there must be exactly one."""


def _line_start(data: bytes, number: int) -> int:
    """Return the offset of a line, or the end if the file has fewer."""
    return bisect.bisect_left(range(len(data)), number - 1, key=lambda offset: _lines_before(data, offset))


def _lines_before(data: bytes, offset: int) -> int:
    """Count the line ends that are complete before an offset."""
    return data.count(b"\n", 0, offset) + data.count(b"\r", 0, offset) - data.count(b"\r\n", 0, offset + 1)


def _replace(data: bytes, change: Replacement) -> bytes:
    start = _line_start(data, change.start_line or 1)
    end = max(start, _line_start(data, change.end_line + 1)) if change.end_line else len(data)
    region, target, replacement = data[start:end], change.target.encode(), change.replacement.encode()
    # A model is shown each line end as LF. The text that it sends gets the file's own.
    for ending in dict.fromkeys([_first_line_end(data), b"\n", b"\r\n", b"\r"]):
        if count := region.count(wanted := re.sub(rb"\r?\n", ending, target)):
            replacement = re.sub(rb"\r?\n", ending, replacement)
            break
    else:
        raise Invalid("no_match", f"Nothing was changed: the target {change.target[:100]!r} was not found.")
    if count > 1 and not change.allow_multiple:
        message = (
            f"Nothing was changed: the target {change.target[:100]!r} is there {count:,} times. "
            "Add text around it, give start_line and end_line, or set allow_multiple."
        )
        raise Invalid("ambiguous_match", message)
    if len(data) + count * (len(replacement) - len(wanted)) > MAX_FILE_BYTES:
        raise TooLarge("file_too_large", f"The file would have over {MAX_FILE_BYTES:,} bytes. Use a command.")
    return data[:start] + region.replace(wanted, replacement) + data[end:]


def _first_line_end(data: bytes) -> bytes:
    return found[0] if (found := re.search(rb"\r\n?|\n", data)) else b"\n"


def apply(data: bytes, changes: list[Replacement]) -> bytes:
    """Make each change in turn to a file's content. It takes CPU: call it in a thread."""
    try:
        data.decode()
    except UnicodeDecodeError:
        raise Invalid("not_readable", "The file is not UTF-8 text. Change it with a command.") from None
    for change in changes:
        data = _replace(data, change)
    return data
