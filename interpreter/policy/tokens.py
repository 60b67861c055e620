"""Projects' and users' tokens: what each stands for, and their making and revoking."""

import hmac
import secrets
import uuid
from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from typing import Any

from interpreter.common import limits
from interpreter.errors import Forbidden, Invalid, NotFound, RequestError, TooMany, Unauthorized
from interpreter.models.admin import NewToken, Token, TokenRequest
from interpreter.policy.audited_store import AuditedStore
from interpreter.policy.roles import OPERATOR, PROJECT_SEPARATOR, Principal
from interpreter.policy.stored_token import TOKEN_KIND, StoredToken, digest
from interpreter.policy.token_watch import TokenWatch
from interpreter.policy.users import StoredUser, Users, user_ended_error
from interpreter.store import audit_chain
from interpreter.store.registry import DocumentKey

JWT_ID_PREFIX = "jwt-"
"""With a user's id, it makes the `token_id` of all that user's JWTs."""
# Time for a closed session's last events and results to reach those who were already waiting for them.
_LAST_REPLIES_S = 10
_REMEMBERED_DIGESTS = 10_000


def token_invalid_error() -> Unauthorized:
    """Return the error for a token that has expired or was revoked."""
    return Unauthorized("token_invalid", "The token has expired or was revoked. Ask for a new one.")


def _session_closed_error() -> Unauthorized:
    return Unauthorized("token_invalid", "The token's session has closed, and the token ended with it.")


def _is_visible(principal: Principal, token: StoredToken) -> bool:
    if principal.person and token.user and token.user.id == principal.person.id and principal.is_signed_in:
        return True
    # A sign-in reaches all its user's projects, so no one project's admin may end it.
    is_admins = principal.is_operator or (principal.may("administer") and not token.is_sign_in)
    return is_admins and principal.can_access(token.project_id)


class Tokens:
    """All tokens, held in memory and stored on each change."""

    def __init__(self, store: AuditedStore, operator_token: str, users: Users) -> None:
        self._store, self._operator_digest, self._users = store, digest(operator_token), users
        self._by_id: dict[str, StoredToken] = {}
        self._by_digest: dict[str, StoredToken] = {}
        self._by_session: dict[str, set[str]] = {}
        self._closed_sessions: set[str] = set()
        """Sessions whose tokens have ended, and may still be stored."""
        self._closed_digests: dict[str, None] = {}
        """The latest tokens that were removed with their sessions, so that their holders can be told why."""
        self.watch = watch = TokenWatch(self.principal_for)
        users.listen(
            lambda ids: watch.end(
                lambda p: bool(p.person and p.person.id in ids) and watch.has_lost_rights(p)
            )
        )

    async def load(self) -> None:
        await self._store.watch(TOKEN_KIND, StoredToken, self._apply)

    def _apply(self, added: list[StoredToken], removed_ids: list[str]) -> None:
        self._forget([token_id for token_id in removed_ids if token_id in self._by_id])
        for token in sorted(added, key=lambda token: token.created_at):
            self._by_id[token.id] = self._by_digest[token.sha256] = token
            if token.session_id:
                self._by_session.setdefault(token.session_id, set()).add(token.id)

    def _has_ended(self, token: StoredToken) -> bool:
        return token.has_expired or token.session_id in self._closed_sessions

    def _forget(self, token_ids: list[str]) -> None:
        """Drop tokens from memory once their removal is stored, and end their requests."""
        revoked, closed = {*token_ids}, set()
        for token_id in token_ids:
            del self._by_digest[(token := self._by_id.pop(token_id)).sha256]
            if token.session_id:
                self._by_session[token.session_id].remove(token_id)
                if not self._by_session[token.session_id]:
                    del self._by_session[token.session_id]
            if token.session_id in self._closed_sessions:
                revoked.remove(token_id)
                closed.add(token_id)
                self._closed_digests[token.sha256] = None
                if len(self._closed_digests) > _REMEMBERED_DIGESTS:
                    del self._closed_digests[next(iter(self._closed_digests))]
        self.watch.end(lambda principal: principal.token_id in revoked)
        self.watch.end(lambda principal: principal.token_id in closed, _LAST_REPLIES_S)

    # What a token stands for

    def is_operators(self, token: str) -> bool:
        return hmac.compare_digest(digest(token), self._operator_digest)

    def authenticate(self, token: str, project: str | None = None) -> Principal:
        """Return the principal that a token's value stands for, or raise `Unauthorized`.

        A sign-in's is in the project that the value ends with, or else in `project`.
        """
        if not token:
            message = "Send the token that `cellblock serve` printed: 'Authorization: Bearer TOKEN'."
            raise Unauthorized("token_missing", message)
        if self.is_operators(token):
            return OPERATOR
        value, _, chosen = token.partition(PROJECT_SEPARATOR)
        if (hashed := digest(value)) in self._closed_digests:
            raise _session_closed_error()
        if (stored := self._by_digest.get(hashed)) is None or (chosen and not stored.is_sign_in):
            message = "The token is wrong or was revoked. The operator's is what `cellblock serve` printed."
            raise Unauthorized("token_invalid", message)
        return self._principal(stored, chosen or project)

    def principal_for(self, reference: str) -> Principal:
        """Return what a principal's `reference` stands for now, or raise `Unauthorized` if it has ended.

        Signed tickets use this, and so last no longer than the token that asked for them. One that a JWT
        asked for lasts as long as its user has a role in its project.
        """
        if reference == OPERATOR.token_id:
            return OPERATOR
        token_id, _, project_id = reference.partition(PROJECT_SEPARATOR)
        with suppress(Forbidden, NotFound):
            if token_id.startswith(JWT_ID_PREFIX):
                user = self._users.active(token_id.removeprefix(JWT_ID_PREFIX))
                return self._users.principal(user, token_id, project_id, self._users.trusted_until(user))
            if token := self._by_id.get(token_id):
                return self._principal(token, project_id)
        raise token_invalid_error()

    def in_project(self, principal: Principal, project: str) -> Principal:
        """Return a signed-in user as they are in another of their projects."""
        assert principal.person is not None
        user = self._users.active(principal.person.id)
        return self._users.principal(user, principal.token_id, project, self._users.trusted_until(user))

    def _principal(self, token: StoredToken, project: str | None) -> Principal:
        if token.has_expired:
            raise token_invalid_error()
        if token.session_id in self._closed_sessions:
            raise _session_closed_error()
        expires_at = token.expires_at.timestamp() if token.expires_at else None
        principal = Principal(
            token.project_id,
            token.role,
            token.id,
            token.name,
            token.session_id,
            expires_at=expires_at,
            owner_id=token.owner_id,
            maker_id=token.maker_id,
        )
        if token.user is None:
            return principal
        user = self._users.active(token.user.id)
        ends_at = min(filter(None, (token.expires_at, self._users.trusted_until(user))))
        if token.is_sign_in:
            return self._users.principal(user, token.id, project or None, ends_at)
        if not self._is_within_roles(token, user):
            raise user_ended_error(f"no longer has the role {token.role} in its project")
        owner_id = token.owner_id if token.session_id else user.id
        return replace(principal, person=user.person, owner_id=owner_id, expires_at=ends_at.timestamp())

    def _is_within_roles(self, token: StoredToken, user: StoredUser) -> bool:
        with suppress(Forbidden, NotFound):
            project_id = None if token.is_sign_in else token.project_id
            own = self._users.principal(user, token.id, project_id, user.confirmed_at)
            return token.is_sign_in or own.may_act_as(token.role)
        return False

    # Tokens that end with something else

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
            ended = [self._by_id[key] for each in session_ids for key in self._by_session.get(each, ())]
            entries = [token.audit_record("token_revoked", None, reason="session_closed") for token in ended]
            with suppress(RequestError):
                if ended:
                    await self._store.commit(dict.fromkeys(token.key for token in ended), *entries)
                self._closed_sessions.difference_update(session_ids)

    def keys_of(self, project_id: str) -> list[DocumentKey]:
        """Return the keys that a project's tokens are stored under."""
        return [token.key for token in self._by_id.values() if token.project_id == project_id]

    def holders(self) -> set[str]:
        """Return the ids of the users who have valid tokens of their own."""
        return {token.user.id for token in self._by_id.values() if token.user and not token.has_expired}

    def _of_user(self, user_id: str) -> list[StoredToken]:
        return [token for token in self._by_id.values() if token.user and token.user.id == user_id]

    def ending_with(
        self, user: StoredUser, by: Principal | None
    ) -> tuple[list[DocumentKey], list[audit_chain.Record]]:
        """Return the keys of the tokens that a changed user may no longer have, and their audit records."""
        ended = [t for t in self._of_user(user.id) if user.removed_at or not self._is_within_roles(t, user)]
        reason = "user_removed" if user.removed_at else "role_lost"
        entries = [token.audit_record("token_revoked", by and by.actor, reason=reason) for token in ended]
        return [token.key for token in ended], entries

    # Listing, making and revoking

    def list_all(self, principal: Principal, project_id: str | None) -> list[Token]:
        """List the valid tokens that the principal can see, of one project or of all."""
        visible = (t for t in self._by_id.values() if _is_visible(principal, t) and not self._has_ended(t))
        return [token.view() for token in visible if project_id in (None, token.project_id)]

    async def create(
        self,
        principal: Principal,
        project_id: str,
        session_id: str | None,
        request: TokenRequest,
        owner_id: str | None = None,
    ) -> NewToken:
        """Create a token, for the session of `owner_id` if it is bound. Only the result holds its value."""
        if session_id and request.role == "admin":
            raise Invalid("invalid_request", "role: an admin's token cannot be bound to a session.")
        if not request.personal:
            principal.require("administer")
        if not principal.may_act_as(request.role):
            raise Forbidden("permission_denied", f"You cannot make a token with the role {request.role}.")
        user = principal.person if request.personal else None
        requested = datetime.now(UTC) + timedelta(seconds=request.ttl_s) if request.ttl_s else None
        # Only a user, who has the issuer's word, may make one that outlasts the token that they use.
        own = None if principal.is_signed_in else self._by_id.get(principal.token_id)
        return await self._add(
            principal,
            project_id=project_id,
            role=request.role,
            name=request.name,
            session_id=session_id,
            expires_at=min(filter(None, (requested, own.expires_at if own else None)), default=None),
            user=user,
            owner_id=owner_id,
            maker_id=None if user else principal.person.id if principal.person else principal.maker_id,
        )

    async def create_for_sign_in(self, user: StoredUser, lasts_s: float) -> NewToken:
        """Create the token of a user who has just signed in."""
        expires_at = datetime.now(UTC) + timedelta(seconds=lasts_s)
        principal = self._users.principal(user, JWT_ID_PREFIX + user.id, None, expires_at)
        return await self._add(
            principal,
            project_id=principal.project_id,
            role="admin" if principal.is_operator else principal.role,
            name=None,
            session_id=None,
            expires_at=expires_at,
            user=user.person,
            is_sign_in=True,
        )

    async def _add(self, principal: Principal, **fields: Any) -> NewToken:
        """Store a new token, and delete those that have expired or must make room for it."""
        secret = f"cb_{secrets.token_hex(24)}"
        async with self._store.changing():
            self.principal_for(principal.reference)
            token = StoredToken(
                id=str(uuid.uuid4()), created_at=datetime.now(UTC), sha256=digest(secret), **fields
            )
            await self._store.commit(
                {**dict.fromkeys(old.key for old in self._make_room(token)), token.key: token},
                token.audit_record("token_created", principal.actor),
            )
        return NewToken(**token.view().model_dump(), token=secret)

    def _make_room(self, token: StoredToken) -> list[StoredToken]:
        """Return the tokens to delete as one is added. A user's oldest sign-in gives way to their newest."""
        in_project = [other for other in self._by_id.values() if other.project_id == token.project_id]
        ended = list(filter(self._has_ended, in_project))
        counted = sum(not (other.is_sign_in or self._has_ended(other)) for other in in_project)
        if not token.is_sign_in and counted >= limits.MAX_TOKENS:
            message = f"A project may have {limits.MAX_TOKENS:,} tokens. Revoke some, or give them a ttl_s."
            raise TooMany("too_many_tokens", message)
        own = self._of_user(token.user.id) if token.user else []
        alike = [
            other for other in own if other.is_sign_in == token.is_sign_in and not self._has_ended(other)
        ]
        if len(alike) < limits.MAX_USER_TOKENS:
            return ended
        if token.is_sign_in:
            return [*ended, alike[0]]
        raise TooMany("too_many_tokens", f"A user may have {limits.MAX_USER_TOKENS} tokens. Revoke some.")

    async def revoke(self, principal: Principal, token_id: str) -> None:
        async with self._store.changing():
            token = self._by_id.get(token_id.lower())
            if token is None or not _is_visible(principal, token):
                raise NotFound(
                    "token_not_found", "There is no token with that id. List them: GET /v1/tokens."
                )
            await self._store.commit({token.key: None}, token.audit_record("token_revoked", principal.actor))
