"""A session's files. A path is relative to /workspace, or absolute."""

import builtins
import io
import os
import secrets
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO
from urllib.parse import quote

from interpreter.client.replies import parse
from interpreter.errors import Invalid, TooLarge
from interpreter.models import FileEntry, Link, Page

if TYPE_CHECKING:
    import aiohttp

    from interpreter.client.connection import Connection

LocalPath = str | os.PathLike[str]


class AsyncFiles:
    def __init__(self, connection: "Connection", session_path: str) -> None:
        self._connection, self._session_path = connection, session_path

    def _url(self, path: str) -> str:
        if not path:
            raise Invalid("invalid_path", "The path is empty. Name a file.")
        return f"{self._session_path}/files/{quote(path, safe='')}"

    async def _put(self, path: str, opened: Callable[[], BinaryIO]) -> FileEntry:
        return parse(
            FileEntry,
            await self._connection.request(
                "PUT", self._url(path), lambda response: response.read(), is_repeatable=True, data=opened
            ),
        )

    async def write(self, path: str, content: str | bytes) -> FileEntry:
        """Text is written as UTF-8. Folders are made as needed."""
        data = content.encode() if isinstance(content, str) else content
        return await self._put(path, lambda: io.BytesIO(data))

    async def upload(self, source: LocalPath, path: str | None = None) -> FileEntry:
        """Stream a local file in, by default under its own name."""
        return await self._put(path or Path(source).name, lambda: Path(source).open("rb"))

    async def read(self, path: str, *, max_bytes: int | None = None) -> bytes:
        async def read(response: "aiohttp.ClientResponse") -> bytes:
            if max_bytes is not None and (size := response.content_length or 0) > max_bytes:
                raise TooLarge(
                    "file_too_large", f"{path!r} has {size:,} bytes, and max_bytes is {max_bytes:,}."
                )
            return await response.read()

        return await self._connection.request("GET", self._url(path), read, is_repeatable=True)

    async def read_text(self, path: str, encoding: str = "utf-8-sig") -> str:
        return (await self.read(path)).decode(encoding)

    async def download(self, path: str, target: LocalPath) -> Path:
        """Stream it to a local file, or into a folder. What was there stays until all has come."""
        local = Path(target, Path(path).name) if Path(target).is_dir() else Path(target)
        scratch = local.with_name(f".{secrets.token_hex(8)}.download")

        async def save(response: "aiohttp.ClientResponse") -> None:
            with scratch.open("wb") as file:
                async for chunk in response.content.iter_any():
                    file.write(chunk)

        try:
            await self._connection.request("GET", self._url(path), save, is_repeatable=True)
            return scratch.replace(local)
        finally:
            scratch.unlink(missing_ok=True)

    async def list(self, path: str = "") -> builtins.list[FileEntry]:
        return await self._connection.pages(Page[FileEntry], f"{self._session_path}/files", path=path)

    async def delete(self, path: str) -> None:
        """A file, a link or an empty folder."""
        await self._connection.send("DELETE", self._url(path))

    async def link(self, path: str, *, ttl_s: float | None = None) -> Link:
        """A URL that downloads this file with no token, until it expires."""
        body = {"path": path, "ttl_s": ttl_s}
        return parse(
            Link, await self._connection.send("POST", f"{self._session_path}/links", body, is_repeatable=True)
        )
