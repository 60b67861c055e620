"""The native API's requests and results for projects, tokens, secrets and the audit log."""

from datetime import datetime
from typing import Annotated, Literal

from pydantic import ConfigDict, Field

from interpreter.common import limits
from interpreter.models.base import ANY_CASE, Identifier, Label, Request, Result, Seconds
from interpreter.models.policy import Pattern, Policy

Role = Literal["admin", "approver", "runner", "viewer"]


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
    role: Annotated[Role, ANY_CASE]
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
