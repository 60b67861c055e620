"""Open Terminal's searches, comparisons and skills. The sandbox works each out, and the host passes it on."""

import re
from typing import Annotated, Any, Literal

from pydantic import Field

from interpreter.api.open_terminal.caller import HOME, Caller, not_found
from interpreter.api.open_terminal.files import expecting
from interpreter.api.open_terminal.handlers import Arguments
from interpreter.api.open_terminal.tools import TOOL
from interpreter.api.routing import JsonReply, Routes, json_reply
from interpreter.common import limits
from interpreter.errors import Invalid
from interpreter.models import SandboxPath
from interpreter.models.searches import MAX_GLOB_CHARS, FileSearch
from interpreter.sessions.messages import Json

routes = Routes()
MAX_GLOBS, MAX_LINE_CHARS = 16, 2000
_SKILL_FOLDERS = [f"{HOME}/.{name}/skills" for name in ("agents", "cptr", "claude", "codex")]
Pattern = Annotated[str, Field(max_length=limits.MAX_PATTERN_CHARS)]
Globs = Annotated[list[Annotated[str, Field(max_length=MAX_GLOB_CHARS)]], Field(max_length=MAX_GLOBS)]
EntryType = Literal["file", "directory", "any"]


class SearchOptions(Arguments):
    """What the queries of all searches have."""

    path: SandboxPath = "."
    """Where to search."""


class GrepOptions(SearchOptions):
    """The query of GET /files/grep."""

    query: Pattern
    regex: bool = True
    """Whether the query is a Python regular expression, and not plain text."""
    case_insensitive: bool = False
    include: Globs = Field([])
    """Search only files whose names match one of these, such as *.py."""
    match_per_line: bool = True
    """With false, give only the files' names."""
    max_results: int = Field(50, ge=1, le=500)


class GlobOptions(SearchOptions):
    """The query of GET /files/glob."""

    pattern: Pattern
    """Such as *.py. A * also matches slashes."""
    exclude: Globs = Field([])
    """Patterns to leave out."""
    type: EntryType = "any"
    max_results: int = Field(50, ge=1, le=500)


class NameOptions(SearchOptions):
    """The query of GET /files/search."""

    query: Pattern = ""
    limit: int = Field(20, ge=1, le=100)
    type: EntryType = "any"
    show_hidden: bool = False


class MatchOptions(SearchOptions):
    """The query of GET /files/matches."""

    query: Pattern
    show_hidden: bool = False
    offset: int = Field(0, ge=0, le=10**9)
    limit: int = Field(100, ge=1, le=100)


class CompareRequest(Arguments):
    """The body of POST /files/compare."""

    original: SandboxPath
    revised: SandboxPath
    ignore_whitespace: bool = False


class SkillOptions(Arguments):
    """The query of GET /skills/read."""

    name: Pattern


async def _search(caller: Caller, name: str, path: str, **arguments: Any) -> Json:
    session = await caller.open_to_read("folder", path)
    with expecting("folder", path):
        return await session.files.query(name, path=path, **arguments)


@routes.add("GET", "/files/grep", "read", TOOL)
async def grep_search(caller: Caller, options: GrepOptions) -> JsonReply:
    """Find matching lines in a text file, or in all below a folder."""
    path = caller.resolve(options.path)
    if (
        len(pattern := options.query if options.regex else re.escape(options.query))
        > limits.MAX_PATTERN_CHARS
    ):
        raise Invalid(
            "invalid_request",
            f"query: with its signs escaped, it has over {limits.MAX_PATTERN_CHARS} characters.",
        )
    search = FileSearch(
        pattern=pattern,
        path=path,
        globs=options.include,
        ignore_case=options.case_insensitive,
        first_match_only=not options.match_per_line,
        skip_junk=False,
        max_matches=options.max_results,
        max_line_chars=MAX_LINE_CHARS,
    )
    with expecting("path", path):
        found = await (await caller.open_to_read("path", path)).files.search(caller.principal, search)
    matches = [
        {"file": match.path} | ({"line": match.line, "content": match.text} if options.match_per_line else {})
        for match in found.matches
    ]
    is_truncated = found.stopped_by is not None
    return json_reply({"query": options.query, "path": path, "matches": matches, "truncated": is_truncated})


@routes.add("GET", "/files/glob", "read", TOOL)
async def glob_search(caller: Caller, options: GlobOptions) -> JsonReply:
    """Find files and folders whose name or path matches a pattern."""
    found = await _search(
        caller,
        "glob",
        path := caller.resolve(options.path),
        pattern=options.pattern,
        exclude=options.exclude,
        kind=options.type,
        limit=options.max_results,
    )
    return json_reply(found | {"pattern": options.pattern, "path": path})


@routes.add("GET", "/files/search", "read", TOOL)
async def search_files(caller: Caller, options: NameOptions) -> JsonReply:
    """Find files and folders with a text in their names, the best first."""
    found = await _search(
        caller,
        "find_names",
        caller.resolve(options.path),
        text=options.query.strip(),
        kind=options.type,
        with_hidden=options.show_hidden,
        limit=options.limit,
    )
    return json_reply(found)


@routes.add("GET", "/files/matches", "read", TOOL)
async def match_files(caller: Caller, options: MatchOptions) -> JsonReply:
    """Find files and folders with a text in their paths or contents, the best first."""
    if not (text := options.query.strip()):
        raise Invalid("invalid_query", "The query is blank.")
    found = await _search(
        caller,
        "find_anywhere",
        caller.resolve(options.path),
        by=caller.principal,
        text=text,
        with_hidden=options.show_hidden,
        offset=options.offset,
        limit=options.limit,
    )
    return json_reply(found)


@routes.add("POST", "/files/compare", "read", {})
async def compare_files(caller: Caller, body: CompareRequest) -> JsonReply:
    path, other = caller.resolve(body.original), caller.resolve(body.revised)
    arguments = {"other": other, "ignore_whitespace": body.ignore_whitespace}
    return json_reply(await _search(caller, "compare", path, by=caller.principal, **arguments))


@routes.add("GET", "/skills", "read", {})
async def list_skills(caller: Caller) -> JsonReply:
    if caller.session is None:
        return json_reply([])
    return json_reply((await caller.session.files.query("list_skills", folders=_SKILL_FOLDERS)).get("skills"))


@routes.add("GET", "/skills/read", "read", {})
async def read_skill(caller: Caller, options: SkillOptions) -> JsonReply:
    if caller.session is None:
        raise not_found("skill", options.name)
    files = caller.session.files
    return json_reply(
        await files.query("read_skill", by=caller.principal, folders=_SKILL_FOLDERS, skill=options.name)
    )
