"""Open Terminal's files. A model's paths start from the chat's working folder, a browser's from home."""

import mimetypes
import posixpath
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from pydantic import Field

from interpreter.api.open_terminal import edits
from interpreter.api.open_terminal.caller import HOME, Caller, absolute, not_found
from interpreter.api.open_terminal.edits import LineNumber
from interpreter.api.open_terminal.handlers import Arguments, TypedFileReply
from interpreter.api.open_terminal.lines import LineRange
from interpreter.api.open_terminal.tools import TOOL
from interpreter.api.request_body import RequestBody
from interpreter.api.routing import JsonReply, RequestHeaders, Routes, json_reply
from interpreter.api.tools import rewriting
from interpreter.api.uploads import multipart_files
from interpreter.common import limits
from interpreter.errors import Invalid, NotFound, RequestError, TooLarge
from interpreter.models import FileEntry, SandboxPath
from interpreter.sessions.messages import Json
from interpreter.sessions.session import Session

routes = Routes()
MAX_LISTED_ENTRIES = 10_000
MAX_SCANNED_BYTES = 256 * limits.MIB
"""The size of a file that is read by lines."""
MAX_REPLACEMENTS = 50
_USER_ID = 1000
_DOCUMENTS = (".pdf", ".docx", ".pptx", ".xlsx", ".xls", ".ods")
# Python's own table, and not the host's, so that every node gives the same types.
_TYPES = mimetypes.MimeTypes().types_map[True] | {
    ".docx": "application/vnd.openxmlformats-officedocument.wordprocessingml.document",
    ".md": "text/markdown",
    ".pptx": "application/vnd.openxmlformats-officedocument.presentationml.presentation",
    ".webp": "image/webp",
    ".xlsx": "application/vnd.openxmlformats-officedocument.spreadsheetml.sheet",
}


class OnePath(Arguments):
    """A query or a body that names one path."""

    path: SandboxPath


class ListOptions(Arguments):
    """The query of GET /files/list."""

    directory: SandboxPath = "."


class UploadOptions(Arguments):
    """The query of POST /files/upload."""

    directory: SandboxPath


class ReadOptions(OnePath):
    """The query of GET /files/read."""

    start_line: LineNumber | None = None
    """The first line, from 1."""
    end_line: LineNumber | None = None
    """The last line."""


class WriteRequest(OnePath):
    """The body of POST /files/write."""

    content: str


class ReplaceRequest(OnePath):
    """The body of POST /files/replace."""

    replacements: list[edits.Replacement] = Field(max_length=MAX_REPLACEMENTS)
    """Applied in order. If one fails, none is made."""


class MoveRequest(Arguments):
    """The body of POST /files/move."""

    source: SandboxPath
    destination: SandboxPath


@contextmanager
def expecting(what: str, path: str) -> Iterator[None]:
    """Report a path of the wrong type as missing, as Open Terminal does."""
    try:
        yield
    except Invalid as error:
        raise (
            not_found(what, path) if error.code in ("is_a_directory", "not_a_directory") else error
        ) from None


async def describe(caller: Caller, path: str, *, follow_links: bool = True) -> FileEntry:
    with expecting("path", path):
        return await (await caller.open_to_read("path", path)).files.describe(path, follow_links=follow_links)


async def read_whole(caller: Caller, path: str, max_bytes: int) -> bytes:
    session = await caller.open_to_read("file", path)
    with expecting("file", path):
        async with session.files.read(caller.principal, path) as (entry, chunks):
            _require_size(entry, max_bytes)
            return b"".join([chunk async for chunk in chunks])


def _require_size(entry: FileEntry, max_bytes: int) -> None:
    if entry.size > max_bytes:
        message = f"The file has {entry.size:,} bytes, and this takes up to {max_bytes:,}. Use a command."
        raise TooLarge("file_too_large", message)


async def _has_type(caller: Caller, path: str, kind: str) -> bool:
    with suppress(NotFound):
        return kind == ("directory" if path == HOME else (await describe(caller, path)).type)
    return False


def _content_type(path: str) -> str:
    kind = _TYPES.get(posixpath.splitext(path)[1].lower(), "application/octet-stream")
    return f"{kind}; charset=utf-8" if kind.startswith("text/") else kind


def _is_writable(session: Session, path: str, entry: FileEntry) -> bool:
    if any(mount.read_only and f"{path}/".startswith(f"{mount.path}/") for mount in session.record.volumes):
        return False
    return bool(entry.mode & (stat.S_IWUSR if entry.uid == _USER_ID else stat.S_IWOTH))


def _listed(session: Session, folder: str, entry: FileEntry) -> Json:
    return {
        "name": entry.name,
        "type": "directory" if entry.type == "directory" else "file",
        "size": entry.size,
        "modified": entry.modified_at.timestamp(),
        "writable": _is_writable(session, posixpath.join(folder, entry.name), entry),
    }


@routes.add("GET", "/files/cwd", "read", {})
async def get_working_folder(caller: Caller) -> JsonReply:
    return json_reply({"cwd": caller.cwd, "home": HOME, "root": {"path": HOME, "label": "Home"}})


@routes.add("POST", "/files/cwd", "run", {})
async def set_working_folder(caller: Caller, body: OnePath) -> JsonReply:
    if not await _has_type(caller, folder := absolute(body.path), "directory"):
        raise not_found("folder", folder)
    await caller.change_folder(folder)
    return json_reply({"cwd": folder})


@routes.add("GET", "/files/list", "read", TOOL)
async def list_files(caller: Caller, options: ListOptions) -> JsonReply:
    """List a folder."""
    folder = caller.resolve(options.directory)
    if caller.session is None and folder == HOME:
        return json_reply({"dir": folder, "writable": True, "entries": []})
    session, entries = await caller.open_to_read("folder", folder), list[Json]()
    after: str | None = ""
    with expecting("folder", folder):
        while after is not None:
            page = await session.files.list(folder, after, limits.MAX_PAGE_ITEMS, follow_links=True)
            entries += [_listed(session, folder, entry) for entry in page.items]
            if len(entries) > MAX_LISTED_ENTRIES:
                message = f"The folder has over {MAX_LISTED_ENTRIES:,} entries. Search it instead."
                raise TooLarge("answer_too_large", message)
            after = page.next if page.items else None
    is_writable = _is_writable(session, folder, await describe(caller, folder))
    return json_reply({"dir": folder, "writable": is_writable, "entries": entries})


@routes.add("GET", "/files/read", "read", TOOL)
async def read_file(caller: Caller, options: ReadOptions) -> JsonReply | TypedFileReply:
    """Read a text file, the text of a PDF or an Office file, or look at a picture."""
    path, lines = caller.resolve(options.path), LineRange(options.start_line, options.end_line)
    session, content_type = await caller.open_to_read("file", path), _content_type(path)
    if content_type.startswith("image/") and content_type != "image/svg+xml":
        return await _as_it_is(caller, path)
    try:
        with expecting("file", path):
            if path.lower().endswith(_DOCUMENTS):
                answer = await session.files.query("document_text", by=caller.principal, path=path)
                lines.feed(str(answer.get("text")).encode())
            else:
                async with session.files.read(caller.principal, path) as (entry, chunks):
                    _require_size(entry, MAX_SCANNED_BYTES)
                    async for chunk in chunks:
                        lines.feed(chunk)
        return json_reply({"path": path, **lines.finish()})
    except UnicodeDecodeError:
        raise Invalid("not_readable", f"{path[:200]!r} is not UTF-8 text. Read it with a command.") from None


async def _as_it_is(caller: Caller, path: str) -> TypedFileReply:
    if not await _has_type(caller, path, "file"):
        raise not_found("file", path)
    return TypedFileReply((await caller.open()).files.read(caller.principal, path), _content_type(path))


@routes.add("GET", "/files/display", "read", TOOL)
async def display_file(caller: Caller, options: OnePath) -> JsonReply:
    """Show a file to the user. You do not get its content."""
    path = caller.resolve(options.path)
    return json_reply({"path": path, "exists": await _has_type(caller, path, "file")})


@routes.add("GET", "/files/view", "read", {})
async def view_file(caller: Caller, options: OnePath) -> TypedFileReply:
    return await _as_it_is(caller, absolute(options.path))


@routes.add("GET", "/files/serve/{path}", "read", {})
async def serve_file(caller: Caller, path: str) -> TypedFileReply:
    """Send a file whose path is in the URL's, so that a page's relative links work."""
    return await _as_it_is(caller, absolute(path, "/"))


@routes.add("POST", "/files/write", "run", TOOL)
async def write_file(caller: Caller, body: WriteRequest) -> JsonReply:
    """Write a text file, in place of any that is there. Missing folders are made."""
    path, session = caller.resolve(body.path), await caller.open()
    async with rewriting.turn(session):
        entry = await session.files.write_bytes(caller.principal, path, body.content.encode())
    return json_reply({"path": path, "size": entry.size})


@routes.add("POST", "/files/replace", "run", TOOL)
async def replace_file_content(caller: Caller, body: ReplaceRequest) -> JsonReply:
    """Replace exact text in a file."""
    path = caller.resolve(body.path)
    session = await caller.open_to_read("file", path)
    with expecting("file", path):
        entry, _ = await rewriting.rewrite(
            session, caller.principal, path, lambda data: (edits.apply(data, body.replacements), None)
        )
    return json_reply({"path": path, "size": entry.size})


@routes.add("POST", "/files/upload", "run", {})
async def upload_file(
    caller: Caller, options: UploadOptions, headers: RequestHeaders, upload: RequestBody
) -> JsonReply:
    """Store the first file of a form."""
    session, stored = await caller.open(), None
    async for name, content in multipart_files(headers.get("Content-Type", ""), upload.chunks()):
        if name and stored is None:
            path = absolute(f"./{posixpath.basename(name)}", absolute(options.directory))
            entry = await session.files.write(caller.principal, path, None, content)
            stored = {"path": path, "size": entry.size}
        else:
            async for _ in content:
                pass
    if stored is None:
        raise Invalid("invalid_request", "The form has no file.")
    return json_reply(stored)


@routes.add("POST", "/files/mkdir", "run", {})
async def make_folder(caller: Caller, body: OnePath) -> JsonReply:
    try:
        await (await caller.open()).files.make_folder(path := absolute(body.path))
    except RequestError as error:
        raise Invalid(error.code, error.message) if error.code == "file_exists" else error from None
    return json_reply({"path": path})


@routes.add("DELETE", "/files/delete", "run", {})
async def delete(caller: Caller, options: OnePath) -> JsonReply:
    entry = await describe(caller, path := absolute(options.path), follow_links=False)
    is_folder = entry.type == "directory"
    await (await caller.open()).files.delete(caller.principal, path, recursive=is_folder)
    return json_reply({"path": path, "type": "directory" if is_folder else "file"})


@routes.add("POST", "/files/move", "run", {})
async def move(caller: Caller, body: MoveRequest) -> JsonReply:
    source, destination = absolute(body.source), absolute(body.destination)
    await describe(caller, source, follow_links=False)
    if not await _has_type(caller, folder := posixpath.dirname(destination), "directory"):
        raise Invalid("invalid_path", f"There is no folder {folder[:200]!r} to move it to.")
    await (await caller.open()).files.move(caller.principal, source, destination)
    return json_reply({"source": source, "destination": destination})
