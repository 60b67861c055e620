"""A project's policy: its rules, quotas and rate limits."""

from typing import Annotated, Literal

from pydantic import Field, StringConstraints

from interpreter.common import limits
from interpreter.models.base import ANY_CASE, Request

Action = Literal["allow", "approve", "deny"]
Mask = Literal["email", "card", "key"]
Pattern = Annotated[str, Field(min_length=1, max_length=limits.MAX_PATTERN_CHARS)]
Method = Annotated[str, StringConstraints(strip_whitespace=True, to_upper=True, pattern=r"^[A-Za-z-]{1,32}$")]
Count = Annotated[int, Field(ge=0, le=10**9)]
Rate = Annotated[int, Field(ge=1, le=10**9)]


class EgressRule(Request):
    """A rule that allows or denies outbound requests, or holds them for approval."""

    match: Pattern
    """A host pattern, such as `*.example.com`, or a URL prefix."""
    methods: list[Method] | None = Field(None, min_length=1, max_length=32)
    action: Annotated[Action, ANY_CASE] = "allow"


class Judge(Request):
    """An HTTP service that decides whether code may run."""

    url: Pattern
    timeout_s: float = Field(10, gt=0, le=60)


class Policy(Request):
    """A project's rules, quotas and rate limits."""

    egress: list[EgressRule] = Field([], max_length=limits.MAX_EGRESS_RULES)
    """The rules for outbound requests. Where several match a request, the strictest holds."""
    deny: list[Pattern] = Field([], max_length=limits.MAX_CODE_RULES)
    """Regular expressions, in RE2's syntax. Code that has a match is rejected."""
    approve: list[Pattern] = Field([], max_length=limits.MAX_CODE_RULES)
    """Regular expressions, as in `deny`. Code that has a match waits for an approver."""
    judge: Judge | None = None
    mask: list[Annotated[Mask, ANY_CASE]] = Field([], max_length=16)
    approval_timeout_s: float = Field(900, gt=0, le=7 * 24 * 3600)
    max_sessions: Count | None = None
    """The most open sessions, hibernated or not."""
    total_memory_mb: Count | None = None
    """The most that the open sessions' `memory_mb` may add up to."""
    max_awake_sessions: Count | None = None
    """The most sessions that are not hibernated. Its idle ones hibernate to make room for its others."""
    max_saved_mb: Count | None = None
    """The most that its saved sessions and snapshots may take on the disk."""
    max_snapshots: Count | None = None
    total_volume_mb: Count | None = None
    """The most that its volumes' `size_mb` may add up to. With it, every new volume has a cap."""
    requests_per_minute: Rate = 120_000
    executions_per_minute: Rate = 60_000
    """The rate limit of cells and commands together."""
    egress_requests_per_minute: Rate = 6000
    egress_upload_mb: Rate = 256
    """The most that one outbound request, or one tunnel, may send."""
    egress_download_mb: Rate = 2048
