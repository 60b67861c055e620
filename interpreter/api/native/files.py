"""Files, and links to them."""

from pydantic import Field

from interpreter.api.bodies import Body
from interpreter.api.links import LINK_PATH, Links
from interpreter.api.routing import Download, Json, Query, Routes
from interpreter.errors import Invalid
from interpreter.limits import MAX_PAGE_ITEMS
from interpreter.models import FileEntry, Link, LinkRequest, Page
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


@routes.add("POST", "/v1/sessions/{session}/links", "read", {201: Link})
async def create_link(session: Session, body: LinkRequest, links: Links) -> Json:
    """Make a URL that downloads one file with no token, until it expires."""
    entry = await session.files.describe(body.path)
    if entry.type != "file":
        raise Invalid("invalid_path", f"{body.path[:200]!r} is no regular file. A link is to one file.")
    return Json(links.to(session, body.path, entry.size, body.ttl_s), 201)


@routes.add("GET", LINK_PATH, "public", {200: bytes})
async def follow_link(links: Links, session_id: str, ticket: str, path: str) -> Download:
    """Download the file of a signed link."""
    return Download(links.session_of(session_id, ticket, path).files.read(path))
