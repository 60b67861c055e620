"""One zip of the files and folders that a user has selected."""

import posixpath
from collections.abc import AsyncGenerator
from contextlib import aclosing

from pydantic import Field

from interpreter.api.open_terminal.caller import Caller, absolute
from interpreter.api.open_terminal.files import describe
from interpreter.api.open_terminal.handlers import Arguments, ZipReply
from interpreter.api.routing import ZIP, Routes
from interpreter.common.archives import items
from interpreter.common.archives.items import BadItems, Batch
from interpreter.common.archives.streams import file_name, zipped
from interpreter.errors import Invalid, TooLarge
from interpreter.models import FileEntry, SandboxPath

routes = Routes()
MAX_PATHS = 1000


class ArchiveRequest(Arguments):
    """The body of POST /files/archive."""

    paths: list[SandboxPath] = Field(max_length=MAX_PATHS)


def _one_deeper(item: items.Item) -> items.Item:
    return item.model_copy(update={"depth": item.depth + 1}) if isinstance(item, items.Named) else item


async def _batches(caller: Caller, entries: dict[str, FileEntry]) -> AsyncGenerator[Batch, None]:
    """Yield the items of a folder that would have just these entries."""
    files = (await caller.open()).files
    for path, entry in entries.items():
        name = (posixpath.basename(path) or "root").encode().hex()
        top = items.Entry(depth=0, name=name, mode=entry.mode, modified_s=int(entry.modified_at.timestamp()))
        if entry.type == "directory":
            async with files.read_folder(caller.principal, path) as (_, batches):
                yield Batch([items.Directory(type="directory", **vars(top))], b"")
                async for batch in batches:
                    yield Batch(list(map(_one_deeper, batch.items)), batch.data)
        else:
            async with files.read(caller.principal, path) as (opened, chunks):
                yield Batch([items.File(type="file", size=max(opened.size, 0), **vars(top))], b"")
                async for chunk in chunks:
                    yield Batch([items.Data(type="data", size=len(chunk))], chunk)


async def _zip(caller: Caller, entries: dict[str, FileEntry]) -> AsyncGenerator[bytes, None]:
    try:
        async with aclosing(_batches(caller, entries)) as batches, aclosing(zipped(batches)) as chunks:
            async for chunk in chunks:
                yield chunk
    except BadItems as error:
        raise TooLarge("archive_too_large", f"The selection has {error}.") from None


@routes.add("POST", "/files/archive", "read", {})
async def download_selection(caller: Caller, body: ArchiveRequest) -> ZipReply:
    if not (paths := list(map(absolute, body.paths))):
        raise Invalid("invalid_path", "Name at least one path.")
    entries = {path: await describe(caller, path) for path in paths}
    name = file_name(paths[0], "root") if len(entries) == 1 else "download.zip"
    return ZipReply(name, ZIP, _zip(caller, entries))
