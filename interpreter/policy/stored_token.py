"""A token as the database holds it. With 192 random bits, a plain SHA-256 of its value is enough."""

import hashlib
from datetime import UTC, datetime
from typing import Literal

from pydantic import model_validator

from interpreter.models.admin import Token
from interpreter.store import audit_chain
from interpreter.store.registry import DocumentKey

TOKEN_KIND = "token"


def digest(token: str) -> str:
    return hashlib.sha256(token.encode(errors="replace")).hexdigest()


class StoredToken(Token):
    """A token's details, and the hash of its value."""

    format: Literal[1, 2] = 1
    """2 for a user's own, which a release that knows no users must not take for a project's."""
    sha256: str
    owner_id: str | None = None
    """The owner of the session that it is bound to."""
    maker_id: str | None = None
    """The user who made it, or the token that did, if it is not their own."""

    @model_validator(mode="after")
    def _set_format(self) -> "StoredToken":
        self.format = 2 if self.user else self.format
        return self

    @property
    def key(self) -> DocumentKey:
        return TOKEN_KIND, self.id

    @property
    def has_expired(self) -> bool:
        return self.expires_at is not None and self.expires_at <= datetime.now(UTC)

    def view(self) -> Token:
        return Token.model_validate(self.model_dump())

    def audit_record(self, kind: str, actor: object, **facts: object) -> audit_chain.Record:
        token = self.view().model_dump(exclude=None if self.user else {"user", "is_sign_in"})
        return audit_chain.entry(kind, self.project_id, actor=actor, token=token, **facts)
