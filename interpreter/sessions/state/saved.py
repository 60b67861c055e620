"""The stored description of a saved sandbox, and of what a clone takes over from its session."""

from datetime import datetime
from typing import Literal

from pydantic import Field

from interpreter.models import Limits
from interpreter.sandbox.contract import Image
from interpreter.sessions.state.notices import PendingNotices
from interpreter.sessions.state.stored import Stored


class SandboxIdentity(Stored):
    """What the host must know of a sandbox in order to talk to it, or to a copy of it."""

    session: str
    journal_position: int | None
    template: str | None
    """The name of the blob that the sandbox started from. Its memory is stored as a difference from that."""


class SavedState(Stored):
    """The blobs that hold a sandbox's files and memory."""

    format: Literal[1] = 1
    files: str
    """The name of the workspace's blob."""
    files_left_out: int
    stored_bytes: int
    memory: str | None = None
    """The name of the memory's blob. It is None, as are the next two, where the backend saves files only."""
    origin: str | None = None
    identity: SandboxIdentity | None = Field(None, alias="imprint")
    memory_bytes: int = 0
    saved_at: datetime | None = None
    """When the sandbox was in this state. Release 0.1.0 did not store it."""

    @property
    def sizes(self) -> dict[str, int]:
        """The bytes that each of its blobs takes on the disk. Its template belongs to the server."""
        return {self.files: self.stored_bytes} | ({self.memory: 0} if self.memory else {})

    @property
    def blobs(self) -> tuple[str | None, ...]:
        """The names of all blobs that a restore needs."""
        return self.memory, self.files, self.identity.template if self.identity else None


class CloneSpec(Stored):
    """What a fork or a snapshot takes over from a session, besides its sandbox."""

    session: str
    image: Image
    limits: Limits
    env: dict[str, str]
    kernels: dict[str, str]
    kernel_folders: dict[str, str] = Field(default_factory=dict)
    pending_notices: PendingNotices = Field(alias="untold")
    has_egress: bool = True
    placeholder_seeds: list[str] = Field(default_factory=list)
