"""Routes for hibernation, forks, snapshots and the pool."""

from interpreter import models
from interpreter.api.routing import AgePaging, JsonReply, Query, RequestHeaders, Routes
from interpreter.models import ForkRequest, Identifier, Page, SnapshotRequest
from interpreter.policy.roles import Principal
from interpreter.sessions.manager import SessionManager
from interpreter.sessions.session import Session

routes = Routes()
_SESSION = "/v1/sessions/{session}"
_SNAPSHOT = "/v1/snapshots/{snapshot}"


class ResumeQuery(Query):
    """The query of a request to wake a session."""

    allow_loss: bool = False
    """Go on with the files alone if the memory cannot be restored, as a single server always does."""


class AllSnapshotsQuery(AgePaging):
    """The query of a project's list of snapshots."""

    project_id: Identifier | None = None
    """For the operator, who otherwise gets the default project's."""


@routes.add("POST", _SESSION + "/hibernate", "run", {200: models.Session})
async def hibernate(session: Session) -> JsonReply:
    """Save a session to disk and free its memory, after the cells that were sent before."""
    await session.hibernate()
    return JsonReply(session.view())


@routes.add("POST", _SESSION + "/resume", "run", {200: models.Session})
async def resume(session: Session, query: ResumeQuery) -> JsonReply:
    """Wake a session ahead of its next use, which would wake it anyway."""
    await session.wake(allow_loss=query.allow_loss)
    return JsonReply(session.view())


@routes.add("POST", _SESSION + "/fork", "run", {201: models.Session})
async def fork(
    manager: SessionManager,
    principal: Principal,
    session: Session,
    body: ForkRequest,
    headers: RequestHeaders,
) -> JsonReply:
    """Make a new session with this one's variables, processes and files. This one goes on."""
    child = await manager.creator.fork(principal, session, body, headers.idempotency_key)
    return JsonReply(child.view(), 201, f"/v1/sessions/{child.id}")


@routes.add("POST", _SESSION + "/snapshots", "run", {201: models.Snapshot})
async def take_snapshot(
    manager: SessionManager, principal: Principal, session: Session, body: SnapshotRequest
) -> JsonReply:
    """Save a session as it is now, for new sessions to start from. It goes on."""
    snapshot = await manager.snapshots.create(principal, session, body)
    return JsonReply(snapshot.view(), 201, f"/v1/snapshots/{snapshot.id}")


@routes.add("GET", _SESSION + "/snapshots", "read", {200: Page[models.Snapshot]})
async def list_own_snapshots(
    manager: SessionManager, principal: Principal, session: Session, query: AgePaging
) -> JsonReply:
    """List the snapshots that were taken of a session, oldest first."""
    return JsonReply(manager.snapshots.page(principal, query.after, query.limit, session.id))


@routes.add("GET", "/v1/snapshots", "read", {200: Page[models.Snapshot]})
async def list_snapshots(
    manager: SessionManager, principal: Principal, query: AllSnapshotsQuery
) -> JsonReply:
    """List snapshots, oldest first."""
    if query.project_id:
        principal = principal.in_project(manager.access_control.projects.find(principal, query.project_id).id)
    return JsonReply(manager.snapshots.page(principal, query.after, query.limit, None))


@routes.add("GET", _SNAPSHOT, "read", {200: models.Snapshot})
async def get_snapshot(manager: SessionManager, principal: Principal, snapshot: str) -> JsonReply:
    """Get a snapshot by id or name."""
    return JsonReply(manager.snapshots.find(principal, snapshot).view())


@routes.add("DELETE", _SNAPSHOT, "run", {204: None})
async def delete_snapshot(manager: SessionManager, principal: Principal, snapshot: str) -> None:
    """Delete a snapshot. Sessions that started from it are not affected."""
    await manager.snapshots.delete(principal, manager.snapshots.find(principal, snapshot))


@routes.add("GET", "/v1/pool", "read", {200: Page[models.Stock]})
async def get_pool(manager: SessionManager, principal: Principal) -> JsonReply:
    """List the templates in use, and how many sandboxes wait in the pool of each."""
    return JsonReply(Page(items=manager.pool_status(principal)))
