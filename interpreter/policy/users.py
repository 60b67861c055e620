"""The users who have signed in: what their issuer last said of them, and the roles that this gives them."""

import uuid
from collections.abc import Callable, Collection, Sequence
from datetime import UTC, datetime, timedelta
from functools import partial
from typing import Literal, NamedTuple

from pydantic import BaseModel

from interpreter.common.clock import now
from interpreter.common.oidc_settings import Grant, IssuerSettings
from interpreter.errors import Forbidden, Invalid, NotFound, Unauthorized
from interpreter.models.users import Membership, Person, Role, User
from interpreter.policy.audited_store import AuditedStore
from interpreter.policy.projects import Project, Projects
from interpreter.policy.roles import DEFAULT_PROJECT, Principal
from interpreter.store.registry import DocumentKey

_KIND = "user"
_STRONGEST_FIRST: tuple[Role, ...] = ("admin", "runner", "approver", "viewer")


def user_id(issuer: IssuerSettings, subject: str) -> str:
    """Return a user's id, which every node works out alike."""
    return str(uuid.uuid5(uuid.NAMESPACE_URL, f"{issuer.key}#{subject}"))


class StoredUser(BaseModel):
    """A user as the database holds them."""

    format: Literal[1] = 1
    id: str
    issuer: str
    subject: str
    name: str
    groups: frozenset[str] = frozenset()
    groups_since: datetime = datetime.fromtimestamp(0, UTC)
    """When the issuer said that their groups had changed. What it said earlier no longer counts."""
    created_at: datetime
    confirmed_at: datetime
    removed_at: datetime | None = None
    sealed_refresh_token: str | None = None
    rechecked_at: datetime | None = None

    @property
    def key(self) -> DocumentKey:
        return _KIND, self.id

    @property
    def person(self) -> Person:
        return Person(id=self.id, name=self.name)


class Roles(NamedTuple):
    """What a user's groups give them."""

    is_operator: bool
    by_project: dict[Project, list[Role]]
    """In the order of the grants, each with its strongest role first."""


def user_ended_error(why: str) -> Unauthorized:
    return Unauthorized("token_invalid", f"The token's user {why}.")


class Users:
    """All users, held in memory. `Roster` changes them."""

    def __init__(self, store: AuditedStore, projects: Projects, issuers: Sequence[IssuerSettings]) -> None:
        self._store, self._projects = store, projects
        self.issuers = {issuer.key: issuer for issuer in issuers}
        self._grants: dict[tuple[str, str], list[tuple[int, Grant]]] = {}
        """The grants of each issuer and group, with their places in the setting."""
        for issuer in issuers:
            for place, grant in enumerate(issuer.grants):
                self._grants.setdefault((issuer.key, grant.group), []).append((place, grant))
        self.by_id: dict[str, StoredUser] = {}
        self._listeners: list[Callable[[Collection[str]], None]] = []

    async def load(self) -> None:
        await self._store.watch(_KIND, StoredUser, self._apply)

    def listen(self, listener: Callable[[Collection[str]], None]) -> None:
        """Have a listener called with the ids of users who have changed, on whichever node."""
        self._listeners.append(listener)

    def _apply(self, changed: list[StoredUser], _removed_ids: list[str]) -> None:
        self.by_id |= {user.id: user for user in changed}
        for listener in self._listeners:
            listener({user.id for user in changed})

    def granted_groups(self, issuer: IssuerSettings, groups: Collection[str]) -> frozenset[str]:
        """Return those of these groups that a grant names."""
        return frozenset(group for group in groups if (issuer.key, group) in self._grants)

    def roles(self, user: StoredUser) -> Roles:
        """Return the roles that a user's groups give them, whether or not they may still use them."""
        found = (entry for group in user.groups for entry in self._grants.get((user.issuer, group), ()))
        is_operator, by_project = False, dict[Project, set[str]]()
        for _, grant in sorted(found, key=lambda entry: entry[0]):
            if grant.role == "operator":
                is_operator = True
            elif project := self._projects.labelled(grant.project or "", self.issuers[user.issuer].org):
                by_project.setdefault(project, set()).add(grant.role)
        in_order = {p: [role for role in _STRONGEST_FIRST if role in own] for p, own in by_project.items()}
        return Roles(is_operator, in_order)

    def trusted_until(self, user: StoredUser) -> datetime:
        """Return when a user's tokens stop working, unless their issuer vouches for them again."""
        return user.confirmed_at + timedelta(seconds=self.issuers[user.issuer].sign_in_lasts_s)

    def active(self, user_id: str) -> StoredUser:
        """Return a user whose tokens may be used now, or raise `Unauthorized`."""
        user = self.by_id.get(user_id)
        if user is None or user.removed_at:
            raise user_ended_error("was removed from this server. Ask its operator")
        if user.issuer not in self.issuers:
            raise user_ended_error("is from an issuer that this server no longer uses")
        if not user.groups or self.trusted_until(user) <= now():
            raise user_ended_error("must sign in again, in the console or with `cellblock login`")
        return user

    def principal(
        self, user: StoredUser, token_id: str, project: str | None, expires_at: datetime
    ) -> Principal:
        """Return a user with all their roles in the project that they choose, or else in their first."""
        is_operator, by_project = self.roles(user)
        in_project = partial(
            Principal,
            token_id=token_id,
            name=user.name,
            person=user.person,
            is_signed_in=True,
            expires_at=expires_at.timestamp(),
            owner_id=user.id,
        )
        if is_operator:
            operator = in_project(DEFAULT_PROJECT, "operator")
            return operator.in_project(self._projects.find(operator, project).id) if project else operator
        if not by_project:
            raise Forbidden(
                "no_grant", f"None of the groups of {user.name} is granted a project that exists."
            )
        chosen = [p for p in by_project if project is None or p.id == project.lower()] or [
            p for p in by_project if p.stored.name == project
        ]
        if not chosen or (project and len(chosen) > 1):
            message = (
                f"You have no project {(project or '')[:128]!r}, or several. GET /v1/identity has the ids."
            )
            raise NotFound("project_not_found", message)
        role, *others = by_project[chosen[0]]
        return in_project(chosen[0].id, role, other_roles=frozenset(others))

    def memberships(self, user: StoredUser) -> list[Membership]:
        return [
            Membership(project_id=p.id, project_name=p.stored.name, org=p.stored.org, roles=roles)
            for p, roles in self.roles(user).by_project.items()
        ]

    def view(self, user: StoredUser, only_project: str | None = None) -> User:
        """Describe a user. With `only_project`, say nothing of their other projects and groups."""
        return User(
            **user.model_dump(include={*User.model_fields} - {"groups"}),
            groups=[] if only_project else sorted(user.groups),
            is_operator=self.roles(user).is_operator,
            projects=[m for m in self.memberships(user) if only_project in (None, m.project_id)],
        )

    def _is_member(self, user: StoredUser, project_id: str) -> bool:
        return any(project.id == project_id for project in self.roles(user).by_project)

    def list_all(self, project_id: str | None) -> list[StoredUser]:
        """List a project's users, or all, oldest first."""
        found = (u for u in self.by_id.values() if project_id is None or self._is_member(u, project_id))
        return sorted(found, key=lambda user: user.created_at)

    def find(self, id_or_name: str, project_id: str | None) -> StoredUser:
        """Return a user of a project, or of any, by their id or by their name in any letter case."""
        wanted = id_or_name.strip().casefold()
        found = [u for u in self.by_id.values() if wanted in (u.id, u.name.casefold())]
        found = [user for user in found if project_id is None or self._is_member(user, project_id)]
        if len(found) > 1:
            raise Invalid("invalid_request", f"Several users are named {id_or_name[:256]!r}. Use an id.")
        if not found:
            where = " in this project" if project_id else ""
            message = (
                f"There is no user {id_or_name[:256]!r}{where}. A user is known once they have signed in."
            )
            raise NotFound("user_not_found", message)
        return found[0]
