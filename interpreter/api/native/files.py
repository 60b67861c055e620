"""Files."""

from pydantic import Field

from interpreter.api.bodies import Body
from interpreter.api.routing import Download, Json, Query, Routes
from interpreter.limits import MAX_PAGE_ITEMS
from interpreter.models import FileEntry, Page
from interpreter.sessions.session import Session

routes = Routes()
_FILE = "/v1/sessions/{session}/files/{path}"


class FolderQuery(Query):
    path: str = ""
    """Relative to the workspace, or absolute."""
    after: str = Field("", max_length=1024)
    limit: int = Field(MAX_PAGE_ITEMS, ge=1, le=MAX_PAGE_ITEMS)


@routes.add("GET", "/v1/sessions/{session}/files", "read", {200: Page[FileEntry]})
async def list_files(session: Session, query: FolderQuery) -> Json:
    """List a folder, by name."""
    return Json(await session.files.list(query.path, query.after, query.limit))


@routes.add("GET", _FILE, "read", {200: bytes})
async def download_file(session: Session, path: str) -> Download:
    """Download a file."""
    return Download(session.files.read(path))


@routes.add("PUT", _FILE, "run", {200: FileEntry})
async def upload_file(session: Session, path: str, upload: Body) -> Json:
    """Upload a file, making its folders. The old file stays whole unless the upload completes."""
    return Json(await session.files.write(path, upload.declared_size, upload.chunks()))


@routes.add("DELETE", _FILE, "run", {204: None})
async def delete_file(session: Session, path: str) -> None:
    """Delete a file, a link or an empty folder."""
    await session.files.delete(path)
