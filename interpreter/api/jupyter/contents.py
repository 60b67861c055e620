"""Jupyter's /api/contents: the pinned session's workspace."""

import posixpath
from collections.abc import Iterator
from contextlib import suppress
from itertools import count
from typing import Literal
from urllib.parse import quote

from pydantic import Field

from interpreter.api.jupyter import content_models
from interpreter.api.jupyter.content_models import ContentType, SaveRequest
from interpreter.api.jupyter.scope import JupyterScope
from interpreter.api.request_body import RequestBody, parse_json
from interpreter.api.routing import DownloadReply, JsonReply, LenientModel, Routes, json_reply
from interpreter.common import limits
from interpreter.errors import Forbidden, NotFound, RequestError, TooLarge
from interpreter.models import FileEntry, SandboxPath
from interpreter.sessions.files import Files

routes = Routes()
_ROOT, _ITEM = "/api/contents", "/api/contents/{path}"
_LAST_CHUNK = -1
_MAX_PARTIAL_STEM_BYTES = 255 - len(".~.upload")
_UNTITLED = {"directory": ("Untitled Folder", " "), "notebook": ("Untitled", ""), "file": ("untitled", "")}


class GetQuery(LenientModel):
    """The query of a request for a file or folder."""

    type: ContentType | None = None
    format: Literal["text", "base64", "json"] | None = None
    content: bool = True
    hash: bool = False
    hidden: bool = False
    """List the names that start with a dot too."""
    wake: bool = True
    """With false, list a folder without that counting as use. A hibernated session gives a 409."""


class CreateRequest(LenientModel):
    """The body of a request for an untitled item or a copy."""

    type: ContentType | None = None
    ext: str | None = Field(None, max_length=64, pattern=r"^[^/]*$")
    copy_from: SandboxPath | None = None


class RenameRequest(LenientModel):
    """The body of a rename, which gives the new path."""

    path: SandboxPath


def _workspace_path(path: str) -> str:
    """Normalize a Jupyter path, which starts at the workspace with or without a leading slash."""
    normal = posixpath.normpath(path.strip("/"))
    if normal.partition("/")[0] == "..":
        raise NotFound("file_not_found", f"{path[:200]!r} is outside the workspace.")
    return "" if normal == "." else normal


async def _files(scope: JupyterScope) -> Files:
    return (await scope.pinned_session()).files


async def _entries(files: Files, folder: str, *, wake: bool = True) -> list[FileEntry]:
    entries: list[FileEntry] = []
    after: str | None = ""
    for _ in range(limits.MAX_CONTENTS_ENTRIES // limits.MAX_PAGE_ITEMS):
        page = await files.list(folder, after or "", limits.MAX_PAGE_ITEMS, follow_links=True, wake=wake)
        entries += page.items[: limits.MAX_PAGE_ITEMS]
        if (after := page.next) is None:
            return entries
    message = f"The folder has over {limits.MAX_CONTENTS_ENTRIES:,} entries. Page it with the native API."
    raise TooLarge("folder_too_large", message)


async def _read(scope: JupyterScope, files: Files, path: str) -> bytes:
    async with files.read(scope.principal, path) as (entry, chunks):
        if entry.size > limits.MAX_CONTENTS_BYTES:
            limit = limits.MAX_CONTENTS_BYTES // limits.MIB
            raise TooLarge("file_too_large", f"The file is over {limit} MB. Download it from files/ instead.")
        return b"".join([chunk async for chunk in chunks])


async def _model_reply(scope: JupyterScope, files: Files, path: str, status: int) -> JsonReply:
    model = content_models.base_model(path, await files.describe(path))
    return json_reply(model, status, scope.url(f"{_ROOT}/{quote(path)}"))


async def _is_checkpoints_path(files: Files, path: str) -> bool:
    """Say whether a path is a file's `checkpoints` resource. Below a folder, that name is ordinary."""
    parent, name = posixpath.split(path)
    return name == "checkpoints" and (await files.describe(parent)).type != "directory"


@routes.add("GET", _ROOT, "read", {200: dict})
async def get_root(scope: JupyterScope, query: GetQuery) -> JsonReply:
    if scope.pinned is None:
        return json_reply(content_models.empty_root(scope.started_at))
    return await get_item(scope, "", query)


@routes.add("GET", _ITEM, "read", {200: dict})
async def get_item(scope: JupyterScope, path: str, query: GetQuery) -> JsonReply:
    session, path = await scope.pinned_session(), _workspace_path(path)
    files = session.files
    if not query.wake:
        entries = await _entries(files, path, wake=False)
        # Asking for the folder's own time would count as use.
        time = max((entry.modified_at for entry in entries), default=session.record.created_at)
        model = content_models.folder_model(path, time)
        return json_reply(model | content_models.listing_fields(path, entries, with_hidden=query.hidden))
    if await _is_checkpoints_path(files, path):
        return json_reply([])
    model = content_models.base_model(path, await files.describe(path), query.type)
    if model["type"] == "directory":
        if query.content:
            entries = await _entries(files, path)
            model |= content_models.listing_fields(path, entries, with_hidden=query.hidden)
    elif query.content or query.hash:
        data = await _read(scope, files, path)
        model |= await content_models.content_fields(model, data, query.format) if query.content else {}
        model |= content_models.hash_fields(data) if query.hash else {}
    return json_reply(model)


async def _store_chunk(scope: JupyterScope, files: Files, path: str, data: bytes, *, is_first: bool) -> str:
    """Add a chunk to an upload's hidden file, and return that file's path."""
    folder, name = posixpath.split(path)
    stem = name.encode()[:_MAX_PARTIAL_STEM_BYTES].decode(errors="ignore")
    partial = posixpath.join(folder, f".~{stem}.upload")
    try:
        await (files.write_bytes if is_first else files.append)(scope.principal, partial, data)
    except TooLarge:
        # It could never be completed, and would keep the disk full unseen.
        with suppress(RequestError):
            await files.delete(scope.principal, partial)
        raise
    return partial


@routes.add("PUT", _ITEM, "run", {200: dict, 201: dict})
async def save_item(scope: JupyterScope, path: str, upload: RequestBody) -> JsonReply:
    """Save a file, a notebook, a folder, or one chunk of an upload."""
    request = parse_json(
        SaveRequest.model_validate_json, await upload.read(limits.MAX_CONTENTS_BYTES * 3 // 2)
    )
    data = await request.as_bytes()
    files, path, status = await _files(scope), _workspace_path(path), 201
    with suppress(NotFound):
        await files.describe(path)
        status = 200
    if request.type == "directory":
        await files.make_folder(path)
    elif request.chunk is None:
        await files.write_bytes(scope.principal, path, data)
    else:
        # The old file stays whole until the last chunk has come.
        partial = await _store_chunk(scope, files, path, data, is_first=request.chunk == 1)
        if request.chunk != _LAST_CHUNK:
            return json_reply(content_models.base_model(path, await files.describe(partial)), status)
        await files.move(scope.principal, partial, path, replace=True)
    return await _model_reply(scope, files, path, status)


def _candidate_names(stem: str, separator: str, suffix: str) -> Iterator[str]:
    yield stem + suffix
    yield from (f"{stem}{separator}{number}{suffix}" for number in count(1))


@routes.add("POST", _ROOT, "run", {201: dict})
async def create_in_root(scope: JupyterScope, body: CreateRequest) -> JsonReply:
    return await create_item(scope, "", body)


@routes.add("POST", _ITEM, "run", {201: dict})
async def create_item(scope: JupyterScope, path: str, body: CreateRequest) -> JsonReply:
    """Create an untitled file, notebook or folder, or a copy of a file, in the folder at `path`."""
    files, folder = await _files(scope), _workspace_path(path)
    if await _is_checkpoints_path(files, folder):
        raise Forbidden("not_supported", "This server keeps no checkpoints of files.")
    suffix = f".{body.ext.removeprefix('.')}" if body.ext else ""
    kind = body.type or ("notebook" if suffix == ".ipynb" else "file")
    if body.copy_from:
        stem, suffix = posixpath.splitext(posixpath.basename(_workspace_path(body.copy_from)))
        names = _candidate_names(stem, "-Copy", suffix)
    else:
        names = _candidate_names(*_UNTITLED[kind], {"notebook": ".ipynb", "directory": ""}.get(kind, suffix))
    taken = {entry.name for entry in await _entries(files, folder)}
    path = posixpath.join(folder, next(name for name in names if name not in taken))
    if body.copy_from:
        async with files.read(scope.principal, _workspace_path(body.copy_from)) as (entry, chunks):
            await files.write(scope.principal, path, entry.size, chunks)
    elif kind == "directory":
        await files.make_folder(path)
    else:
        await files.write_bytes(
            scope.principal, path, content_models.EMPTY_NOTEBOOK if kind == "notebook" else b""
        )
    return await _model_reply(scope, files, path, 201)


@routes.add("PATCH", _ITEM, "run", {200: dict})
async def rename_item(scope: JupyterScope, path: str, body: RenameRequest) -> JsonReply:
    files, source, target = await _files(scope), _workspace_path(path), _workspace_path(body.path)
    if source != target:
        await files.move(scope.principal, source, target)
    return await _model_reply(scope, files, target, 200)


@routes.add("DELETE", _ITEM, "run", {204: None})
async def delete_item(scope: JupyterScope, path: str) -> None:
    await (await _files(scope)).delete(scope.principal, _workspace_path(path))


@routes.add("GET", "/files/{path}", "read", {200: bytes})
async def download_item(scope: JupyterScope, path: str) -> DownloadReply:
    return DownloadReply((await _files(scope)).read(scope.principal, _workspace_path(path)))
