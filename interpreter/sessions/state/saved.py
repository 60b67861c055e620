"""The stored description of a saved sandbox, and of what a clone takes over from its session."""

from datetime import datetime
from typing import Any, Literal, Self

from pydantic import Field, model_validator

from interpreter.models import Limits, VolumeMount
from interpreter.sandbox.contract import Image
from interpreter.sessions.state.background_output import BackgroundOutput
from interpreter.sessions.state.notices import PendingNotices
from interpreter.sessions.state.stored import Stored
from interpreter.sessions.state.terminals import StoredTerminal


class SandboxIdentity(Stored):
    """What the host must know of a sandbox in order to talk to it, or to a copy of it."""

    session: str
    journal_position: int | None
    template: str | None
    """The name of the blob that the sandbox started from. Its memory is stored as a difference from that."""
    paths_in_use: list[str] = Field(default_factory=list)
    """What its processes have open under /mnt/volumes, by its own account. A folder ends with a slash."""


class Layer(Stored):
    """A blob that holds the whole workspace, or what changed in it since the layer before."""

    blob: str
    stored_bytes: int
    archive_bytes: int
    """Its size before compression."""


class SavedMemory(Stored):
    """A blob that holds a checkpoint."""

    format: Literal[1, 2] = 2
    """The blob's format. From 2 on, it leaves out the pages that its layers hold."""
    blob: str
    stored_bytes: int
    staged_bytes: int
    origin: str
    identity: SandboxIdentity
    layers: int
    """How many of the layers there were at the checkpoint. Later ones hold files uploaded since."""


class SavedState(Stored):
    """The blobs that hold a sandbox's files and memory."""

    format: Literal[2] = 2
    saved_at: datetime | None
    """When the sandbox was in this state. Format 1 does not say."""
    layers: list[Layer]
    files_left_out: int
    memory: SavedMemory | None = None
    """None once code has run since, for an autosave, and where the backend saves files only."""
    is_backup: bool = False
    """Whether a server made it as it shut down, and left the sandbox running for the next."""

    @model_validator(mode="before")
    @classmethod
    def _read_format_1(cls, stored: Any) -> Any:
        if not isinstance(stored, dict) or stored.get("format") != 1:
            return stored
        # It has one size for both blobs.
        size, blob = stored["stored_bytes"], stored.get("memory")
        memory = blob and {
            "format": 1,
            "blob": blob,
            "stored_bytes": 0,
            "staged_bytes": stored["memory_bytes"],
            "origin": stored["origin"],
            "identity": stored["imprint"],
            "layers": 1,
        }
        return {
            "saved_at": None,
            "layers": [{"blob": stored["files"], "stored_bytes": size, "archive_bytes": size}],
            "files_left_out": stored["files_left_out"],
            "memory": memory,
            "is_backup": not blob,
        }

    @property
    def sizes(self) -> dict[str, int]:
        """The bytes that each of its blobs takes on the disk. Its template belongs to the server."""
        own: list[Layer | SavedMemory] = [*self.layers, *filter(None, [self.memory])]
        return {part.blob: part.stored_bytes for part in own}

    @property
    def stored_bytes(self) -> int:
        return sum(self.sizes.values())

    @property
    def blobs(self) -> tuple[str | None, ...]:
        """The names of all blobs that a restore needs."""
        return *self.sizes, self.memory.identity.template if self.memory else None

    @property
    def origin(self) -> str | None:
        return self.memory.origin if self.memory else None

    @property
    def memory_bytes(self) -> int:
        return self.memory.staged_bytes if self.memory else 0

    def changed(self, **fields: object) -> Self:
        """Return a copy with other values for these fields."""
        return self.model_copy(update=fields)


class CloneSpec(Stored):
    """What a fork or a snapshot takes over from a session, besides its sandbox."""

    session: str
    image: Image
    limits: Limits
    volumes: list[VolumeMount] = Field(default_factory=list)
    env: dict[str, str]
    kernels: dict[str, str]
    kernel_folders: dict[str, str] = Field(default_factory=dict)
    pending_notices: PendingNotices = Field(alias="untold")
    background_output: dict[str, BackgroundOutput] = Field(default_factory=dict)
    terminals: list[StoredTerminal] = Field(default_factory=list)
    has_egress: bool = True
    placeholder_seeds: list[str] = Field(default_factory=list)
