"""Records a sandbox's outbound requests: in the audit log, the metrics, the trace and the jobs' notes."""

import time
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from opentelemetry import trace

from interpreter.common import limits
from interpreter.egress.request_record import EgressError, RequestRecord, Statement
from interpreter.errors import RequestError
from interpreter.models.policy import AlertType, Mask, Policy
from interpreter.observability import telemetry
from interpreter.policy import masks
from interpreter.policy.addresses import Address
from interpreter.policy.projects import Projects
from interpreter.sessions import notes
from interpreter.sessions.enforcement.approvals import Approvals
from interpreter.sessions.jobs.active import ActiveJobs
from interpreter.sessions.jobs.job import Job
from interpreter.sessions.state.context import SessionContext

# Past the rate limit, a record for each refusal would let a loop fill the host's disk.
_THROTTLED_RECORD_EVERY_S = 10


def _newest_first(jobs: ActiveJobs) -> list[Job[Any]]:
    """List the running jobs. Which process connected is not known, so the newest is taken to have."""
    return sorted(jobs.running(), key=lambda job: job.model.started_at, reverse=True)


def _owner_fields(running: Sequence[Job[Any]]) -> dict[str, object]:
    owner = {"execution_id": running[0].id, "actor": running[0].metadata.actor} if running else {}
    return {**owner, **({"also_running": [job.id for job in running[1:]]} if running[1:] else {})}


def _masked(text: str, kinds: Collection[Mask], *, is_truncated: bool = False) -> str:
    if kinds and is_truncated:
        text = text[: masks.partial_match_start(text)]
    return masks.mask(text, kinds) if kinds else text


class EgressLog:
    """Audits all outbound requests of one sandbox."""

    def __init__(
        self, context: SessionContext, jobs: ActiveJobs, approvals: Approvals, projects: Projects
    ) -> None:
        self._context, self._jobs, self._approvals, self._projects = context, jobs, approvals, projects
        self._throttled_at = -float(_THROTTLED_RECORD_EVERY_S)

    @contextmanager
    def audit(self, request: RequestRecord) -> Iterator["_RequestAuditor"]:
        """Yield the auditor of one request, and afterwards record how the request ended."""
        auditor = _RequestAuditor(self._context, self._jobs, self._approvals, self._projects, request)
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
        projects: Projects,
        request: RequestRecord,
    ) -> None:
        self._context, self._record, self._log = context, context.record, context.log
        self._jobs, self._approvals = jobs, approvals
        self._projects, self._request = projects, request
        self._running = _newest_first(jobs)
        self._job = next(iter(self._running), None)
        self._span: trace.Span = trace.INVALID_SPAN
        self.has_started = False

    @property
    def _policy(self) -> Policy:
        return self._projects.get(self._record.project_id).policy

    def add_note(self, text: str) -> None:
        """Add a note to the jobs that run now. A tunnel may have been opened by an earlier one."""
        for job in self._jobs.running():
            job.note_egress(text)

    def count(self, outcome: str) -> None:
        telemetry.EGRESS.labels(self._record.project_id, outcome).inc()

    def _reason_field(self, reason: str) -> dict[str, str]:
        """Return the audit field for a reason, unless it may quote an ephemeral session's bad request."""
        may_quote = self._request.destination is None or self._request.has_private_reason
        return {"reason": reason} if reason and not (may_quote and self._record.is_ephemeral) else {}

    def _audit(self, kind: str, **fields: object) -> None:
        request, to = self._request, self._request.destination
        url = to and (to.origin if self._record.is_ephemeral else to.url[: limits.MAX_RECORDED_URL_CHARS])
        fields |= request.facts | _owner_fields(self._running)
        self._log.audit(kind, request_id=request.id, method=request.method, url=url, **fields)

    async def wait_for_approval(self, reason: str) -> None:
        approvals = self._approvals
        try:
            approvals.require_room()
        except RequestError:
            raise EgressError("it needs an approval, and too many are pending", 429) from None
        pending = approvals.open(self._job, reason, self._policy.approval_timeout_s, str(self._request))
        try:
            if (approval := await approvals.wait(pending)).status != "approved":
                raise EgressError(notes.not_approved(approval))
        finally:
            approvals.settle(pending, "withdrawn")

    def record_refusal(self, refusal: EgressError) -> None:
        self._audit("egress_refused", status=refusal.status, **self._reason_field(str(refusal)))
        self._alert("egress_refused", **self._reason_field(str(refusal)))

    def _alert(self, kind: AlertType, **fields: object) -> None:
        """Raise an alert about the request. It names the host, and not the path, which may hold data."""
        origin = self._request.destination and self._request.destination.origin
        owner = {"execution_id": self._job.id, "actor": self._job.metadata.actor} if self._job else {}
        self._context.alert(kind, str(origin), origin=origin, request_id=self._request.id, **owner, **fields)

    def note_misuse(self, secrets: Sequence[str]) -> None:
        self._request.facts["misused_secrets"] = secrets
        self._alert("placeholder_misused", secrets=secrets)

    async def record_start(self, addresses: Sequence[Address]) -> None:
        """Store the request's audit record. The request must not leave unless this succeeds."""
        request = self._request
        private = {} if self._record.is_ephemeral else request.private_facts
        self._audit("egress_request", addresses=list(map(str, addresses)), secrets=request.secrets, **private)
        self.has_started = True
        parent = trace.set_span_in_context(self._job.span if self._job else trace.INVALID_SPAN)
        self._span = telemetry.tracer.start_span("egress", parent, trace.SpanKind.CLIENT)
        await self._commit()

    async def record_statements(self, statements: Sequence[Statement]) -> None:
        """Store a record for each statement. It belongs to the job that runs now, whichever connected."""
        request, kinds = self._request, self._policy.mask
        common = {"request_id": request.id, "rule": request.facts["rule"]}
        common |= _owner_fields(_newest_first(self._jobs))
        for statement in statements:
            fields: dict[str, object] = {"statement_sha256": statement.sha256}
            if not self._record.is_ephemeral:
                text, is_truncated = statement.text, statement.is_truncated
                fields["statement"] = text and _masked(text, kinds, is_truncated=is_truncated)
                fields |= {"name": _masked(statement.name, kinds), "truncated": is_truncated}
            present = {name: value for name, value in fields.items() if value}
            self._log.audit("sql_statement", kind=statement.kind, count=statement.times, **common, **present)
        telemetry.STATEMENTS.labels(self._record.project_id).inc(sum(each.times for each in statements))
        await self._commit()

    async def _commit(self) -> None:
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
        self._context.count_usage(self._record, egress_bytes=sum(sizes.values()))
        for direction, size in (("sent", request.bytes_sent), ("received", request.bytes_received)):
            telemetry.EGRESS_BYTES.labels(self._record.project_id, direction).inc(size)
        assert request.destination is not None
        self._span.set_attribute("server.address", str(request.destination.host))
        if "rule" not in request.facts:
            self._span.set_attribute("http.request.method", request.method)
        if request.status:
            self._span.set_attribute("http.response.status_code", request.status)
        if problem:
            self._span.set_status(trace.StatusCode.ERROR)
        self._span.end()
