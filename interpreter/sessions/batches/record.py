"""What is stored of a batch, apart from its runs."""

from datetime import datetime
from typing import Any, Literal

from pydantic import BaseModel, Field

from interpreter import models
from interpreter.common.clock import now

BATCH_KIND = "batch"
State = Literal["submitting", "running", "cancelling", "finished", "cancelled", "deleted"]
"""Clients never see the first and the last, in which a batch's rows are being written or removed."""

TRANSITIONS: dict[State, frozenset[State]] = {
    "submitting": frozenset({"running", "deleted"}),
    "running": frozenset({"cancelling", "finished"}),
    "cancelling": frozenset({"cancelled"}),
    "finished": frozenset({"deleted"}),
    "cancelled": frozenset({"deleted"}),
    "deleted": frozenset(),
}


class BatchRecord(BaseModel):
    """A batch's document in the registry."""

    format: Literal[1] = 1
    """The version of this document, and of the batch's rows."""
    id: str
    project_id: str
    token_id: str
    """The `reference` of the principal that its runs are made as."""
    owner_id: str | None = None
    """The user that it is private to."""
    idempotency_name: str | None
    fingerprint: str
    total: int
    memory_mb: int
    """The most memory that any of its runs may use."""
    metadata: dict[str, Any]
    reuse_sandboxes: bool = False
    created_at: datetime = Field(default_factory=now)

    state: State = "submitting"
    size: int
    """The bytes that its rows took when it was submitted, or when it ended."""
    note: str | None = None
    counts: dict[str, int] = Field(default_factory=dict)
    """Set when it ends."""
    finished_at: datetime | None = None

    @property
    def is_visible(self) -> bool:
        return self.state not in ("submitting", "deleted")

    @property
    def is_active(self) -> bool:
        """Whether nodes have work to do for it."""
        return self.state in ("running", "cancelling")

    def view(self, counts: dict[str, int]) -> models.Batch:
        return models.Batch.model_validate(self.model_dump() | {"counts": counts})
