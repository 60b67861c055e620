"""The SDK's calls for the files of a session or a volume."""

import asyncio
import builtins
import io
import os
import secrets
import warnings
import zipfile
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, BinaryIO
from urllib.parse import quote

from interpreter.client.responses import parse
from interpreter.errors import Invalid, NoConnection, TooLarge
from interpreter.models import FileEntry, Link, Page

if TYPE_CHECKING:
    import aiohttp

    from interpreter.client.connection import Connection

LocalPath = str | os.PathLike[str]


def _check_archive(file: Path) -> str:
    """Raise unless a zip is whole. Return its comment, which says if anything was left out."""
    try:
        with zipfile.ZipFile(file) as archive:
            return archive.comment.decode(errors="replace")
    except zipfile.BadZipFile:
        # A proxy that speaks HTTP/1.0 to the server cannot tell a broken reply from a whole one.
        raise NoConnection("no_connection", "The archive broke off before its end. Try again.") from None


class AsyncFileTree:
    """The calls that a session's files share with a volume's. `owner_path` is the route of either."""

    _top_name = "volume"

    def __init__(self, connection: "Connection", owner_path: str) -> None:
        self._connection, self._owner_path = connection, owner_path

    def _url(self, path: str) -> str:
        if not path:
            raise Invalid("invalid_path", "The path is empty. Name a file.")
        return f"{self._owner_path}/files/{quote(path, safe='')}"

    async def _put(self, path: str, open_body: Callable[[], BinaryIO]) -> FileEntry:
        return parse(
            FileEntry,
            await self._connection.request(
                "PUT", self._url(path), lambda response: response.read(), is_repeatable=True, data=open_body
            ),
        )

    async def write(self, path: str, content: str | bytes) -> FileEntry:
        """Write a file, creating its folders as needed. Text is written as UTF-8."""
        data = content.encode() if isinstance(content, str) else content
        return await self._put(path, lambda: io.BytesIO(data))

    async def upload(self, source: LocalPath, path: str | None = None) -> FileEntry:
        """Stream a local file to the server, by default under its own name."""
        return await self._put(path or Path(source).name, lambda: Path(source).open("rb"))

    async def read(self, path: str, *, max_bytes: int | None = None) -> bytes:
        """Return a file's bytes, or raise `TooLarge` if it has more than `max_bytes`."""

        async def read(response: "aiohttp.ClientResponse") -> bytes:
            if max_bytes is not None and (size := response.content_length or 0) > max_bytes:
                raise TooLarge(
                    "file_too_large", f"{path!r} has {size:,} bytes, and max_bytes is {max_bytes:,}."
                )
            return await response.read()

        return await self._connection.request("GET", self._url(path), read, is_repeatable=True)

    async def read_text(self, path: str, encoding: str = "utf-8-sig") -> str:
        """Return a file's text. The default encoding is UTF-8, with any byte order mark dropped."""
        return (await self.read(path)).decode(encoding)

    async def download(self, path: str, target: LocalPath) -> Path:
        """Stream a file to a local path or folder. An existing file is replaced only once all has come."""
        local = Path(target, Path(path).name) if Path(target).is_dir() else Path(target)
        async with self._downloaded(self._url(path), local):
            return local

    async def download_folder(self, path: str, target: LocalPath) -> Path:
        """Stream a folder as a zip to a local path, or into a local folder. The empty path is the top.

        An existing file is replaced only once all has come. If anything was left out, renamed or changed
        meanwhile, this warns, and CELLBLOCK-REPORT.txt in the zip has the list.
        """
        name = PurePosixPath(path).name.replace("\\", "_").replace(":", "_")
        local = Path(target)
        if local.is_dir():
            local /= f"{name if name.strip('.') else self._top_name}.zip"
        async with self._downloaded(f"{self._owner_path}/archive?path={quote(path, safe='')}", local) as file:
            comment = await asyncio.to_thread(_check_archive, file)
        if comment:
            warnings.warn(f"{local}: {comment}", stacklevel=2)
        return local

    @asynccontextmanager
    async def _downloaded(self, url: str, local: Path) -> AsyncIterator[Path]:
        """Download to a temporary file and yield it. Unless the block raises, it then replaces `local`."""
        temporary = local.with_name(f".{secrets.token_hex(8)}.download")

        async def save(response: "aiohttp.ClientResponse") -> None:
            with temporary.open("wb") as file:
                async for chunk in response.content.iter_any():
                    file.write(chunk)

        try:
            await self._connection.request("GET", url, save, is_repeatable=True)
            yield temporary
            temporary.replace(local)
        finally:
            temporary.unlink(missing_ok=True)

    async def list(self, path: str = "") -> builtins.list[FileEntry]:
        """List a folder, by default the top."""
        return await self._connection.get_all_pages(Page[FileEntry], f"{self._owner_path}/files", path=path)

    async def delete(self, path: str, *, recursive: bool = False) -> None:
        """Delete a file, a symbolic link or a folder. That must be empty, unless `recursive`."""
        await self._connection.send("DELETE", self._url(path) + ("?recursive=true" if recursive else ""))


class AsyncFiles(AsyncFileTree):
    """A session's files, at `session.files`. A path is relative to /workspace, or absolute."""

    _top_name = "workspace"

    def __init__(self, connection: "Connection", session_path: str) -> None:
        super().__init__(connection, session_path)

    async def link(self, path: str, *, ttl_s: float | None = None, archive: bool = False) -> Link:
        """Create a URL that downloads a file, or with `archive` a folder, with no token until it expires."""
        body = {"path": path, "ttl_s": ttl_s, **({"archive": True} if archive else {})}
        return parse(
            Link, await self._connection.send("POST", f"{self._owner_path}/links", body, is_repeatable=True)
        )
