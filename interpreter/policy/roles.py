"""The identity of a request's sender, and the one table of what each role may do."""

from dataclasses import dataclass, field, replace
from typing import Literal

from interpreter.errors import Forbidden
from interpreter.models.users import Person, Role

DEFAULT_PROJECT = "default"
Permission = Literal["read", "run", "approve", "administer", "operate"]

PERMISSIONS: dict[Permission, tuple[str, tuple[str, ...]]] = {
    "read": ("read this", ("viewer", "runner", "approver", "admin", "operator")),
    "run": ("run code or change a session", ("runner", "admin", "operator")),
    "approve": ("see or decide approvals", ("approver", "admin", "operator")),
    "administer": ("manage tokens, secrets and images", ("admin", "operator")),
    "operate": ("manage projects and their policies", ("operator",)),
}
"""Each permission's wording for an error message, and the roles that have it."""
PROJECT_SEPARATOR = "~"
"""What joins a user's token to the project that they choose to work in."""
_NO_ONE = "no user"


def scoped(owner_id: str | None, name: str) -> str:
    """Return a name as it is stored. Each user has names of their own, and no client's name has a slash."""
    return f"{owner_id}/{name}" if owner_id else name


@dataclass(frozen=True)
class Principal:
    """The authenticated sender of a request."""

    project_id: str
    """The project in which its names are looked up, and its new sessions are created."""
    role: Role | Literal["operator"]
    token_id: str
    name: str | None = None
    session_id: str | None = None
    """The only session that it can access, if its token is bound to one."""
    person: Person | None = None
    """The user that it stands for."""
    other_roles: frozenset[Role] = frozenset()
    """The roles that a user's groups give them besides `role`."""
    is_signed_in: bool = False
    """Whether it is a JWT's or a sign-in's, and so could have been for any of the user's projects."""
    expires_at: float | None = None
    owner_id: str | None = None
    """The user whose names it looks up: its own, or the owner of the session that it is bound to."""
    maker_id: str | None = None
    """The user who made its token, if that is not one of their own."""
    borrowed_sessions: set[str] = field(default_factory=set, compare=False)
    """The sessions that it has reached in this request only because they are shared."""

    @property
    def is_operator(self) -> bool:
        return self.role == "operator"

    @property
    def actor(self) -> dict[str, str | None]:
        """The principal as the audit log names it."""
        user = {"user_id": self.person.id, "user_name": self.person.name} if self.person else {}
        maker = {"made_by": self.maker_id} if self.maker_id else {}
        return {"token_id": self.token_id, "role": self.role, "name": self.name, **user, **maker}

    @property
    def reference(self) -> str:
        """What a ticket or a batch keeps in order to act as this principal, through `principal_for`."""
        return f"{self.token_id}{PROJECT_SEPARATOR}{self.project_id}" if self.is_signed_in else self.token_id

    @property
    def account(self) -> str:
        """Whom its sessions' usage counts for within the project: its user, or else its token's name."""
        return self.person.id if self.person else f"token:{self.name}" if self.name else ""

    @property
    def reader(self) -> str | None:
        """The id by which it is among a private thing's readers, or None if nothing is private to it."""
        if self.may("administer") or (self.session_id and not self.person):
            return None
        return self.person.id if self.person else _NO_ONE

    def is_among(self, readers: str | None) -> bool:
        """Return whether it may see what is private to these users, whose ids have spaces between."""
        return not readers or self.reader is None or self.reader in readers

    def is_behind(self, actor: dict[str, str | None]) -> bool:
        """Return whether the same person is behind this principal and an actor, through any token."""
        person_id = self.person.id if self.person else self.maker_id
        return person_id is not None and person_id in (actor.get("user_id"), actor.get("made_by"))

    def may(self, permission: Permission) -> bool:
        """Return whether the principal's roles have a permission."""
        roles = PERMISSIONS[permission][1]
        return self.role in roles or not self.other_roles.isdisjoint(roles)

    def require(self, permission: Permission) -> None:
        """Raise `Forbidden` unless the principal's role has a permission."""
        if not self.may(permission):
            action, roles = PERMISSIONS[permission]
            advice = "Ask for" if self.is_signed_in else "Use a token with"
            message = f"The role {self.role} cannot {action}. {advice} the role {' or '.join(roles)}."
            raise Forbidden("permission_denied", message)

    def may_act_as(self, role: Role) -> bool:
        """Return whether the principal has every permission that a role has."""
        return all(self.may(name) for name, (_, roles) in PERMISSIONS.items() if role in roles)

    def can_access(self, project_id: str, session_id: str | None = None) -> bool:
        """Return whether the principal can see a resource of this project, and of this session if any."""
        return self.is_operator or (project_id == self.project_id and self.session_id in (None, session_id))

    def in_project(self, project_id: str) -> "Principal":
        """Return the principal with a project as its own. Only the operator may take another project."""
        assert self.is_operator or project_id == self.project_id
        return replace(self, project_id=project_id)

    def own_name(self, name: str) -> str:
        """Return one of its names as it is stored."""
        return scoped(self.owner_id, name)

    def require_unbound(self, in_order_to: str) -> None:
        """Raise `Forbidden` if the token is bound to a session. `in_order_to` names the refused action."""
        if self.session_id:
            message = f"This token is bound to the session {self.session_id}, and cannot {in_order_to}."
            raise Forbidden("permission_denied", message)


OPERATOR = Principal(DEFAULT_PROJECT, "operator", "operator")
