"""Approvals: of code that has not started, and of outbound requests."""

import asyncio
import uuid
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any, Literal

from interpreter.common import limits
from interpreter.common.clock import now
from interpreter.common.tasks import first_of
from interpreter.errors import Conflict, Forbidden, TooMany
from interpreter.models import Approval, ApprovalStatus, DecisionRequest, Preview
from interpreter.observability import telemetry
from interpreter.policy.roles import Principal
from interpreter.sessions import notes
from interpreter.sessions.jobs.job import Job
from interpreter.sessions.state.context import SessionContext

Decision = Literal["approved", "rejected"]


@dataclass
class PendingApproval:
    """An open approval, and the job that waits for it."""

    approval: Approval
    job: Job[Any] | None
    is_settled: asyncio.Event = field(default_factory=asyncio.Event)

    def for_approvers(self) -> Approval:
        """Return the approval with what only approvers may see: the sender, the code and its dry run."""
        if self.job is None:
            return self.approval
        metadata = self.job.metadata
        hidden = {"requested_by": metadata.actor, "code": metadata.screened_text, "preview": self.preview}
        return self.approval.model_copy(update=hidden)

    @property
    def preview(self) -> Preview | None:
        """The job's dry run, marked as stale if the session has changed since."""
        if self.job is None or (preview := self.job.metadata.preview) is None:
            return None
        has_changed = self.job.metadata.copied_revision != self.job.context.record.revision
        return preview.model_copy(update={"is_stale": preview.status is not None and has_changed})

    def require_current(self, preview_id: str) -> None:
        """Refuse a decision that rests on a preview which is stale, or has been replaced."""
        if (preview := self.preview) is None or preview.id != preview_id or preview.is_stale:
            message = "The session has changed since that preview was made. Make another, and decide again."
            raise Conflict("preview_stale", message)


class Approvals:
    """A session's open approvals."""

    def __init__(self, context: SessionContext) -> None:
        self._record, self._log, self._alert = context.record, context.log, context.alert
        self._open: dict[str, PendingApproval] = {}

    def pending(self) -> list[PendingApproval]:
        return [pending for pending in self._open.values() if pending.approval.status == "pending"]

    def find(self, approval_id: str) -> PendingApproval | None:
        return self._open.get(approval_id)

    def require_room(self) -> None:
        if len(self._open) >= limits.MAX_PENDING_APPROVALS:
            message = (
                f"The session has {limits.MAX_PENDING_APPROVALS} approvals pending. Wait for an approver."
            )
            raise TooMany("too_many_approvals", message, retry_after_s=10)

    def _record_change(self, kind: str, pending: PendingApproval, **recorded: object) -> None:
        """Write an event and an audit record. An ephemeral session's record quotes no text."""
        approval, job = pending.approval, pending.job
        if job and not job.has_ended.is_set():
            job.emit(kind, {"approval": approval})
            job.save()
        elif self._record.state != "closed":
            self._log.append(kind, approval=approval)
        texts = {"reason": approval.reason, "request": approval.request, "comment": approval.comment}
        texts = {
            k: v[: limits.MAX_RECORDED_URL_CHARS]
            for k, v in texts.items()
            if v and not self._record.is_ephemeral
        }
        facts = {"approval_id": approval.id, "execution_id": approval.execution_id, "status": approval.status}
        self._log.audit(kind, **facts, **texts, **recorded)

    def open(
        self, job: Job[Any] | None, reason: str, timeout_s: float, request: str | None = None
    ) -> PendingApproval:
        """Ask for an approval: of the outbound `request` if there is one, and else of the job itself."""
        approval = Approval(
            id=str(uuid.uuid4()),
            project_id=self._record.project_id,
            session_id=self._record.id,
            execution_id=job.id if job else None,
            kind=job.kind if job and request is None else "request",
            reason=reason,
            request=request,
            created_at=now(),
            expires_at=now() + timedelta(seconds=timeout_s),
        )
        if job and request is None:
            job.model.approval = approval
        elif job:
            job.held_requests.append(approval)
        pending = self._open[approval.id] = PendingApproval(approval, job)
        self._record.pending_approvals.add(approval.id)
        self._record_change("approval_requested", pending)
        facts = approval.model_dump(include={"execution_id", "kind", "expires_at"})
        self._alert(
            "approval_waiting",
            approval.id,
            approval_id=approval.id,
            actor=job and job.metadata.actor,
            **facts,
        )
        return pending

    def reopen(self, job: Job[Any]) -> None:
        """Put back the approval of a job that an earlier server held."""
        assert job.model.approval is not None
        self._open[job.model.approval.id] = PendingApproval(job.model.approval, job)
        self._record.pending_approvals.add(job.model.approval.id)

    async def wait(self, pending: PendingApproval) -> Approval:
        """Wait until an approval is decided, expires, or is withdrawn with its job."""
        approval, job = pending.approval, pending.job
        ends = [job.has_ended] if job and approval.kind != "request" else []
        await first_of(pending.is_settled, *ends, within_s=(approval.expires_at - now()).total_seconds())
        self.settle(pending, "expired" if approval.status == "pending" else approval.status)
        return approval

    def settle(
        self, pending: PendingApproval, status: ApprovalStatus, principal: Principal | None = None
    ) -> None:
        """Close an approval, and end its job if that was refused. Only the first call counts."""
        approval, job = pending.approval, pending.job
        if self._open.pop(approval.id, None) is None:
            return
        approval.status = status
        self._record.pending_approvals.discard(approval.id)
        pending.is_settled.set()
        telemetry.APPROVALS.labels(approval.project_id, status).inc()
        self._record_change("approval_settled", pending, actor=principal.actor if principal else None)
        if job and approval.kind == "request":
            job.held_requests.remove(approval)
            job.has_dropped_a_request |= principal is None
        elif job and not job.has_ended.is_set():
            job.metadata.screened_text = job.metadata.preview = None
            if status != "approved":
                job.end("rejected", "policy", notes.rejected(notes.not_approved(approval)))

    def of_job(self, job: Job[Any], approval_id: str | None) -> PendingApproval:
        """Find the approval that a job waits for.

        The id is needed if the job has asked more than once: running code could drop the request that an
        approver has read, and make another.
        """
        own = [p for p in self.pending() if p.job is job and approval_id in (None, p.approval.id)]
        if not own:
            message = f"The {job.kind} waits for no such approval: its status is {job.view().status}."
            raise Conflict("not_awaiting_approval", message)
        if approval_id is None and (len(own) > 1 or job.has_dropped_a_request):
            message = f"The {job.kind} has asked for several approvals. Say which, with approval_id."
            raise Conflict("approval_ambiguous", message)
        return own[0]

    def decide(
        self, principal: Principal, pending: PendingApproval, decision: Decision, request: DecisionRequest
    ) -> None:
        """Approve or reject, as a principal who may."""
        principal.require("approve")
        if pending.approval.expires_at <= now():
            raise Conflict("not_awaiting_approval", "The approval has expired.")
        if decision == "approved":
            self._require_another_person(principal, pending)
            if request.preview_id:
                pending.require_current(request.preview_id)
            # Now, and not only when it starts: the next decision may come first.
            self._record.advance_revision()
        pending.approval.comment = request.comment
        self.settle(pending, decision, principal)

    def _require_another_person(self, principal: Principal, pending: PendingApproval) -> None:
        """Refuse the code's sender. For a request, which any code may have made, refuse the owner too."""
        senders = [pending.job.metadata.actor or {}] if pending.job else []
        if pending.approval.kind == "request":
            senders.append({"user_id": self._record.owner_id})
        if any(map(principal.is_behind, senders)):
            raise Forbidden("own_approval", "No one can approve their own code. Ask another approver.")
