"""E2B's filesystem API. Relative paths start from /home/user, which is the workspace."""

import posixpath
import stat
from contextlib import suppress

from pydantic import Field

from interpreter.api import uploads
from interpreter.api.e2b.handlers import SANDBOX_PREFIX
from interpreter.api.request_body import RequestBody
from interpreter.api.routing import DownloadReply, JsonReply, LenientModel, RequestHeaders, Routes, json_reply
from interpreter.common import limits
from interpreter.errors import Conflict, Forbidden, Invalid, NotFound, TooLarge
from interpreter.models import CommandRequest, FileEntry, SandboxPath
from interpreter.policy.roles import Principal
from interpreter.sessions import messages
from interpreter.sessions.session import Session

routes = Routes()
SERVICE = SANDBOX_PREFIX + "/filesystem.Filesystem"
_HOME = "/home/user"
_TYPES = {
    "directory": ("FILE_TYPE_DIRECTORY", stat.S_IFDIR),
    "symlink": ("FILE_TYPE_SYMLINK", stat.S_IFLNK),
}
_OWNERS = {0: "root", 1000: "user"}


class PathRequest(LenientModel):
    """A query or body that names one path."""

    path: SandboxPath = ""


class ListDirRequest(PathRequest):
    """The body of ListDir."""

    depth: int = Field(1, ge=0)


class MoveRequest(LenientModel):
    """The body of Move."""

    source: SandboxPath
    destination: SandboxPath


def absolute_path(path: str) -> str:
    """Resolve a path against the home folder. `..` is left for the sandbox, which knows the symlinks."""
    joined = posixpath.join(_HOME, path[2:] if path == "~" or path.startswith("~/") else path)
    return "/" + "/".join(part for part in joined.split("/") if part not in ("", "."))


def entry_info(path: str, entry: FileEntry) -> messages.Json:
    kind, bits = _TYPES.get(entry.type, ("FILE_TYPE_FILE", stat.S_IFREG))
    owner = _OWNERS.get(-1 if entry.uid is None else entry.uid, "nobody")
    return {
        "name": posixpath.basename(path),
        "path": path,
        "type": kind,
        "size": entry.size,
        "mode": entry.mode,
        "permissions": stat.filemode(bits | entry.mode),
        "owner": owner,
        "group": owner,
        "modifiedTime": entry.modified_at,
        "isSymlink": entry.type == "symlink",
        "symlinkTarget": entry.link_target,
    }


async def _stat_reply(session: Session, path: str) -> JsonReply:
    entry = await session.files.describe(path, follow_links=path == _HOME)
    return json_reply({"entry": entry_info(path, entry)})


def _too_many_entries() -> TooLarge:
    return TooLarge("request_too_large", f"One call may be about {limits.MAX_E2B_ENTRIES:,} files at most.")


@routes.add("GET", SANDBOX_PREFIX + "/files", "read", {})
async def download(principal: Principal, session: Session, query: PathRequest) -> DownloadReply:
    return DownloadReply(session.files.read(principal, absolute_path(query.path)))


@routes.add("POST", SANDBOX_PREFIX + "/files", "run", {})
async def upload_files(
    principal: Principal, session: Session, query: PathRequest, headers: RequestHeaders, upload: RequestBody
) -> JsonReply:
    """Write the files of a multipart upload, or a raw body as one file. Either may be gzipped."""
    content_type, chunks, size = headers.get("Content-Type", ""), upload.chunks(), upload.declared_size
    if headers.get("Content-Encoding", "").lower() == "gzip":
        chunks, size = uploads.gunzip(chunks), None
    paths: list[str] = []
    if content_type.lower().startswith("multipart/"):
        async for name, content in uploads.multipart_files(content_type, chunks):
            if len(paths) >= limits.MAX_E2B_ENTRIES:
                raise _too_many_entries()
            paths.append(absolute_path(query.path or name))
            await session.files.write(principal, paths[-1], None, content)
    else:
        paths.append(absolute_path(query.path))
        await session.files.write(principal, paths[-1], size, chunks)
    return json_reply([{"name": posixpath.basename(path), "path": path, "type": "file"} for path in paths])


@routes.add("POST", SERVICE + "/Stat", "read", {})
async def describe(session: Session, body: PathRequest) -> JsonReply:
    try:
        return await _stat_reply(session, absolute_path(body.path))
    except Invalid as error:
        raise (NotFound(error.code, error.message) if error.code == "not_a_directory" else error) from None


@routes.add("POST", SERVICE + "/ListDir", "read", {})
async def list_folder(session: Session, body: ListDirRequest) -> JsonReply:
    """List a folder, down to `depth` levels."""
    entries: list[messages.Json] = []
    folders = [(absolute_path(body.path), 1)]
    for folder, depth in folders:
        after: str | None = ""
        while after is not None:
            page = await session.files.list(folder, after, limits.MAX_PAGE_ITEMS)
            found = [(posixpath.join(folder, entry.name), entry) for entry in page.items]
            entries += [entry_info(path, entry) for path, entry in found]
            folders += [
                (path, depth + 1) for path, child in found if child.type == "directory" and depth < body.depth
            ]
            if len(entries) > limits.MAX_E2B_ENTRIES:
                raise _too_many_entries()
            after = page.next if found else None
    return json_reply({"entries": sorted(entries, key=lambda entry: entry["path"].split("/"))})


@routes.add("POST", SERVICE + "/MakeDir", "run", {})
async def make_folder(session: Session, body: PathRequest) -> JsonReply:
    path = absolute_path(body.path)
    with suppress(NotFound):
        if (await session.files.describe(path)).type == "directory":
            raise Conflict("folder_exists", "The folder exists already.")
    await session.files.make_folder(path)
    return await _stat_reply(session, path)


@routes.add("POST", SERVICE + "/Move", "run", {})
async def move(principal: Principal, session: Session, body: MoveRequest) -> JsonReply:
    source, destination = absolute_path(body.source), absolute_path(body.destination)
    await session.files.describe(source, follow_links=False)
    await session.files.make_folder(posixpath.dirname(destination))
    await session.files.move(principal, source, destination, replace=True)
    return await _stat_reply(session, destination)


@routes.add("POST", SERVICE + "/Remove", "run", {})
async def remove(principal: Principal, session: Session, body: PathRequest) -> JsonReply:
    """Remove a file, or a folder with all that is in it. A missing path counts as removed."""
    path = absolute_path(body.path)
    try:
        with suppress(NotFound):
            await session.files.delete(principal, path, recursive=True)
    except Conflict as error:
        if error.code != "session_too_old":
            raise
        await _remove_with_command(principal, session, path)
    return json_reply({})


async def _remove_with_command(principal: Principal, session: Session, path: str) -> None:
    """Remove a folder in a session of release 0.1.0, whose supervisor cannot."""
    command = await session.submitter.run_command(principal, CommandRequest(argv=["rm", "-rf", "--", path]))
    if (removal := await command.wait_for_result()).status != "ok":
        why = removal.stderr[:500] or " ".join(removal.notes)
        raise Forbidden("permission_denied", f"Not all could be removed: {why}")
