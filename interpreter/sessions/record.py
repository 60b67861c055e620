"""What is stored of a session: all that a new server needs to carry on with it."""

import secrets
from datetime import UTC, datetime, timedelta
from typing import Any, Literal, Self

from pydantic import BaseModel, Field

from interpreter.errors import Gone
from interpreter.models import CloseReason, Limits, SessionState
from interpreter.sandbox.contract import Image
from interpreter.store.rows import SessionRow

COMMANDS = "commands"
_MAX_LOSSES = 5
_CLOSINGS: dict[CloseReason | None, tuple[str, str]] = {
    "idle_timeout": ("session_expired", "has expired: it was idle for too long"),
    "ttl": ("session_expired", "has expired: its ttl_s is over"),
    "deleted": ("session_closed", "was deleted"),
    "shutdown": ("session_closed", "ended with the server"),
    "start_failed": ("session_closed", "could not be started"),
}


def now() -> datetime:
    return datetime.now(UTC)


class Loss(BaseModel):
    """Something that happened while nothing was running, for the next result to tell."""

    note: str
    state_lost: bool


class JupyterSession(BaseModel):
    """What Jupyter calls a session: a document's path, tied to a kernel."""

    path: str
    name: str
    type: str
    kernel_id: str
    is_pinned: bool
    """It was made under the session's own URL, and shows only there."""


class Lease(BaseModel):
    """A lifetime that can be renewed or suspended, as E2B's timeout can. It ends running work too."""

    length_s: float
    ends_at: datetime | None = None
    """None while it is paused."""
    pauses_at_end: bool = False
    """Otherwise the session closes."""
    resumes_on_use: bool = False

    def renewed(self, length_s: float) -> Self:
        return self.model_copy(update={"length_s": length_s, "ends_at": now() + timedelta(seconds=length_s)})


class HeldOutput(BaseModel):
    """The end of a stream, which masking keeps back until it is known how the word goes on."""

    source: str
    """A kernel's id, or a command's."""
    stream: Literal["stdout", "stderr"]
    text: str
    parent: dict[str, Any] | None = None
    """The header of the request that a kernel's output answers."""


class Imprint(BaseModel):
    """What the host must know of a sandbox in order to talk to it, or to a copy of it."""

    session: str
    journal_position: int | None
    template: str | None
    """The blob that it started from, and that its memory is stored against."""


class Saved(BaseModel):
    format: Literal[1] = 1
    files: str
    """A blob's name."""
    files_left_out: int
    stored_bytes: int
    memory: str | None = None
    """Another's. It is None, as are the next two, where the backend saves files only."""
    origin: str | None = None
    imprint: Imprint | None = None
    memory_bytes: int = 0

    @property
    def blobs(self) -> tuple[str | None, ...]:
        return self.memory, self.files, self.imprint.template if self.imprint else None


class Likeness(BaseModel):
    """What a fork or a snapshot takes over from a session, besides its sandbox."""

    session: str
    image: Image
    limits: Limits
    env: dict[str, str]
    kernels: dict[str, str]
    kernel_folders: dict[str, str] = {}
    untold: dict[str, list[Loss]]
    has_egress: bool = True
    placeholder_seeds: list[str] = []


def new_seed() -> str:
    return secrets.token_hex(16)


def notebook_audience(kernel_id: str) -> str:
    return f"{kernel_id}/jupyter"


class SessionRecord(BaseModel):
    format: Literal[1] = 1
    id: str
    project_id: str
    name: str | None
    image: Image
    limits: Limits
    env: dict[str, str]
    metadata: dict[str, Any]
    retry_name: str | None = None
    """Stands for the request that made it, if that had an Idempotency-Key."""
    copy_of: str | None = None
    """The session that it was forked from, or that its snapshot was taken of."""
    lease: Lease | None = None
    is_one_shot: bool = False
    is_ephemeral: bool = False
    has_egress: bool = True
    placeholder_seeds: list[str] = Field(default_factory=lambda: [new_seed()])
    """Its own, then those of the sessions that it descends from, whose placeholders its memory may hold."""
    granted_env: dict[str, str] = Field({}, exclude=True)
    """What its project gives it now."""
    held_output: list[HeldOutput] = []
    belongs_to_jupyter: bool = False
    """It was made as a Jupyter kernel, and ends when that is shut down."""
    has_gateway_client: bool = False
    jupyter_sessions: dict[str, JupyterSession] = {}
    state: SessionState = "starting"
    close_reason: CloseReason | None = None
    created_at: datetime = Field(default_factory=now)
    last_activity: datetime = Field(default_factory=now)
    closed_at: datetime | None = None
    kernels: dict[str, str]
    """Kernelspec names by kernel id."""
    kernel_folders: dict[str, str] = {}
    """Of those that do not start in the workspace."""
    sandbox_id: str | None = None
    template: str | None = None
    journal_position: int = 0
    saved: Saved | None = None
    """While it is hibernated, unless it had lost its sandbox. Also beside one left for the next server."""
    jobs_made: int = 0
    untold: dict[str, list[Loss]] = {}
    """By audience. A notebook and a model that share a kernel must each be told."""

    @property
    def imprint(self) -> Imprint:
        return Imprint(session=self.id, journal_position=self.journal_position, template=self.template)

    def likeness(self) -> Likeness:
        untold = {key: list(losses) for key, losses in self.untold.items() if key in self.kernels}
        return Likeness(
            session=self.id,
            image=self.image,
            limits=self.limits,
            env=self.env,
            kernels=self.kernels,
            kernel_folders=self.kernel_folders,
            untold=untold,
            has_egress=self.has_egress,
            placeholder_seeds=self.placeholder_seeds,
        )

    @property
    def names(self) -> list[str]:
        return [name for name in (self.name, self.retry_name) if name]

    def is_past_lifetime(self) -> bool:
        ttl_s = self.limits.ttl_s
        return ttl_s is not None and (now() - self.created_at).total_seconds() >= ttl_s

    def audiences(self, kernel_id: str | None) -> list[str]:
        """Who must hear of a loss in one kernel, or in all. Notebooks count once one has run a cell."""
        kernels = [kernel_id] if kernel_id else [*self.kernels]
        notebooks = [audience for audience in map(notebook_audience, kernels) if audience in self.untold]
        return [*kernels, *notebooks, *([] if kernel_id else [COMMANDS])]

    def take_untold(self, audience: str) -> list[Loss]:
        losses, self.untold[audience] = self.untold.get(audience, []), []
        return losses

    def remember(self, audience: str, loss: Loss) -> None:
        losses = [known for known in self.untold.get(audience, []) if known != loss]
        # When there are too many, those that cost variables are the ones to keep.
        self.untold[audience] = sorted([*losses, loss], key=lambda known: known.state_lost)[-_MAX_LOSSES:]

    def kernel_arguments(self, kernel_id: str) -> dict[str, Any]:
        """What the supervisor needs to find a kernel, or to start it."""
        spec = self.image.kernelspecs[self.kernels[kernel_id]].model_dump()
        spec["cwd"] = self.kernel_folders.get(kernel_id)
        return {"kernel": kernel_id, "spec": spec, "granted_env": self.granted_env}

    def require_open(self) -> None:
        if self.state == "closed":
            code, why = _CLOSINGS.get(self.close_reason, ("session_closed", "is closed"))
            raise Gone(code, f"The session {why}, and its variables and files are gone. Create a new one.")

    def to_row(self, last_seq: int) -> SessionRow:
        return SessionRow(
            id=self.id,
            project_id=self.project_id,
            name=self.name,
            created_at=self.created_at.timestamp(),
            closed_at=self.closed_at.timestamp() if self.closed_at else None,
            close_reason=self.close_reason,
            last_seq=last_seq,
            document=self.model_dump_json(),
        )

    @classmethod
    def from_row(cls, row: SessionRow) -> Self:
        return cls.model_validate_json(row.document)
