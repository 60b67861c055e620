"""What is stored of a job beyond what clients see."""

from typing import Literal

from pydantic import BaseModel, Field

from interpreter.models import Cause, Preview, Status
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
    discarded_bytes: int = 0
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
