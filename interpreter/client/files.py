"""The SDK's calls for a session's files."""

import builtins
import io
import os
import secrets
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO
from urllib.parse import quote

from interpreter.client.responses import parse
from interpreter.errors import Invalid, TooLarge
from interpreter.models import FileEntry, Link, Page

if TYPE_CHECKING:
    import aiohttp

    from interpreter.client.connection import Connection

LocalPath = str | os.PathLike[str]


class AsyncFiles:
    """A session's files, at `session.files`. A path is relative to /workspace, or absolute."""

    def __init__(self, connection: "Connection", session_path: str) -> None:
        self._connection, self._session_path = connection, session_path

    def _url(self, path: str) -> str:
        if not path:
            raise Invalid("invalid_path", "The path is empty. Name a file.")
        return f"{self._session_path}/files/{quote(path, safe='')}"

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
        """Stream a local file into the session, by default under its own name."""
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
        temporary = local.with_name(f".{secrets.token_hex(8)}.download")

        async def save(response: "aiohttp.ClientResponse") -> None:
            with temporary.open("wb") as file:
                async for chunk in response.content.iter_any():
                    file.write(chunk)

        try:
            await self._connection.request("GET", self._url(path), save, is_repeatable=True)
            return temporary.replace(local)
        finally:
            temporary.unlink(missing_ok=True)

    async def list(self, path: str = "") -> builtins.list[FileEntry]:
        """List a folder, by default the workspace."""
        return await self._connection.get_all_pages(Page[FileEntry], f"{self._session_path}/files", path=path)

    async def delete(self, path: str) -> None:
        """Delete a file, a symbolic link or an empty folder."""
        await self._connection.send("DELETE", self._url(path))

    async def link(self, path: str, *, ttl_s: float | None = None) -> Link:
        """Create a URL that downloads a file with no token, until it expires."""
        body = {"path": path, "ttl_s": ttl_s}
        return parse(
            Link, await self._connection.send("POST", f"{self._session_path}/links", body, is_repeatable=True)
        )
