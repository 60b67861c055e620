"""Shares a user's private session with others, and takes that back."""

from interpreter.errors import Conflict, Forbidden
from interpreter.models import SharingRequest
from interpreter.policy.access_control import AccessControl
from interpreter.policy.roles import Principal
from interpreter.sessions.state.context import SessionContext


async def share(
    context: SessionContext, access_control: AccessControl, principal: Principal, request: SharingRequest
) -> None:
    """Set who may use a session besides its owner. Those who no longer may are cut off at once."""
    record, log = context.record, context.log
    principal.require_unbound("share its session")
    if record.owner is None:
        raise Conflict("session_not_private", "The session has no owner, so the whole project can use it.")
    if not principal.is_among(record.owner.id):
        raise Forbidden("permission_denied", "Only its owner, or an admin, can share a session.")
    context.require_usable()
    log.require_writable()
    users = {
        user.id: user for user in (access_control.users.find(u, record.project_id) for u in request.users)
    }
    record.shared_with = [user.person for user in users.values() if user.id != record.owner.id]
    record.is_shared_with_project = request.project
    log.audit("session_shared", actor=principal.actor, users=record.shared_with, with_project=request.project)
    access_control.tokens.watch.end(
        lambda other: record.id in other.borrowed_sessions and not other.is_among(record.readers)
    )
    # A power cut must not share it again.
    await log.commit_durably()
