"""The native API's results for usage."""

from datetime import datetime
from typing import Literal

from pydantic import Field

from interpreter.models.base import Page, Result

Grouping = Literal["project", "user"]
Interval = Literal["hour", "day"]


class UsageItem(Result):
    """What a project, or one user in it, used in a period or in one interval of it."""

    project_id: str
    project_name: str | None
    """None once the project is deleted."""
    org: str | None
    user_id: str | None = None
    """With `group_by=user`: a user's id, `chat:` and a chat's user, or `token:` and a token's name."""
    user: str | None = None
    """That user's name. None for the sessions of the operator's token, and of tokens with no name."""
    start: datetime | None = None
    """With `interval`, when this item's begins."""
    cpu_seconds: float
    memory_mb_seconds: float
    """The memory that sandboxes took on the host, times how long they did."""
    executions: int
    """The cells and commands that were started."""
    saved_bytes: int
    """What its saved sessions and snapshots took at the end."""
    egress_bytes: int
    """The bytes sent and received through the proxy."""


class UsageReport(Page[UsageItem]):
    """Usage in a period. It has one page."""

    notes: list[str] = Field([])
    """What this server cannot measure."""
