"""Projects' tokens. Only their hashes are kept: with 192 random bits, a plain SHA-256 is enough."""

import asyncio
import hashlib
import hmac
import secrets
import uuid
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from datetime import UTC, datetime, timedelta
from typing import Literal

from interpreter.common import limits
from interpreter.errors import Invalid, NotFound, RequestError, TooMany, Unauthorized
from interpreter.models.admin import NewToken, Token, TokenRequest
from interpreter.policy.audited_store import AuditedStore
from interpreter.policy.roles import OPERATOR, Principal
from interpreter.store import audit_chain
from interpreter.store.registry import DocumentKey

_KIND = "token"
# Time for a closed session's last events and results to reach those who were already waiting for them.
_LAST_REPLIES_S = 10
_REMEMBERED_DIGESTS = 10_000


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


def _session_closed_error() -> Unauthorized:
    return Unauthorized("token_invalid", "The token's session has closed, and the token ended with it.")


class Tokens:
    """All projects' tokens and the operator's, held in memory and stored on each change."""

    def __init__(self, store: AuditedStore, operator_token: str) -> None:
        self._store, self._operator_digest = store, _digest(operator_token)
        self._by_id: dict[str, _StoredToken] = {}
        self._by_digest: dict[str, _StoredToken] = {}
        self._watchers: dict[Callable[[], object], str] = {}
        self._by_session: dict[str, set[str]] = {}
        self._closed_sessions: set[str] = set()
        """Sessions whose tokens have ended, and may still be stored."""
        self._closed_digests: dict[str, None] = {}
        """The latest tokens that were removed with their sessions, so that their holders can be told why."""

    async def load(self) -> None:
        await self._store.watch(_KIND, _StoredToken, self._apply)

    def _apply(self, added: list[_StoredToken], removed_ids: list[str]) -> None:
        self._forget([token_id for token_id in removed_ids if token_id in self._by_id])
        for token in sorted(added, key=lambda token: token.created_at):
            self._add(token)

    def _add(self, token: _StoredToken) -> None:
        self._by_id[token.id] = self._by_digest[token.sha256] = token
        if token.session_id:
            self._by_session.setdefault(token.session_id, set()).add(token.id)

    def _has_ended(self, token: _StoredToken) -> bool:
        return token.has_expired or token.session_id in self._closed_sessions

    def _forget(self, token_ids: list[str]) -> None:
        """Drop tokens from memory once their removal is stored, and notify their watchers."""
        delays_s = {}
        for token_id in token_ids:
            del self._by_digest[(token := self._by_id.pop(token_id)).sha256]
            delays_s[token_id] = 0
            if token.session_id:
                self._by_session[token.session_id].remove(token_id)
                if not self._by_session[token.session_id]:
                    del self._by_session[token.session_id]
            if token.session_id in self._closed_sessions:
                delays_s[token_id], self._closed_digests[token.sha256] = _LAST_REPLIES_S, None
                if len(self._closed_digests) > _REMEMBERED_DIGESTS:
                    del self._closed_digests[next(iter(self._closed_digests))]
        for watcher, token_id in list(self._watchers.items()):
            if delay_s := delays_s.get(token_id):
                asyncio.get_running_loop().call_later(delay_s, self._notify, watcher)
            elif token_id in delays_s:
                self._notify(watcher)

    def _notify(self, watcher: Callable[[], object]) -> None:
        if watcher in self._watchers:
            watcher()

    def bound_sessions(self) -> set[str]:
        """Return the ids of the sessions that tokens are bound to."""
        return {*self._by_session}

    def end_with_session(self, session_id: str) -> None:
        """Refuse a closed session's tokens from now on. Call `remove_with_sessions` once that is stored."""
        self._closed_sessions.add(session_id)

    async def remove_with_sessions(self, session_ids: Collection[str]) -> None:
        """Delete the tokens of closed sessions. If that cannot be stored, they stay refused."""
        self._closed_sessions.update(session_ids)
        # The lock serves in order, so a token that was being made as its session closed is here by then.
        async with self._store.own_changes:
            ids = [
                token_id for session_id in session_ids for token_id in self._by_session.get(session_id, ())
            ]
            keys = [(_KIND, token_id) for token_id in ids]
            entries = [
                audit_chain.entry(
                    "token_revoked", token.project_id, actor=None, reason="session_closed", token=token.view()
                )
                for token in map(self._by_id.__getitem__, ids)
            ]
            with suppress(RequestError):
                if keys:
                    await self._store.commit(dict.fromkeys(keys), *entries)
                self._closed_sessions.difference_update(session_ids)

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
        if digest in self._closed_digests:
            raise _session_closed_error()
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
        if token.session_id in self._closed_sessions:
            raise _session_closed_error()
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
        """List the valid tokens that the principal can see, of one project or of all."""
        visible = (
            t for t in self._by_id.values() if principal.can_access(t.project_id) and not self._has_ended(t)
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
        async with self._store.changing():
            self.principal_for(principal.token_id)
            own = self.keys_of(project_id)
            expired = [key for key in own if self._has_ended(self._by_id[key[1]])]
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
            await self._store.commit(
                {**dict.fromkeys(expired), (_KIND, token.id): token},
                audit_chain.entry("token_created", project_id, actor=principal.actor, token=token.view()),
            )
        return NewToken(**token.view().model_dump(), token=secret)

    async def revoke(self, principal: Principal, token_id: str) -> None:
        async with self._store.changing():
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
            )
