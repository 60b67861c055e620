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
from interpreter.policy.ledger import Ledger
from interpreter.policy.roles import OPERATOR, Principal
from interpreter.store import chain
from interpreter.store.registry import Key

_KIND = "token"


class _Stored(Token):
    format: Literal[1] = 1
    sha256: str

    @property
    def left_s(self) -> float | None:
        return (self.expires_at - datetime.now(UTC)).total_seconds() if self.expires_at else None

    @property
    def has_expired(self) -> bool:
        return (left_s := self.left_s) is not None and left_s <= 0

    def view(self) -> Token:
        return Token.model_validate(self.model_dump())


def _digest(token: str) -> str:
    return hashlib.sha256(token.encode(errors="replace")).hexdigest()


def no_longer_valid() -> Unauthorized:
    return Unauthorized("token_invalid", "The token has expired or was revoked. Ask for a new one.")


class Tokens:
    def __init__(self, ledger: Ledger, operator_token: str) -> None:
        self._ledger, self._operator_digest = ledger, _digest(operator_token)
        self._by_id: dict[str, _Stored] = {}
        self._by_digest: dict[str, _Stored] = {}
        self._watchers: dict[Callable[[], object], str] = {}

    async def load(self) -> None:
        for token in sorted(await self._ledger.load(_KIND, _Stored), key=lambda token: token.created_at):
            self._add(token)

    def _add(self, token: _Stored) -> None:
        self._by_id[token.id] = self._by_digest[token.sha256] = token

    def forget(self, keys: list[Key]) -> None:
        """Once their removal is stored."""
        for _, token_id in keys:
            del self._by_digest[self._by_id.pop(token_id).sha256]
        for cut_off in [cut_off for cut_off, held in self._watchers.items() if held not in self._by_id]:
            cut_off()

    def keys_of(self, project_id: str) -> list[Key]:
        return [(_KIND, token.id) for token in self._by_id.values() if token.project_id == project_id]

    def identify(self, token: str) -> Principal:
        if not token:
            message = "Send the token that `cellblock serve` printed: 'Authorization: Bearer TOKEN'."
            raise Unauthorized("token_missing", message)
        if hmac.compare_digest(digest := _digest(token), self._operator_digest):
            return OPERATOR
        if (stored := self._by_digest.get(digest)) is None:
            message = "The token is wrong or was revoked. The operator's is what `cellblock serve` printed."
            raise Unauthorized("token_invalid", message)
        return self.holder(stored.id)

    def holder(self, token_id: str) -> Principal:
        """For a signed credential, which lasts no longer than the token that asked for it."""
        if token_id == OPERATOR.token_id:
            return OPERATOR
        if (token := self._by_id.get(token_id)) is None or token.has_expired:
            raise no_longer_valid()
        return Principal(token.project_id, token.role, token.id, token.name, token.session_id)

    @contextmanager
    def watching(self, principal: Principal, cut_off: Callable[[], object]) -> Iterator[None]:
        """Calls `cut_off` if the token expires or is revoked meanwhile."""
        with ExitStack() as stack:
            if not principal.is_operator:
                self.holder(principal.token_id)
                self._watchers[cut_off] = principal.token_id
                stack.callback(self._watchers.pop, cut_off)
                if (left_s := self._by_id[principal.token_id].left_s) is not None:
                    stack.callback(asyncio.get_running_loop().call_later(left_s, cut_off).cancel)
            yield

    def list_all(self, principal: Principal, project_id: str | None) -> list[Token]:
        reached = (t for t in self._by_id.values() if principal.reaches(t.project_id) and not t.has_expired)
        return [token.view() for token in reached if project_id in (None, token.project_id)]

    def _expiry(self, principal: Principal, request: TokenRequest) -> datetime | None:
        """An admin's token makes none that outlasts it."""
        asked = datetime.now(UTC) + timedelta(seconds=request.ttl_s) if request.ttl_s else None
        own = self._by_id.get(principal.token_id)
        return min(filter(None, (asked, own.expires_at if own else None)), default=None)

    async def create(
        self, principal: Principal, project_id: str, session_id: str | None, request: TokenRequest
    ) -> NewToken:
        if session_id and request.role == "admin":
            raise Invalid("invalid_request", "role: an admin's token cannot be bound to a session.")
        secret = f"cb_{secrets.token_hex(24)}"
        async with self._ledger.turn:
            self.holder(principal.token_id)
            own = self.keys_of(project_id)
            expired = [key for key in own if self._by_id[key[1]].has_expired]
            if len(own) - len(expired) >= limits.MAX_TOKENS:
                message = (
                    f"A project may have {limits.MAX_TOKENS:,} tokens. Revoke some, or give them a ttl_s."
                )
                raise TooMany("too_many_tokens", message)
            token = _Stored(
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

            await self._ledger.change(
                {**dict.fromkeys(expired), (_KIND, token.id): token},
                chain.entry("token_created", project_id, actor=principal.actor, token=token.view()),
                then=take_effect,
            )
        return NewToken(**token.view().model_dump(), token=secret)

    async def revoke(self, principal: Principal, token_id: str) -> None:
        async with self._ledger.turn:
            token = self._by_id.get(token_id.lower())
            if token is None or not principal.reaches(token.project_id):
                raise NotFound(
                    "token_not_found", "There is no token with that id. List them: GET /v1/tokens."
                )
            key = (_KIND, token.id)
            await self._ledger.change(
                {key: None},
                chain.entry("token_revoked", token.project_id, actor=principal.actor, token=token.view()),
                then=lambda: self.forget([key]),
            )
