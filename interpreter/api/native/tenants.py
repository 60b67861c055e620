"""Routes for projects, tokens and secrets."""

from collections.abc import Sequence

from interpreter.api.base_handlers import Services
from interpreter.api.routing import AgePaging, JsonReply, Query, Routes
from interpreter.errors import NotFound
from interpreter.models import Identifier, Page, paging
from interpreter.models.admin import (
    Identity,
    NewToken,
    Project,
    ProjectRequest,
    Secret,
    SecretRequest,
    Token,
    TokenRequest,
)
from interpreter.policy.access_control import AccessControl
from interpreter.policy.roles import PERMISSIONS, Principal
from interpreter.sessions.manager import SessionManager

routes = Routes()
_PROJECT = "/v1/projects/{project}"


class TokensQuery(AgePaging):
    """The query of the list of tokens."""

    project_id: Identifier | None = None


class IdentityQuery(Query):
    """The query of a token's identity."""

    project_id: Identifier | None = None
    """For a signed-in user, one of their other projects."""


def _page(oldest_first: Sequence[Project | Token], query: AgePaging) -> JsonReply:
    return JsonReply(
        paging.paginate(
            oldest_first, lambda item: item.created_at, lambda item: item, query.after, query.limit
        )
    )


@routes.add("GET", "/v1/identity", "read", {200: Identity})
async def get_identity(
    access_control: AccessControl, principal: Principal, query: IdentityQuery
) -> JsonReply:
    """Say whose this token is, and what it may do."""
    if query.project_id:
        principal = principal.in_project(access_control.projects.find(principal, query.project_id).id)
    permissions = list(filter(principal.may, PERMISSIONS))
    project = access_control.projects.get(principal.project_id).view(is_for_operator=False)
    facts = {"permissions": permissions, "project_name": None if principal.session_id else project.name}
    users, person = access_control.users, principal.person
    projects = users.memberships(users.by_id[person.id]) if person and principal.is_signed_in else []
    return JsonReply(
        Identity.model_validate(vars(principal) | facts | {"user": person, "projects": projects})
    )


@routes.add("POST", "/v1/projects", "operate", {201: Project})
async def create_project(manager: SessionManager, principal: Principal, body: ProjectRequest) -> JsonReply:
    """Create a project, and its organisation if need be."""
    manager.require_support_for(body.policy)
    project = await manager.access_control.projects.create(principal, body)
    return JsonReply(project.view(is_for_operator=True), 201, f"/v1/projects/{project.id}")


@routes.add("GET", "/v1/projects", "administer", {200: Page[Project]})
async def list_projects(access_control: AccessControl, principal: Principal, query: AgePaging) -> JsonReply:
    """List projects, oldest first. An admin gets its own."""
    visible = (
        project for project in access_control.projects.by_id.values() if principal.can_access(project.id)
    )
    return _page([project.view(is_for_operator=principal.is_operator) for project in visible], query)


@routes.add("GET", _PROJECT, "administer", {200: Project})
async def get_project(access_control: AccessControl, principal: Principal, project: str) -> JsonReply:
    """Get a project by id or name."""
    return JsonReply(
        access_control.projects.find(principal, project).view(is_for_operator=principal.is_operator)
    )


@routes.add("DELETE", _PROJECT, "operate", {204: None})
async def delete_project(services: Services, principal: Principal, project: str) -> None:
    """Delete a project that has no sessions or snapshots, with its tokens, secrets and images."""
    project_id = services.access_control.projects.find(principal, project).id
    await services.sessions.delete_project(principal, project_id)
    await services.images.delete_orphans(principal)


@routes.add("POST", "/v1/tokens", "administer", {201: NewToken}, for_users=True)
async def create_token(manager: SessionManager, principal: Principal, body: TokenRequest) -> JsonReply:
    """Make a token. Only its hash is kept. A signed-in user can make their own, with one of their roles."""
    if principal.is_signed_in and body.project_id:
        principal = manager.access_control.tokens.in_project(principal, body.project_id)
    project_id = manager.access_control.projects.find(principal, body.project_id or principal.project_id).id
    session_id = owner_id = None
    if body.session_id:
        session = await manager.directory.find(principal.in_project(project_id), body.session_id)
        if session.record.project_id != project_id:
            raise NotFound("session_not_found", "That session is in another project. Give its project_id.")
        session.require_usable()
        session_id, owner_id = session.id, session.record.owner_id
    tokens = manager.access_control.tokens
    return JsonReply(await tokens.create(principal, project_id, session_id, body, owner_id), 201)


@routes.add("GET", "/v1/tokens", "administer", {200: Page[Token]}, for_users=True)
async def list_tokens(access_control: AccessControl, principal: Principal, query: TokensQuery) -> JsonReply:
    """List the tokens that are valid, oldest first. A signed-in user who is no admin gets their own."""
    project_id = query.project_id and access_control.projects.find(principal, query.project_id).id
    return _page(access_control.tokens.list_all(principal, project_id), query)


@routes.add("DELETE", "/v1/tokens/{token_id}", "administer", {204: None}, for_users=True)
async def revoke_token(access_control: AccessControl, principal: Principal, token_id: str) -> None:
    """Revoke a token. Its sockets and streams close, and its links stop working."""
    await access_control.tokens.revoke(principal, token_id)


@routes.add("PUT", _PROJECT + "/secrets/{name}", "administer", {200: Secret})
async def set_secret(
    access_control: AccessControl, principal: Principal, project: str, name: str, body: SecretRequest
) -> JsonReply:
    """Set a secret. Its value can never be read back."""
    return JsonReply(
        await access_control.secrets.put(
            principal, access_control.projects.find(principal, project).stored, name, body
        )
    )


@routes.add("GET", _PROJECT + "/secrets", "administer", {200: Page[Secret]})
async def list_secrets(access_control: AccessControl, principal: Principal, project: str) -> JsonReply:
    """List a project's secrets, without their values."""
    secrets = access_control.secrets.for_project(access_control.projects.find(principal, project).id)
    return JsonReply(
        Page(items=sorted((secret.view() for secret in secrets), key=lambda secret: secret.name))
    )


@routes.add("DELETE", _PROJECT + "/secrets/{name}", "administer", {204: None})
async def delete_secret(access_control: AccessControl, principal: Principal, project: str, name: str) -> None:
    """Delete a secret. Its placeholders then stand for nothing."""
    await access_control.secrets.delete(principal, access_control.projects.find(principal, project).id, name)
