"""Routes for volumes and their files."""

from pydantic import Field

from interpreter import models
from interpreter.api.native.file_queries import DeleteQuery, ListingQuery, PathQuery
from interpreter.api.native.sessions import ProjectQuery
from interpreter.api.request_body import RequestBody
from interpreter.api.routing import ZIP, ArchiveReply, DownloadReply, JsonReply, Paging, Routes
from interpreter.models import FileEntry, Page
from interpreter.policy.roles import Principal
from interpreter.sessions.manager import SessionManager
from interpreter.volumes.catalog import Volume

routes = Routes()
_VOLUME = "/v1/volumes/{volume}"
_FILE = _VOLUME + "/files/{path}"


class VolumesQuery(Paging, ProjectQuery):
    """The query of a project's list of volumes."""

    after: str = Field("", max_length=128)


class VolumeListingQuery(ListingQuery, ProjectQuery):
    """The query of a listing of a volume's folder."""


class VolumeArchiveQuery(PathQuery, ProjectQuery):
    """The query of a download of a volume's folder."""


class VolumeDeleteQuery(DeleteQuery, ProjectQuery):
    """The query of a deletion in a volume."""


def _find(manager: SessionManager, principal: Principal, query: ProjectQuery, id_or_name: str) -> Volume:
    return manager.volumes.find(query.apply(manager, principal), id_or_name)


@routes.add("POST", "/v1/volumes", "run", {201: models.Volume})
async def create_volume(
    manager: SessionManager, principal: Principal, body: models.VolumeRequest, query: ProjectQuery
) -> JsonReply:
    """Create an empty volume, which the project's sessions can mount."""
    view = (await manager.volumes.create(query.apply(manager, principal), body)).view()
    return JsonReply(view, 201, f"/v1/volumes/{view.id}")


@routes.add("GET", "/v1/volumes", "read", {200: Page[models.Volume]})
async def list_volumes(manager: SessionManager, principal: Principal, query: VolumesQuery) -> JsonReply:
    """List the project's volumes and shared folders, by name."""
    return JsonReply(manager.volumes.page(query.apply(manager, principal), query.after, query.limit))


@routes.add("GET", _VOLUME, "read", {200: models.Volume})
async def get_volume(
    manager: SessionManager, principal: Principal, volume: str, query: ProjectQuery
) -> JsonReply:
    """Get a volume by id or name, with how much of it is used."""
    return JsonReply(await manager.volumes.describe(_find(manager, principal, query, volume)))


@routes.add("DELETE", _VOLUME, "run", {204: None})
async def delete_volume(
    manager: SessionManager, principal: Principal, volume: str, query: ProjectQuery
) -> None:
    """Delete a volume with all its files. No open session may have it."""
    await manager.volumes.delete(principal, _find(manager, principal, query, volume))


@routes.add("GET", _VOLUME + "/files", "read", {200: Page[FileEntry]})
async def list_volume_files(
    manager: SessionManager, principal: Principal, volume: str, query: VolumeListingQuery
) -> JsonReply:
    """List a folder of a volume, by name."""
    found = _find(manager, principal, query, volume)
    return JsonReply(await manager.volume_files.list(found, query.path, query.after, query.limit))


@routes.add("GET", _FILE, "read", {200: bytes})
async def download_volume_file(
    manager: SessionManager, principal: Principal, volume: str, path: str, query: ProjectQuery
) -> DownloadReply:
    """Download a file of a volume."""
    return DownloadReply(manager.volume_files.read(principal, _find(manager, principal, query, volume), path))


@routes.add("GET", _VOLUME + "/archive", "read", {200: ZIP})
async def download_volume_folder(
    manager: SessionManager, principal: Principal, volume: str, query: VolumeArchiveQuery
) -> ArchiveReply:
    """Download a folder of a volume as a zip."""
    found = _find(manager, principal, query, volume)
    return ArchiveReply(manager.volume_files.archive(principal, found, query.path))


@routes.add("PUT", _FILE, "run", {200: FileEntry})
async def upload_volume_file(
    manager: SessionManager,
    principal: Principal,
    volume: str,
    path: str,
    query: ProjectQuery,
    upload: RequestBody,
) -> JsonReply:
    """Upload a file to a volume, making its folders. The old file stays whole unless the upload completes."""
    found = _find(manager, principal, query, volume)
    return JsonReply(
        await manager.volume_files.write(principal, found, path, upload.declared_size, upload.chunks())
    )


@routes.add("DELETE", _FILE, "run", {204: None})
async def delete_volume_file(
    manager: SessionManager, principal: Principal, volume: str, path: str, query: VolumeDeleteQuery
) -> None:
    """Delete a file, a link or a folder of a volume. That must be empty, unless `recursive` is true."""
    found = _find(manager, principal, query, volume)
    await manager.volume_files.delete(principal, found, path, recursive=query.recursive)
