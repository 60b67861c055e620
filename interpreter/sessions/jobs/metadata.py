"""What is stored of a job beyond what clients see."""

from datetime import datetime
from typing import Literal

from pydantic import BaseModel, Field

from interpreter.models import Cause, FunctionCall, FunctionDeclaration, Preview, Status
from interpreter.sandbox.journal import StopReason
from interpreter.sessions.messages import Json
from interpreter.sessions.state.notices import PendingNotices
from interpreter.sessions.state.saved import SandboxIdentity
from interpreter.sessions.state.stored import Stored


class JupyterRequest(BaseModel):
    """The Jupyter request that an execution came from."""

    client: str
    header: Json
    stop_on_error: bool


class RollbackPoint(Stored):
    """The state before a cell, to go back to if it fails."""

    checkpoint: str
    """The id of a staged checkpoint."""
    identity: SandboxIdentity = Field(alias="imprint")
    pending_notices: PendingNotices = Field(alias="untold")
    failure: tuple[Status, Cause | None] | None = None
    """How the cell ended. It is shown only when the rollback is over."""


class Fetch(Stored):
    """The files to read for a run's result."""

    paths: list[str]
    outcome: tuple[Status, Cause | None] | None = None
    """How the cell ended. It is shown only when they have been read."""
    stopped_at: datetime | None = None


class OpenCall(Stored):
    """A function call whose code waits for a reply. It has one of `unchecked`, `checked` and `refusal`."""

    made_at: datetime
    size: int
    unchecked: str | None = None
    """The JSON that the code sent."""
    checked: FunctionCall | None = None
    refusal: str | None = None


class Functions(Stored):
    """The functions that a cell may call, and its calls so far."""

    format: Literal[1] = 1
    declarations: list[FunctionDeclaration]
    timeout_s: float
    calls_made: int = 0
    open_calls: dict[int, OpenCall] = Field(default_factory=dict)
    """By the supervisor's numbers, oldest first."""


class JobMetadata(Stored):
    """The server's own notes on a job."""

    format: Literal[1] = 1
    number: int
    """Its place among the session's jobs, from 1."""
    idempotency_key: str | None = None
    fingerprint: str = ""
    """The fingerprint of the request that came with that key."""
    first_seq: int | None = None
    last_seq: int | None = None
    stop_reason: StopReason | None = None
    stop_note: str | None = None
    """Why it was stopped, where the reason's usual note would mislead."""
    discarded_bytes: int = 0
    functions: Functions | None = None
    """Kept only until its code is over."""
    fetch: Fetch | None = None
    """Kept only until it has ended."""
    jupyter_request: JupyterRequest | None = Field(None, alias="origin")
    rollback_point: RollbackPoint | None = Field(None, alias="undo")
    actor: dict[str, str | None] | None = None
    screened_text: str | None = None
    """What the guards saw, for approvers. It is kept, as is `preview`, only while the job is held."""
    preview: Preview | None = None
    copied_revision: int | None = None
    """The session's revision when it was copied for a dry run of this job."""
    launch_arguments: Json = Field(default_factory=dict, alias="launch")
    """What a new server needs in order to start it, beyond the model. Kept only until it is delivered."""
