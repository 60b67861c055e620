"""Requests and results for batches of runs."""

from datetime import datetime
from typing import Annotated, Any, Literal

from pydantic import Field

from interpreter.common import limits
from interpreter.models.base import OPEN_ENUM, Metadata, Page, Request, Result
from interpreter.models.jobs import Execution, RunRequest

BatchState = Literal["running", "cancelling", "finished", "cancelled"]


class BatchRequest(Request):
    """A request to run many programs, each in a fresh sandbox."""

    max_json_bytes = limits.MAX_RUN_BYTES

    runs: list[RunRequest] = Field(min_length=1, max_length=limits.MAX_BATCH_RUNS)
    """Each has the fields of /v1/run. None may be `ephemeral` or have `functions`, and `wait` is ignored."""
    metadata: Metadata = Field({})
    reuse_sandboxes: bool = False
    """Run each as a plain Python script, not a cell, in a sandbox that the last run has left clean.

    That is much quicker for short programs, but one that means to can affect this batch's later results.
    """


class Batch(Result):
    """A batch of runs, and how far it has got."""

    id: str
    project_id: str
    state: Annotated[BatchState, OPEN_ENUM]
    """`finished` once every run has ended, with whatever status."""
    total: int
    counts: dict[str, int]
    """How many runs have each status. A status that none has is left out."""
    metadata: dict[str, Any]
    reuse_sandboxes: bool
    note: str | None = None
    """Why the server cancelled it, if it did."""
    created_at: datetime
    finished_at: datetime | None = None


class BatchResult(Execution):
    """One run of a batch. Its ids are empty until it has ended, and stay so if it was never started."""

    index: int
    """Its place in `runs`, from 0."""
    metadata: dict[str, Any]


class BatchPage(Page[BatchResult], Batch):
    """A batch, with a page of its results in the order of `runs`."""
