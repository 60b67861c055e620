"""Finds the lines that match a regular expression: `python3 -I -S search_files.py CALL`.

It runs as the user, and needs only Python, which every image has. CALL is the link's `search_files` call, as
JSON. The reply, a result or an error, goes to stdout.
"""

import errno
import fnmatch
import itertools
import json
import os
import re
import signal
import stat
import sys
import warnings
from collections.abc import Iterator
from typing import Any, BinaryIO

_JUNK = {
    *(".git", ".hg", ".svn", "node_modules", "__pycache__", ".ipynb_checkpoints", ".cache", ".local", ".npm"),
    *(".venv", "venv", ".tox", ".nox", ".mypy_cache", ".pytest_cache", ".ruff_cache"),
}
_NOT_FILES = ("/proc", "/sys")
# Those who know grep write these, and `re` would silently read them as sets of letters.
_POSIX_CLASSES = {
    "[:alnum:]": "a-zA-Z0-9",
    "[:alpha:]": "a-zA-Z",
    "[:blank:]": r" \t",
    "[:digit:]": "0-9",
    "[:lower:]": "a-z",
    "[:punct:]": r"!-/:-@\[-`{-~",
    "[:space:]": r"\s",
    "[:upper:]": "A-Z",
    "[:xdigit:]": "0-9a-fA-F",
}
_BLOCK_BYTES, _FIRST_BLOCK_BYTES = 1 << 20, 1 << 16
_MAX_LINE_BYTES, _OVERLAP_BYTES = 4 << 20, 4096
_MAX_RESULT_CHARS = 300_000


class _Stop(Exception):
    """The search has reached the limit that the argument names."""


def _compile(pattern: str, *, ignore_case: bool) -> re.Pattern[str]:
    for name, members in _POSIX_CLASSES.items():
        pattern = pattern.replace(name, members)
    with warnings.catch_warnings(action="ignore"):
        return re.compile(pattern, re.IGNORECASE if ignore_case else 0)


def _glob_pattern(glob: str) -> str:
    """Translate a glob, with `**/` and one `{a,b}`, to match the end of a path that starts with a slash."""
    start, choices, end = (
        found.groups() if (found := re.fullmatch(r"(.*?)\{(.*?)\}(.*)", glob)) else (glob, "", "")
    )
    globs = (f"{start}{choice}{end}".removeprefix("./").lstrip("/") for choice in choices.split(","))
    return "|".join(
        fnmatch.translate(f"*/{each.replace('**/', '*')}" if "/" in each else each) for each in globs
    )


def _blocks_of_lines(file: BinaryIO, start: bytes) -> Iterator[tuple[int, list[str]]]:
    """Yield lists of lines, each with the number of its first. A huge line comes in overlapping parts."""
    number, data = 1, start.removeprefix(b"\xef\xbb\xbf")
    while data:
        more = file.read(_BLOCK_BYTES)
        if end := data.rfind(b"\n") + 1 if more else len(data):
            lines = data[:end].decode(errors="replace").replace("\r\n", "\n").removesuffix("\n").split("\n")
            yield number, lines
            number += len(lines)
        elif len(data) > _MAX_LINE_BYTES:
            yield number, [data.decode(errors="replace")]
            end = len(data) - _OVERLAP_BYTES
        data = data[end:] + more


class Search:
    """One search. `result` holds what it has found so far, whenever it is stopped."""

    def __init__(self, call: dict[str, Any], pattern: re.Pattern[str]) -> None:
        self._call, self._pattern = call, pattern
        self._globs = [("/" in glob, re.compile(_glob_pattern(glob))) for glob in call["globs"]]
        self._chars = 0
        self.result: dict[str, Any] = {
            "matches": [],
            "stopped_by": None,
            "last_path": "",
            "skipped_folders": [],
        }
        self.result |= {"searched": 0, "binary": 0, "unreadable": 0}

    def run(self) -> None:
        """Search the call's path. Raise `OSError` if that itself cannot be read."""
        root = self._call["path"]
        if f"{os.path.realpath(root)}/".startswith(tuple(f"{folder}/" for folder in _NOT_FILES)):
            raise OSError(errno.EACCES, "Files under /proc and /sys are not searched")
        if not stat.S_ISDIR(os.stat(root or ".").st_mode):
            self._search_file(root)
            return
        pending = self._entries("" if os.path.normpath(root) == "." else root)
        while pending:
            path, is_folder = pending.pop()
            try:
                if is_folder:
                    pending += self._entries(path)
                else:
                    self._search_file(path)
            except OSError:
                self.result["unreadable"] += 1

    def _entries(self, folder: str) -> list[tuple[str, bool]]:
        """List a folder's wanted files and folders, last first. Links are not followed."""
        wanted, skipped = [], self.result["skipped_folders"]
        with os.scandir(folder or ".") as entries:
            for entry in entries:
                path = os.path.join(folder, entry.name)
                if not entry.is_dir(follow_symlinks=False):
                    wanted += [(path, False)] * (
                        entry.is_file(follow_symlinks=False) and self._is_wanted(path)
                    )
                elif self._call["skip_junk"] and entry.name in _JUNK:
                    skipped += [entry.name] * (entry.name not in skipped)
                elif entry.name not in ("proc", "sys") or os.path.realpath(path) not in _NOT_FILES:
                    wanted.append((path, True))
        return sorted(wanted, reverse=True)

    def _is_wanted(self, path: str) -> bool:
        return not self._globs or any(
            glob.match(f"/{path}" if has_slash else os.path.basename(path)) for has_slash, glob in self._globs
        )

    def _search_file(self, path: str) -> None:
        self.result["last_path"] = path
        # Non-blocking, as the name may be a FIFO's.
        with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY), "rb") as file:
            if not stat.S_ISREG(os.fstat(file.fileno()).st_mode):
                raise OSError(errno.EINVAL, "Not a regular file")
            if b"\0" in (start := file.read(_FIRST_BLOCK_BYTES)):
                self.result["binary"] += 1
                return
            self.result["searched"] += 1
            last_number = 0
            for first, lines in _blocks_of_lines(file, start):
                for index in itertools.compress(itertools.count(), map(self._pattern.search, lines)):
                    if first + index != last_number:
                        self._add(path, last_number := first + index, lines[index])
                    if self._call["first_match_only"]:
                        return

    def _add(self, path: str, number: int, line: str) -> None:
        if len(self.result["matches"]) >= self._call["max_matches"] or self._chars > _MAX_RESULT_CHARS:
            raise _Stop("matches")
        if len(line) > (most := self._call["max_line_chars"]) and (match := self._pattern.search(line)):
            start = max(0, min(match.start() - most // 4, len(line) - most))
            line = "..." * (start > 0) + line[start : start + most] + "..." * (start + most < len(line))
        self._chars += len(path) + len(line)
        self.result["matches"].append({"path": path, "line": number, "text": line})


def _stop_for_time(*_: object) -> None:
    raise _Stop("time")


def answer(call: dict[str, Any]) -> dict[str, Any]:
    """Carry out a call, and return its reply."""
    try:
        search = Search(call, _compile(call["pattern"], ignore_case=call["ignore_case"]))
    except (re.error, ValueError, OverflowError, RecursionError) as error:
        return {"error": {"code": "bad_pattern", "message": str(error)[:200]}}
    # `re` looks for signals as it works, so this also ends a pattern that would backtrack for ever.
    signal.signal(signal.SIGALRM, _stop_for_time)
    try:
        try:
            signal.setitimer(signal.ITIMER_REAL, call["timeout_s"])
            search.run()
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)
    except _Stop as stop:
        search.result["stopped_by"] = stop.args[0]
    except OSError as error:
        return {"error": {"code": errno.errorcode.get(error.errno or 0, "EIO"), "message": error.strerror}}
    return {"result": search.result}


if __name__ == "__main__":
    json.dump(answer(json.loads(sys.argv[1])), sys.stdout)
