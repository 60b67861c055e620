"""LibreChat's routes for files: uploads, downloads, checks that a file is still there, and deletion."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from pydantic import Field

from interpreter.api.base_handlers import Services, no_such_route
from interpreter.api.librechat import ids
from interpreter.api.librechat.file_store import FileStore, StoredFile
from interpreter.api.librechat.ids import Batch
from interpreter.api.librechat.stored_files import StoredFiles
from interpreter.api.librechat.users import ChatPrincipal
from interpreter.api.request_body import RequestBody
from interpreter.api.routing import DownloadReply, JsonReply, LenientModel, RequestHeaders, Routes, json_reply
from interpreter.api.uploads import multipart_files
from interpreter.common import limits
from interpreter.errors import Invalid, TooLarge
from interpreter.models import FileEntry
from interpreter.sessions.messages import Json

routes = Routes()
_FILE = "/librechat/files/{batch_id}/{file_id}"
_SHARED_KINDS = (b"agent", b"skill")
_MAX_FIELDS, _MAX_FIELD_BYTES = 16, limits.KIB


class NameQuery(LenientModel):
    """The query of a file that another node sends."""

    name: str = Field(max_length=limits.MAX_PATH_CHARS)


def _check_size(size: int) -> None:
    if size > limits.MAX_LIBRECHAT_BATCH_BYTES:
        message = f"An upload may have {limits.MAX_LIBRECHAT_BATCH_BYTES // limits.MIB} MB."
        raise TooLarge("upload_too_large", message)


async def _bounded(upload: RequestBody) -> AsyncIterator[bytes]:
    received = 0
    async for chunk in upload.chunks():
        _check_size(received := received + len(chunk))
        yield chunk


async def _read_field(content: AsyncIterator[bytes]) -> bytes:
    value = b""
    async for chunk in content:
        if len(value := value + chunk) > _MAX_FIELD_BYTES:
            raise Invalid(
                "invalid_request", "A part of the upload is too long for a field, and has no filename."
            )
    return value


@routes.add("POST", "/librechat/upload", "run", {})
@routes.add("POST", "/librechat/upload/batch", "run", {})
async def upload_files(
    services: Services, principal: ChatPrincipal, headers: RequestHeaders, upload: RequestBody
) -> JsonReply:
    """Keep the files of a multipart form as one batch. An agent's or a skill's are open to every user."""
    _check_size(upload.declared_size or 0)
    if not (content_type := headers.get("Content-Type", "")).lower().startswith("multipart/"):
        raise Invalid("invalid_request", "An upload must be multipart/form-data.")
    store = await FileStore.find_or_start(services, principal, principal.store_key())
    await store.make_room(upload.declared_size)
    batch, fields, files = None, list[bytes](), list[Json]()
    async for name, content in multipart_files(content_type, _bounded(upload)):
        if len(files) + bool(name) > limits.MAX_LIBRECHAT_FILES or len(fields) > _MAX_FIELDS:
            message = f"An upload may have {limits.MAX_LIBRECHAT_FILES:,} files and {_MAX_FIELDS} fields."
            raise TooLarge("request_too_large", message)
        if not name:
            fields.append(await _read_field(content))
            continue
        # LibreChat's form starts with the field `kind`.
        is_shared = bool(fields) and fields[0] in _SHARED_KINDS
        batch, file_id = batch or Batch.new(principal.store_key(), is_shared=is_shared), ids.new_id()
        await store.write(batch, file_id, name, None, content)
        files.append({"status": "success", "fileId": file_id, "filename": name})
    if batch is None:
        raise Invalid("invalid_request", "The upload has no part with a filename.")
    reply = {"message": "success", "storage_session_id": batch.id, "session_id": batch.id, "files": files}
    return json_reply(reply | {"succeeded": len(files), "failed": 0})


@routes.add("PUT", _FILE, "run", {})
async def take_from_node(
    services: Services,
    principal: ChatPrincipal,
    stored: StoredFiles,
    batch_id: str,
    file_id: str,
    query: NameQuery,
    upload: RequestBody,
) -> None:
    """Keep a file that code has made on another node of the cluster."""
    if not stored.is_for_another_node:
        raise no_such_route()
    principal.require_reach(batch := Batch(batch_id))
    store = await FileStore.find_or_start(services, principal, batch.store_key)
    await store.make_room(upload.declared_size)
    await store.write(batch, file_id, query.name, upload.declared_size, _bounded(upload))


@routes.add("GET", "/librechat/download/{batch_id}/{file_id}", "read", {})
async def download(
    services: Services, principal: ChatPrincipal, batch_id: str, file_id: str
) -> DownloadReply:
    store = await FileStore.of_batch(services, principal, batch := Batch(batch_id))
    file = await store.find(batch, file_id)

    @asynccontextmanager
    async def under_its_name() -> AsyncIterator[tuple[FileEntry, AsyncIterator[bytes]]]:
        async with store.read(file) as (entry, chunks):
            yield entry.model_copy(update={"name": file.name or file.id}), chunks

    return DownloadReply(under_its_name())


def _describe(batch: Batch, file: StoredFile) -> Json:
    """Describe a file with the fields of all the forms that LibreChat reads."""
    named = {"originalFilename": file.name, "metadata": {"original-filename": file.name}} if file.name else {}
    return {
        "id": file.id,
        "fileId": file.id,
        "storage_session_id": batch.id,
        "name": f"{batch.id}/{file.id}",
        "size": file.size,
        "lastModified": file.modified_at,
        **named,
    }


@routes.add("GET", "/librechat/sessions/{batch_id}/objects/{file_id}", "read", {})
async def describe(services: Services, principal: ChatPrincipal, batch_id: str, file_id: str) -> JsonReply:
    store = await FileStore.of_batch(services, principal, batch := Batch(batch_id))
    return json_reply(_describe(batch, await store.find(batch, file_id)))


@routes.add("GET", "/librechat/files/{batch_id}", "read", {})
async def list_batch(services: Services, principal: ChatPrincipal, batch_id: str) -> JsonReply:
    store = await FileStore.of_batch(services, principal, batch := Batch(batch_id))
    return json_reply([_describe(batch, file) for file in await store.files_of(batch)])


@routes.add("DELETE", _FILE, "run", {})
async def delete(services: Services, principal: ChatPrincipal, batch_id: str, file_id: str) -> JsonReply:
    """Delete a stored file. Its copies in workspaces stay."""
    store = await FileStore.of_batch(services, principal, batch := Batch(batch_id))
    await store.delete(await store.find(batch, file_id))
    return json_reply({"message": "success"})
