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

SessionState = Literal["starting", "running", "hibernated", "closed"]
CloseReason = Literal["deleted", "idle_timeout", "ttl", "finished", "shutdown", "start_failed"]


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
    env: Environment = Field({})
    metadata: Metadata = Field({})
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
    env: Environment = Field({})
    """Added to the parent's."""
    metadata: Metadata | None = None
    """The default is the parent's."""
    ephemeral: bool = False
    """A fork of an ephemeral session always is."""
    reseed: bool = False
    """Draw other random numbers than the parent will."""


class SnapshotRequest(Request):
    name: SessionName | None = None
    metadata: Metadata = Field({})


class KernelRequest(Request):
    language: Identifier = "python"
    """A language or the name of a kernelspec."""
    cwd: SandboxPath | None = None
    """The folder that it starts in, made if need be. The default is the workspace."""


class KernelChoice(Request):
    kernel_id: Identifier | None = None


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
    state: Annotated[SessionState, OPEN_ENUM]
    close_reason: Annotated[CloseReason, OPEN_ENUM] | None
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


class Kernel(Result):
    id: str
    name: str
    """The kernelspec's name."""
    language: str
    cwd: str | None = None
    """The folder that it starts in, if not the workspace."""
    busy: bool


class Variable(Result):
    name: str
    type: str
    preview: str


class Event(Result):
    """An entry of a session's log. docs/api.md gives each type's own fields."""

    model_config = ConfigDict(extra="allow")

    seq: int
    type: str
    kernel_id: str | None
    execution_id: str | None
    time: datetime
