"""The native API's requests and results. The core, the OpenAPI document and the client all use these."""

import re
from collections.abc import Callable
from datetime import datetime
from typing import Annotated, Any, Generic, Literal, TypeVar

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationInfo, WrapValidator

from interpreter.common import limits

_UUID = re.compile(r"[0-9a-f]{8}(-?[0-9a-f]{4}){3}-?[0-9a-f]{12}", re.IGNORECASE)


def _check_name(name: str) -> str:
    if _UUID.fullmatch(name):
        raise ValueError("a name cannot look like a UUID; add a prefix such as 'chat-'")
    return name


def _check_label(name: str) -> str:
    if not name.isprintable() or "/" in name or name in (".", ".."):
        raise ValueError("a name cannot be '.' or '..', or hold '/' or control characters")
    return name


def _check_no_nul(text: str) -> str:
    if "\0" in text:
        raise ValueError("cannot hold a NUL character")
    return text


def _allow_new_value(value: object, check: Callable[[object], object], info: ValidationInfo) -> object:
    return value if info.context is FROM_ANY_RELEASE and isinstance(value, str) else check(value)


FROM_ANY_RELEASE = object()
"""A client's validation context: a later server's enums may have more values."""
_MAY_GROW = WrapValidator(_allow_new_value)
_NO_NUL = AfterValidator(_check_no_nul)
Label = Annotated[str, Field(min_length=1, max_length=128), AfterValidator(_check_label)]
SessionName = Annotated[Label, AfterValidator(_check_name)]
Identifier = Annotated[str, Field(min_length=1, max_length=128)]
SandboxPath = Annotated[str, Field(max_length=limits.MAX_PATH_CHARS), _NO_NUL]
Seconds = Annotated[float, Field(gt=0, le=10**9)]
Environment = Annotated[
    dict[
        Annotated[str, Field(pattern=r"^[A-Za-z_][A-Za-z0-9_]*$", max_length=256)],
        Annotated[str, Field(max_length=limits.MAX_ENV_VALUE_CHARS), _NO_NUL],
    ],
    Field(max_length=limits.MAX_ENV_ENTRIES),
]
Metadata = Annotated[
    dict[Identifier, Annotated[str, Field(max_length=limits.MAX_METADATA_CHARS)] | int | float | bool | None],
    Field(max_length=limits.MAX_METADATA_ENTRIES),
]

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
SessionState = Literal["starting", "running", "hibernated", "closed"]
CloseReason = Literal["deleted", "idle_timeout", "ttl", "finished", "shutdown", "start_failed"]


class Request(BaseModel):
    """A body. An unknown or mistyped field is an error, never a guess."""

    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False, use_attribute_docstrings=True)


class Result(BaseModel):
    model_config = ConfigDict(use_attribute_docstrings=True, json_schema_serialization_defaults_required=True)


class Limits(Result):
    memory_mb: int = 2048
    """For processes. Files in the workspace, /tmp and /dev/shm do not count."""
    cpus: float = 1
    pids: int = 256
    """Processes and threads."""
    disk_mb: int = 512
    """The size of each of the workspace, /tmp and /dev/shm."""
    execution_timeout_s: float = 300
    ttl_s: float | None = None
    """The session's lifetime from its creation."""

    @property
    def sandbox_shape(self) -> tuple[float, ...]:
        """Those that a sandbox is made with, and that its copies must share."""
        return self.memory_mb, float(self.cpus), self.pids, self.disk_mb


class LimitsRequest(Request):
    """A limit that is left out takes the operator's default."""

    memory_mb: int | None = Field(None, ge=limits.MIN_MEMORY_MB)
    cpus: float | None = Field(None, ge=0.1)
    pids: int | None = Field(None, ge=limits.MIN_PIDS)
    disk_mb: int | None = Field(None, ge=1)
    execution_timeout_s: Seconds | None = None
    ttl_s: Seconds | None = None


class SandboxRequest(Request):
    image: Identifier | None = None
    limits: LimitsRequest = LimitsRequest()
    env: Environment = {}
    metadata: Metadata = {}
    ephemeral: bool = False
    """Keep its code, outputs and files off the host's disk. It never hibernates, and ends with the server."""
    egress: bool = True
    """False lets no request out of it, whatever the project's policy allows."""


class SessionRequest(SandboxRequest):
    name: SessionName | None = None
    """If a session has this name already, that session is returned."""
    snapshot_id: Identifier | None = None
    """A snapshot's id or name. The session starts with its variables, processes, files, image and limits."""
    reseed: bool = False
    """With `snapshot_id`, draw other random numbers than the snapshot would."""


class ForkRequest(Request):
    name: SessionName | None = None
    env: Environment = {}
    """Added to the parent's."""
    metadata: Metadata | None = None
    """The default is the parent's."""
    ephemeral: bool = False
    """A fork of an ephemeral session always is."""
    reseed: bool = False
    """Draw other random numbers than the parent will."""


class SnapshotRequest(Request):
    name: SessionName | None = None
    metadata: Metadata = {}


class CodeRequest(Request):
    code: str = Field(max_length=limits.MAX_CODE_CHARS)
    language: Identifier | None = None
    """A language or the name of a kernelspec. The default is `python`."""
    timeout_s: Seconds | None = None
    """Counted from when the code starts. The default is the session's `execution_timeout_s`."""
    wait: bool = True


class ExecutionRequest(CodeRequest):
    kernel_id: Identifier | None = None
    env: Environment = {}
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


class KernelRequest(Request):
    language: Identifier = "python"
    """A language or the name of a kernelspec."""
    cwd: SandboxPath | None = None
    """The folder that it starts in, made if need be. The default is the workspace."""


class KernelChoice(Request):
    kernel_id: Identifier | None = None


class CommandRequest(Request):
    argv: list[Annotated[str, Field(max_length=limits.MAX_ARGUMENT_CHARS), _NO_NUL]] = Field(
        min_length=1, max_length=limits.MAX_ARGUMENTS
    )
    stdin: str | None = Field(None, max_length=limits.MAX_STDIN_BYTES)
    keep_stdin_open: bool = False
    """Let more bytes be fed later. Otherwise the process sees the end of its input after `stdin`."""
    cwd: SandboxPath | None = None
    env: Environment = {}
    timeout_s: Seconds | None = None
    wait: bool = True


class SignalRequest(Request):
    signal: Literal[
        "SIGHUP", "SIGINT", "SIGQUIT", "SIGKILL", "SIGUSR1", "SIGUSR2", "SIGTERM", "SIGCONT", "SIGSTOP"
    ] = "SIGTERM"


class LinkRequest(Request):
    path: SandboxPath
    ttl_s: float | None = Field(None, gt=0, le=limits.MAX_LINK_TTL_S)
    """The default is the server's `link_ttl_s`."""


class DecisionRequest(Request):
    comment: str | None = Field(None, max_length=limits.MAX_METADATA_CHARS)
    """For the audit log, and for whoever sent the code."""


class JobDecisionRequest(DecisionRequest):
    approval_id: Identifier | None = None
    """Needed if running code has asked for more than the one approval that is pending."""
    wait: bool = True
    """Wait until it ends or needs another answer."""


class PortRequest(Request):
    port: int = Field(ge=1, le=65535)
    ttl_s: float | None = Field(None, gt=0, le=limits.MAX_LINK_TTL_S)
    """The default is the server's `link_ttl_s`."""


class SandboxUsage(Result):
    """What a sandbox costs the host."""

    memory_mb: int
    """Its processes, its files and gVisor's own, so it can pass `limits.memory_mb`."""
    cpu_ms: int | None
    """Since it started or woke. None on a host without cgroups."""
    measured_at: datetime


class Session(Result):
    id: str
    project_id: str = "default"
    name: str | None
    state: Annotated[SessionState, _MAY_GROW]
    close_reason: Annotated[CloseReason, _MAY_GROW] | None
    busy: bool
    frozen: bool
    """It is `running`, but has nothing to do and takes no CPU."""
    saves_memory: bool
    """False on the docker backend: hibernation keeps only files, and there are no forks or rollbacks."""
    ephemeral: bool
    egress: bool = True
    image: str
    limits: Limits
    metadata: dict[str, Any]
    created_at: datetime
    last_activity: datetime
    last_seq: int = 0
    """Of the last event in its log."""
    usage: SandboxUsage | None = None
    """Only if it was asked for, and the session has a sandbox."""


class Image(Result):
    name: str
    languages: list[str]
    is_default: bool


class Snapshot(Result):
    id: str
    name: str | None
    session_id: str
    """The session that it was taken of, which may be gone."""
    image: str
    limits: Limits
    metadata: dict[str, Any]
    size: int
    """Bytes on the disk, not counting its template."""
    created_at: datetime


class Stock(Result):
    """What is ready for new sessions of one image and limits profile."""

    image: str
    limits: Limits
    has_template: bool
    ready: int
    """Sandboxes waiting in the pool."""


class Kernel(Result):
    id: str
    name: str
    """The kernelspec's name."""
    language: str
    cwd: str | None = None
    """The folder that it starts in, if not the workspace."""
    busy: bool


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

    status: Annotated[Status, _MAY_GROW] | None
    """None if no copy could be made. `text` says why."""
    text: str
    outputs: list[dict[str, Any]] = Field(default_factory=list)
    files: list[FileChange] = Field(default_factory=list)


ApprovalStatus = Literal["pending", "approved", "rejected", "expired", "withdrawn"]


class Approval(Result):
    id: str
    project_id: str
    session_id: str
    execution_id: str | None
    """Or a command's id. None for a request that no running code owns."""
    kind: Literal["execution", "command", "request"]
    status: Annotated[ApprovalStatus, _MAY_GROW] = "pending"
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
    status: Annotated[Status, _MAY_GROW] = "queued"
    cause: Annotated[Cause, _MAY_GROW] | None = None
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


class Event(Result):
    """An entry of a session's log. docs/api.md gives each type's own fields."""

    model_config = ConfigDict(extra="allow")

    seq: int
    type: str
    kernel_id: str | None
    execution_id: str | None
    time: datetime


class FileEntry(Result):
    name: str
    path: str
    type: Literal["file", "directory", "symlink", "other"]
    size: int
    modified_at: datetime
    mode: int = Field(0, ge=0, le=0o7777)
    """The permission bits."""
    uid: int | None = None
    link_target: str | None = None


class Link(Result):
    """Whoever has the URL can download this one file, as it then is, with no token."""

    path: str
    size: int
    url: str
    expires_at: datetime


class PortLink(Result):
    """Whoever has the ticket can reach this one port."""

    port: int
    url: str
    """With the ticket, for a browser."""
    origin: str
    ticket: str
    """For other clients, in the header X-Cellblock-Ticket."""
    expires_at: datetime


class Tool(Result):
    name: str
    description: str
    input_schema: dict[str, Any]
    is_read_only: bool


class ToolImage(Result):
    mime_type: str
    data: str
    """Base64."""


class ToolResult(Result):
    text: str
    is_error: bool = False
    images: list[ToolImage] = Field(default_factory=list)
    links: list[Link] = Field(default_factory=list)
    """To the files that it changed. `text` has them too."""


class Variable(Result):
    name: str
    type: str
    preview: str


class Health(Result):
    status: Literal["ok"] = "ok"


class Readiness(Result):
    """Whether the server can take work. `GET /readyz` sends it with 200 when ready, and with 503 when not."""

    status: Literal["ready", "failing"]
    failing: list[str]
    """The names of the parts that are failing."""


class ErrorDetail(Result):
    code: str
    message: str


class ErrorBody(Result):
    error: ErrorDetail


Item = TypeVar("Item")


class Page(Result, Generic[Item]):
    items: list[Item]
    next: str | None = None
    """Pass it as `after` for the next page."""
