"""Results about the server as a whole: health, pools, nodes, and the body of an error."""

from datetime import datetime
from typing import Annotated, Literal

from interpreter.models.base import (
    OPEN_ENUM,
    Result,
)
from interpreter.models.sessions import (
    Limits,
)

NodeState = Literal["serving", "draining", "stopped", "dead"]


class Health(Result):
    """The answer to a liveness check."""

    status: Literal["ok"] = "ok"


class Readiness(Result):
    """The answer to a readiness check, sent with 200 when the server is ready and with 503 when not."""

    status: Literal["ready", "failing"]
    failing: list[str]
    """The names of the parts that are failing."""


class Stock(Result):
    """The template and the pool that are ready for new sessions of one image and limits profile."""

    image: str
    limits: Limits
    for_volumes: bool = False
    """Whether it is for sessions that mount volumes. Those have a template, and no pool."""
    has_template: bool
    ready: int
    """The number of sandboxes waiting in the pool."""
    target: int = 0
    """The number that the pool is being filled or emptied to, which follows demand."""


class Node(Result):
    """One server of a cluster."""

    name: str
    url: str | None
    """Where the other nodes reach it. None for a single server."""
    state: Annotated[NodeState, OPEN_ENUM]
    """`dead` means that its lease has run out."""
    version: str
    sessions: int
    """How many sessions it holds, awake or lately used."""
    awake_sessions: int
    load: float
    """The part of its room that is taken, by whichever ceiling is nearest. 1 is full."""
    started_at: datetime


class ErrorDetail(Result):
    """An error's stable code, and its message for a person."""

    code: str
    message: str


class ErrorBody(Result):
    """The body of an error response."""

    error: ErrorDetail
