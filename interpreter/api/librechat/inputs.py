"""Copies the stored files that a call names into its session's workspace, which is /mnt/data."""

from collections.abc import Sequence
from contextlib import suppress

from pydantic import AliasChoices, Field

from interpreter.api.librechat import manifest
from interpreter.api.librechat.ids import Batch
from interpreter.api.librechat.stored_files import StoredFiles
from interpreter.api.librechat.users import ChatPrincipal
from interpreter.api.routing import LenientModel
from interpreter.common import limits
from interpreter.errors import Invalid, NotFound, RequestError
from interpreter.models import FileEntry
from interpreter.sessions.session import Session

_MAX_NOTES = 10


class FileRef(LenientModel):
    """A stored file, and the path below /mnt/data at which the model expects it."""

    id: str = Field(max_length=256)
    storage_session_id: str = Field(
        max_length=256, validation_alias=AliasChoices("storage_session_id", "session_id")
    )
    name: str = Field(max_length=limits.MAX_PATH_CHARS)
    kind: str = Field("user", max_length=64)


async def place(
    principal: ChatPrincipal, session: Session, stored: StoredFiles, refs: Sequence[FileRef]
) -> list[str]:
    """Copy in the files that the workspace lacks. Return a note for the model on each that is missing."""
    if not refs:
        return []
    notes = []
    async with manifest.editing(principal, session) as known:
        for ref in {ref.name: ref for ref in refs}.values():
            try:
                await _place_one(principal, session, stored, known, ref)
            except RequestError as error:
                # The code is not run without its files if a retry may bring them.
                if error.status == 429 or error.status >= 500:
                    raise
                why = "Ask the user to attach it again." if error.status == 404 else error.message
                notes.append(f"{f'/mnt/data/{ref.name[:200]}'!r} could not be provided. {why}")
    more = [f"Nor could {len(notes) - _MAX_NOTES:,} more files."] * (len(notes) > _MAX_NOTES)
    return notes[:_MAX_NOTES] + more


async def _place_one(
    principal: ChatPrincipal, session: Session, stored: StoredFiles, known: manifest.Manifest, ref: FileRef
) -> None:
    if {"", ".", ".."} & {*ref.name.split("/")}:
        raise Invalid("invalid_path", "Its name must be a plain path below /mnt/data.")
    copy = known.copies.get(ref.name)
    if copy and ref.id in copy.ids:
        entry = await _existing(session, ref.name)
        if entry and (copy.is_unchanged(entry) or not copy.is_read_only):
            return
    try:
        async with stored.read(Batch(ref.storage_session_id), ref.id) as (size, chunks):
            entry = await session.files.write(principal, ref.name, size, chunks)
    except RequestError as error:
        # A workspace outlasts its store, and may outlast its manifest.
        if error.status != 404 or copy or not await _existing(session, ref.name):
            raise
        return
    known.note_input(ref.name, ref.id, entry, is_read_only=ref.kind == "skill")


async def _existing(session: Session, path: str) -> FileEntry | None:
    with suppress(NotFound):
        return await session.files.describe(path)
    return None
