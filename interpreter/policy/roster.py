"""Changes to users: what their issuer says of them, and their removal. Their tokens end in the same write."""

from datetime import datetime, timedelta
from typing import NamedTuple

from interpreter.common import limits
from interpreter.common.clock import now
from interpreter.common.oidc_settings import IssuerSettings
from interpreter.errors import Conflict, Forbidden, TooMany
from interpreter.policy.audited_store import AuditedStore
from interpreter.policy.roles import DEFAULT_PROJECT, Principal
from interpreter.policy.tokens import Tokens
from interpreter.policy.users import StoredUser, Users, user_id
from interpreter.store import audit_chain
from interpreter.store.sealing import EnvSealer

# A write for each new JWT would be too many.
_CONFIRM_EVERY = timedelta(hours=1)


class Statement(NamedTuple):
    """What an issuer has said of a user, in a verified JWT."""

    issuer: IssuerSettings
    subject: str
    name: str | None
    groups: frozenset[str]
    time: datetime
    refresh_token: str | None = None


class Roster:
    """Adds, updates, removes and restores users."""

    def __init__(self, store: AuditedStore, users: Users, tokens: Tokens, sealer: EnvSealer) -> None:
        self._store, self._users, self._tokens, self._sealer = store, users, tokens, sealer

    async def accept(self, statement: Statement) -> StoredUser:
        """Bring a user up to date, and return them. Refuse one that no grant names, or who was removed."""
        key = user_id(statement.issuer, statement.subject)
        if self._updated(key, statement) != self._users.by_id.get(key):
            async with self._store.changing():
                if (updated := self._updated(key, statement)) and updated != self._users.by_id.get(key):
                    await self._save_statement(updated)
        user, who = self._users.by_id.get(key), statement.name or statement.subject
        if user and user.removed_at:
            raise Forbidden("user_removed", f"{who} was removed from this server. Ask its operator.")
        if user is None or not user.groups & statement.groups:
            raise Forbidden(
                "no_grant", f"{who} is in no group that this server grants a role. Ask its operator."
            )
        return user

    def _updated(self, key: str, statement: Statement) -> StoredUser | None:
        """Return a user as a statement leaves them. A stranger with no grant is not stored at all."""
        groups, time = self._users.granted_groups(statement.issuer, statement.groups), statement.time
        if (user := self._users.by_id.get(key)) is None:
            if not groups:
                return None
            issuer, subject = statement.issuer.key, statement.subject
            user = StoredUser(
                id=key, issuer=issuer, subject=subject, name=subject, created_at=now(), confirmed_at=time
            )
        if user.removed_at or time < user.groups_since:
            return user
        changes: dict[str, object] = {"name": statement.name or user.name}
        if groups != user.groups:
            changes |= {"groups": groups, "groups_since": time}
        if statement.refresh_token:
            sealed = self._sealer.seal(key, {"token": statement.refresh_token})
            changes |= {"sealed_refresh_token": sealed, "rechecked_at": now()}
        half_life = timedelta(seconds=statement.issuer.sign_in_lasts_s / 2)
        updated = user.model_copy(update=changes)
        if updated != user or time - user.confirmed_at > min(_CONFIRM_EVERY, half_life):
            updated.confirmed_at = max(time, user.confirmed_at)
        return updated

    async def _save_statement(self, user: StoredUser) -> None:
        before = self._users.by_id.get(user.id)
        if before is None and len(self._users.by_id) >= limits.MAX_USERS:
            raise TooMany("too_many_users", f"A server may have {limits.MAX_USERS:,} users.")
        if before and before.groups == user.groups:
            await self._store.commit({user.key: user})
        else:
            await self._save(user, "user_changed" if before else "user_added", None, end_tokens=True)

    async def _save(self, user: StoredUser, kind: str, by: Principal | None, *, end_tokens: bool) -> None:
        """Store a user, with a record in each project that they had or have a role in."""
        users = self._users
        roles = {project.id: own for project, own in users.roles(user).by_project.items()}
        earlier = [project.id for project in users.roles(users.by_id.get(user.id, user)).by_project]
        facts = {"actor": by and by.actor, "user": user.person, "is_operator": users.roles(user).is_operator}
        entries = [
            audit_chain.entry(kind, project_id, **facts, roles=roles.get(project_id, []))
            for project_id in dict.fromkeys([*roles, *earlier] or [DEFAULT_PROJECT])
        ]
        ended, revocations = self._tokens.ending_with(user, by) if end_tokens else ([], [])
        await self._store.commit({user.key: user, **dict.fromkeys(ended)}, *entries, *revocations)

    async def set_removed(self, by: Principal, id_or_name: str, is_removed: bool) -> StoredUser:
        """Shut a user out whatever their issuer says, and revoke their tokens. Or let them back in."""
        async with self._store.changing():
            user = self._users.find(id_or_name, None)
            if is_removed and by.person and by.person.id == user.id:
                raise Conflict("user_conflict", "You cannot remove yourself. Ask another operator.")
            if bool(user.removed_at) != is_removed:
                changes = {"removed_at": now() if is_removed else None, "sealed_refresh_token": None}
                user = user.model_copy(update=changes)
                await self._save(user, "user_removed" if is_removed else "user_restored", by, end_tokens=True)
        return user

    # Asking the issuer again

    def _due(self) -> list[StoredUser]:
        time, issuers = now(), self._users.issuers
        holders = filter(None, map(self._users.by_id.get, self._tokens.holders()))
        return [
            user
            for user in holders
            if user.sealed_refresh_token and user.rechecked_at and user.issuer in issuers
            if (time - user.rechecked_at).total_seconds() >= issuers[user.issuer].recheck_every_s
        ]

    async def claim_due(self, limit: int) -> list[StoredUser]:
        """Return users with tokens whose issuer should be asked about them. No other node will do so too."""
        if not self._due():
            return []
        async with self._store.changing():
            longest_first = sorted(self._due(), key=lambda user: user.rechecked_at or user.created_at)
            claimed = [user.model_copy(update={"rechecked_at": now()}) for user in longest_first[:limit]]
            if claimed:
                await self._store.commit({user.key: user for user in claimed})
        return claimed

    def refresh_token(self, user: StoredUser) -> str:
        return self._sealer.open(user.id, user.sealed_refresh_token)["token"]

    async def suspend(self, asked: StoredUser) -> None:
        """Refuse a user's tokens until they sign in again, as their issuer would not renew their sign-in.

        The tokens are kept: the issuer says the same of a disabled account and of a sign-in that has run out.
        """
        async with self._store.changing():
            if (user := self._users.by_id[asked.id]).sealed_refresh_token == asked.sealed_refresh_token:
                since = now().replace(microsecond=0)
                changes = {"groups": frozenset(), "groups_since": since, "sealed_refresh_token": None}
                await self._save(user.model_copy(update=changes), "user_suspended", None, end_tokens=False)
