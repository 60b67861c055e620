"""Requests and results for jobs (executions and commands) and their approvals."""

from datetime import datetime
from typing import Annotated, Any, Literal

from pydantic import Field

from interpreter.common import limits
from interpreter.models.base import (
    NO_NUL,
    OPEN_ENUM,
    Environment,
    Identifier,
    Request,
    Result,
    SandboxPath,
    Seconds,
)
from interpreter.models.sessions import (
    SandboxRequest,
)

Status = Literal[
    "queued",
    "awaiting_approval",
    "running",
    "waiting_for_input",
    "ok",
    "error",
    "timeout",
    "interrupted",
    "killed",
    "cancelled",
    "rejected",
]
UNFINISHED: frozenset[Status] = frozenset({"queued", "awaiting_approval", "running", "waiting_for_input"})
Cause = Literal["timeout", "out_of_memory", "kernel_exited", "sandbox_lost", "output_limit", "policy"]
ApprovalStatus = Literal["pending", "approved", "rejected", "expired", "withdrawn"]


class CodeRequest(Request):
    code: str = Field(max_length=limits.MAX_CODE_CHARS)
    language: Identifier | None = None
    """A language or the name of a kernelspec. The default is `python`."""
    timeout_s: Seconds | None = None
    """Counted from when the code starts. The default is the session's `execution_timeout_s`."""
    wait: bool = True


class ExecutionRequest(CodeRequest):
    kernel_id: Identifier | None = None
    env: Environment = Field({})
    """For this cell only, in the python and bash kernels."""
    allow_input: bool = False
    dry_run: bool = False
    """Run it on a throwaway copy of the session. `files` is then what it would change."""
    rollback_on_error: bool = False
    """Unless it ends well, put memory and files back as they were. It has the session to itself meanwhile."""


class RunRequest(CodeRequest, SandboxRequest):
    pass


class CancelRequest(Request):
    idempotency_key: str = Field(min_length=1, max_length=limits.MAX_IDEMPOTENCY_KEY_CHARS)


class InputRequest(Request):
    value: str = Field(max_length=limits.MAX_INPUT_CHARS)
    wait: bool = True
    """Wait until the execution ends or asks again."""


class CommandRequest(Request):
    argv: list[Annotated[str, Field(max_length=limits.MAX_ARGUMENT_CHARS), NO_NUL]] = Field(
        min_length=1, max_length=limits.MAX_ARGUMENTS
    )
    stdin: str | None = Field(None, max_length=limits.MAX_STDIN_BYTES)
    keep_stdin_open: bool = False
    """Let more bytes be fed later. Otherwise the process sees the end of its input after `stdin`."""
    cwd: SandboxPath | None = None
    env: Environment = Field({})
    timeout_s: Seconds | None = None
    wait: bool = True


class SignalRequest(Request):
    signal: Literal[
        "SIGHUP", "SIGINT", "SIGQUIT", "SIGKILL", "SIGUSR1", "SIGUSR2", "SIGTERM", "SIGCONT", "SIGSTOP"
    ] = "SIGTERM"


class DecisionRequest(Request):
    comment: str | None = Field(None, max_length=limits.MAX_METADATA_CHARS)
    """For the audit log, and for whoever sent the code."""


class JobDecisionRequest(DecisionRequest):
    approval_id: Identifier | None = None
    """Needed if running code has asked for more than the one approval that is pending."""
    wait: bool = True
    """Wait until it ends or needs another answer."""


class ExecutionError(Result):
    ename: str
    evalue: str
    traceback: list[str]


class FileChange(Result):
    path: str
    size: int
    change: Literal["created", "modified", "deleted"]


class Usage(Result):
    wall_ms: int = 0
    cpu_ms: int = 0
    peak_memory_mb: int = 0
    """Of all the session's processes together, by sampling."""


class Prompt(Result):
    prompt: str
    password: bool


class Preview(Result):
    """What held code did on a throwaway copy of its session, which had no network."""

    status: Annotated[Status, OPEN_ENUM] | None
    """None if no copy could be made. `text` says why."""
    text: str
    outputs: list[dict[str, Any]] = Field(default_factory=list)
    files: list[FileChange] = Field(default_factory=list)


class Approval(Result):
    id: str
    project_id: str
    session_id: str
    execution_id: str | None
    """Or a command's id. None for a request that no running code owns."""
    kind: Literal["execution", "command", "request"]
    status: Annotated[ApprovalStatus, OPEN_ENUM] = "pending"
    reason: str
    request: str | None = None
    """An outbound request's method and URL."""
    comment: str | None = None
    created_at: datetime
    expires_at: datetime
    code: str | None = None
    """All that the guards saw. This and the next two are for approvers only, and only while it is pending."""
    requested_by: dict[str, str | None] | None = None
    preview: Preview | None = None


class Job(Result):
    """What executions and commands have in common."""

    id: str
    session_id: str
    status: Annotated[Status, OPEN_ENUM] = "queued"
    cause: Annotated[Cause, OPEN_ENUM] | None = None
    state_lost: bool = False
    """Whether variables were lost: by this run, or since the last result."""
    truncated: bool = False
    """Whether output is missing from this result. The event log has the rest, up to its quota."""
    notes: list[str] = Field(default_factory=list)
    """Every stop and loss, in words."""
    files: list[FileChange] = Field(default_factory=list)
    usage: Usage = Field(default_factory=Usage)
    approval: Approval | None = None
    """The one that it waits for, or that it needed in order to start."""
    timeout_s: float
    created_at: datetime
    started_at: datetime | None = None
    finished_at: datetime | None = None


class Execution(Job):
    kernel_id: str
    language: str
    code: str
    allow_input: bool = False
    dry_run: bool = False
    rollback_on_error: bool = False
    rolled_back: bool = False
    silent: bool = False
    """A Jupyter client ran it for its own purposes, unseen by its user."""
    execution_count: int | None = None
    outputs: list[dict[str, Any]] = Field(default_factory=list)
    """nbformat v4 outputs, with `clear_output` and display updates applied."""
    text: str = ""
    """What to show a model."""
    error: ExecutionError | None = None
    input_request: Prompt | None = None
    """What the code is asking, while the status is `waiting_for_input`."""


class Command(Job):
    argv: list[str]
    exit_code: int | None = None
    """Negative if a signal ended the process."""
    stdout: str = ""
    stderr: str = ""
