"""Routes for the users who have signed in."""

from interpreter.api.routing import AgePaging, JsonReply, Routes
from interpreter.models import Identifier, Page, paging
from interpreter.models.users import User
from interpreter.policy.access_control import AccessControl
from interpreter.policy.roles import Principal

routes = Routes()


class UsersQuery(AgePaging):
    """The query of the list of users."""

    project_id: Identifier | None = None


def _only_project(principal: Principal) -> str | None:
    return None if principal.is_operator else principal.project_id


@routes.add("GET", "/v1/users", "administer", {200: Page[User]})
async def list_users(access_control: AccessControl, principal: Principal, query: UsersQuery) -> JsonReply:
    """List the users who have signed in, oldest first. An admin gets its project's."""
    users, own = access_control.users, _only_project(principal)
    project_id = access_control.projects.find(principal, query.project_id).id if query.project_id else own
    return JsonReply(
        paging.paginate(
            users.list_all(project_id),
            lambda user: user.created_at,
            lambda user: users.view(user, own),
            query.after,
            query.limit,
        )
    )


@routes.add("GET", "/v1/users/{user}", "administer", {200: User})
async def get_user(access_control: AccessControl, principal: Principal, user: str) -> JsonReply:
    """Get a user by id or name."""
    users, own = access_control.users, _only_project(principal)
    return JsonReply(users.view(users.find(user, own), own))


@routes.add("DELETE", "/v1/users/{user}", "operate", {204: None})
async def remove_user(access_control: AccessControl, principal: Principal, user: str) -> None:
    """Shut a user out, whatever their issuer says, and revoke their own tokens. Their sessions stay."""
    await access_control.roster.set_removed(principal, user, True)


@routes.add("POST", "/v1/users/{user}/restore", "operate", {200: User})
async def restore_user(access_control: AccessControl, principal: Principal, user: str) -> JsonReply:
    """Let a removed user sign in again."""
    return JsonReply(
        access_control.users.view(await access_control.roster.set_removed(principal, user, False))
    )
