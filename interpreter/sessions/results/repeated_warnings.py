"""Leaves out warnings that have been shown already, whatever came between them, and counts them."""

import re
from dataclasses import dataclass, field

from interpreter.sessions.results.clipping import shorten
from interpreter.sessions.results.terminal import strip_codes

# As Python's `warnings` writes one, and as matplotlib logs a missing font.
_LIBRARY_WARNING = re.compile(r"[^\s:][^:]{0,300}:\d+: (?=\w*Warning: )|(?=findfont: )")
_WORDS = ("warn", "deprecat", "findfont")
_SOURCE_LINE = re.compile(r"  \S")
_VARYING = re.compile(r"\d+|\([^()]{0,100}\)|'[^']{0,100}'|\"[^\"]{0,100}\"")
_TIMESTAMP = re.compile(r"\[?[\d/-]{0,10}[ T]?\d\d:\d\d:\d\d[\d.,]*")
# Lines that give a traceback its shape, and mean nothing alone.
_STRUCTURE = (" ", "\t", "Traceback ", "During handling ", "The above exception ")
_MIN_LINE_CHARS, _MAX_LINE_CHARS = 12, 4096
_MAX_FOLLOWING_LINES = 20
_TIMES_SHOWN_OF_WARNING, _TIMES_SHOWN_OF_OTHER = 3, 10
_VARIANTS_SHOWN, _CHARS_SHOWN_OF_VARIANTS = 5, 600
_MAX_KINDS = 200
_LISTED_KINDS = 5


@dataclass
class _Kind:
    """Lines that are equal, or warnings that differ only in numbers and quoted parts."""

    example: str
    shown: dict[str, int] = field(default_factory=dict)
    left_out: int = 0
    varies: bool = False
    following: list[str] | None = None
    """The lines between a library's warning and its source line, if it was seen to have one."""


@dataclass
class _Stream:
    unfinished: str = ""
    is_mid_line: bool = False
    """Whether the start of the current line has been given out."""
    learning: tuple[_Kind, list[str]] | None = None
    to_skip: list[str | None] = field(default_factory=list)
    """The rest of a warning that is left out, last line first. None stands for its source line."""


class WarningFilter:
    """A filter of a job's streams, line by line.

    Stdout may hold data, such as a log that is being searched. There, only a library's warnings and equal
    lines that call themselves warnings are left out.
    """

    def __init__(self) -> None:
        self._kinds: dict[str, _Kind] = {}
        self._streams = {"stdout": _Stream(), "stderr": _Stream()}
        self._last_shown = ""

    def feed(self, name: str, text: str) -> str:
        """Take more of a stream, and return what is to be shown of its finished lines."""
        stream, start = self._streams[name], ""
        if stream.is_mid_line:
            line, newline, text = text.partition("\n")
            start, stream.is_mid_line = line + newline, not newline
        lines, newline, stream.unfinished = (stream.unfinished + text).rpartition("\n")
        if newline and (name == "stderr" or stream.learning or stream.to_skip or _has_warning_word(lines)):
            lines = "".join(f"{line}\n" for line in lines.split("\n") if self._shows(name, stream, line))
        elif newline:
            lines, self._last_shown = lines + newline, ""
        return start + lines + (self.release(name) if len(stream.unfinished) > _MAX_LINE_CHARS else "")

    def unfinished_line(self, name: str) -> str:
        return self._streams[name].unfinished

    def release(self, name: str) -> str:
        """Give out a stream's unfinished line, because other output comes next."""
        stream = self._streams[name]
        text, stream.unfinished = stream.unfinished, ""
        stream.is_mid_line |= bool(text)
        return text

    def summary(self) -> list[str]:
        """Say what was left out, in a remark for each of the most frequent kinds."""
        kinds = sorted((kind for kind in self._kinds.values() if kind.left_out), key=lambda k: -k.left_out)
        remarks = [
            f"Left out {kind.left_out:,} more {'like' if kind.varies else 'of'}: {_quote(kind.example)}"
            for kind in kinds[:_LISTED_KINDS]
        ]
        others = sum(kind.left_out for kind in kinds[_LISTED_KINDS:])
        return remarks + [f"Left out {others:,} more of other repeated warnings"] * bool(others)

    def _shows(self, name: str, stream: _Stream, line: str) -> bool:
        if stream.to_skip:
            expected = stream.to_skip.pop()
            if _SOURCE_LINE.match(line) if expected is None else line == expected:
                return False
            stream.to_skip = []
        if len(line) < _MIN_LINE_CHARS and not stream.learning:
            self._last_shown = ""
            return True
        if len(line) > _MAX_LINE_CHARS:
            shows = True
        elif header := _LIBRARY_WARNING.match(line):
            shows = self._shows_library_warning(stream, line, header.end())
        elif stream.learning and self._learn(stream, line):
            shows = True
        else:
            # Equal lines in a row are left for `RunFolder`, which counts them in place.
            shows = line == self._last_shown or self._shows_other(name, line)
        self._last_shown = line if shows else ""
        return shows

    def _shows_library_warning(self, stream: _Stream, line: str, start: int) -> bool:
        stream.learning = None
        if (kind := self._kind(_VARYING.sub("#", line[start:]), line[start:])) is None:
            return True
        if start and not kind.shown:
            stream.learning = kind, []
        if _admit(kind, line, 1):
            return True
        stream.to_skip = [] if kind.following is None else [None, *reversed(kind.following)]
        return False

    def _learn(self, stream: _Stream, line: str) -> bool:
        """Note a line that may belong to the warning before it. Return whether it is its source line."""
        assert stream.learning
        kind, lines = stream.learning
        lines.append(line)
        if is_source := bool(_SOURCE_LINE.match(line)):
            kind.following = lines[:-1]
        if is_source or len(lines) >= _MAX_FOLLOWING_LINES:
            stream.learning = None
        return is_source

    def _shows_other(self, name: str, line: str) -> bool:
        if len(line) < _MIN_LINE_CHARS or line.startswith(_STRUCTURE):
            return True
        is_warning = _has_warning_word(line[:100])
        if name == "stdout" and not is_warning:
            return True
        key = line
        if name == "stderr" and is_warning:
            key = _VARYING.sub("#", line)
        elif name == "stderr" and (time := _TIMESTAMP.match(line)):
            key = line[time.end() :]
        kind = self._kind(key, line)
        return kind is None or _admit(
            kind, line, _TIMES_SHOWN_OF_WARNING if is_warning else _TIMES_SHOWN_OF_OTHER
        )

    def _kind(self, key: str, example: str) -> _Kind | None:
        """Find or add a kind. Return None if there is no room for one more."""
        if key not in self._kinds:
            if len(self._kinds) >= _MAX_KINDS:
                oldest = next((old for old, kind in self._kinds.items() if not kind.left_out), None)
                if oldest is None:
                    return None
                del self._kinds[oldest]
            self._kinds[key] = _Kind(example)
        return self._kinds[key]


def _quote(line: str) -> str:
    return shorten(strip_codes(line).replace("\b", "").strip(), 120)


def _has_warning_word(text: str) -> bool:
    lowered = text.lower()
    return any(word in lowered for word in _WORDS)


def _admit(kind: _Kind, line: str, times: int) -> bool:
    """Count a line of a kind, and return whether it is to be shown."""
    if line in kind.shown:
        is_shown = kind.shown[line] < times
    else:
        has_room = sum(map(len, kind.shown)) + len(line) <= _CHARS_SHOWN_OF_VARIANTS
        is_shown = not kind.shown or (has_room and len(kind.shown) < _VARIANTS_SHOWN)
    if is_shown:
        kind.shown[line] = kind.shown.get(line, 0) + 1
    else:
        kind.left_out += 1
        kind.varies |= len(kind.shown) > 1 or line not in kind.shown
    return is_shown
