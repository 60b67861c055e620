"""Records a sandbox's outbound requests: in the audit log, the metrics, the trace and the jobs' notes."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from opentelemetry import trace

from interpreter.common import limits
from interpreter.egress.request_record import EgressError, RequestRecord
from interpreter.errors import RequestError
from interpreter.observability import telemetry
from interpreter.policy.addresses import Address
from interpreter.sessions import notes
from interpreter.sessions.enforcement.approvals import Approvals
from interpreter.sessions.jobs.active import ActiveJobs
from interpreter.sessions.state.context import SessionContext

# Past the rate limit, a record for each refusal would let a loop fill the host's disk.
_THROTTLED_RECORD_EVERY_S = 10


class EgressLog:
    """Audits all outbound requests of one sandbox."""

    def __init__(self, context: SessionContext, jobs: ActiveJobs, approvals: Approvals) -> None:
        self._context, self._jobs, self._approvals = context, jobs, approvals
        self._throttled_at = -float(_THROTTLED_RECORD_EVERY_S)

    @contextmanager
    def audit(self, request: RequestRecord, approval_timeout_s: float) -> Iterator["_RequestAuditor"]:
        """Yield the auditor of one request, and afterwards record how the request ended."""
        auditor = _RequestAuditor(self._context, self._jobs, self._approvals, request, approval_timeout_s)
        problem = "it was cut off"
        try:
            yield auditor
            problem = ""
        except EgressError as refusal:
            problem = str(refusal)
            auditor.add_note(request.describe_refusal(refusal))
            if not auditor.has_started:
                auditor.count("refused")
                if self._is_worth_a_record(refusal):
                    auditor.record_refusal(refusal)
            raise
        finally:
            if auditor.has_started:
                auditor.record_end(problem)

    def _is_worth_a_record(self, refusal: EgressError) -> bool:
        if refusal.status != 429:
            return True
        if is_due := time.monotonic() - self._throttled_at >= _THROTTLED_RECORD_EVERY_S:
            self._throttled_at = time.monotonic()
        return is_due


class _RequestAuditor:
    """The proxy's `EgressAuditor` for one request."""

    def __init__(
        self,
        context: SessionContext,
        jobs: ActiveJobs,
        approvals: Approvals,
        request: RequestRecord,
        approval_timeout_s: float,
    ) -> None:
        self._record, self._log = context.record, context.log
        self._jobs, self._approvals = jobs, approvals
        self._request, self._approval_timeout_s = request, approval_timeout_s
        # Which process connected is not known, so the job that started last is taken to have.
        running = sorted(jobs.running(), key=lambda job: job.model.started_at, reverse=True)
        self._job, self._other_jobs = next(iter(running), None), running[1:]
        self._span: trace.Span = trace.INVALID_SPAN
        self.has_started = False

    def add_note(self, text: str) -> None:
        """Add a note to the jobs that run now. A tunnel may have been opened by an earlier one."""
        for job in self._jobs.running():
            job.note_egress(text)

    def count(self, outcome: str) -> None:
        telemetry.EGRESS.labels(self._record.project_id, outcome).inc()

    def _reason_field(self, reason: str) -> dict[str, str]:
        """Return the audit field for a reason, unless it may quote an ephemeral session's bad request."""
        is_private = self._record.is_ephemeral and self._request.destination is None
        return {"reason": reason} if reason and not is_private else {}

    def _audit(self, kind: str, **fields: object) -> None:
        request, to, job = self._request, self._request.destination, self._job
        url = to and (to.origin if self._record.is_ephemeral else to.url[: limits.MAX_RECORDED_URL_CHARS])
        owner = {"execution_id": job.id, "actor": job.metadata.actor} if job else {}
        others = {"also_running": [other.id for other in self._other_jobs]} if self._other_jobs else {}
        self._log.audit(
            kind, request_id=request.id, method=request.method, url=url, **owner, **others, **fields
        )

    async def wait_for_approval(self, reason: str) -> None:
        approvals = self._approvals
        try:
            approvals.require_room()
        except RequestError:
            raise EgressError("it needs an approval, and too many are pending", 429) from None
        pending = approvals.open(self._job, reason, self._approval_timeout_s, str(self._request))
        try:
            if (approval := await approvals.wait(pending)).status != "approved":
                raise EgressError(notes.not_approved(approval))
        finally:
            approvals.settle(pending, "withdrawn")

    def record_refusal(self, refusal: EgressError) -> None:
        self._audit("egress_refused", status=refusal.status, **self._reason_field(str(refusal)))

    async def record_start(self, addresses: Sequence[Address]) -> None:
        """Store the request's audit record. The request must not leave unless this succeeds."""
        self._audit("egress_request", addresses=list(map(str, addresses)), secrets=self._request.secrets)
        self.has_started = True
        parent = trace.set_span_in_context(self._job.span if self._job else trace.INVALID_SPAN)
        self._span = telemetry.tracer.start_span("egress", parent, trace.SpanKind.CLIENT)
        try:
            await self._log.commit()
        except RequestError:
            raise EgressError("the server cannot write its audit log", 503) from None

    def record_end(self, problem: str) -> None:
        """Record the response to a request that left. `problem` is empty if it went well."""
        request = self._request
        sizes = {"bytes_sent": request.bytes_sent, "bytes_received": request.bytes_received}
        self._audit("egress_response", status=request.status, **sizes, **self._reason_field(problem))
        self.count("failed" if problem else "allowed")
        for direction, size in (("sent", request.bytes_sent), ("received", request.bytes_received)):
            telemetry.EGRESS_BYTES.labels(self._record.project_id, direction).inc(size)
        assert request.destination is not None
        self._span.set_attributes(
            {"http.request.method": request.method, "server.address": str(request.destination.host)}
        )
        if request.status:
            self._span.set_attribute("http.response.status_code", request.status)
        if problem:
            self._span.set_status(trace.StatusCode.ERROR)
        self._span.end()
