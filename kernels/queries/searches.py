"""Finds files and folders: by a pattern, or by a text in their names or contents, with the best first."""

import heapq
import os
import stat
import subprocess
from collections.abc import Iterable, Iterator
from contextlib import suppress
from fnmatch import fnmatchcase
from itertools import islice
from typing import Any

from ..files.entries import UPLOAD_PREFIX
from ..files.names import escape

Json = dict[str, Any]
_MAX_LINE_CHARS = 2000
_MAX_PREVIEWED_BYTES = 1 << 20
_PREVIEWED_LINES = 3
_BY_CONTENT_ONLY = 4
# With a monitor, a repository's own settings would choose a program for Git to run.
_GIT_FILES = ["git", "-c", "core.fsmonitor=false", "ls-files", "-zco", "--exclude-standard"]


def _walk(top: str, *, with_hidden: bool = True) -> Iterator[tuple[str, str]]:
    """Yield the relative path and the type of all that is below a folder. Links are not entered."""
    # `walk` is silent about a top that is missing or no folder.
    os.scandir(top).close()
    for folder, folders, files in os.walk(top):
        folders[:] = sorted(name for name in folders if with_hidden or not name.startswith("."))
        skipped = UPLOAD_PREFIX if with_hidden else "."
        entries = [(name, "directory") for name in folders]
        entries += [(name, "file") for name in files if not name.startswith(skipped)]
        for name, kind in sorted(entries):
            yield os.path.join(folder, name)[len(top) :].lstrip("/"), kind


def _unignored(top: str, *, with_hidden: bool) -> Iterable[tuple[str, str]]:
    """List as `_walk` does, but in a Git repository leave out what that ignores."""
    try:
        listed = subprocess.run(_GIT_FILES, cwd=top, capture_output=True, check=True).stdout
    except (OSError, subprocess.CalledProcessError):
        return _walk(top, with_hidden=with_hidden)
    found: dict[str, str] = {}
    for path in map(os.fsdecode, listed.split(b"\0")[:-1]):
        if with_hidden or "/." not in f"/{path}":
            while path and path not in found:
                # A repository inside this one is listed with a slash at its end.
                if not path.endswith("/"):
                    found[path] = "directory" if os.path.isdir(os.path.join(top, path)) else "file"
                path = os.path.dirname(path)
    return found.items()


def _with_status(top: str, entries: Iterable[tuple[str, str]]) -> Iterator[tuple[str, Json]]:
    for path, kind in entries:
        with suppress(OSError):
            status = os.stat(os.path.join(top, path))
            yield path, {"type": kind, "size": status.st_size, "modified": status.st_mtime}


def glob(path: str, pattern: str, exclude: list[str], kind: str, limit: int) -> Json:
    """Find the entries whose name or relative path matches a shell pattern."""

    def fits(name: str, *patterns: str) -> bool:
        return any(fnmatchcase(text, each) for each in patterns for text in (os.path.basename(name), name))

    entries = (
        (name, own_kind)
        for name, own_kind in _walk(path)
        if kind in ("any", own_kind) and fits(name, pattern) and not fits(name, *exclude)
    )
    found = ({"path": escape(name), **facts} for name, facts in _with_status(path, entries))
    matches = list(islice(found, limit + 1))
    return {"matches": matches[:limit], "truncated": len(matches) > limit}


def _rank(name: str, text: str) -> int:
    """Rank a relative path by how well it fits a lower-case text. The best is 0."""
    base = os.path.basename(name).lower()
    return [base == text, base.startswith(text), text in base, text in name.lower(), True].index(True)


def _named(top: str, name: str) -> Json:
    return {"path": escape(os.path.join(top, name)), "name": escape(os.path.basename(name))}


def find_names(path: str, text: str, kind: str, with_hidden: bool, limit: int) -> Json:
    """Find the entries that have a text in their names, the best first."""

    def order(found: tuple[str, Json]) -> tuple[int, int, str]:
        return _rank(found[0], text), len(os.path.basename(found[0])), found[0].lower()

    text = text.lower()
    entries = (
        (name, own_kind)
        for name, own_kind in _unignored(path, with_hidden=with_hidden)
        if kind in ("any", own_kind) and text in os.path.basename(name).lower()
    )
    best = heapq.nsmallest(limit, _with_status(path, entries), key=order)
    return {"results": [_named(path, name) | facts for name, facts in best]}


def _previews(path: str, text: str) -> Iterator[Json]:
    """Yield the lines that have a lower-case text, if the path is that of a small text file."""
    with suppress(OSError):
        if not stat.S_ISREG((status := os.lstat(path)).st_mode) or status.st_size > _MAX_PREVIEWED_BYTES:
            return
        with open(path, encoding="utf-8", errors="replace") as file:
            content = file.read()
        if "\0" not in content and text in content.lower():
            for number, line in enumerate(content.split("\n"), 1):
                if (index := line.lower().find(text)) >= 0:
                    # A browser counts columns in UTF-16.
                    column = len(line[:index].encode("utf-16-le")) // 2 + 1
                    yield {"line": number, "column": column, "text": line[:_MAX_LINE_CHARS]}


def find_anywhere(path: str, text: str, with_hidden: bool, offset: int, limit: int) -> Json:
    """Return a page of the entries that have a text in their paths or their contents, the best first."""

    def results() -> Iterator[Json]:
        for rank, _, _, name, kind in ranked:
            previews = list(islice(_previews(os.path.join(path, name), text), _PREVIEWED_LINES))
            if (by_name := rank < _BY_CONTENT_ONLY) or previews:
                facts = {"type": kind, "name_match": by_name, "content_matches": previews}
                yield {**_named(path, name), "relative_path": escape(name), **facts}

    text = text.lower()
    entries = _unignored(path, with_hidden=with_hidden)
    ranked = sorted((_rank(name, text), len(name), name.lower(), name, kind) for name, kind in entries)
    page = list(islice(results(), offset, offset + limit + 1))
    return {"results": page[:limit], "next_offset": offset + limit if len(page) > limit else None}
