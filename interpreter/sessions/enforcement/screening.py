"""Screens code before it runs: the project's rate limit and guards, and the audit record of the verdict."""

import hashlib
import shlex
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Self

from interpreter.models import CommandRequest
from interpreter.observability import telemetry
from interpreter.policy.egress_rules import Verdict
from interpreter.policy.projects import Projects
from interpreter.policy.roles import Principal
from interpreter.sessions import notes
from interpreter.sessions.enforcement.approvals import Approvals
from interpreter.sessions.jobs.executions import Execution
from interpreter.sessions.jobs.job import Job
from interpreter.sessions.state.context import SessionContext


@dataclass(frozen=True)
class Submission:
    """Who asks to run what, as guards, approvers and the audit log see it."""

    principal: Principal
    language: str | None
    code: str
    """The text that goes in the audit log."""
    inputs: list[str] = field(default_factory=list)
    """Environment, stdin and the like. They may hold passwords, so the audit log gets only their digest."""

    @classmethod
    def of_command(cls, principal: Principal, request: CommandRequest, script: str | None) -> Self:
        """Describe a command. `script` is the source of a file that it runs."""
        code = shlex.join(request.argv) + (f"\n{script}" if script else "")
        # Quoting would hide a script's own quotes from a pattern.
        scripts = [word for word in request.argv if "'" in word]
        inputs = [*scripts, request.cwd and f"cd {request.cwd}", *assignments(request.env), request.stdin]
        return cls(principal, None, code, list(filter(None, inputs)))

    @property
    def text(self) -> str:
        """All that guards and approvers see."""
        return "\n".join([self.code, *self.inputs])


def assignments(env: Mapping[str, str]) -> list[str]:
    """Write environment variables as `NAME=value` lines."""
    return [f"{name}={value}" for name, value in env.items()]


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()


class Screener:
    """Gets the project's verdict on a session's cells and commands, and carries it out."""

    def __init__(self, context: SessionContext, projects: Projects, approvals: Approvals) -> None:
        self._record, self._log, self._alert = context.record, context.log, context.alert
        self._projects, self._approvals = projects, approvals

    async def screen(self, submission: Submission, kind: str, job_id: str) -> Verdict:
        """Check the sender's role and the project's rate limit, then ask the project's guards."""
        submission.principal.require("run")
        project = self._projects.get(self._record.project_id)
        project.enforce_rate_limit("executions_per_minute")
        facts = {"execution_id": job_id, "session_id": self._record.id, "project_id": project.id}
        facts |= {"kind": kind, "language": submission.language or ""}
        verdict = await project.guards.screen(submission.text, facts)
        if verdict.action == "approve":
            self._approvals.require_room()
        return verdict

    def apply_verdict(self, job: Job[Any], submission: Submission, verdict: Verdict) -> None:
        """Audit a new job, and reject or hold it if the verdict says so.

        The audit record is stored with the job, and so before the job is sent.
        """
        job.metadata.actor = submission.principal.actor
        self._log.audit("execution_requested", **(facts := self._audit_fields(job, submission, verdict)))
        if verdict.action == "deny":
            job.end("rejected", "policy", notes.rejected(verdict.reason))
            shown = {
                name: facts[name]
                for name in ("execution_id", "actor", "code_sha256", "reason")
                if name in facts
            }
            self._alert("execution_denied", _digest(submission.code), **shown)
        elif verdict.action == "approve":
            job.metadata.screened_text = submission.text
            timeout_s = self._projects.get(self._record.project_id).policy.approval_timeout_s
            approval = self._approvals.open(job, verdict.reason, timeout_s).approval
            if isinstance(job, Execution):
                job.notify_notebook(notes.awaiting_approval(approval))

    def _audit_fields(self, job: Job[Any], submission: Submission, verdict: Verdict) -> dict[str, object]:
        facts: dict[str, object] = {
            "execution_id": job.id,
            "kind": job.kind,
            "actor": job.metadata.actor,
            "verdict": verdict.action,
            "code_sha256": _digest(submission.code),
        }
        optional = {
            "language": submission.language,
            "inputs_sha256": submission.inputs and _digest("\n".join(submission.inputs)),
            "dry_run": job.is_dry_run,
            "functions": isinstance(job, Execution) and job.model.functions,
            "trace_id": telemetry.trace_id(job.span),
            # A judge's reason may quote the code.
            **({} if self._record.is_ephemeral else {"code": submission.code, "reason": verdict.reason}),
        }
        return facts | {name: value for name, value in optional.items() if value}
