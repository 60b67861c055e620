"""Copies the files and charts that a job has made to the user's store, from which LibreChat fetches them."""

import base64
from collections import Counter
from collections.abc import AsyncIterator, Awaitable
from contextlib import suppress
from posixpath import splitext

from interpreter import models
from interpreter.api.librechat import ids, manifest, sessions
from interpreter.api.librechat.stored_files import StoredFiles
from interpreter.api.librechat.users import ChatPrincipal
from interpreter.api.tools import figure_pages
from interpreter.common import limits
from interpreter.errors import RequestError
from interpreter.sessions.messages import Json
from interpreter.sessions.results import changed_files
from interpreter.sessions.results.displays import image_type
from interpreter.sessions.session import Session
from interpreter.sessions.state.coordinator import SessionMoving

_SUFFIXES = {
    "image/png": ".png",
    "image/jpeg": ".jpg",
    "image/gif": ".gif",
    "image/webp": ".webp",
    "image/svg+xml": ".svg",
}
_PICTURE_SUFFIXES = {*_SUFFIXES.values(), ".jpeg"}
# LibreChat ignores a report that names more.
_MAX_NAMED = 20


def _pictures(execution: models.Execution) -> list[tuple[str, bytes]]:
    """Return the suffix and the content of each picture that a cell has displayed."""
    found = []
    for data in (output.get("data", {}) for output in execution.outputs):
        if (kind := image_type(data)) in _SUFFIXES and isinstance(text := data[kind], str):
            with suppress(ValueError):
                found.append((_SUFFIXES[kind], text.encode() if "svg" in kind else base64.b64decode(text)))
    return found


async def _whole(data: bytes) -> AsyncIterator[bytes]:
    yield data


class Delivery:
    """The files of one result. One that cannot be delivered is reported, and does not cost the result."""

    def __init__(self, principal: ChatPrincipal, session: Session, stored: StoredFiles) -> None:
        self._principal, self._session, self._stored = principal, session, stored
        workspace = session.record.name if sessions.purpose_of(session) == "workspace" else None
        self._batch = ids.Batch.new(principal.store_key(otherwise=workspace))
        self._bytes_left = limits.MAX_LIBRECHAT_BATCH_BYTES
        self._files: list[Json] = []
        self._deleted: list[str] = []
        self._skipped: dict[str, str] = {}
        """LibreChat's word for the reason, by path."""
        self._failed: list[RequestError] = []

    async def add(self, job: models.Job) -> None:
        """Deliver what a job has displayed, and its files, those first that the user is likely to want."""
        changes, _ = changed_files.sort_out(job.files)
        if isinstance(job, models.Execution) and job.outputs:
            await self._add_figures(job, changes)
        if job.files:
            await self._attempt(self._add_changes(job, changes))

    async def _attempt(self, step: Awaitable[object]) -> None:
        try:
            await step
        except RequestError as error:
            if isinstance(error, SessionMoving):
                raise
            self._failed.append(error)

    def _has_room_for(self, name: str, size: int) -> bool:
        if len(self._files) + len(self._failed) >= limits.MAX_LIBRECHAT_OUTPUTS:
            self._skipped[name] = "max_files"
        elif size > self._bytes_left:
            self._skipped[name] = "size"
        return name not in self._skipped

    async def _store(self, name: str, size: int, chunks: AsyncIterator[bytes]) -> str:
        await self._stored.write(self._batch, file_id := ids.new_id(), name, size, chunks)
        self._bytes_left -= size
        self._files.append({"id": file_id, "name": name, "storage_session_id": self._batch.id})
        return file_id

    async def _add_figures(self, execution: models.Execution, changes: list[models.FileChange]) -> None:
        pictures = _pictures(execution)
        saved = [
            f for f in changes if f.change != "deleted" and splitext(f.path)[1].lower() in _PICTURE_SUFFIXES
        ]
        # The model is told to save its charts, and a kernel displays those too.
        pictures = pictures if len(pictures) > len(saved) else []
        # LibreChat replaces a conversation's file of the same name.
        stem = f"figure-{execution.id[:8]}"
        for number, (suffix, data) in enumerate(pictures, 1):
            if self._has_room_for(name := f"{stem}-{number}{suffix}", len(data)):
                await self._attempt(self._store(name, len(data), _whole(data)))
        pages = await figure_pages.save(self._principal, execution, self._session.files)
        for number, (path, size) in enumerate(pages, 1):
            if self._has_room_for(name := f"{stem}-{number}.html", size):
                await self._attempt(self._copy(path, name))

    async def _copy(self, path: str, name: str) -> tuple[str, models.FileEntry] | None:
        async with self._session.files.read(self._principal, path) as (entry, chunks):
            # It may have grown since the job ended, or be a link.
            if self._has_room_for(name, entry.size):
                return await self._store(name, entry.size, chunks), entry
        return None

    async def _add_changes(self, job: models.Job, changes: list[models.FileChange]) -> None:
        async with manifest.editing(self._principal, self._session) as known:
            for change in job.files:
                copy = known.copies.get(change.path)
                if change.change == "deleted" and copy and not copy.is_read_only:
                    self._deleted.append(change.path)
            for change in changes:
                copy = known.copies.get(change.path)
                is_wanted = change.change != "deleted" and not (copy and copy.is_read_only)
                if is_wanted and self._has_room_for(change.path, change.size):
                    await self._attempt(self._add_file(known, change.path))

    async def _add_file(self, known: manifest.Manifest, path: str) -> None:
        entry, copy = await self._session.files.describe(path), known.copies.get(path)
        # A call that ran meanwhile may have copied it in, or delivered it.
        if entry.type != "file" or (copy and copy.is_unchanged(entry)):
            return
        if copied := await self._copy(path, path):
            known.note_output(path, *copied)

    @property
    def notes(self) -> list[str]:
        return [f"A file could not be delivered. {error.message}" for error in self._failed[:1]]

    def reply_fields(self) -> Json:
        """Return the fields of the reply that are about files."""
        fields: Json = {"session_id": self._batch.id, "files": self._files}
        if self._deleted:
            fields["deleted_files"] = self._deleted
        if self._skipped:
            fields["artifact_truncation"] = {
                "code": "artifact_truncated",
                "reasons": Counter(self._skipped.values()),
                "skipped": [path[:200] for path in list(self._skipped)[:_MAX_NAMED]],
                "skipped_count": len(self._skipped),
            }
        if self._failed:
            fields["artifact_delivery"] = {
                "code": "artifact_delivery_failed",
                "status": "partial" if self._files else "failed",
                "attempted": len(self._files) + len(self._failed),
                "delivered": len(self._files),
                "failed": len(self._failed),
            }
        return fields
