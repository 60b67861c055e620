"""Shortens a traceback to the user's own lines, the place that raised, and the messages."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import groupby

from interpreter.models import ExecutionError
from interpreter.sessions.results.clipping import clip, join_lines, shorten
from interpreter.sessions.results.terminal import strip_codes

_OWN = (
    r"/opt/cellblock/|/[^\s\"]{0,200}-packages/(?:IPython|ipykernel|nest_asyncio\w?)[/.]|<frozen importlib\."
)
_OWN_PATH = re.compile(_OWN)
_LIBRARY_PATH = re.compile(r"/usr/|<frozen |.*-packages/|.*/lib/python3|.*\.(?:pyx|pxi|c)\b")
# A frame as Python prints it, with the margin that it has inside an exception group.
_OWN_PRINTED_FRAME = re.compile(rf'^([ |]{{2,80}})File "(?:{_OWN}).*\n(?:\1  .*\n)*', re.MULTILINE)
_FRAME = re.compile(r" *(?:Cell In ?\[\d*\], line \d|File \"?(?P<path>.{1,500}?)(?::\d|\", line \d))")
_HEADING = re.compile(r"\S* +Traceback \(most recent call last\)")
_NUMBERED_LINE = re.compile(r"(-*>)? *\d+ (.*)")
_HIDDEN_FRAMES = re.compile(r" *\[\.\.\. skipping hidden ")
_PLAIN_HEADING = "Traceback (most recent call last):"
_MAX_ENTRIES, _MAX_REPEATED_ENTRIES = 200, 10_000
_MAX_ENTRY_CHARS = 5000
_MAX_LINE_CHARS = 300
_MAX_STATEMENT_LINES = 6


@dataclass(frozen=True)
class _Frame:
    text: str
    is_library: bool


_UNREAD_FRAME = _Frame("  ...", is_library=False)


def without_own_frames(text: str) -> str:
    """Remove the frames of the kernel and of IPython from tracebacks that Python printed."""
    return _OWN_PRINTED_FRAME.sub("", text) if 'File "' in text else text


def describe(error: ExecutionError, budget: int) -> str:
    """Render an error in at most `budget` characters, which the calls and the final message share."""
    earlier = error.traceback[:-1]
    last = without_own_frames("".join(_plain(entry, 10 * budget) for entry in error.traceback[-1:]))
    if not (error.ename in last or (error.evalue and error.evalue in last)):
        earlier, last = error.traceback, ""
        if not any(f"{error.ename}: " in strip_codes(entry[:200]) for entry in earlier[-_MAX_ENTRIES:]):
            last = _plain(f"{error.ename}: {error.evalue}", 10 * budget)
    calls = "\n".join(_shorten(_parse_all(earlier)))
    message = clip(last.rstrip(), max(budget // 2, budget - len(calls) - 1))
    return join_lines(clip(calls, budget - len(message) - 1), message)


def _parse_all(entries: list[str]) -> Iterator[_Frame | str]:
    """Parse the entries at both ends of a traceback. A recursion's thousands are only a few distinct ones."""
    if len(entries) > _MAX_REPEATED_ENTRIES:
        entries = [*entries[: _MAX_REPEATED_ENTRIES // 2], "...", *entries[-_MAX_REPEATED_ENTRIES // 2 :]]
    distinct, half = list(dict.fromkeys(entries)), _MAX_ENTRIES // 2
    ends = distinct[:half] + distinct[half:][-half:]
    parsed = {entry: _parse(_plain(entry, _MAX_ENTRY_CHARS)) for entry in ends}
    return filter(None, (parsed.get(entry, _UNREAD_FRAME) for entry in entries))


def _shorten(parts: Iterable[_Frame | str]) -> Iterator[str]:
    """Yield a traceback's lines. Of an exception that never left a library, only the message is kept."""
    has_heading = False
    for are_frames, group in groupby(parts, lambda part: isinstance(part, _Frame)):
        if not are_frames:
            lines = list(map(str, group))
            has_heading = lines[-1] == _PLAIN_HEADING
            yield from (line for line in lines if line != _PLAIN_HEADING)
            continue
        frames = [frame for frame in group if isinstance(frame, _Frame)]
        if not all(frame.is_library for frame in frames):
            yield from [_PLAIN_HEADING] * has_heading
            yield from _shorten_stack(frames)


def _plain(entry: str, budget: int) -> str:
    # Colours take most of the room in a frame, so it is cut only when they are gone.
    return clip(strip_codes(clip(entry, 4 * budget)).replace("\r", "").replace("\b", "").strip("\n"), budget)


def _parse(entry: str) -> _Frame | str | None:
    """Read one entry of a traceback as a frame or as other text. Return None if it tells a model nothing."""
    if not entry.strip("-") or _HIDDEN_FRAMES.match(entry):
        return None
    if _HEADING.fullmatch(entry):
        return _PLAIN_HEADING
    if (start := _FRAME.match(entry)) is None:
        return clip(without_own_frames(f"{entry}\n").rstrip(), 1000)
    if _OWN_PATH.match(path := start["path"] or ""):
        return None
    place, *source = entry.split("\n")
    is_library = bool(_LIBRARY_PATH.match(path))
    # A library's function may have thirty parameters.
    place = (place.partition("(")[0] if is_library else place).strip()
    lines = [f"  {place}", *(f"    {line}" for line in _failing_statement(source))]
    return _Frame("\n".join(shorten(line, _MAX_LINE_CHARS) for line in lines), is_library)


def _failing_statement(source: list[str]) -> list[str]:
    """Pick from a frame's source the line that IPython marks, and those that its brackets run on to."""
    numbered = [match for line in source if (match := _NUMBERED_LINE.match(line))]
    marked = next((index for index, match in enumerate(numbered) if match[1]), None)
    if marked is None:
        return [line.strip() for line in source[:1]]
    lines, depth = [], 0
    for match in numbered[marked : marked + _MAX_STATEMENT_LINES]:
        lines.append(match[2].strip())
        depth += sum(map(match[2].count, "([{")) - sum(map(match[2].count, ")]}"))
        if depth <= 0:
            break
    return [] if lines[0].startswith("'Could not get source") else lines


def _shorten_stack(frames: list[_Frame]) -> Iterator[str]:
    """Yield the user's frames, each once, and the innermost one, with counts for the rest."""
    seen: set[_Frame] = set()
    labels = []
    for frame in frames[:-1]:
        labels.append("library" if frame.is_library else "repeated" if frame in seen else frame.text)
        seen.add(frame)
    for is_left_out, group in groupby(labels, lambda label: label in ("library", "repeated")):
        texts = list(group)
        kind = "repeated" if "repeated" in texts else "library"
        yield from [f"  [{len(texts):,} {kind} frame{'s' * (len(texts) > 1)}]"] if is_left_out else texts
    yield frames[-1].text
