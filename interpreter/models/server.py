"""Results about the server as a whole: health, images, pools, and the body of an error."""

from typing import Literal

from interpreter.models.base import (
    Result,
)
from interpreter.models.sessions import (
    Limits,
)


class Health(Result):
    """The answer to a liveness check."""

    status: Literal["ok"] = "ok"


class Readiness(Result):
    """The answer to a readiness check, sent with 200 when the server is ready and with 503 when not."""

    status: Literal["ready", "failing"]
    failing: list[str]
    """The names of the parts that are failing."""


class Image(Result):
    """An image that sessions can run in."""

    name: str
    languages: list[str]
    is_default: bool


class Stock(Result):
    """The template and the pool that are ready for new sessions of one image and limits profile."""

    image: str
    limits: Limits
    has_template: bool
    ready: int
    """The number of sandboxes waiting in the pool."""


class ErrorDetail(Result):
    """An error's stable code, and its message for a person."""

    code: str
    message: str


class ErrorBody(Result):
    """The body of an error response."""

    error: ErrorDetail
