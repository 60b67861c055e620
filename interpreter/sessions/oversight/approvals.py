"""What waits for an approver: code that has not started, and outbound requests."""

import asyncio
import uuid
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any, Literal

from interpreter.common import limits
from interpreter.common.tasks import first_of
from interpreter.errors import Conflict, TooMany
from interpreter.models import Approval, ApprovalStatus
from interpreter.observability import telemetry
from interpreter.policy.roles import Principal
from interpreter.sessions import notes
from interpreter.sessions.jobs.job import Job, Scope
from interpreter.sessions.record import now

Decision = Literal["approved", "rejected"]


@dataclass
class Pending:
    approval: Approval
    job: Job[Any] | None
    is_settled: asyncio.Event = field(default_factory=asyncio.Event)

    def for_approvers(self) -> Approval:
        if self.job is None:
            return self.approval
        books = self.job.books
        hidden = {"requested_by": books.actor, "code": books.screened_text, "preview": books.preview}
        return self.approval.model_copy(update=hidden)


class Approvals:
    def __init__(self, scope: Scope) -> None:
        self._record, self._log = scope.record, scope.log
        self._open: dict[str, Pending] = {}

    def pending(self) -> list[Pending]:
        return [pending for pending in self._open.values() if pending.approval.status == "pending"]

    def find(self, approval_id: str) -> Pending | None:
        return self._open.get(approval_id)

    def require_room(self) -> None:
        if len(self._open) >= limits.MAX_PENDING_APPROVALS:
            message = (
                f"The session has {limits.MAX_PENDING_APPROVALS} approvals pending. Wait for an approver."
            )
            raise TooMany("too_many_approvals", message, retry_after_s=10)

    def _tell(self, kind: str, pending: Pending, **recorded: object) -> None:
        approval, job = pending.approval, pending.job
        if job and not job.has_ended.is_set():
            job.emit(kind, {"approval": approval})
            job.save()
        elif self._record.state != "closed":
            self._log.append(kind, approval=approval)
        words = {"reason": approval.reason, "request": approval.request, "comment": approval.comment}
        words = {
            k: v[: limits.MAX_RECORDED_URL_CHARS]
            for k, v in words.items()
            if v and not self._record.is_ephemeral
        }
        facts = {"approval_id": approval.id, "execution_id": approval.execution_id, "status": approval.status}
        self._log.audit(kind, **facts, **words, **recorded)

    def open(
        self, job: Job[Any] | None, reason: str, timeout_s: float, request: str | None = None
    ) -> Pending:
        """For `request` if there is one, and else for the job itself."""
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
        pending = self._open[approval.id] = Pending(approval, job)
        self._tell("approval_requested", pending)
        return pending

    def take_over(self, job: Job[Any]) -> None:
        """One that an earlier server held."""
        assert job.model.approval is not None
        self._open.setdefault(job.model.approval.id, Pending(job.model.approval, job))

    async def wait(self, pending: Pending) -> Approval:
        approval, job = pending.approval, pending.job
        ends = [job.has_ended] if job and approval.kind != "request" else []
        await first_of(pending.is_settled, *ends, within_s=(approval.expires_at - now()).total_seconds())
        self.settle(pending, "expired" if approval.status == "pending" else approval.status)
        return approval

    def settle(self, pending: Pending, status: ApprovalStatus, principal: Principal | None = None) -> None:
        """Only the first time counts."""
        approval, job = pending.approval, pending.job
        if self._open.pop(approval.id, None) is None:
            return
        approval.status = status
        pending.is_settled.set()
        telemetry.APPROVALS.labels(approval.project_id, status).inc()
        self._tell("approval_settled", pending, actor=principal.actor if principal else None)
        if job and approval.kind == "request":
            job.held_requests.remove(approval)
            job.has_dropped_a_request |= principal is None
        elif job and not job.has_ended.is_set():
            job.books.screened_text = job.books.preview = None
            if status != "approved":
                job.end("rejected", "policy", notes.rejected(notes.not_approved(approval)))

    def of_job(self, job: Job[Any], approval_id: str | None) -> Pending:
        """Running code could drop the request that an approver has read, and make another."""
        own = [p for p in self.pending() if p.job is job and approval_id in (None, p.approval.id)]
        if not own:
            message = f"The {job.kind} waits for no such approval: its status is {job.view().status}."
            raise Conflict("not_awaiting_approval", message)
        if approval_id is None and (len(own) > 1 or job.has_dropped_a_request):
            message = f"The {job.kind} has asked for several approvals. Say which, with approval_id."
            raise Conflict("approval_ambiguous", message)
        return own[0]

    def decide(self, principal: Principal, pending: Pending, decision: Decision, comment: str | None) -> None:
        principal.require("approve")
        if pending.approval.expires_at <= now():
            raise Conflict("not_awaiting_approval", "The approval has expired.")
        pending.approval.comment = comment
        self.settle(pending, decision, principal)
