"""Routes that list, approve and reject pending approvals."""

from operator import attrgetter
from typing import Any

from interpreter import models
from interpreter.api.other_nodes import OtherNodes
from interpreter.api.routing import AgePaging, JsonReply, Routes
from interpreter.common.limits import PAGE_BYTES
from interpreter.errors import Invalid, NotFound
from interpreter.models import UNFINISHED, Approval, DecisionRequest, JobDecisionRequest, Page, paging
from interpreter.policy.roles import Principal
from interpreter.sessions.enforcement.approvals import Decision, PendingApproval
from interpreter.sessions.jobs.commands import Command
from interpreter.sessions.jobs.executions import Execution
from interpreter.sessions.jobs.job import Job
from interpreter.sessions.manager import SessionManager
from interpreter.sessions.session import Session

routes = Routes()
_LISTING_S = 5
_APPROVAL = "/v1/approvals/{approval_id}"
_EXECUTION = "/v1/sessions/{session}/executions/{execution_id}"
_COMMAND = "/v1/sessions/{session}/commands/{command_id}"


async def view_for_principal(
    principal: Principal, session: Session, job: Job[Any], view: models.Job
) -> models.Job:
    """Return a job's view, adding the dry run of its pending approval if the caller may approve."""
    pending = view.approval and session.approvals.find(view.approval.id)
    if not (pending and principal.may("approve")):
        return view
    await session.previews.wait_for(job)
    if pending.approval.status != "pending":
        latest: models.Job = await job.stored_view()
        return latest
    return view.model_copy(update={"approval": pending.for_approvers()})


async def _find(
    manager: SessionManager, principal: Principal, approval_id: str
) -> tuple[Session, PendingApproval]:
    session = await manager.directory.with_approval(principal, approval_id.lower())
    if (
        session
        and (pending := session.approvals.find(approval_id.lower()))
        and pending.approval.status == "pending"
    ):
        return session, pending
    raise NotFound("approval_not_found", "No such approval is pending. List them with GET /v1/approvals.")


@routes.add("GET", "/v1/approvals", "approve", {200: Page[Approval]})
async def list_approvals(
    manager: SessionManager, principal: Principal, query: AgePaging, others: OtherNodes
) -> JsonReply:
    """List the pending approvals, oldest first. A `preview` is null until its dry run has ended."""
    pages = [
        Page[Approval].model_validate_json(reply)
        for reply in await others.repeat(_LISTING_S, only_with_approvals=True)
    ]
    created_at = attrgetter("approval.created_at")
    found = sorted(
        (p for s in manager.directory.loaded_in_reach(principal) for p in s.approvals.pending()),
        key=created_at,
    )
    pages.append(paging.paginate(found, created_at, PendingApproval.for_approvers, query.after, query.limit))
    return JsonReply(_merged(pages, query.limit))


def _merged(pages: list[Page[Approval]], limit: int) -> Page[Approval]:
    """Join the nodes' pages into one, which ends where the first of them does, and is not too large."""
    end = min((page.next for page in pages if page.next), key=float, default=None)
    by_id = {
        item.id: item
        for page in pages
        for item in page.items
        if end is None or item.created_at.timestamp() <= float(end)
    }
    items, size = sorted(by_id.values(), key=attrgetter("created_at")), 0
    for count, approval in enumerate(items[:-1], 1):
        if (size := size + len(approval.model_dump_json())) >= PAGE_BYTES or count == limit:
            return Page(items=items[:count], next=paging.cursor_at(approval.created_at))
    return Page(items=items, next=end)


@routes.add("GET", _APPROVAL, "approve", {200: Approval})
async def get_approval(manager: SessionManager, principal: Principal, approval_id: str) -> JsonReply:
    """Get a pending approval, waiting for its dry run."""
    session, pending = await _find(manager, principal, approval_id)
    if pending.job:
        await session.previews.wait_for(pending.job)
    return JsonReply(pending.for_approvers())


@routes.add("POST", _APPROVAL + "/preview", "approve", {200: Approval})
async def renew_preview(manager: SessionManager, principal: Principal, approval_id: str) -> JsonReply:
    """Make the dry run again, on the session as it is now, and wait for it."""
    session, pending = await _find(manager, principal, approval_id)
    if pending.job is None or pending.approval.kind == "request":
        raise Invalid("not_supported", "An outbound request has no dry run.")
    session.previews.start_again(pending.job)
    await session.previews.wait_for(pending.job)
    return JsonReply(pending.for_approvers())


async def _decide(
    manager: SessionManager, principal: Principal, approval_id: str, decision: Decision, body: DecisionRequest
) -> JsonReply:
    session, pending = await _find(manager, principal, approval_id)
    session.approvals.decide(principal, pending, decision, body)
    await session.log.commit()
    return JsonReply(pending.approval)


@routes.add("POST", _APPROVAL + "/approve", "approve", {200: Approval})
async def approve(
    manager: SessionManager, principal: Principal, approval_id: str, body: DecisionRequest
) -> JsonReply:
    """Let held code run, or a held request leave."""
    return await _decide(manager, principal, approval_id, "approved", body)


@routes.add("POST", _APPROVAL + "/reject", "approve", {200: Approval})
async def reject(
    manager: SessionManager, principal: Principal, approval_id: str, body: DecisionRequest
) -> JsonReply:
    """Reject held code, or have a held request refused."""
    return await _decide(manager, principal, approval_id, "rejected", body)


async def _decide_for_job(
    kind: type[Job[Any]],
    job_id: str,
    session: Session,
    principal: Principal,
    decision: Decision,
    body: JobDecisionRequest,
) -> JsonReply:
    job = await session.history.find(kind, job_id)
    session.approvals.decide(principal, session.approvals.of_job(job, body.approval_id), decision, body)
    view = await (job.wait_for_result(or_held=True) if body.wait else job.stored_view())
    return JsonReply(view, 202 if view.status in UNFINISHED else 200)


@routes.add("POST", _EXECUTION + "/approve", "approve", {200: models.Execution, 202: models.Execution})
async def approve_execution(
    session: Session, principal: Principal, execution_id: str, body: JobDecisionRequest
) -> JsonReply:
    """Approve what an execution waits for."""
    return await _decide_for_job(Execution, execution_id, session, principal, "approved", body)


@routes.add("POST", _EXECUTION + "/reject", "approve", {200: models.Execution, 202: models.Execution})
async def reject_execution(
    session: Session, principal: Principal, execution_id: str, body: JobDecisionRequest
) -> JsonReply:
    """Reject what an execution waits for."""
    return await _decide_for_job(Execution, execution_id, session, principal, "rejected", body)


@routes.add("POST", _COMMAND + "/approve", "approve", {200: models.Command, 202: models.Command})
async def approve_command(
    session: Session, principal: Principal, command_id: str, body: JobDecisionRequest
) -> JsonReply:
    """Approve what a command waits for."""
    return await _decide_for_job(Command, command_id, session, principal, "approved", body)


@routes.add("POST", _COMMAND + "/reject", "approve", {200: models.Command, 202: models.Command})
async def reject_command(
    session: Session, principal: Principal, command_id: str, body: JobDecisionRequest
) -> JsonReply:
    """Reject what a command waits for."""
    return await _decide_for_job(Command, command_id, session, principal, "rejected", body)
