"""Reads, writes and lists the files in a session's sandbox, and audits what goes in or out."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager, suppress

from pydantic import Base64Bytes, BaseModel, Json, JsonValue

from interpreter import errors
from interpreter.common import file_errors
from interpreter.common.archives.items import BadItems, Batch, Totals
from interpreter.common.archives.streams import Archive, ArchiveSlots, file_name, zipped
from interpreter.common.file_errors import Refusals, check_path
from interpreter.common.limits import MAX_QUERY_BYTES, MIB, QUERY_TIMEOUT_S, SCALE_TIMEOUT_S
from interpreter.models import FileEntry, Page
from interpreter.models.searches import FileSearch, SearchResult
from interpreter.models.volumes import MOUNT_FOLDER
from interpreter.policy.roles import Principal
from interpreter.sandbox import folder_calls
from interpreter.sandbox.supervisor import EmptyReply, LinkLost, Refused, Supervisor
from interpreter.sessions.control.sandbox_access import Effect, SandboxAccess
from interpreter.sessions.state.context import SessionContext
from interpreter.sessions.state.notices import FILES_AUDIENCE

_REFUSALS: Refusals = {
    **file_errors.REFUSALS,
    "EACCES": (errors.Forbidden, "permission_denied", "The session's code could not do this either."),
    "EPERM": (errors.Forbidden, "permission_denied", "The session's code could not do this either."),
    "EROFS": (
        errors.Forbidden,
        "permission_denied",
        "Only /workspace, /tmp, /dev/shm and writable volumes can be written.",
    ),
    "ENOSPC": (
        errors.TooLarge,
        "disk_full",
        "Any old file is intact. Delete files, or ask for more disk_mb.",
    ),
}
_ARCHIVE_REFUSALS: Refusals = {**_REFUSALS, **file_errors.ARCHIVE_REFUSALS}
_SEARCH_REFUSALS: Refusals = {
    **_REFUSALS,
    "search_failed": (errors.Conflict, "search_failed", "Try again when the session is less busy."),
}
_QUERY_REFUSALS: Refusals = {
    **_REFUSALS,
    "EINVAL": (errors.Invalid, "invalid_query", ""),
    "ENOTSUP": (errors.Invalid, "not_comparable", ""),
    "EMEDIUMTYPE": (errors.Invalid, "not_readable", "Convert it with a command."),
    "EFBIG": (errors.TooLarge, "answer_too_large", "Ask for less, or use a command."),
    "ETIMEDOUT": (errors.Invalid, "too_slow", "Ask for less, or use a command."),
    "ENOMEM": (errors.Conflict, "out_of_memory", "Stop some processes."),
    "EAGAIN": (errors.Conflict, "too_many_processes", "Stop some processes."),
    "unknown_call": (errors.Conflict, "session_too_old", "An earlier release started it. Use a command."),
}
_APPENDED_AT_ONCE = 4 * MIB


class NotScaled(Exception):
    """A picture that the sandbox could not scale. The message says why."""


class _Picture(BaseModel):
    data: Base64Bytes


class _Answer(BaseModel):
    answer: Json[dict[str, JsonValue]]


def _too_old(what: str, command: str) -> errors.RequestError:
    message = (
        f"The session was started by an earlier release, and cannot {what}. Run {command} in it instead."
    )
    return errors.Conflict("session_too_old", message)


async def _delete_tree(supervisor: Supervisor, path: str, facts: dict[str, object]) -> None:
    """Delete a path with all that is in it, and keep the facts of its audit record up to date."""
    deleted, facts["recursive"] = 0, True

    def on_progress(count: int) -> None:
        nonlocal deleted
        facts["entries"] = deleted = max(deleted, count)

    try:
        async with asyncio.timeout(file_errors.MAX_DELETE_S) as time_limit:
            await folder_calls.delete_tree(supervisor, path, on_progress)
    except TimeoutError:
        if not time_limit.expired():
            raise
        facts["incomplete"] = True
        raise file_errors.slow_deletion_error(path, deleted) from None
    except Refused as refusal:
        if refusal.code != "unknown_call":
            facts["incomplete"] = deleted > 0
            raise Refused(refusal.code, file_errors.partly_deleted(refusal.message, deleted)) from None
        await _delete_with_old_supervisor(supervisor, path)
        facts["entries"] = 1


async def _delete_with_old_supervisor(supervisor: Supervisor, path: str) -> None:
    """Delete what needs no recursion."""
    try:
        await supervisor.call("delete_file", {"path": path}, EmptyReply)
    except Refused as refusal:
        if refusal.code == "ENOTEMPTY":
            raise _too_old("delete a folder that has files", "`rm -r FOLDER`") from None
        raise


class Files:
    """File operations, with the rights that the session's own code has."""

    def __init__(self, context: SessionContext, access: SandboxAccess) -> None:
        self._record, self._log, self._access = context.record, context.log, access
        self._max_upload_mb = context.settings.max_upload_mb
        self._archives = ArchiveSlots()

    @asynccontextmanager
    async def _supervisor_for(
        self,
        path: str,
        *,
        changes: Effect = "nothing",
        wake: bool = True,
        tells_loss: bool = True,
        refusals: Refusals = _REFUSALS,
    ) -> AsyncIterator[Supervisor]:
        """Borrow the sandbox, and turn its refusals about this path into errors for the client."""
        check_path(path)
        async with self._access.borrow(changes=changes, wake=wake) as supervisor:
            if tells_loss and self._record.pending_notices.peek(FILES_AUDIENCE):
                self._log.save()
                self._record.pending_notices.refuse_once(FILES_AUDIENCE)
            try:
                yield supervisor
            except Refused as refusal:
                note = ""
                if refusal.code in ("ENOSPC", "EDQUOT") and path.startswith(f"{MOUNT_FOLDER}/"):
                    refusals = {refusal.code: file_errors.VOLUME_FULL}
                if refusal.code == "ENOENT" and (loss := self._record.last_loss):
                    note = f"The session had a loss at {loss.time:%Y-%m-%d %H:%M:%S} UTC: see last_loss."
                raise file_errors.refusal_error(refusals, refusal.code, path, refusal.message, note) from None

    def _audit(self, kind: str, by: Principal, paths: dict[str, str], **facts: object) -> None:
        self._log.audit(kind, actor=by.actor, **facts, **({} if self._record.is_ephemeral else paths))

    async def _try_to_store_audit(self) -> None:
        # A full disk must not keep people from their files. The log keeps the record, and writes it later.
        with suppress(errors.RequestError):
            await self._log.commit()

    @asynccontextmanager
    async def _audited(self, kind: str, by: Principal, **paths: str) -> AsyncIterator[dict[str, object]]:
        """Store a record of the change that the block makes, with the facts that it adds.

        A client cannot avoid the record by hanging up before the sandbox has answered. A refusal has none,
        unless the block has added the fact `incomplete`, as it changed something first.
        """
        self._log.require_room_for_audit()
        facts: dict[str, object] = {}
        try:
            yield facts
        except (asyncio.CancelledError, LinkLost, TimeoutError):
            self._audit(kind, by, paths, unconfirmed=True, **facts)
            raise
        except (Refused, errors.RequestError):
            if facts.get("incomplete"):
                self._audit(kind, by, paths, **facts)
                await self._try_to_store_audit()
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

    @asynccontextmanager
    async def _folder_reader(self, path: str) -> AsyncIterator[Supervisor]:
        with self._archives.take():
            async with self._supervisor_for(path, refusals=_ARCHIVE_REFUSALS) as supervisor:
                try:
                    yield supervisor
                except BadItems as error:
                    raise Refused("EFBIG", f"The sandbox sent {error}") from None
                except Refused as refusal:
                    if refusal.code == "unknown_call":
                        raise _too_old("send a folder", "`python -m zipfile -c out.zip FOLDER`") from None
                    raise

    async def measure(self, path: str) -> Totals:
        """Count a folder's entries and bytes, or raise the error with which its archive would be refused."""
        async with (
            self._folder_reader(path) as supervisor,
            folder_calls.read_folder(supervisor, path, measure_only=True) as (totals, _),
        ):
            return totals

    @asynccontextmanager
    async def read_folder(
        self, by: Principal, path: str, *, by_link: bool = False
    ) -> AsyncIterator[tuple[Totals, AsyncIterator[Batch]]]:
        """Measure a folder, and yield its totals and its items. The audit record is stored first."""
        self._log.require_room_for_audit()
        async with (
            self._folder_reader(path) as supervisor,
            folder_calls.read_folder(supervisor, path) as (totals, batches),
        ):
            facts = {"archive": True, "by_link": by_link, **totals.model_dump()}
            self._audit("file_downloaded", by, {"path": path or "."}, **facts)
            await self._try_to_store_audit()
            yield totals, batches

    @asynccontextmanager
    async def archive(self, by: Principal, path: str, *, by_link: bool = False) -> AsyncIterator[Archive]:
        """Yield a folder's zip."""
        async with (
            self.read_folder(by, path, by_link=by_link) as (totals, batches),
            aclosing(zipped(batches)) as chunks,
        ):
            yield Archive(file_name(path, "workspace"), totals, chunks)

    async def query(
        self, name: str, *, by: Principal | None = None, wake: bool = True, **arguments: object
    ) -> dict[str, JsonValue]:
        """Ask one of `kernels/queries`. Give `by` to have an answer that shows files' contents audited."""
        paths: dict[str, str] = {key: str(arguments[key]) for key in ("path", "other") if key in arguments}
        call = {
            "name": name,
            "arguments": arguments,
            "max_bytes": MAX_QUERY_BYTES,
            "timeout_s": QUERY_TIMEOUT_S,
        }
        if by:
            self._log.require_room_for_audit()
        async with self._supervisor_for(
            " or ".join(paths.values()) or ".", wake=wake, tells_loss=bool(paths), refusals=_QUERY_REFUSALS
        ) as supervisor:
            reply = await supervisor.call("query", call, _Answer, extra_s=QUERY_TIMEOUT_S)
        if by:
            self._audit("files_queried", by, paths, query=name)
            await self._try_to_store_audit()
        return reply.answer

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
        file_errors.check_upload_size(size, self._max_upload_mb)

    async def delete(self, by: Principal, path: str, *, recursive: bool = False) -> None:
        """Delete a file, a link or a folder. That must be empty, unless `recursive`."""
        async with (
            self._supervisor_for(path, changes="files") as supervisor,
            self._audited("file_deleted", by, path=path) as facts,
        ):
            if recursive:
                await _delete_tree(supervisor, path, facts)
            else:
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

    async def search(self, by: Principal, search: FileSearch) -> SearchResult:
        """Find the lines that match a pattern. The audit record is stored before they are returned."""
        self._log.require_room_for_audit()
        async with self._supervisor_for(search.path, refusals=_SEARCH_REFUSALS) as supervisor:
            try:
                found = await supervisor.call(
                    "search_files", search.model_dump(), SearchResult, extra_s=search.timeout_s
                )
            except Refused as refusal:
                if refusal.code == "unknown_call":
                    raise _too_old("search its files", "`grep -rn`") from None
                if refusal.code == "bad_pattern":
                    message = (
                        f"pattern: {search.pattern[:200]!r} is not a valid regular expression: "
                        f"{refusal.message[:200]}. Put a backslash before a sign that stands for itself."
                    )
                    raise errors.Invalid("invalid_pattern", message) from None
                raise
        asked = {"path": search.path or ".", "pattern": search.pattern}
        self._audit("files_searched", by, asked, matches=len(found.matches))
        await self._try_to_store_audit()
        return found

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
        check_path(to)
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
