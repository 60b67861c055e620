"""A project's say over its code: rates, guards, the audit record, and the wait for an approver."""

import hashlib
import shlex
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Self

from opentelemetry import trace

from interpreter.common.tasks import first_of
from interpreter.models import CommandRequest
from interpreter.observability import telemetry
from interpreter.policy.egress_rules import Verdict
from interpreter.policy.roles import Principal
from interpreter.sessions import notes
from interpreter.sessions.jobs.executions import Execution
from interpreter.sessions.jobs.job import Job
from interpreter.sessions.jupyter.letters import notice
from interpreter.sessions.jupyter.relay import Relays
from interpreter.sessions.oversight.outlet import Outlet
from interpreter.sessions.oversight.previews import Previews


@dataclass(frozen=True)
class Submission:
    principal: Principal
    language: str | None
    code: str
    """It goes in the audit log."""
    inputs: list[str] = field(default_factory=list)
    """Guards and approvers see these too. They may hold passwords, so the audit log gets their digest."""

    @classmethod
    def of_command(cls, principal: Principal, request: CommandRequest, script: str | None) -> Self:
        """`script` is the source of a file that the command runs."""
        code = shlex.join(request.argv) + (f"\n{script}" if script else "")
        # Quoting would hide a script's own quotes from a pattern.
        scripts = [word for word in request.argv if "'" in word]
        inputs = [*scripts, request.cwd and f"cd {request.cwd}", *assignments(request.env), request.stdin]
        return cls(principal, None, code, list(filter(None, inputs)))

    @property
    def text(self) -> str:
        return "\n".join([self.code, *self.inputs])


def assignments(env: Mapping[str, str]) -> list[str]:
    return [f"{name}={value}" for name, value in env.items()]


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()


class Oversight:
    def __init__(self, outlet: Outlet, previews: Previews, relays: Relays) -> None:
        self._record, self._log, self._outlet = outlet.scope.record, outlet.scope.log, outlet
        self._approvals, self._previews, self._relays = outlet.approvals, previews, relays

    async def screen(self, submission: Submission, kind: str, job_id: str) -> Verdict:
        submission.principal.require("run")
        project = self._outlet.project
        project.spend("executions_per_minute")
        facts = {"execution_id": job_id, "session_id": self._record.id, "project_id": project.id}
        facts |= {"kind": kind, "language": submission.language or ""}
        verdict = await project.guards.screen(submission.text, facts)
        if verdict.action == "approve":
            self._approvals.require_room()
        return verdict

    def admit(self, job: Job[Any], submission: Submission, verdict: Verdict) -> None:
        """Its record is stored with it, and so before it is sent."""
        job.books.actor = submission.principal.actor
        self._log.audit("execution_requested", **self._facts(job, submission, verdict))
        if verdict.action == "deny":
            job.end("rejected", "policy", notes.rejected(verdict.reason))
        elif verdict.action == "approve":
            job.books.screened_text = submission.text
            timeout_s = self._outlet.project.policy.approval_timeout_s
            approval = self._approvals.open(job, verdict.reason, timeout_s).approval
            if isinstance(job, Execution) and job.books.origin:
                waiting = notice(notes.awaiting_approval(approval), job.header)
                self._relays.of(job.model.kernel_id).clients.publish(waiting)

    def _facts(self, job: Job[Any], submission: Submission, verdict: Verdict) -> dict[str, object]:
        facts: dict[str, object] = {
            "execution_id": job.id,
            "kind": job.kind,
            "actor": job.books.actor,
            "verdict": verdict.action,
            "code_sha256": _digest(submission.code),
        }
        optional = {
            "language": submission.language,
            "inputs_sha256": submission.inputs and _digest("\n".join(submission.inputs)),
            "dry_run": isinstance(job, Execution) and job.model.dry_run,
            "trace_id": telemetry.trace_id(job.span),
            # A judge's reason may quote the code.
            **({} if self._record.is_ephemeral else {"code": submission.code, "reason": verdict.reason}),
        }
        return facts | {name: value for name, value in optional.items() if value}

    def line_up(self, job: Job[Any]) -> Job[Any] | None:
        """Cells pass one that is held, unless it is their notebook's. Gives the one to follow, if so."""
        self._outlet.grant_environment()
        ahead = None
        if isinstance(job, Execution) and (origin := job.books.origin) and not job.model.started_at:
            own = self._relays.of(job.model.kernel_id).cells_of(origin.client)
            ahead = next(
                (c for c in reversed(own) if c.stands_aside and c.books.number < job.books.number), None
            )
        job.stands_aside = job.is_held or ahead is not None
        if job.is_held:
            self._approvals.take_over(job)
            self._previews.begin(job)
        return ahead

    async def wait_aside(self, job: Job[Any], ahead: Job[Any] | None) -> None:
        if (approval := job.model.approval) and (pending := self._approvals.find(approval.id)):
            await self._approvals.wait(pending)
        self._previews.stop(job)
        if ahead:
            await first_of(ahead.has_ended, job.has_ended)
        job.stands_aside = False

    def report(self, job: Job[Any]) -> None:
        """To the metrics and the trace, once it has ended."""
        model, project_id = job.model, self._record.project_id
        telemetry.JOBS.labels(project_id, job.kind, model.status).inc()
        if model.started_at:
            telemetry.JOB_TIME.labels(project_id, job.kind).observe(model.usage.wall_ms / 1000)
        facts = {"project_id": project_id, "session_id": model.session_id, "execution_id": job.id}
        job.span.set_attributes({f"cellblock.{k}": v for k, v in {**facts, "status": model.status}.items()})
        if model.status != "ok":
            job.span.set_status(trace.StatusCode.ERROR)
        job.span.end()

    async def suspend(self) -> None:
        await self._previews.stop_all()
