"""Finds out which of the chat's users a request is for."""

import base64
from dataclasses import dataclass
from typing import Annotated

from pydantic import Field, TypeAdapter, ValidationError

from interpreter.api.librechat import ids
from interpreter.api.routing import LenientModel
from interpreter.errors import Invalid, Unauthorized
from interpreter.policy.roles import Principal

_Name = Annotated[str, Field(min_length=1, max_length=256, pattern=r"^\P{Cc}+$")]
_NAME = TypeAdapter(_Name)


class _Claims(LenientModel):
    sub: _Name
    tenant_id: _Name | None = None


@dataclass(frozen=True)
class ChatPrincipal(Principal):
    """LibreChat's token, acting for one of the chat's users."""

    user: str | None = None
    tenant: str | None = None
    has_jwt: bool = False
    """Whether LibreChat names the user in every request. Otherwise it does so only in those about files."""

    @property
    def actor(self) -> dict[str, str | None]:
        return {**super().actor, **self.user_fields}

    @property
    def account(self) -> str:
        return f"chat:{'/'.join(filter(None, (self.tenant, self.user)))}" if self.user else super().account

    @property
    def user_fields(self) -> dict[str, str]:
        """The user, as audit records and a session's metadata have it."""
        return {name: value for name, value in (("user", self.user), ("tenant", self.tenant)) if value}

    def store_key(self, otherwise: str | None = None) -> str:
        """Return the key of the user's file store. With no user, it is that of `otherwise`."""
        owner = ("user", self.tenant, self.user) if self.user else ("no user", otherwise)
        return ids.digest("store", *owner)[: ids.STORE_KEY_CHARS]

    def require_reach(self, batch: ids.Batch) -> None:
        """Hide another user's files. A model can put any ids in its tool call."""
        if self.has_jwt and not batch.is_shared and batch.store_key != self.store_key():
            raise ids.no_such_file()


def from_jwt(principal: Principal, jwt: str) -> ChatPrincipal:
    """Add the user that LibreChat's JWT names.

    The signature is not checked. The JWT grants nothing, and only narrows what the token already reaches.
    """
    try:
        _, payload, _ = jwt.split(".")
        claims = _Claims.model_validate_json(base64.urlsafe_b64decode(payload + "=="))
    except ValueError:
        message = "The Authorization header is not a JWT that names a user in `sub`, as LibreChat's does."
        raise Unauthorized("jwt_invalid", message) from None
    return ChatPrincipal(**vars(principal), user=claims.sub, tenant=claims.tenant_id, has_jwt=True)


def from_id(principal: Principal, user: str | None) -> ChatPrincipal:
    """Add the user that a header or the query names, if any does."""
    try:
        return ChatPrincipal(**vars(principal), user=_NAME.validate_python(user) if user else None)
    except ValidationError:
        raise Invalid("invalid_request", "A user's id has up to 256 printable characters.") from None
