"""Reads, writes and lists the files in a session's sandbox, and audits what goes in or out."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

from pydantic import Base64Bytes, BaseModel

from interpreter import errors
from interpreter.common.limits import MAX_PATH_CHARS, MIB, SCALE_TIMEOUT_S
from interpreter.models import FileEntry, Page
from interpreter.policy.roles import Principal
from interpreter.sandbox.supervisor import EmptyReply, LinkLost, Refused, Supervisor
from interpreter.sessions.control.sandbox_access import Effect, SandboxAccess
from interpreter.sessions.state.context import SessionContext
from interpreter.sessions.state.notices import FILES_AUDIENCE

_REFUSALS: dict[str, tuple[type[errors.RequestError], str, str]] = {
    "ENOENT": (errors.NotFound, "file_not_found", "List the folder to see what is there."),
    "EACCES": (errors.Forbidden, "permission_denied", "The session's code could not do this either."),
    "EPERM": (errors.Forbidden, "permission_denied", "The session's code could not do this either."),
    "EROFS": (errors.Forbidden, "permission_denied", "Only /workspace, /tmp and /dev/shm can be written."),
    "EISDIR": (errors.Invalid, "is_a_directory", "Name a file, or list the folder with ?path=."),
    "ENOTDIR": (errors.Invalid, "not_a_directory", "A part of the path is a file."),
    "EEXIST": (errors.Conflict, "file_exists", "Choose another name, or delete that file first."),
    "ENOTEMPTY": (errors.Conflict, "directory_not_empty", "Delete its files first, or run `rm -r`."),
    "ENOSPC": (
        errors.TooLarge,
        "disk_full",
        "Any old file is intact. Delete files, or ask for more disk_mb.",
    ),
}
_APPENDED_AT_ONCE = 4 * MIB


class NotScaled(Exception):
    """A picture that the sandbox could not scale. The message says why."""


class _Picture(BaseModel):
    data: Base64Bytes


def _check_path(path: str) -> None:
    if "\0" in path or len(path) > MAX_PATH_CHARS:
        raise errors.Invalid("invalid_path", f"A path has up to {MAX_PATH_CHARS} characters, and no NUL.")


class Files:
    """File operations, with the rights that the session's own code has."""

    def __init__(self, context: SessionContext, access: SandboxAccess) -> None:
        self._record, self._log, self._access = context.record, context.log, access
        self._max_upload_mb = context.settings.max_upload_mb

    @asynccontextmanager
    async def _supervisor_for(
        self, path: str, *, changes: Effect = "nothing", wake: bool = True, tells_loss: bool = True
    ) -> AsyncIterator[Supervisor]:
        """Borrow the sandbox, and turn its refusals about this path into errors for the client."""
        _check_path(path)
        async with self._access.borrow(changes=changes, wake=wake) as supervisor:
            if tells_loss and self._record.pending_notices.peek(FILES_AUDIENCE):
                self._log.save()
                self._record.pending_notices.refuse_once(FILES_AUDIENCE)
            try:
                yield supervisor
            except Refused as refusal:
                kind, code, advice = _REFUSALS.get(refusal.code, (errors.Invalid, "invalid_path", ""))
                if kind is errors.NotFound and (loss := self._record.last_loss):
                    advice += f" The session had a loss at {loss.time:%Y-%m-%d %H:%M:%S} UTC: see last_loss."
                raise kind(code, f"{path[:200]!r}: {refusal.message}. {advice}".strip()) from None

    def _audit(self, kind: str, by: Principal, paths: dict[str, str], **facts: object) -> None:
        self._log.audit(kind, actor=by.actor, **facts, **({} if self._record.is_ephemeral else paths))

    async def _try_to_store_audit(self) -> None:
        # A full disk must not keep people from their files. The log keeps the record, and writes it later.
        with suppress(errors.RequestError):
            await self._log.commit()

    @asynccontextmanager
    async def _audited(self, kind: str, by: Principal, **paths: str) -> AsyncIterator[dict[str, object]]:
        """Store a record of the change that the block makes, with the facts that it adds.

        A client cannot avoid the record by hanging up before the sandbox has answered.
        """
        self._log.require_room_for_audit()
        facts: dict[str, object] = {}
        try:
            yield facts
        except (asyncio.CancelledError, LinkLost, TimeoutError):
            self._audit(kind, by, paths, unconfirmed=True)
            raise
        self._audit(kind, by, paths, **facts)
        await self._try_to_store_audit()

    @asynccontextmanager
    async def read(
        self, by: Principal, path: str, *, by_link: bool = False
    ) -> AsyncIterator[tuple[FileEntry, AsyncIterator[bytes]]]:
        """Open a file, and yield its entry and its content in chunks. The audit record is stored first."""
        self._log.require_room_for_audit()
        async with self._supervisor_for(path) as supervisor, supervisor.read_file(path) as (entry, chunks):
            self._audit("file_downloaded", by, {"path": path}, size=entry.size, by_link=by_link)
            await self._try_to_store_audit()
            yield entry, chunks

    async def write(
        self, by: Principal, path: str, size: int | None, chunks: AsyncIterator[bytes]
    ) -> FileEntry:
        """Replace a file with a stream of chunks. If that fails, the old file stays."""
        self._check_size(size or 0)

        async def counted() -> AsyncIterator[bytes]:
            received = 0
            async for chunk in chunks:
                self._check_size(received := received + len(chunk))
                yield chunk

        async with (
            self._supervisor_for(path, changes="files", tells_loss=False) as supervisor,
            self._audited("file_uploaded", by, path=path) as facts,
        ):
            entry = await supervisor.write_file(path, size, counted())
            facts["size"] = entry.size
        return entry

    async def write_bytes(self, by: Principal, path: str, data: bytes) -> FileEntry:
        async def whole() -> AsyncIterator[bytes]:
            yield data

        return await self.write(by, path, len(data), whole())

    def _check_size(self, size: int) -> None:
        if size > self._max_upload_mb * MIB:
            message = f"An upload may have {self._max_upload_mb} MB (max_upload_mb). Send the file in parts."
            raise errors.TooLarge("upload_too_large", message)

    async def delete(self, by: Principal, path: str) -> None:
        async with (
            self._supervisor_for(path, changes="files") as supervisor,
            self._audited("file_deleted", by, path=path),
        ):
            await supervisor.call("delete_file", {"path": path}, EmptyReply)

    async def append(self, by: Principal, path: str, data: bytes) -> None:
        self._check_size((await self.describe(path)).size + len(data))
        async with (
            self._supervisor_for(path, changes="files") as supervisor,
            self._audited("file_uploaded", by, path=path) as facts,
        ):
            facts |= {"size": len(data), "appended": True}
            for start in range(0, len(data), _APPENDED_AT_ONCE):
                piece = data[start : start + _APPENDED_AT_ONCE]
                await supervisor.call("append_file", {"path": path}, EmptyReply, parts=[piece])

    async def describe(self, path: str, *, follow_links: bool = True) -> FileEntry:
        async with self._supervisor_for(path) as supervisor:
            return await supervisor.call("stat_file", {"path": path, "follow": follow_links}, FileEntry)

    async def scale_picture(self, source: str | bytes, side: int, max_bytes: int) -> bytes:
        """Have the sandbox rewrite a picture, given by its path or its bytes, to fit these limits."""
        path, data = (source, b"") if isinstance(source, str) else (None, source)
        call = {"path": path, "side": side, "max_bytes": max_bytes, "timeout_s": SCALE_TIMEOUT_S}
        try:
            async with self._access.borrow() as supervisor:
                reply = await supervisor.call(
                    "scale_picture", call, _Picture, parts=[data], extra_s=SCALE_TIMEOUT_S
                )
        except Refused as refusal:
            is_old = refusal.code == "unknown_call"
            raise NotScaled(
                "the session is older than this server" if is_old else refusal.message[:200]
            ) from None
        except errors.RequestError as error:
            raise NotScaled(f"the sandbox could not be asked ({error.code})") from None
        return reply.data

    async def make_folder(self, path: str) -> None:
        async with self._supervisor_for(path, changes="files", tells_loss=False) as supervisor:
            await supervisor.call("make_folder", {"path": path}, EmptyReply)

    async def move(self, by: Principal, path: str, to: str, *, replace: bool = False) -> None:
        _check_path(to)
        async with (
            self._supervisor_for(path, changes="files") as supervisor,
            self._audited("file_moved", by, path=path, to=to),
        ):
            await supervisor.call("move_file", {"path": path, "to": to, "replace": replace}, EmptyReply)

    async def list(
        self, path: str, after: str, limit: int, *, follow_links: bool = False, wake: bool = True
    ) -> Page[FileEntry]:
        arguments = {"path": path, "after": after, "limit": limit, "follow": follow_links}
        async with self._supervisor_for(path, wake=wake, tells_loss=wake) as supervisor:
            return await supervisor.call("list_files", arguments, Page[FileEntry])
