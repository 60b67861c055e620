"""Jupyter's /api/contents: the pinned session's workspace."""

import posixpath
from collections.abc import Iterator
from contextlib import suppress
from itertools import count
from typing import Literal
from urllib.parse import quote

from pydantic import Field

from interpreter.api.bodies import Body, parse_json
from interpreter.api.jupyter import content_models
from interpreter.api.jupyter.content_models import Kind, Saving
from interpreter.api.jupyter.site import Site
from interpreter.api.routing import Download, Json, Lenient, Routes, reply
from interpreter.common import limits
from interpreter.errors import Forbidden, NotFound, TooLarge
from interpreter.models import FileEntry, SandboxPath
from interpreter.sessions.files import Files

routes = Routes()
_ROOT, _ITEM = "/api/contents", "/api/contents/{path}"
_LAST_CHUNK = -1
_UNTITLED = {"directory": ("Untitled Folder", " "), "notebook": ("Untitled", ""), "file": ("untitled", "")}


class Reading(Lenient):
    type: Kind | None = None
    format: Literal["text", "base64", "json"] | None = None
    content: bool = True
    hash: bool = False


class Creation(Lenient):
    type: Kind | None = None
    ext: str | None = Field(None, max_length=64, pattern=r"^[^/]*$")
    copy_from: SandboxPath | None = None


class Renaming(Lenient):
    path: SandboxPath


def _inside(path: str) -> str:
    """Jupyter's paths start at the workspace, with or without a slash."""
    normal = posixpath.normpath(path.strip("/"))
    if normal.partition("/")[0] == "..":
        raise NotFound("file_not_found", f"{path[:200]!r} is outside the workspace.")
    return "" if normal == "." else normal


async def _files(site: Site) -> Files:
    return (await site.pinned_session()).files


async def _entries(files: Files, folder: str) -> list[FileEntry]:
    entries: list[FileEntry] = []
    after: str | None = ""
    for _ in range(limits.MAX_CONTENTS_ENTRIES // limits.MAX_PAGE_ITEMS):
        page = await files.list(folder, after or "", limits.MAX_PAGE_ITEMS, follow_links=True)
        entries += page.items[: limits.MAX_PAGE_ITEMS]
        if (after := page.next) is None:
            return entries
    message = f"The folder has over {limits.MAX_CONTENTS_ENTRIES:,} entries. Page it with the native API."
    raise TooLarge("folder_too_large", message)


async def _read(files: Files, path: str) -> bytes:
    async with files.read(path) as (entry, chunks):
        if entry.size > limits.MAX_CONTENTS_BYTES:
            limit = limits.MAX_CONTENTS_BYTES // limits.MIB
            raise TooLarge("file_too_large", f"The file is over {limit} MB. Download it from files/ instead.")
        return b"".join([chunk async for chunk in chunks])


async def _described(site: Site, files: Files, path: str, status: int) -> Json:
    model = content_models.outline(path, await files.describe(path))
    return reply(model, status, site.url(f"{_ROOT}/{quote(path)}"))


async def _means_checkpoints(files: Files, path: str) -> bool:
    """Jupyter puts a file's checkpoints below it. Below a folder, that is an ordinary name."""
    parent, name = posixpath.split(path)
    return name == "checkpoints" and (await files.describe(parent)).type != "directory"


@routes.add("GET", _ROOT, "read", {200: dict})
async def get_root(site: Site, query: Reading) -> Json:
    if site.pinned is None:
        return reply(content_models.empty_root(site.started_at))
    return await get_item(site, "", query)


@routes.add("GET", _ITEM, "read", {200: dict})
async def get_item(site: Site, path: str, query: Reading) -> Json:
    files, path = await _files(site), _inside(path)
    if await _means_checkpoints(files, path):
        return reply([])
    model = content_models.outline(path, await files.describe(path), query.type)
    if model["type"] == "directory":
        if query.content:
            shown = (entry for entry in await _entries(files, path) if not entry.name.startswith("."))
            content = [content_models.outline(posixpath.join(path, entry.name), entry) for entry in shown]
            model |= {"content": content, "format": "json"}
    elif query.content or query.hash:
        data = await _read(files, path)
        model |= await content_models.filled(model, data, query.format) if query.content else {}
        model |= content_models.hashed(data) if query.hash else {}
    return reply(model)


@routes.add("PUT", _ITEM, "run", {200: dict, 201: dict})
async def save_item(site: Site, path: str, upload: Body) -> Json:
    saving = parse_json(Saving.model_validate_json, await upload.read(limits.MAX_CONTENTS_BYTES * 3 // 2))
    data = await saving.as_bytes()
    files, path, status = await _files(site), _inside(path), 201
    with suppress(NotFound):
        await files.describe(path)
        status = 200
    if saving.type == "directory":
        await files.make_folder(path)
    elif saving.chunk is None:
        await files.write_bytes(path, data)
    else:
        # The old file stays whole until the last chunk has come.
        partial = posixpath.join(posixpath.dirname(path), f".~{posixpath.basename(path)}.upload")
        await (files.write_bytes(partial, data) if saving.chunk == 1 else files.append(partial, data))
        if saving.chunk != _LAST_CHUNK:
            return reply(content_models.outline(path, await files.describe(partial)), status)
        await files.move(partial, path, replace=True)
    return await _described(site, files, path, status)


def _names(stem: str, joint: str, suffix: str) -> Iterator[str]:
    yield stem + suffix
    yield from (f"{stem}{joint}{number}{suffix}" for number in count(1))


@routes.add("POST", _ROOT, "run", {201: dict})
async def create_in_root(site: Site, body: Creation) -> Json:
    return await create_item(site, "", body)


@routes.add("POST", _ITEM, "run", {201: dict})
async def create_item(site: Site, path: str, body: Creation) -> Json:
    """An untitled file, notebook or folder, or a copy, in this folder."""
    files, folder = await _files(site), _inside(path)
    if await _means_checkpoints(files, folder):
        raise Forbidden("not_supported", "This server keeps no checkpoints of files.")
    suffix = f".{body.ext.removeprefix('.')}" if body.ext else ""
    kind = body.type or ("notebook" if suffix == ".ipynb" else "file")
    if body.copy_from:
        stem, suffix = posixpath.splitext(posixpath.basename(_inside(body.copy_from)))
        names = _names(stem, "-Copy", suffix)
    else:
        names = _names(*_UNTITLED[kind], {"notebook": ".ipynb", "directory": ""}.get(kind, suffix))
    taken = {entry.name for entry in await _entries(files, folder)}
    path = posixpath.join(folder, next(name for name in names if name not in taken))
    if body.copy_from:
        async with files.read(_inside(body.copy_from)) as (entry, chunks):
            await files.write(path, entry.size, chunks)
    elif kind == "directory":
        await files.make_folder(path)
    else:
        await files.write_bytes(path, content_models.EMPTY_NOTEBOOK if kind == "notebook" else b"")
    return await _described(site, files, path, 201)


@routes.add("PATCH", _ITEM, "run", {200: dict})
async def rename_item(site: Site, path: str, body: Renaming) -> Json:
    files, source, target = await _files(site), _inside(path), _inside(body.path)
    if source != target:
        await files.move(source, target)
    return await _described(site, files, target, 200)


@routes.add("DELETE", _ITEM, "run", {204: None})
async def delete_item(site: Site, path: str) -> None:
    await (await _files(site)).delete(_inside(path))


@routes.add("GET", "/files/{path}", "read", {200: bytes})
async def download_item(site: Site, path: str) -> Download:
    return Download((await _files(site)).read(_inside(path)))
