"""Writes what a search has found for a model to read, as grep would, and says what it left out."""

from interpreter.api.tools.context import printable, with_notices
from interpreter.models.searches import FileSearch, SearchResult
from interpreter.sessions.results.terminal import strip_codes

_NARROW = "Narrow the pattern, the path or the glob"


def describe(found: SearchResult, search: FileSearch, max_chars: int) -> str:
    """List the matches as `path:line:text`, in about `max_chars` characters."""
    lines: list[str] = []
    room = max_chars
    for match in found.matches:
        line = f"{printable(match.path)}:{match.line}:{strip_codes(match.text)}"
        if lines and len(line) >= room:
            break
        lines.append(line[:room])
        room -= len(line) + 1
    notices = []
    if found.stopped_by == "time":
        where = f", in {printable(found.last_path)[:200]}" * bool(found.last_path)
        notices.append(f"The search ran out of time after {search.timeout_s:g} s{where}. {_NARROW}")
    elif found.stopped_by or len(lines) < len(found.matches):
        notices.append(f"There are more matches than these {len(lines)}. {_NARROW}")
    elif not lines:
        notices.append(f"No matches. Files searched: {found.searched:,}")
    skipped = [
        *map(printable, found.skipped_folders),
        *[f"binary files ({found.binary:,})"] * bool(found.binary and not lines),
        *[f"unreadable files and folders ({found.unreadable:,})"] * bool(found.unreadable),
    ]
    # With matches, the usual junk is not worth the words.
    if skipped and (found.unreadable or not lines):
        notices.append(f"Skipped: {', '.join(skipped)}")
    return with_notices("\n".join(lines), *notices)
