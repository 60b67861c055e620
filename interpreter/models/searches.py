"""A search of a sandbox's files, and its result, which comes from the sandbox and so is bounded."""

from typing import Annotated, Literal

from pydantic import Field

from interpreter.common import limits
from interpreter.models.base import Request, Result, SandboxPath

MAX_MATCHES = 1000
MAX_GLOB_CHARS = 256
_Path = Annotated[str, Field(max_length=8 * limits.MAX_PATH_CHARS)]
_Count = Annotated[int, Field(ge=0, lt=2**63)]


class FileSearch(Request):
    """A search for the lines that match a pattern, in a file or below a folder."""

    pattern: str = Field(max_length=limits.MAX_PATTERN_CHARS)
    """A regular expression, in Python's syntax."""
    path: SandboxPath = ""
    globs: list[Annotated[str, Field(max_length=MAX_GLOB_CHARS)]] = Field([], max_length=16)
    """Search only files that match one of these: by name, or by their path's end if it has a slash."""
    ignore_case: bool = False
    first_match_only: bool = False
    """Report at most one match for each file."""
    skip_junk: bool = True
    """Leave out folders such as `.git` and `node_modules`, unless `path` is in one."""
    max_matches: int = Field(200, ge=1, le=MAX_MATCHES)
    max_line_chars: int = Field(300, ge=40, le=10_000)
    timeout_s: float = Field(10, gt=0, le=30)


class SearchMatch(Result):
    """A line that matches."""

    path: _Path
    """Relative to /workspace, unless the search's own path was absolute."""
    line: _Count
    text: str = Field(max_length=11_000)
    """The line without its end. Of a long one, the part around the match."""


class SearchResult(Result):
    """What a search has found, in the order of the paths, and what it has left out."""

    matches: list[SearchMatch] = Field(max_length=MAX_MATCHES)
    stopped_by: Literal["matches", "time"] | None
    """The limit that ended the search early."""
    last_path: _Path
    searched: _Count
    binary: _Count
    unreadable: _Count
    skipped_folders: list[Annotated[str, Field(max_length=64)]] = Field(max_length=32)
    """The kinds of junk that were met, by name."""
