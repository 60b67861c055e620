"""A session's side of the egress proxy: takes its sandbox's connections, and records what they carry."""

import asyncio
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from opentelemetry import trace

from interpreter.common import limits
from interpreter.egress.proxy import Connection
from interpreter.egress.request_record import Refusal, RequestRecord
from interpreter.errors import RequestError
from interpreter.observability import telemetry
from interpreter.policy.addresses import Address
from interpreter.policy.projects import Project
from interpreter.sandbox.supervisor import LinkLost, Refused, Supervisor
from interpreter.sandbox.tunnel import Tunnel
from interpreter.sessions import notes
from interpreter.sessions.facilities import Facilities
from interpreter.sessions.jobs.job import Job, Scope
from interpreter.sessions.oversight.approvals import Approvals

# Past the rate limit, a record for each refusal would let a loop fill the host's disk.
_THROTTLED_RECORD_EVERY_S = 10


class Outlet:
    def __init__(
        self,
        scope: Scope,
        facilities: Facilities,
        jobs: Mapping[str, Job[Any]],
        approvals: Approvals,
        trial: Job[Any] | None = None,
    ) -> None:
        """With `trial`, it serves that job's throwaway copy, and refuses everything."""
        self.scope, self.approvals = scope, approvals
        self._facilities, self._jobs, self._trial = facilities, jobs, trial
        self._granted_on: object = None
        self._throttled_at = -float(_THROTTLED_RECORD_EVERY_S)

    def for_trial(self, job: Job[Any]) -> "Outlet":
        return Outlet(job.scope, self._facilities, self._jobs, self.approvals, job)

    @property
    def project(self) -> Project:
        return self._facilities.authority.projects.get(self.scope.record.project_id)

    @property
    def placeholder_seeds(self) -> Sequence[str]:
        return self.scope.record.placeholder_seeds

    @property
    def why_blocked(self) -> str | None:
        if self._trial:
            return "a dry run has no network"
        return None if self.scope.record.has_egress else "this session was made with egress set to false"

    def grant_environment(self) -> None:
        """For the next job. A session's own `env` wins, but not over a secret."""
        record, gateway = self.scope.record, self._facilities.gateway
        basis = (self.project, gateway.secrets.of(record.project_id))
        if basis == self._granted_on:
            return
        self._granted_on = basis
        offered = {name: value for name, value in gateway.environment(self).items() if name not in record.env}
        record.granted_env = offered | gateway.placeholders(self)

    async def serve(self, supervisor: Supervisor) -> None:
        """Until it is cancelled, or the link is lost. Further connections wait inside the sandbox."""
        room = asyncio.Semaphore(limits.MAX_EGRESS_CONNECTIONS)
        open_ones: set[asyncio.Task[None]] = set()
        try:
            with suppress(LinkLost, Refused):
                while await room.acquire():
                    serving = self._facilities.background.spawn(self._serve_one(await supervisor.accept()))
                    open_ones.add(serving)
                    serving.add_done_callback(open_ones.discard)
                    serving.add_done_callback(lambda _: room.release())
        finally:
            for serving in open_ones:
                serving.cancel()

    async def _serve_one(self, tunnel: Tunnel) -> None:
        async with tunnel:
            await Connection(self._facilities.gateway, self).serve(tunnel)

    def running(self) -> list[Job[Any]]:
        """The latest first. Which process connected is not known, so that one is taken to have."""
        if self._trial:
            return [self._trial]
        jobs = (job for job in self._jobs.values() if job.supervisor and not job.has_stopped.is_set())
        real = (job for job in jobs if not getattr(job.model, "dry_run", False))
        return sorted(real, key=lambda job: job.model.started_at, reverse=True)

    def _is_worth_a_record(self, refusal: Refusal) -> bool:
        if refusal.status != 429:
            return True
        if is_due := time.monotonic() - self._throttled_at >= _THROTTLED_RECORD_EVERY_S:
            self._throttled_at = time.monotonic()
        return is_due

    @contextmanager
    def audit(self, trip: RequestRecord) -> Iterator["_Witness"]:
        auditor, problem = _Witness(self, trip, self.running()), "it was cut off"
        try:
            yield auditor
            problem = ""
        except Refusal as refusal:
            problem = str(refusal)
            auditor.add_note(trip.describe_refusal(refusal))
            if not auditor.has_left:
                auditor.count("refused")
                if self._is_worth_a_record(refusal):
                    auditor.record("egress_refused", status=refusal.status, **auditor.explained(problem))
            raise
        finally:
            if auditor.has_left:
                auditor.note_return(problem)


class _Witness:
    def __init__(self, outlet: Outlet, trip: RequestRecord, jobs: list[Job[Any]]) -> None:
        self._outlet, self._trip, self._jobs = outlet, trip, jobs
        self._record, self._log = outlet.scope.record, outlet.scope.log
        self._job = jobs[0] if jobs else None
        self._span: trace.Span = trace.INVALID_SPAN
        self.has_left = False

    def add_note(self, text: str) -> None:
        """To those that run now: a tunnel may have been opened by an earlier one."""
        for job in self._outlet.running():
            job.note_egress(text)

    def count(self, outcome: str) -> None:
        telemetry.EGRESS.labels(self._record.project_id, outcome).inc()

    def explained(self, reason: str) -> dict[str, str]:
        """A reason may quote a request that made no sense."""
        is_private = self._record.is_ephemeral and self._trip.destination is None
        return {"reason": reason} if reason and not is_private else {}

    def record(self, kind: str, **fields: object) -> None:
        trip, to, job = self._trip, self._trip.destination, self._job
        url = to and (to.origin if self._record.is_ephemeral else to.url[: limits.MAX_RECORDED_URL_CHARS])
        owner = {"execution_id": job.id, "actor": job.books.actor} if job else {}
        others = {"also_running": [other.id for other in self._jobs[1:]]} if self._jobs[1:] else {}
        self._log.audit(kind, request_id=trip.id, method=trip.method, url=url, **owner, **others, **fields)

    async def wait_for_approval(self, reason: str) -> None:
        approvals, timeout_s = self._outlet.approvals, self._outlet.project.policy.approval_timeout_s
        try:
            approvals.require_room()
        except RequestError:
            raise Refusal("it needs an approval, and too many are pending", 429) from None
        pending = approvals.open(self._job, reason, timeout_s, str(self._trip))
        try:
            if (approval := await approvals.wait(pending)).status != "approved":
                raise Refusal(notes.not_approved(approval))
        finally:
            approvals.settle(pending, "withdrawn")

    async def record_start(self, addresses: Sequence[Address]) -> None:
        self.record("egress_request", addresses=list(map(str, addresses)), secrets=self._trip.secrets)
        self.has_left = True
        parent = trace.set_span_in_context(self._job.span if self._job else trace.INVALID_SPAN)
        self._span = telemetry.tracer.start_span("egress", parent, trace.SpanKind.CLIENT)
        try:
            await self._log.commit()
        except RequestError:
            raise Refusal("the server cannot write its audit log", 503) from None

    def note_return(self, problem: str) -> None:
        trip = self._trip
        sizes = {"bytes_sent": trip.bytes_sent, "bytes_received": trip.bytes_received}
        self.record("egress_response", status=trip.status, **sizes, **self.explained(problem))
        self.count("failed" if problem else "allowed")
        for direction, size in (("sent", trip.bytes_sent), ("received", trip.bytes_received)):
            telemetry.EGRESS_BYTES.labels(self._record.project_id, direction).inc(size)
        assert trip.destination is not None
        self._span.set_attributes(
            {"http.request.method": trip.method, "server.address": str(trip.destination.host)}
        )
        if trip.status:
            self._span.set_attribute("http.response.status_code", trip.status)
        if problem:
            self._span.set_status(trace.StatusCode.ERROR)
        self._span.end()
