"""The exact edit: replaces one piece of a file's text, and leaves every other byte as it was.

A model cannot see line ends, so LF and CRLF match each other, and the new lines get the file's own.
"""

import bisect
import codecs
import re
from collections import defaultdict, deque

from interpreter.errors import Conflict, Invalid

_MAX_COUNTED_PLACES = 100
_MAX_NAMED_LINES = 10
_LINE_END = re.compile(rb"(\r?\n)")


def replace_once(data: bytes, old: str, new: str) -> tuple[bytes, int]:
    """Replace the only `old` in a file's content. Return the new content, and the line where `old` began."""
    if b"\0" in data or data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        raise Invalid("not_text", "This is a binary or UTF-16 file. Change it with run_code.")
    if not (old + new).isascii() and not _is_utf8(data):
        message = "This file is not UTF-8, so old and new must be ASCII. Or change it with run_code."
        raise Invalid("not_text", message)
    if data.startswith(codecs.BOM_UTF8):
        body, line = _replace(data[3:], old.removeprefix("\ufeff"), new.removeprefix("\ufeff"))
        return codecs.BOM_UTF8 + body, line
    return _replace(data, old, new)


def is_made(data: bytes, old: str, new: str) -> bool:
    """Return whether a file looks as it would after this edit: it has `new`, and no `old` outside that."""
    text, wanted, replacement = map(_with_lf, (data, old.encode(), new.encode()))
    if not replacement:
        return wanted not in text
    return replacement in text and wanted not in text.replace(replacement, b"\0")


def _is_utf8(data: bytes) -> bool:
    try:
        data.decode()
    except UnicodeDecodeError:
        return False
    return True


def _with_lf(data: bytes) -> bytes:
    return data.replace(b"\r\n", b"\n")


def _replace(data: bytes, old: str, new: str) -> tuple[bytes, int]:
    if b"\r" in data and b"\n" not in data:
        # Its lines end in CR alone, as Excel for the Mac wrote them.
        old, new = (re.sub("\r\n?", "\n", side) for side in (old, new))
        edited, line = _replace(data.replace(b"\r", b"\n"), old, new)
        return edited.replace(b"\n", b"\r"), line
    text, wanted, replacement = map(_with_lf, (data, old.encode(), new.encode()))
    if wanted.endswith(b"\r") and wanted not in text and old.encode() + b"\n" in data:
        # A line was copied with half of its CRLF.
        wanted, replacement = wanted[:-1], replacement.removesuffix(b"\r")
    if not wanted:
        raise Invalid("invalid_request", "old: it has no text. To make a new file, use write_file.")
    if wanted == replacement:
        raise Invalid("invalid_request", "old and new are the same, line ends aside. Nothing was changed.")
    place = _only_place(text, wanted)
    start, end = (_offset_in(data, text, at) for at in (place, place + len(wanted)))
    if b"\n" in data:
        replacement = _with_line_ends(replacement, data[start:end], _line_end_near(data, end))
    else:
        replacement = new.encode()
    return data[:start] + replacement + data[end:], text.count(b"\n", 0, place) + 1


def _places(text: bytes, wanted: bytes) -> list[int]:
    """Return the first places where `wanted` begins, also those that overlap."""
    places: list[int] = []
    place = -1
    while len(places) < _MAX_COUNTED_PLACES and (place := text.find(wanted, place + 1)) >= 0:
        places.append(place)
    return places


def _name_lines(text: bytes, places: list[int]) -> str:
    numbers = list(dict.fromkeys(text.count(b"\n", 0, place) + 1 for place in places[:_MAX_NAMED_LINES]))
    more = " and further on" * (len(places) > _MAX_NAMED_LINES)
    return f"line{'s' * (len(numbers) > 1)} {', '.join(map(str, numbers))}{more}"


def _only_place(text: bytes, wanted: bytes) -> int:
    places = _places(text, wanted)
    if len(places) > 1:
        message = (
            f"old matches {max(len(places), text.count(wanted)):,} times, at {_name_lines(text, places)}. "
            "Nothing was changed. Add text around it, so that it matches once."
        )
        raise Conflict("ambiguous_match", message)
    if not places:
        message = f"old was not found in the file (0 matches). Nothing was changed. {_advice(text, wanted)}"
        raise Conflict("no_match", message)
    return places[0]


def _advice(text: bytes, wanted: bytes) -> str:
    """Say where the text may be that was meant."""
    if (trimmed := wanted.strip()) and (places := _places(text, trimmed)):
        return f"Without the white space at its ends, it is at {_name_lines(text, places)}."
    if (first := trimmed.partition(b"\n")[0].strip()) and (places := _places(text, first)):
        return f"Its first line is at {_name_lines(text, places)}. Read the file there, and copy it exactly."
    return "Read the file, and copy the text exactly."


def _offset_in(data: bytes, text: bytes, place: int) -> int:
    """Return the offset in `data` of a place in `text`, which is `data` with LF for each CRLF."""
    latest = place + min(len(data) - len(text), text.count(b"\n", 0, place))
    return bisect.bisect_left(
        range(latest + 1), place, lo=place, key=lambda offset: offset - data.count(b"\r\n", 0, offset + 1)
    )


def _line_end_near(data: bytes, offset: int) -> bytes:
    """Return the line end that follows an offset, or else the file's last."""
    at = data.find(b"\n", offset) if data.find(b"\n", offset) >= 0 else data.rfind(b"\n")
    return b"\r\n" if data[:at].endswith(b"\r") else b"\n"


def _with_line_ends(replacement: bytes, replaced: bytes, next_end: bytes) -> bytes:
    """Give each new line the end of an equal old line, or else that of the old line in its place."""
    *pieces, rest = _LINE_END.split(replaced)
    old = list(zip(pieces[::2], pieces[1::2], strict=True))
    if rest or not old:
        old.append((rest, next_end))
    *new, last = replacement.split(b"\n")
    moved: defaultdict[bytes, deque[bytes]] = defaultdict(deque)
    for index, (line, end) in enumerate(old):
        if new[index : index + 1] != [line]:
            moved[line].append(end)
    ended = []
    for index, line in enumerate(new):
        in_its_place, end = old[min(index, len(old) - 1)]
        has_stayed = index < len(old) and line == in_its_place
        ended.append(line + (moved[line].popleft() if not has_stayed and moved.get(line) else end))
    return b"".join(ended) + last
