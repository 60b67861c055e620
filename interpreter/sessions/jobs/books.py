"""What is stored of a job beyond what clients see."""

from typing import Literal

from pydantic import BaseModel, Field

from interpreter.models import Cause, Preview, Status
from interpreter.sandbox.journal import StopReason
from interpreter.sessions.messages import Json
from interpreter.sessions.record import Imprint, Loss


class Origin(BaseModel):
    """The Jupyter request that an execution came from."""

    client: str
    header: Json
    stop_on_error: bool


class Undo(BaseModel):
    """The way back to before a cell."""

    checkpoint: str
    imprint: Imprint
    untold: dict[str, list[Loss]]
    failure: tuple[Status, Cause | None] | None = None
    """How the cell ended. It is shown only when the rollback is over."""


class Bookkeeping(BaseModel):
    format: Literal[1] = 1
    number: int
    idempotency_key: str | None
    fingerprint: str
    first_seq: int | None = None
    last_seq: int | None = None
    stop_reason: StopReason | None = None
    discarded_bytes: int = 0
    origin: Origin | None = None
    undo: Undo | None = None
    actor: dict[str, str | None] | None = None
    screened_text: str | None = None
    """With the next, for approvers. Kept only while it is held."""
    preview: Preview | None = None
    launch: Json = Field(default_factory=dict)
    """What a new server needs in order to start it, beyond the model. Kept only until it is delivered."""
