"""Requests and results for sessions, their limits, kernels, snapshots and events."""

from datetime import datetime
from typing import Annotated, Any, Literal

from pydantic import ConfigDict, Field

from interpreter.common import limits
from interpreter.models.base import (
    OPEN_ENUM,
    Environment,
    Identifier,
    Metadata,
    Request,
    Result,
    SandboxPath,
    Seconds,
    SessionName,
)
from interpreter.models.users import Person
from interpreter.models.volumes import MountRequests, VolumeMount

SessionState = Literal["starting", "running", "hibernated", "closed"]
CloseReason = Literal["deleted", "idle_timeout", "ttl", "finished", "shutdown", "start_failed", "evicted"]


class Limits(Result):
    """A session's resource limits."""

    memory_mb: int = 2048
    """The memory for processes. Files in the workspace, /tmp and /dev/shm do not count."""
    cpus: float = 1
    pids: int = 256
    """The number of processes and threads."""
    disk_mb: int = 512
    """The size of each of the workspace, /tmp and /dev/shm."""
    execution_timeout_s: float = 300
    ttl_s: float | None = None
    """The session's lifetime from its creation."""

    @property
    def sandbox_shape(self) -> tuple[float, ...]:
        """The limits that apply to a sandbox, as opposed to its session's times."""
        return self.memory_mb, float(self.cpus), *self.fixed_shape

    @property
    def fixed_shape(self) -> tuple[int, int]:
        """The limits that a sandbox keeps for life, and that its copies must share."""
        return self.pids, self.disk_mb


class LimitsRequest(Request):
    """The limits to give a session. One that is left out takes the operator's default."""

    memory_mb: int | None = Field(None, ge=limits.MIN_MEMORY_MB)
    cpus: float | None = Field(None, ge=0.1)
    pids: int | None = Field(None, ge=limits.MIN_PIDS)
    disk_mb: int | None = Field(None, ge=1)
    execution_timeout_s: Seconds | None = None
    ttl_s: Seconds | None = None


class SandboxRequest(Request):
    """The options of a new sandbox, for a session or a single run."""

    image: Identifier | None = None
    limits: LimitsRequest = LimitsRequest()
    env: Environment = Field({})
    metadata: Metadata = Field({})
    ephemeral: bool = False
    """Keep code, outputs and files off the host's disk.

    The session then never hibernates, and ends with the server.
    """
    egress: bool = True
    """Whether outbound requests may leave. False blocks all, whatever the project's policy allows."""
    volumes: MountRequests = Field([])
    root: bool = False
    """Run code as root, with a private layer of `limits.disk_mb` that makes the whole image writable.

    Only the operator may ask for it, unless the project's policy has `allow_root`.
    """


class SessionRequest(SandboxRequest):
    """A request to create a session."""

    name: SessionName | None = None
    """A name for the session. If a session has this name already, that session is returned."""
    snapshot_id: Identifier | None = None
    """A snapshot's id or name. The session starts with its variables, processes, files, image and limits."""
    reseed: bool = False
    """Reseed random number generators, so that they differ from the snapshot's. Needs `snapshot_id`."""


class SessionUpdate(Request):
    """A request to change a session. What is left out stays as it is."""

    limits: LimitsRequest = LimitsRequest()
    metadata: Metadata | None = None
    """Replaces all of the session's metadata."""
    allow_loss: bool = False
    """Go ahead even if the new limits need a new sandbox, which keeps only the workspace's files."""


class SharingRequest(Request):
    """Who may use a private session, besides its owner and the project's admins. It replaces the old list."""

    users: list[Annotated[str, Field(min_length=1, max_length=256)]] = Field(
        [], max_length=limits.MAX_SHARED_USERS
    )
    """The names or ids of users of its project."""
    project: bool = False
    """Share it with the whole project."""


class ForkRequest(Request):
    """A request to copy a session, with its variables, processes and files."""

    name: SessionName | None = None
    env: Environment = Field({})
    """Environment variables to add to the parent's."""
    metadata: Metadata | None = None
    """The fork's metadata. The default is the parent's."""
    ephemeral: bool = False
    """Make the fork ephemeral. A fork of an ephemeral session always is."""
    reseed: bool = False
    """Reseed random number generators, so that they differ from the parent's."""


class SnapshotRequest(Request):
    """A request to take a snapshot of a session."""

    name: SessionName | None = None
    metadata: Metadata = Field({})


class KernelRequest(Request):
    """A request to start another kernel in a session."""

    language: Identifier = "python"
    """A language or the name of a kernelspec."""
    cwd: SandboxPath | None = None
    """The kernel's working folder, created if it is missing. The default is the workspace."""


class KernelChoice(Request):
    """The kernel that a request applies to."""

    kernel_id: Identifier | None = None


class CompletionRequest(KernelChoice):
    """A request for the ways in which code may go on."""

    code: str = Field(max_length=limits.MAX_CODE_CHARS)
    cursor_pos: int | None = Field(None, ge=0, le=limits.MAX_CODE_CHARS)
    """The cursor's place in the code, in Unicode characters. The default is the end."""
    language: Identifier | None = None


class Completions(Result):
    """Texts, each of which may replace the code from `cursor_start` to `cursor_end`."""

    matches: list[str]
    cursor_start: int
    cursor_end: int


class SandboxUsage(Result):
    """The host resources that a sandbox uses."""

    memory_mb: int
    """The memory of its processes, its files and gVisor itself, which can exceed `limits.memory_mb`."""
    cpu_ms: int | None
    """CPU time since the sandbox started or woke. None on a host without cgroups."""
    measured_at: datetime


class Loss(Result):
    """The loss of a session's sandbox or of its memory, and what the session goes on from."""

    time: datetime
    cause: str
    restored_from: datetime | None
    """The time of the save that the session goes on from. None if there was none, and it goes on empty."""
    restored: Annotated[Literal["memory", "files", "nothing"], OPEN_ENUM]
    """What comes back. `memory` is variables and processes, with the files."""
    note: str
    """All of this in words, for a person or a model."""


class Session(Result):
    """A session: a sandbox with its kernels, files and history."""

    id: str
    project_id: str = "default"
    name: str | None
    state: Annotated[SessionState, OPEN_ENUM]
    close_reason: Annotated[CloseReason, OPEN_ENUM] | None
    busy: bool
    frozen: bool
    """Whether the session is `running` but paused, as it has nothing to do. It then takes no CPU."""
    saves_memory: bool
    """Whether the backend can save the session's memory.

    Only the runsc backend can. On the others, hibernation keeps only files, and nothing forks or rolls back.
    """
    ephemeral: bool
    egress: bool = True
    root: bool = False
    image: str
    workdir: str = "/workspace"
    """Where its kernels, commands and terminals start: the image's `WORKDIR`, or else the workspace."""
    limits: Limits
    volumes: list[VolumeMount] = Field([])
    metadata: dict[str, Any]
    created_at: datetime
    last_activity: datetime
    saved_at: datetime | None = None
    """The time of the newest save, which the session would go on from if its sandbox were lost."""
    last_loss: Loss | None = None
    last_seq: int = 0
    """The `seq` of the last event in the session's log."""
    usage: SandboxUsage | None = None
    """The sandbox's resource use. Given only if it was asked for, and the session has a sandbox."""
    node: str | None = None
    """The node of a cluster that holds the session. None on a single server, and while no node does."""
    owner: Person | None = None
    """The user that it is private to. None if it is the whole project's."""
    shared_with: list[Person] = Field([])
    shared_with_project: bool = False


class Snapshot(Result):
    """A saved copy of a session, which new sessions can start from."""

    id: str
    name: str | None
    session_id: str
    """The session that it was taken of, which may be gone."""
    image: str
    root: bool = False
    limits: Limits
    volumes: list[VolumeMount] = Field([])
    """The volumes that its sessions mount. Their files are no part of the snapshot."""
    metadata: dict[str, Any]
    size: int
    """The bytes that the snapshot takes on the disk, not counting its template."""
    created_at: datetime


class Kernel(Result):
    """A Jupyter kernel in a session."""

    id: str
    name: str
    """The kernelspec's name."""
    language: str
    cwd: str | None = None
    """The folder that the kernel starts in, if not the workspace."""
    busy: bool


class Variable(Result):
    """A variable in a kernel's namespace."""

    name: str
    type: str
    preview: str


class Event(Result):
    """An entry of a session's log. docs/reference/api.md gives each type's own fields."""

    model_config = ConfigDict(extra="allow")

    seq: int
    type: str
    kernel_id: str | None
    execution_id: str | None
    time: datetime
