"""Results about the server as a whole: health, images, pools, and the body of an error."""

from typing import Literal

from interpreter.models.base import (
    Result,
)
from interpreter.models.sessions import (
    Limits,
)


class Health(Result):
    status: Literal["ok"] = "ok"


class Readiness(Result):
    """Whether the server can take work. `GET /readyz` sends it with 200 when ready, and with 503 when not."""

    status: Literal["ready", "failing"]
    failing: list[str]
    """The names of the parts that are failing."""


class Image(Result):
    name: str
    languages: list[str]
    is_default: bool


class Stock(Result):
    """What is ready for new sessions of one image and limits profile."""

    image: str
    limits: Limits
    has_template: bool
    ready: int
    """Sandboxes waiting in the pool."""


class ErrorDetail(Result):
    code: str
    message: str


class ErrorBody(Result):
    error: ErrorDetail
