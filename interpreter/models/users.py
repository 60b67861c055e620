"""The native API's requests and results for signing in, and for the users who have."""

from datetime import datetime
from typing import Literal

from pydantic import Field

from interpreter.models.base import Label, Request, Result

Role = Literal["admin", "approver", "runner", "viewer"]


class Person(Result):
    """A user who has signed in."""

    id: str
    name: str
    """Their e-mail address or user name, as the issuer gives it."""


class Membership(Result):
    """The roles that a user's groups give them in one project."""

    project_id: str
    project_name: str
    org: str
    roles: list[Role]


class User(Person):
    """A user, with what the issuer last said of them."""

    issuer: str
    subject: str
    groups: list[str]
    """Those of their groups that a grant names."""
    is_operator: bool
    projects: list[Membership]
    created_at: datetime
    confirmed_at: datetime
    """When the issuer last vouched for them, to within an hour."""
    removed_at: datetime | None


class SignInOptions(Result):
    """The ways in which one can sign in to a server."""

    has_default: bool
    """Whether one can sign in without naming an organisation."""
    has_organisations: bool
    """Whether any organisation has an issuer besides that one."""


class SignInRequest(Request):
    """A request to begin signing in."""

    org: Label | None = None
    """The organisation whose issuer to use, in place of the default one."""
    return_to: Literal["console", "loopback", "page"] = "console"
    """Where the browser takes the code: to the console, to `port` on 127.0.0.1, or to a page to copy."""
    port: int | None = Field(None, ge=1024, le=65535)


class PendingSignIn(Result):
    """A sign-in that waits for the user."""

    url: str
    """The issuer's page, to open in a browser."""
    state: str
    """Comes back with the code. Ignore a code that comes with another."""
    code_verifier: str
    """PKCE's secret. Keep it until the code comes."""


class SignInCode(Request):
    """A request to finish signing in."""

    state: str = Field(max_length=2048)
    code: str = Field(min_length=1, max_length=8192, repr=False)
    code_verifier: str = Field(pattern=r"^[A-Za-z0-9._~-]{43,128}$", repr=False)


class SignedIn(Result):
    """A finished sign-in."""

    token: str
    """A token that stands for the user in all their projects. Add `~` and a project's id to choose one."""
    expires_at: datetime
    user: User
