"""Routes for a session's files, and for signed links to its files and ports."""

from collections.abc import Callable

from interpreter.api.base_handlers import Services
from interpreter.api.native.file_queries import DeleteQuery, ListingQuery, PathQuery
from interpreter.api.request_body import RequestBody
from interpreter.api.routing import ZIP, ArchiveReply, DownloadReply, JsonReply, Routes, WakeQuery
from interpreter.api.signed_links import FILE_PURPOSE, LINK_PATH, LinkSigner, open_session_for_link
from interpreter.errors import Invalid
from interpreter.models import FileEntry, Link, LinkRequest, Page, PortLink, PortRequest
from interpreter.policy.roles import Principal
from interpreter.sessions.session import Session

routes = Routes()
_FILE = "/v1/sessions/{session}/files/{path}"


class FolderQuery(ListingQuery, WakeQuery):
    """The query of a listing of a session's folder."""


@routes.add("GET", "/v1/sessions/{session}/files", "read", {200: Page[FileEntry]})
async def list_files(session: Session, query: FolderQuery) -> JsonReply:
    """List a folder, by name."""
    return JsonReply(await session.files.list(query.path, query.after, query.limit, wake=query.wake))


@routes.add("GET", _FILE, "read", {200: bytes})
async def download_file(session: Session, principal: Principal, path: str) -> DownloadReply:
    """Download a file."""
    return DownloadReply(session.files.read(principal, path))


@routes.add("GET", "/v1/sessions/{session}/archive", "read", {200: ZIP})
async def download_folder(session: Session, principal: Principal, query: PathQuery) -> ArchiveReply:
    """Download a folder as a zip. If anything is left out or renamed, CELLBLOCK-REPORT.txt in it says so."""
    return ArchiveReply(session.files.archive(principal, query.path))


@routes.add("PUT", _FILE, "run", {200: FileEntry})
async def upload_file(session: Session, principal: Principal, path: str, upload: RequestBody) -> JsonReply:
    """Upload a file, making its folders. The old file stays whole unless the upload completes."""
    return JsonReply(await session.files.write(principal, path, upload.declared_size, upload.chunks()))


@routes.add("DELETE", _FILE, "run", {204: None})
async def delete_file(session: Session, principal: Principal, path: str, query: DeleteQuery) -> None:
    """Delete a file, a link or a folder. That must be empty, unless `recursive` is true."""
    await session.files.delete(principal, path, recursive=query.recursive)


@routes.add("POST", "/v1/sessions/{session}/links", "read", {201: Link})
async def create_link(session: Session, body: LinkRequest, links: LinkSigner) -> JsonReply:
    """Make a URL that downloads one file, or one folder as a zip, with no token, until it expires."""
    if body.archive:
        # The last slash, which the ticket covers, marks a folder's link. No file's path can end in one.
        folder = f"{(body.path or '.').rstrip('/')}/"
        totals = await session.files.measure(folder)
        return JsonReply(links.to_file(session, folder, totals.size, body.ttl_s), 201)
    entry = await session.files.describe(body.path)
    if entry.type != "file":
        advice = "A link is to one file, or with `archive` to one folder."
        raise Invalid("invalid_path", f"{body.path[:200]!r} is no regular file. {advice}")
    return JsonReply(links.to_file(session, body.path, entry.size, body.ttl_s), 201)


@routes.add("GET", LINK_PATH, "public", {200: bytes})
async def follow_link(
    services: Services, verify_ticket: Callable[..., Principal], session_id: str, ticket: str, path: str
) -> DownloadReply | ArchiveReply:
    """Download the file of a signed link, or its folder as a zip."""
    principal = verify_ticket(ticket, FILE_PURPOSE, session_id, path)
    session = await open_session_for_link(services, principal, session_id)
    if path.endswith("/"):
        return ArchiveReply(session.files.archive(principal, path, by_link=True))
    return DownloadReply(session.files.read(principal, path, by_link=True))


@routes.add("POST", "/v1/sessions/{session}/ports", "run", {201: PortLink})
async def open_port(
    session: Session, principal: Principal, body: PortRequest, links: LinkSigner
) -> JsonReply:
    """Make a URL for an HTTP or WebSocket service inside the session, on an origin of its own."""
    session.ports.require_exposable(body.port)
    link = links.to_port(session, body.port, body.ttl_s)
    await session.ports.record_link(principal, body.port, link.expires_at)
    return JsonReply(link, 201)
