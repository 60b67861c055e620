"""Requests and results for jobs (executions and commands) and their approvals."""

import base64
from datetime import datetime
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field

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
from interpreter.models.functions import FunctionCall, FunctionDeclarations
from interpreter.models.sessions import SandboxRequest

Status = Literal[
    "queued",
    "awaiting_approval",
    "running",
    "waiting_for_input",
    "waiting_for_function",
    "ok",
    "error",
    "timeout",
    "interrupted",
    "killed",
    "cancelled",
    "rejected",
]
WAITING: frozenset[Status] = frozenset({"waiting_for_input", "waiting_for_function"})
"""The statuses of a cell that has started, and needs an answer from its caller."""
UNFINISHED: frozenset[Status] = frozenset({"queued", "awaiting_approval", "running", *WAITING})
Cause = Literal["timeout", "out_of_memory", "kernel_exited", "sandbox_lost", "output_limit", "policy"]
ApprovalStatus = Literal["pending", "approved", "rejected", "expired", "withdrawn"]


def _check_base64(encoded: str) -> str:
    try:
        base64.b64decode("".join(encoded.split()), validate=True)
    except ValueError:
        raise ValueError("a file's content must be base64") from None
    return encoded


_RunPath = Annotated[str, Field(min_length=1, max_length=limits.MAX_PATH_CHARS), NO_NUL]


class CodeRequest(Request):
    """The fields that all requests to run code have in common."""

    code: str = Field(max_length=limits.MAX_CODE_CHARS)
    language: Identifier | None = None
    """A language or the name of a kernelspec. The default is `python`."""
    timeout_s: Seconds | None = None
    """The time limit, from when the code starts. The default is the session's `execution_timeout_s`."""
    functions: FunctionDeclarations = Field([])
    """The caller's functions, which this cell may call. Only the python kernel takes them."""
    function_timeout_s: float = Field(limits.FUNCTION_TIMEOUT_S, gt=0, le=limits.MAX_FUNCTION_TIMEOUT_S)
    """How long a function call may wait for its answer. That time does not count towards `timeout_s`."""
    wait: bool = True


class ExecutionRequest(CodeRequest):
    """A request to run a cell in a session."""

    kernel_id: Identifier | None = None
    env: Environment = Field({})
    """Environment variables for this cell only, in the python and bash kernels."""
    allow_input: bool = False
    dry_run: bool = False
    """Run the cell on a throwaway copy of the session. `files` is then what it would change."""
    rollback_on_error: bool = False
    """Restore memory and files unless the cell succeeds. The cell has the session to itself meanwhile."""


class RunRequest(CodeRequest, SandboxRequest):
    """A request to run code in a fresh sandbox, which is then destroyed."""

    max_json_bytes = limits.MAX_RUN_BYTES

    files: dict[_RunPath, Annotated[str, AfterValidator(_check_base64)]] = Field(
        {}, max_length=limits.MAX_RUN_FILES
    )
    """Files to write before the code starts, as base64 by path. A relative path is in the working folder."""
    stdin: str | None = Field(None, max_length=limits.MAX_RUN_STDIN_CHARS)
    """The code's standard input, in the python and bash kernels."""
    fetch_files: list[_RunPath] = Field([], max_length=limits.MAX_RUN_FILES)
    """Files to read once the code has ended, for the result's `fetched_files`."""


class CancelRequest(Request):
    """A request to cancel the work that was sent with an idempotency key."""

    idempotency_key: str = Field(min_length=1, max_length=limits.MAX_IDEMPOTENCY_KEY_CHARS)


class InputRequest(Request):
    """An answer to a cell's `input()` or `getpass()`."""

    value: str = Field(max_length=limits.MAX_INPUT_CHARS)
    wait: bool = True
    """Wait until the execution ends or asks again."""


class CommandRequest(Request):
    """A request to run a process in a session."""

    argv: list[Annotated[str, Field(max_length=limits.MAX_ARGUMENT_CHARS), NO_NUL]] = Field(
        min_length=1, max_length=limits.MAX_ARGUMENTS
    )
    stdin: str | None = Field(None, max_length=limits.MAX_STDIN_BYTES)
    keep_stdin_open: bool = False
    """Let more bytes be fed later. Otherwise the process sees the end of its input after `stdin`."""
    cwd: SandboxPath | None = None
    user: str | None = Field(
        None, pattern=r"^[A-Za-z0-9_][A-Za-z0-9_.$-]{0,63}(:[A-Za-z0-9_][A-Za-z0-9_.-]{0,63})?$"
    )
    """The account to run as, in a session with `root`: a name or a uid, and perhaps `:group`."""
    env: Environment = Field({})
    timeout_s: Seconds | None = None
    wait: bool = True


class SignalRequest(Request):
    """A signal to send to a running command."""

    signal: Literal[
        "SIGHUP", "SIGINT", "SIGQUIT", "SIGKILL", "SIGUSR1", "SIGUSR2", "SIGTERM", "SIGCONT", "SIGSTOP"
    ] = "SIGTERM"


class DecisionRequest(Request):
    """An approver's decision on a pending approval."""

    comment: str | None = Field(None, max_length=limits.MAX_METADATA_CHARS)
    """A comment for the audit log, and for whoever sent the code."""
    preview_id: Identifier | None = None
    """Approve only if this is still the approval's preview, and it is not stale."""


class JobDecisionRequest(DecisionRequest):
    """An approver's decision, addressed to an execution or a command."""

    approval_id: Identifier | None = None
    """The approval to decide. Needed if running code has asked for more than the one that is pending."""
    wait: bool = True
    """Wait until the job ends or needs another answer."""


class ExecutionError(Result):
    """The exception that a cell raised, as Jupyter reports it."""

    ename: str
    evalue: str
    traceback: list[str]


class FileChange(Result):
    """A file that a job created, modified or deleted."""

    path: str
    size: int
    change: Literal["created", "modified", "deleted"]


class Usage(Result):
    """The time and memory that a job used."""

    wall_ms: int = 0
    cpu_ms: int = 0
    peak_memory_mb: int = 0
    """The peak memory of all the session's processes together, by sampling."""


class Prompt(Result):
    """A cell's pending call of `input()` or `getpass()`."""

    prompt: str
    password: bool


class Preview(Result):
    """The result of a dry run of code that awaits approval, on a copy of its session with no network."""

    status: Annotated[Status, OPEN_ENUM] | None
    """The dry run's status. None if no copy could be made, and `text` then says why."""
    text: str
    outputs: list[dict[str, Any]] = Field(default_factory=list)
    files: list[FileChange] = Field(default_factory=list)
    """The changes to files in the workspace, up to the point where the dry run ended."""
    files_complete: bool = False
    """Whether `files` has every such change."""
    unchecked: list[str] = Field(default_factory=list)
    """What the dry run did not look at, in words."""
    id: str | None = None
    is_stale: bool = False
    """Whether the session has changed since it was copied, so that the real run may differ."""


class Approval(Result):
    """A request for an approver's decision on an execution, a command or an outbound request."""

    id: str
    project_id: str
    session_id: str
    execution_id: str | None
    """The id of the execution or command. None for an outbound request that no running code owns."""
    kind: Literal["execution", "command", "request"]
    status: Annotated[ApprovalStatus, OPEN_ENUM] = "pending"
    reason: str
    request: str | None = None
    """An outbound request's method and URL."""
    comment: str | None = None
    created_at: datetime
    expires_at: datetime
    code: str | None = None
    """All the text that the guards checked.

    This, `requested_by` and `preview` are for approvers only, and only while the approval is pending.
    """
    requested_by: dict[str, str | None] | None = None
    preview: Preview | None = None


class Job(Result):
    """The fields that executions and commands have in common."""

    id: str
    session_id: str
    status: Annotated[Status, OPEN_ENUM] = "queued"
    cause: Annotated[Cause, OPEN_ENUM] | None = None
    state_lost: bool = False
    """Whether variables were lost: by this run, or since the last result."""
    truncated: bool = False
    """Whether output is missing from this result. The event log has the rest, up to its quota."""
    notes: list[str] = Field(default_factory=list)
    """A sentence for each thing that stopped the job or was lost."""
    files: list[FileChange] = Field(default_factory=list)
    usage: Usage = Field(default_factory=Usage)
    approval: Approval | None = None
    """The approval that the job waits for, or that it needed in order to start."""
    timeout_s: float
    created_at: datetime
    started_at: datetime | None = None
    finished_at: datetime | None = None


class Execution(Job):
    """A cell, with its status and outputs."""

    kernel_id: str
    language: str
    code: str
    allow_input: bool = False
    dry_run: bool = False
    rollback_on_error: bool = False
    rolled_back: bool = False
    silent: bool = False
    """Whether a Jupyter client ran the cell for its own purposes, unseen by its user."""
    execution_count: int | None = None
    outputs: list[dict[str, Any]] = Field(default_factory=list)
    """nbformat v4 outputs, with `clear_output` and display updates applied."""
    text: str = ""
    """The outputs as text, to show to a language model."""
    error: ExecutionError | None = None
    input_request: Prompt | None = None
    """The prompt that the code is showing, while the status is `waiting_for_input`."""
    functions: list[str] = Field(default_factory=list)
    """The names of the functions that its caller declared."""
    function_calls: list[FunctionCall] = Field(default_factory=list)
    """The calls that wait for an answer, oldest first, while the status is `waiting_for_function`."""
    background_outputs: list[dict[str, Any]] = Field(default_factory=list)
    """What threads, tasks and processes of earlier cells have output since the kernel's last result."""
    fetched_files: dict[str, str] = Field(default_factory=dict)
    """A run's `fetch_files`, as base64 by path. One that could not be read is left out, with a note."""


class Command(Job):
    """A process run in a session, with its status and output."""

    argv: list[str]
    exit_code: int | None = None
    """The process's exit code, which is negative if a signal ended it."""
    stdout: str = ""
    stderr: str = ""
