"""Projects' tokens. Only their hashes are kept: with 192 random bits, a plain SHA-256 is enough."""

import asyncio
import hashlib
import hmac
import secrets
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from datetime import UTC, datetime, timedelta
from typing import Literal

from interpreter.common import limits
from interpreter.errors import Invalid, NotFound, TooMany, Unauthorized
from interpreter.models.admin import NewToken, Token, TokenRequest
from interpreter.policy.audited_store import AuditedStore
from interpreter.policy.roles import OPERATOR, Principal
from interpreter.store import audit_chain
from interpreter.store.registry import DocumentKey

_KIND = "token"


class _StoredToken(Token):
    """A token as the database holds it, with the hash of its value."""

    format: Literal[1] = 1
    sha256: str

    @property
    def remaining_s(self) -> float | None:
        return (self.expires_at - datetime.now(UTC)).total_seconds() if self.expires_at else None

    @property
    def has_expired(self) -> bool:
        return (remaining_s := self.remaining_s) is not None and remaining_s <= 0

    def view(self) -> Token:
        return Token.model_validate(self.model_dump())


def _digest(token: str) -> str:
    return hashlib.sha256(token.encode(errors="replace")).hexdigest()


def token_invalid_error() -> Unauthorized:
    """Return the error for a token that has expired or was revoked."""
    return Unauthorized("token_invalid", "The token has expired or was revoked. Ask for a new one.")


class Tokens:
    """All projects' tokens and the operator's, held in memory and stored on each change."""

    def __init__(self, store: AuditedStore, operator_token: str) -> None:
        self._store, self._operator_digest = store, _digest(operator_token)
        self._by_id: dict[str, _StoredToken] = {}
        self._by_digest: dict[str, _StoredToken] = {}
        self._watchers: dict[Callable[[], object], str] = {}

    async def load(self) -> None:
        for token in sorted(await self._store.load(_KIND, _StoredToken), key=lambda token: token.created_at):
            self._add(token)

    def _add(self, token: _StoredToken) -> None:
        self._by_id[token.id] = self._by_digest[token.sha256] = token

    def forget(self, keys: list[DocumentKey]) -> None:
        """Drop tokens from memory once their removal is stored, and notify their watchers."""
        for _, token_id in keys:
            del self._by_digest[self._by_id.pop(token_id).sha256]
        orphaned = [watcher for watcher, watched in self._watchers.items() if watched not in self._by_id]
        for on_invalid in orphaned:
            on_invalid()

    def keys_of(self, project_id: str) -> list[DocumentKey]:
        """Return the keys that a project's tokens are stored under."""
        return [(_KIND, token.id) for token in self._by_id.values() if token.project_id == project_id]

    def authenticate(self, token: str) -> Principal:
        """Return the principal that a token's value stands for, or raise `Unauthorized`."""
        if not token:
            message = "Send the token that `cellblock serve` printed: 'Authorization: Bearer TOKEN'."
            raise Unauthorized("token_missing", message)
        if hmac.compare_digest(digest := _digest(token), self._operator_digest):
            return OPERATOR
        if (stored := self._by_digest.get(digest)) is None:
            message = "The token is wrong or was revoked. The operator's is what `cellblock serve` printed."
            raise Unauthorized("token_invalid", message)
        return self.principal_for(stored.id)

    def principal_for(self, token_id: str) -> Principal:
        """Return the principal of a token's id, or raise `Unauthorized` if the token is no longer valid.

        Signed tickets use this, and so last no longer than the token that asked for them.
        """
        if token_id == OPERATOR.token_id:
            return OPERATOR
        if (token := self._by_id.get(token_id)) is None or token.has_expired:
            raise token_invalid_error()
        return Principal(token.project_id, token.role, token.id, token.name, token.session_id)

    @contextmanager
    def watch(self, principal: Principal, on_invalid: Callable[[], object]) -> Iterator[None]:
        """Call `on_invalid` if the principal's token expires or is revoked during the `with` block."""
        with ExitStack() as stack:
            if not principal.is_operator:
                self.principal_for(principal.token_id)
                self._watchers[on_invalid] = principal.token_id
                stack.callback(self._watchers.pop, on_invalid)
                if (remaining_s := self._by_id[principal.token_id].remaining_s) is not None:
                    stack.callback(asyncio.get_running_loop().call_later(remaining_s, on_invalid).cancel)
            yield

    def list_all(self, principal: Principal, project_id: str | None) -> list[Token]:
        """List the unexpired tokens that the principal can see, of one project or of all."""
        visible = (
            t for t in self._by_id.values() if principal.can_access(t.project_id) and not t.has_expired
        )
        return [token.view() for token in visible if project_id in (None, token.project_id)]

    def _expiry(self, principal: Principal, request: TokenRequest) -> datetime | None:
        """Return a new token's expiry, which is never later than that of the token that creates it."""
        requested = datetime.now(UTC) + timedelta(seconds=request.ttl_s) if request.ttl_s else None
        own = self._by_id.get(principal.token_id)
        return min(filter(None, (requested, own.expires_at if own else None)), default=None)

    async def create(
        self, principal: Principal, project_id: str, session_id: str | None, request: TokenRequest
    ) -> NewToken:
        """Create a token, and delete the project's expired ones. Only the result holds the token's value."""
        if session_id and request.role == "admin":
            raise Invalid("invalid_request", "role: an admin's token cannot be bound to a session.")
        secret = f"cb_{secrets.token_hex(24)}"
        async with self._store.lock:
            self.principal_for(principal.token_id)
            own = self.keys_of(project_id)
            expired = [key for key in own if self._by_id[key[1]].has_expired]
            if len(own) - len(expired) >= limits.MAX_TOKENS:
                message = (
                    f"A project may have {limits.MAX_TOKENS:,} tokens. Revoke some, or give them a ttl_s."
                )
                raise TooMany("too_many_tokens", message)
            token = _StoredToken(
                id=str(uuid.uuid4()),
                project_id=project_id,
                role=request.role,
                name=request.name,
                session_id=session_id,
                created_at=datetime.now(UTC),
                expires_at=self._expiry(principal, request),
                sha256=_digest(secret),
            )

            def take_effect() -> None:
                self.forget(expired)
                self._add(token)

            await self._store.commit(
                {**dict.fromkeys(expired), (_KIND, token.id): token},
                audit_chain.entry("token_created", project_id, actor=principal.actor, token=token.view()),
                on_stored=take_effect,
            )
        return NewToken(**token.view().model_dump(), token=secret)

    async def revoke(self, principal: Principal, token_id: str) -> None:
        async with self._store.lock:
            token = self._by_id.get(token_id.lower())
            if token is None or not principal.can_access(token.project_id):
                raise NotFound(
                    "token_not_found", "There is no token with that id. List them: GET /v1/tokens."
                )
            key = (_KIND, token.id)
            await self._store.commit(
                {key: None},
                audit_chain.entry(
                    "token_revoked", token.project_id, actor=principal.actor, token=token.view()
                ),
                on_stored=lambda: self.forget([key]),
            )
