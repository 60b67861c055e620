"""The native API's requests and results for projects, tokens, secrets and the audit log."""

from datetime import datetime
from typing import Annotated, Any, Literal

from pydantic import ConfigDict, Field

from interpreter.common import limits
from interpreter.models.base import ANY_CASE, OPEN_ENUM, Identifier, Label, Request, Result, Seconds
from interpreter.models.policy import Pattern, Policy
from interpreter.models.users import Membership, Person
from interpreter.models.users import Role as Role

SecretKind = Literal["plain", "aws"]
_AwsText = Annotated[str, Field(max_length=2048)]
_MAX_AWS_SERVICES = 64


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


class PolicyText(Request):
    """A policy as it is typed."""

    text: str = Field(max_length=limits.MIB)
    """JSON or TOML."""


class PolicyProblem(Result):
    """A mistake in a policy's text."""

    message: str
    line: int | None


class PolicyCheck(Result):
    """A policy's text as the server reads it, or else what is wrong with it."""

    policy: Policy | None
    problems: list[PolicyProblem]


class AlertKey(Result):
    """The key that signs a project's alerts."""

    key: str
    """In the form that the libraries of Standard Webhooks take."""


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
    personal: bool = True
    """Whether a user's token is their own, and ends when they leave. An admin can make one that is not."""


class Token(Result):
    """A token's details, without its value."""

    id: str
    project_id: str
    role: Role
    name: str | None
    session_id: str | None
    created_at: datetime
    expires_at: datetime | None
    user: Person | None = None
    """The user whose own token it is."""
    is_sign_in: bool = False
    """Whether it was made by signing in. It then has all the user's roles, in all their projects."""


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
    user: Person | None = None
    """The user that the token stands for."""
    projects: list[Membership] = Field([])
    """The projects that a signed-in user can choose between."""


class SecretRequest(Request):
    """A secret's value, and the hosts that it is for. The fields after `kind` are for the kind `aws`."""

    value: str = Field(max_length=limits.MAX_SECRET_CHARS, repr=False)
    """For AWS, the secret access key."""
    hosts: list[Pattern] = Field(min_length=1, max_length=limits.MAX_SECRET_HOSTS)
    """Host patterns. The policy must allow them too."""
    kind: Annotated[SecretKind, ANY_CASE] = "plain"
    """The proxy puts a `plain` secret into requests' headers, and signs requests with an `aws` one."""
    access_key_id: _AwsText | None = None
    region: _AwsText | None = None
    """The region that code gets, and whose STS is asked. The default is us-east-1."""
    endpoint_url: _AwsText | None = None
    """The URL that code gets, for a server that is not AWS's. It must be one of `hosts`."""
    services: Annotated[list[_AwsText], Field(min_length=1, max_length=_MAX_AWS_SERVICES)] | None = None
    """The signing names of the services that code may call. The default is S3 and other data services."""
    role_arn: _AwsText | None = None
    """A role to assume. Each session then has short-lived credentials of its own."""
    session_policy: dict[str, Any] | Annotated[str, Field(max_length=64 * limits.KIB)] | None = None
    """An IAM policy that narrows the role, as an object or as JSON text."""
    external_id: _AwsText | None = None
    """The external id that the role's trust policy asks for."""
    sts_endpoint_url: _AwsText | None = None
    """Where the role is assumed, in place of the server's choice. The policy must allow it."""


def _if_set() -> Any:
    return Field(default=None, exclude_if=lambda value: value is None)


class Secret(Result):
    """A secret without its value. One of the kind `aws` also has the other fields that it was set with."""

    name: str
    hosts: list[str]
    updated_at: datetime
    kind: Annotated[SecretKind, OPEN_ENUM] = "plain"
    access_key_id: str | None = _if_set()
    region: str | None = _if_set()
    endpoint_url: str | None = _if_set()
    services: list[str] | None = _if_set()
    role_arn: str | None = _if_set()
    session_policy: dict[str, Any] | None = _if_set()
    external_id: str | None = _if_set()
    sts_endpoint_url: str | None = _if_set()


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
