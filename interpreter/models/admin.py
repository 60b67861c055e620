"""The native API's requests and results for projects, tokens, secrets and the audit log."""

from datetime import datetime
from typing import Annotated, Literal

from pydantic import BeforeValidator, ConfigDict, Field, StringConstraints

from interpreter.common import limits
from interpreter.models.base import Identifier, Label, Request, Result, Seconds

_ANY_CASE = BeforeValidator(lambda value: value.strip().lower() if isinstance(value, str) else value)
Role = Literal["admin", "approver", "runner", "viewer"]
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
    action: Annotated[Action, _ANY_CASE] = "allow"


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
    mask: list[Annotated[Mask, _ANY_CASE]] = Field([], max_length=16)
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
    requests_per_minute: Rate = 120_000
    executions_per_minute: Rate = 60_000
    """The rate limit of cells and commands together."""
    egress_requests_per_minute: Rate = 6000
    egress_upload_mb: Rate = 256
    """The most that one outbound request, or one tunnel, may send."""
    egress_download_mb: Rate = 2048


class ProjectRequest(Request):
    """A request to create a project."""

    org: Label
    """The organisation's name. An organisation is created with its first project."""
    name: Label
    policy: Policy = Policy()


class Project(Result):
    """A tenant, with its own sessions, tokens, secrets and policy."""

    id: str
    org: str
    name: str
    policy: Policy
    created_at: datetime


class TokenRequest(Request):
    """A request to create a token."""

    project_id: Identifier | None = None
    """The token's project. The default is the caller's own."""
    role: Annotated[Role, _ANY_CASE]
    ttl_s: Seconds | None = None
    session_id: Identifier | None = None
    """The id or name of a session. The token then reaches this session alone."""
    name: Label | None = None
    """A label that says who or what the token is for. The audit log shows it."""


class Token(Result):
    """A token's details, without its value."""

    id: str
    project_id: str
    role: Role
    name: str | None
    session_id: str | None
    created_at: datetime
    expires_at: datetime | None


class NewToken(Token):
    """A token that has just been created, with its value."""

    token: str
    """The token's value, shown only this once."""


class Identity(Result):
    """The project, role and permissions of the caller's token."""

    project_id: str
    project_name: str | None = None
    """None for a token that is bound to a session, whose holder may be an outsider."""
    role: Role | Literal["operator"]
    name: str | None
    session_id: str | None
    """The session that the token is bound to."""
    permissions: list[str]
    """The token's permissions, out of `read`, `run`, `approve`, `administer` and `operate`."""


class SecretRequest(Request):
    """A secret's value, and the hosts that it may be sent to."""

    value: str = Field(max_length=limits.MAX_SECRET_CHARS, repr=False)
    hosts: list[Pattern] = Field(min_length=1, max_length=limits.MAX_SECRET_HOSTS)
    """Host patterns. The policy must allow them too."""


class Secret(Result):
    """A secret's name and hosts, without its value."""

    name: str
    hosts: list[str]
    updated_at: datetime


class AuditRecord(Result):
    """A record of the audit log. docs/reference/audit-records.md gives each type's fields."""

    model_config = ConfigDict(extra="allow")

    format: int
    seq: int
    time: datetime
    type: str
    project_id: str
    session_id: str | None
    execution_id: str | None
    previous: str
    hash: str
    # A single server sends no such field. `exclude_if` keeps OpenAPI from calling it required.
    position: int | None = Field(default=None, exclude_if=lambda position: position is None)
    """In a cluster, its place among all nodes' records, for `after`. `seq` counts within one node's chain."""
