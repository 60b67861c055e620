"""The identity of a request's sender, and the one table of what each role may do."""

from dataclasses import dataclass, replace
from typing import Literal

from interpreter.errors import Forbidden
from interpreter.models.admin import Role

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

    @property
    def is_operator(self) -> bool:
        return self.role == "operator"

    @property
    def actor(self) -> dict[str, str | None]:
        """The principal as the audit log names it."""
        return {"token_id": self.token_id, "role": self.role, "name": self.name}

    def may(self, permission: Permission) -> bool:
        """Return whether the principal's role has a permission."""
        return self.role in PERMISSIONS[permission][1]

    def require(self, permission: Permission) -> None:
        """Raise `Forbidden` unless the principal's role has a permission."""
        if not self.may(permission):
            action, roles = PERMISSIONS[permission]
            message = f"The role {self.role} cannot {action}. Use a token with the role {' or '.join(roles)}."
            raise Forbidden("permission_denied", message)

    def can_access(self, project_id: str, session_id: str | None = None) -> bool:
        """Return whether the principal can see a resource of this project, and of this session if any."""
        return self.is_operator or (project_id == self.project_id and self.session_id in (None, session_id))

    def in_project(self, project_id: str) -> "Principal":
        """Return the principal with a project as its own. Only the operator may take another project."""
        assert self.is_operator or project_id == self.project_id
        return replace(self, project_id=project_id)

    def require_unbound(self, in_order_to: str) -> None:
        """Raise `Forbidden` if the token is bound to a session. `in_order_to` names the refused action."""
        if self.session_id:
            message = f"This token is bound to the session {self.session_id}, and cannot {in_order_to}."
            raise Forbidden("permission_denied", message)


OPERATOR = Principal(DEFAULT_PROJECT, "operator", "operator")
