"""The setting `oidc`: the issuers that users sign in with, and the roles that their groups give them."""

from typing import Annotated, Literal, Self
from urllib.parse import urlsplit

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    SecretStr,
    StringConstraints,
    model_validator,
)

from interpreter.common import limits

_Text = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1, max_length=500)]
_ANY_CASE = BeforeValidator(lambda value: value.strip().lower() if isinstance(value, str) else value)
DISCOVERY_PATH = "/.well-known/openid-configuration"


def check_issuer_url(url: str) -> str:
    """Refuse a URL by which keys or secrets would cross a network unencrypted."""
    parts = urlsplit(url)
    is_loopback = parts.hostname in ("127.0.0.1", "::1", "localhost")
    if not parts.hostname or not (parts.scheme == "https" or (parts.scheme == "http" and is_loopback)):
        raise ValueError("it looks like https://login.example.com. Plain HTTP is for loopback only")
    return url


class Grant(BaseModel):
    """A role in a project, for the members of a group."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    group: _Text
    project: _Text | None = None
    """An id, a name or `org/name`. The operator's role needs none."""
    role: Annotated[Literal["admin", "approver", "runner", "viewer", "operator"], _ANY_CASE]

    @model_validator(mode="after")
    def _require_a_project(self) -> Self:
        if self.project is None and self.role != "operator":
            raise ValueError(f"the grant of {self.role} to {self.group!r} needs a project")
        return self


class IssuerSettings(BaseModel):
    """An OpenID Connect provider, and this server's registration with it."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    issuer: Annotated[
        _Text, AfterValidator(check_issuer_url), AfterValidator(lambda url: url.removesuffix(DISCOVERY_PATH))
    ]
    client_id: _Text
    client_secret: SecretStr | None = None
    audience: _Text | None = None
    """What the API's JWTs must have in `aud`. The default is `client_id`."""
    groups_claim: _Text = "groups"
    grants: list[Grant] = Field(default_factory=list, max_length=limits.MAX_GRANTS)
    org: _Text | None = None
    """The one organisation whose projects it may grant."""
    scopes: list[_Text] | None = Field(None, max_length=100)
    sign_in_lasts_s: float = Field(7 * 24 * 3600, ge=60, le=365 * 24 * 3600)
    recheck_every_s: float = Field(900, ge=1, le=24 * 3600)

    @property
    def key(self) -> str:
        """The issuer as it is compared and stored. Providers differ on the last slash."""
        return self.issuer.rstrip("/")

    @model_validator(mode="after")
    def _keep_to_its_organisation(self) -> Self:
        if self.org and any(grant.role == "operator" for grant in self.grants):
            raise ValueError(f"the issuer of the organisation {self.org!r} cannot grant the role operator")
        return self


def check_issuers(issuers: list[IssuerSettings]) -> list[IssuerSettings]:
    if len({each.key for each in issuers}) < len(issuers):
        raise ValueError("an issuer is listed twice. List it once, with no org and with all its grants")
    if len({each.org and each.org.lower() for each in issuers}) < len(issuers):
        raise ValueError("the server may have one issuer with no org, and each organisation one of its own")
    return issuers
