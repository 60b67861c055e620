"""The note, kept in a sandbox, of which stored file each file of its workspace is a copy of.

LibreChat names all of a conversation's files in every call. Without this, each call would undo the changes
of the last. It is in /tmp, so that a sandbox which has lost some of its work is given the files anew.
"""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from datetime import datetime
from typing import Literal, Self
from weakref import WeakKeyDictionary

from pydantic import BaseModel, ValidationError

from interpreter.api.librechat.sessions import despite_loss
from interpreter.common import limits
from interpreter.errors import Forbidden, Invalid, NotFound, TooLarge
from interpreter.models import FileEntry
from interpreter.policy.roles import Principal
from interpreter.sessions.files import Files
from interpreter.sessions.session import Session

_PATH = "/tmp/.librechat-files.json"
_MAX_BYTES = 4 * limits.MIB
_MAX_IDS = 16


class Copy(BaseModel):
    """A file of the workspace, as it was when it was last copied from or to a store."""

    ids: list[str]
    """The stored files that it has been equal to, oldest first."""
    size: int
    modified_at: datetime
    is_read_only: bool = False

    def is_unchanged(self, entry: FileEntry) -> bool:
        return (entry.size, entry.modified_at) == (self.size, self.modified_at)


class Manifest(BaseModel):
    """The copies by path. Code can write it, and so mislead only itself."""

    version: Literal[1] = 1
    copies: dict[str, Copy] = {}

    @classmethod
    async def load(cls, principal: Principal, files: Files) -> Self:
        """Read the manifest. One that is missing or damaged counts as empty."""

        async def read() -> bytes:
            data = bytearray()
            async with files.read(principal, _PATH) as (_, chunks):
                async for chunk in chunks:
                    if len(data := data + chunk) > _MAX_BYTES:
                        return b""
            return bytes(data)

        try:
            return cls.model_validate_json(await despite_loss(read))
        except (NotFound, Invalid, Forbidden, ValidationError):
            return cls()

    async def save(self, principal: Principal, files: Files) -> None:
        self.copies = dict(list(self.copies.items())[-limits.MAX_LIBRECHAT_STORED_FILES :])
        # Code that has filled /tmp must still be able to run, and empty it.
        with suppress(Invalid, Forbidden, TooLarge):
            await files.write_bytes(principal, _PATH, self.model_dump_json().encode())

    def note_input(self, path: str, file_id: str, entry: FileEntry, *, is_read_only: bool) -> None:
        self.copies.pop(path, None)
        self.copies[path] = Copy(
            ids=[file_id], size=entry.size, modified_at=entry.modified_at, is_read_only=is_read_only
        )

    def note_output(self, path: str, file_id: str, entry: FileEntry) -> None:
        earlier = copy.ids if (copy := self.copies.pop(path, None)) else []
        known = [*earlier[:1], *earlier[1:][-_MAX_IDS:], file_id]
        self.copies[path] = Copy(ids=known, size=entry.size, modified_at=entry.modified_at)


_locks: WeakKeyDictionary[Session, asyncio.Lock] = WeakKeyDictionary()


@asynccontextmanager
async def editing(principal: Principal, session: Session) -> AsyncIterator[Manifest]:
    """Yield a session's manifest to one request at a time, and save it if the block has changed it."""
    async with _locks.setdefault(session, asyncio.Lock()):
        manifest = await Manifest.load(principal, session.files)
        before = dict(manifest.copies)
        yield manifest
        if manifest.copies != before:
            await manifest.save(principal, session.files)
