"""A session's stored record: all that a new server needs in order to resume it."""

import copy
import hashlib
import json
import secrets
from collections.abc import Mapping
from datetime import datetime, timedelta
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

from interpreter.common.clock import now
from interpreter.errors import Gone
from interpreter.models import CloseReason, Limits, Loss, SessionState, VolumeMount
from interpreter.models.users import Person
from interpreter.policy.roles import Principal, scoped
from interpreter.sandbox.contract import Image
from interpreter.sessions.state.background_output import BackgroundOutput
from interpreter.sessions.state.notices import COMMANDS_AUDIENCE, PendingNotices, notebook_audience
from interpreter.sessions.state.saved import CloneSpec, SandboxIdentity, SavedState
from interpreter.sessions.state.stored import DocumentFormat, Stored
from interpreter.sessions.state.terminals import StoredTerminal
from interpreter.store.rows import Alias, HibernatedRow, SessionLookups, SessionRow
from interpreter.store.sealing import EnvSealer

DEFAULT_KERNELSPEC = "python3"
_CLOSED_ERRORS: dict[CloseReason | None, tuple[str, str]] = {
    "idle_timeout": ("session_expired", "has expired: it was idle for too long"),
    "ttl": ("session_expired", "has expired: its ttl_s is over"),
    "evicted": (
        "session_expired",
        "was closed to make room: it was ephemeral and idle, and its project had more than its share "
        "of a full server",
    ),
    "deleted": ("session_closed", "was deleted"),
    "shutdown": ("session_closed", "ended with the server"),
    "start_failed": ("session_closed", "could not be started"),
}


class JupyterSession(BaseModel):
    """What Jupyter calls a session: a document's path, bound to a kernel."""

    path: str
    name: str
    type: str
    kernel_id: str
    is_pinned: bool
    """Whether it was made under the session's own URL. If so, it shows only there."""


class E2bTimeout(BaseModel):
    """E2B's sandbox timeout: a lifetime that can be renewed or paused, and that ends running work too."""

    length_s: float
    ends_at: datetime | None = None
    """When it runs out, or None while it is paused."""
    pauses_at_end: bool = False
    """Whether the session then hibernates, rather than closes."""
    resumes_on_use: bool = False

    def renewed(self, length_s: float) -> Self:
        """Return a copy that runs out `length_s` from now."""
        return self.model_copy(update={"length_s": length_s, "ends_at": now() + timedelta(seconds=length_s)})


class HeldOutput(BaseModel):
    """The end of a stream, which masking keeps back until it is known how the word goes on."""

    source: str
    """The id of the kernel or the command that wrote it."""
    stream: Literal["stdout", "stderr"]
    text: str
    parent: dict[str, Any] | None = None
    """The header of the request that a kernel's output answers."""


def new_placeholder_seed() -> str:
    return secrets.token_hex(16)


def blob_sizes(saved: SavedState | None) -> dict[str, int]:
    """Return all blobs that a restore needs, with their sizes. A template is the server's, and counts 0."""
    return dict.fromkeys(filter(None, saved.blobs), 0) | saved.sizes if saved else {}


class SessionRecord(Stored):
    """The stored fields of a session, grouped by the one part that changes them."""

    model_config = ConfigDict(arbitrary_types_allowed=True)

    # Fixed at creation.
    format: DocumentFormat = 2
    id: str
    project_id: str
    name: str | None
    volumes: list[VolumeMount] = Field(default_factory=list)
    idempotency_name: str | None = Field(None, alias="retry_name")
    """A hidden name by which a retry finds the session, if its request had an Idempotency-Key."""
    copy_of: str | None = None
    """The id of the session that it was forked from, or that its snapshot was taken of."""
    is_one_shot: bool = False
    batch_id: str | None = None
    """The batch whose run it is for."""
    is_ephemeral: bool = False
    has_egress: bool = True
    placeholder_seeds: list[str] = Field(default_factory=lambda: [new_placeholder_seed()])
    """Seeds of secrets' placeholders: its own, then its ancestors', which its memory may still hold."""
    belongs_to_jupyter: bool = False
    """Whether it was made as a Jupyter kernel, and so ends when that is shut down."""
    created_at: datetime = Field(default_factory=now)
    owner: Person | None = None
    """The user that it is private to."""
    account: str = ""
    """Whom its usage counts for within its project."""

    # Changed by the methods below.
    image: Image
    plain_env: dict[str, str] = Field(default_factory=dict, alias="env", exclude=True, repr=False)
    """A new session's `env`, until `seal_with` encrypts it. It is never stored."""
    sealed_env: str | None = None
    sealer: EnvSealer | None = Field(None, exclude=True)
    last_activity: datetime = Field(default_factory=now)
    last_attended: datetime | None = None
    """When an open notebook or a pending approval last kept it from counting as unused."""
    pending_notices: PendingNotices = Field(default_factory=PendingNotices, alias="untold")
    revision: int = 0
    """Counts the requests and losses that may have changed variables or files. Hibernation does not count."""

    # Changed by `SessionUpdater`, and the limits through its `MemoryAccount`.
    limits: Limits
    metadata: dict[str, Any]

    # Changed by `share`.
    shared_with: list[Person] = Field(default_factory=list)
    is_shared_with_project: bool = False

    # Changed by `StateMachine`.
    state: SessionState = "starting"
    close_reason: CloseReason | None = None
    closed_at: datetime | None = None

    # Changed by `SandboxController`.
    sandbox_id: str | None = None
    template: str | None = None
    restore_timeouts: int = 0
    """How often in a row its saved memory has failed to answer in time."""

    allows_memory_loss: bool = Field(False, exclude=True)
    """Whether the client would rather go on with the files alone than wait for a node that can do better."""

    # Changed by a cluster's `Coordinator`.
    epoch: int = 0
    """The number of the claim by which its node holds it."""
    taken_over_at: datetime | None = None
    """When it was last taken from a node that had died while it was awake."""
    lost_with_node: str | None = None
    """That node's name, until `Session.reload` has told of the loss."""
    unfit_nodes: list[str] = Field(default_factory=list)
    """The ids of the nodes that have failed to restore its memory."""

    # Changed by `Approvals`.
    pending_approvals: set[str] = Field(default_factory=set, exclude=True)

    # Changed by `LastSave`.
    saved: SavedState | None = None
    """The newest save. The session wakes from it, and goes on from it if its sandbox is lost."""
    unsaved_since: datetime | None = None
    """Since when the sandbox may hold changes that `saved` lacks."""

    # Changed by `JournalDispatcher`.
    last_loss: Loss | None = None
    journal_position: int = 0
    held_output: list[HeldOutput] = Field(default_factory=list)
    background_output: dict[str, BackgroundOutput] = Field(default_factory=dict)
    """What each kernel's next result has yet to show."""

    # Changed by `Tracer`.
    trace_cursor: str | None = None
    """The last batch of its sandbox's trace that is in the audit log."""

    # Changed by `Kernels`.
    kernels: dict[str, str]
    """Kernelspec names by kernel id."""
    kernel_folders: dict[str, str] = Field(default_factory=dict)
    """Working directories, for the kernels that do not start in the workspace."""
    jupyter_sessions: dict[str, JupyterSession] = Field(default_factory=dict)
    has_gateway_client: bool = False

    # Changed by `Terminals`, and by `end_terminal`.
    terminals: dict[str, StoredTerminal] = Field(default_factory=dict)

    # Changed by `JobSubmitter`, `E2bTimer` and `SessionEgress`, in that order.
    jobs_made: int = 0
    e2b_timeout: E2bTimeout | None = Field(None, alias="lease")
    granted_env: dict[str, str] = Field(default_factory=dict, exclude=True)
    """The environment variables that its project gives it now. They are not stored."""

    @model_validator(mode="after")
    def _read_one_shot_name(self) -> Self:
        # Release 0.1.0 stored a one-shot session's hidden name as its name.
        if self.is_one_shot and self.name:
            self.name, self.idempotency_name = None, self.name
        return self

    @property
    def env(self) -> dict[str, str]:
        """Its own environment variables. Raises `Unavailable` for as long as their key is missing."""
        if self.sealed_env is None:
            return self.plain_env
        assert self.sealer is not None
        return self.sealer.open(self.id, self.sealed_env)

    @property
    def owner_id(self) -> str | None:
        return self.owner.id if self.owner else None

    @property
    def readers(self) -> str:
        """The ids of the users that it is private to, with spaces between. Empty if it is not private."""
        if self.owner is None or self.is_shared_with_project:
            return ""
        return " ".join(user.id for user in (self.owner, *self.shared_with))

    def is_open_to(self, principal: Principal) -> bool:
        return principal.can_access(self.project_id, self.id) and principal.is_among(self.readers)

    def has_metadata(self, wanted: Mapping[str, str]) -> bool:
        """Return whether its metadata has these values. One that is not text counts as its JSON."""
        own = {k: v if isinstance(v, str) else json.dumps(v) for k, v in self.metadata.items() if k in wanted}
        return own == wanted

    @property
    def names(self) -> list[str]:
        """The names that find it within its project, the hidden one included."""
        return [scoped(self.owner_id, name) for name in (self.name, self.idempotency_name) if name]

    @property
    def lookup_name(self) -> str | None:
        """The name that still finds it once it has closed. A one-shot session's result outlives it."""
        name = self.idempotency_name if self.is_one_shot else self.name
        return name and scoped(self.owner_id, name)

    @property
    def aliases(self) -> frozenset[Alias]:
        """All that finds it within its project, besides its id."""
        notebooks = {key: found for key, found in self.jupyter_sessions.items() if not found.is_pinned}
        return frozenset(
            [
                *(Alias("name", name) for name in self.names),
                *(Alias("kernel", kernel_id) for kernel_id in self.kernels if kernel_id != self.id),
                *(Alias("notebook", notebook_id) for notebook_id in notebooks),
                *(Alias("path", scoped(self.owner_id, notebook.path)) for notebook in notebooks.values()),
            ]
        )

    @property
    def unused_since(self) -> datetime:
        """The time from which its idle timeout counts."""
        return max(self.last_activity, self.last_attended or self.last_activity)

    @property
    def saved_at(self) -> datetime | None:
        """The time of the newest save. Release 0.1.0 stored none, and saved a session after its last use."""
        return (self.saved.saved_at or self.last_activity) if self.saved else None

    @property
    def sandbox_identity(self) -> SandboxIdentity:
        return SandboxIdentity(
            session=self.id, journal_position=self.journal_position, template=self.template
        )

    def clone_spec(self) -> CloneSpec:
        return CloneSpec(
            session=self.id,
            image=self.image,
            limits=self.limits,
            volumes=self.volumes,
            env=self.env,
            kernels=self.kernels,
            kernel_folders=self.kernel_folders,
            pending_notices=self.pending_notices.copy_of(self.kernels),
            background_output=copy.deepcopy(self.background_output),
            terminals=[t.copy_for(self.id) for t in self.terminals.values() if t.is_running],
            has_egress=self.has_egress,
            placeholder_seeds=self.placeholder_seeds,
        )

    def seal_with(self, sealer: EnvSealer) -> None:
        """Take the sealer of the database that stores the record, and encrypt a new session's `env`."""
        self.sealer = sealer
        if self.plain_env:
            self.sealed_env, self.plain_env = sealer.seal(self.id, self.plain_env), {}

    def touch(self) -> None:
        """Note that the session was used just now."""
        self.last_activity = now()

    def attend(self) -> None:
        """Note that an open notebook or a pending approval waits on the session just now."""
        self.last_attended = now()

    def switch_image(self, image: Image) -> None:
        """Move to another image. Kernels of a kind that it lacks become of its first kind."""
        self.image = image
        known = image.kernelspecs
        self.kernels = {
            key: spec if spec in known else image.first_kernelspec for key, spec in self.kernels.items()
        }

    def erase_user_data(self) -> None:
        """Drop what a closed session's record must not keep: `env` may hold passwords."""
        self.sealed_env, self.plain_env = None, {}
        self.held_output.clear()
        self.background_output.clear()
        self.terminals.clear()

    def advance_revision(self) -> None:
        self.revision += 1

    def is_past_lifetime(self) -> bool:
        ttl_s = self.limits.ttl_s
        return ttl_s is not None and (now() - self.created_at).total_seconds() >= ttl_s

    def audiences(self, kernel_id: str | None) -> list[str]:
        """List who must hear of a loss in one kernel, or in all. Notebooks count once one has run a cell."""
        kernels = [kernel_id] if kernel_id else [*self.kernels]
        notebooks = filter(self.pending_notices.knows, map(notebook_audience, kernels))
        return [*kernels, *notebooks, *([] if kernel_id else [COMMANDS_AUDIENCE])]

    def kernel_arguments(self, kernel_id: str, kernelspec: str | None = None) -> dict[str, Any]:
        """Return what the supervisor needs to find or start a kernel. A removed one needs `kernelspec`."""
        spec = self.image.kernelspecs[kernelspec or self.kernels[kernel_id]].model_dump()
        spec["cwd"] = self.kernel_folders.get(kernel_id)
        return {"kernel": kernel_id, "spec": spec, "granted_env": self.granted_env}

    def require_open(self) -> None:
        if self.state == "closed":
            code, why = _CLOSED_ERRORS.get(self.close_reason, ("session_closed", "is closed"))
            raise Gone(code, f"The session {why}, and its variables and files are gone. Create a new one.")

    def to_row(self, last_seq: int) -> SessionRow:
        assert not self.plain_env, "an env that was not sealed would be lost"
        return SessionRow(
            id=self.id,
            project_id=self.project_id,
            name=self.lookup_name,
            created_at=self.created_at.timestamp(),
            closed_at=self.closed_at.timestamp() if self.closed_at else None,
            close_reason=self.close_reason,
            last_seq=last_seq,
            document=self.model_dump_json(),
            readers=self.readers,
        )

    def lookups(self) -> SessionLookups:
        """Return the rows that are stored beside the record, for queries."""
        if self.state != "hibernated":
            return SessionLookups(blob_sizes(self.saved), account=self.account)
        return SessionLookups(blob_sizes(self.saved), self.summary(), self.aliases, self.account)

    def summary(self) -> HibernatedRow:
        """Return what lists and expiry need to know of an open session."""
        created_at = self.created_at.timestamp()
        ends = [created_at + self.limits.ttl_s] if self.limits.ttl_s is not None else []
        if self.e2b_timeout and self.e2b_timeout.ends_at:
            ends.append(self.e2b_timeout.ends_at.timestamp())
        origin = self.saved.origin if self.saved else None
        return HibernatedRow(
            id=self.id,
            project_id=self.project_id,
            created_at=created_at,
            memory_mb=self.limits.memory_mb,
            is_e2b=self.e2b_timeout is not None,
            has_notebook=any(not found.is_pinned for found in self.jupyter_sessions.values()),
            unused_since=self.unused_since.timestamp(),
            ends_at=min(ends, default=None),
            assets=hashlib.sha256(f"{self.image.digest} {origin or ''}".encode()).hexdigest(),
            last_activity=self.last_activity.timestamp(),
            image_name=self.image.name,
            kernels=json.dumps({} if self.is_one_shot else self.kernels),
        )

    @classmethod
    def from_row(cls, row: SessionRow) -> Self:
        return cls.model_validate_json(row.document)
