"""Routes for sessions and their kernels."""

import re
from typing import Literal

from pydantic import Field, model_validator

from interpreter import models
from interpreter.api.routing import (
    AgePaging,
    GeneratedFileReply,
    JsonReply,
    Query,
    RequestHeaders,
    Routes,
    WakeQuery,
)
from interpreter.common.limits import MAX_METADATA_ENTRIES
from interpreter.models import Identifier, KernelChoice, KernelRequest, Page, SessionRequest
from interpreter.policy.access_control import AccessControl
from interpreter.policy.roles import Principal
from interpreter.sessions.manager import SessionManager
from interpreter.sessions.notebook_export import as_notebook
from interpreter.sessions.session import Session
from interpreter.sessions.sharing import share

routes = Routes()


class SessionQuery(Query):
    """The query that says how much to show of a session."""

    usage: bool = False
    """Also measure what each sandbox uses."""


class ProjectQuery(Query):
    """A query that may name the project to work in."""

    project_id: Identifier | None = None
    """For the operator, who otherwise works in the default project."""

    def apply(self, manager: SessionManager, principal: Principal) -> Principal:
        if not self.project_id:
            return principal
        return principal.in_project(manager.access_control.projects.find(principal, self.project_id).id)


class ListSessionsQuery(AgePaging, SessionQuery, ProjectQuery):
    """The query of the list of sessions."""

    order: Literal["oldest", "newest"] = "oldest"
    state: Literal["open", "closed"] = "open"
    metadata: dict[str, str] = Field({}, max_length=MAX_METADATA_ENTRIES)
    """Only the sessions whose metadata has all these values, each sent as `metadata[KEY]=VALUE`."""

    @model_validator(mode="before")
    @classmethod
    def _gather_metadata(cls, given: dict[str, str]) -> dict[str, object]:
        """Also take `metadata.KEY`, which needs no escaping in a shell or a URL."""
        if "metadata" in given:
            raise ValueError("a filter on metadata looks like metadata[KEY]=VALUE or metadata.KEY=VALUE")
        keys = {name: re.fullmatch(r"metadata(?:\[(.+)\]|\.(.+))", name, re.DOTALL) for name in given}
        metadata = {key[1] or key[2]: given[name] for name, key in keys.items() if key}
        return {**{name: given[name] for name, key in keys.items() if not key}, "metadata": metadata}


class KernelQuery(Query):
    """A query that may name one kernel."""

    kernel_id: str | None = None


class VariablesQuery(KernelQuery, WakeQuery):
    """The query of a kernel's variables."""


@routes.add("POST", "/v1/sessions", "run", {201: models.Session, 200: models.Session})
async def create_session(
    manager: SessionManager,
    principal: Principal,
    body: SessionRequest,
    query: ProjectQuery,
    headers: RequestHeaders,
) -> JsonReply:
    """Create a session, or get the one that has this name."""
    principal = query.apply(manager, principal)
    session, is_new = await manager.creator.create(principal, body, headers.idempotency_key)
    return JsonReply(session.view(), 201 if is_new else 200, f"/v1/sessions/{session.id}")


@routes.add("GET", "/v1/sessions", "read", {200: Page[models.Session]})
async def list_sessions(manager: SessionManager, principal: Principal, query: ListSessionsQuery) -> JsonReply:
    """List sessions."""
    principal = query.apply(manager, principal)
    page = await manager.directory.page(
        principal,
        query.after,
        query.limit,
        closed=query.state == "closed",
        newest_first=query.order == "newest",
        with_usage=query.usage,
        metadata=query.metadata,
    )
    return JsonReply(page)


@routes.add("GET", "/v1/sessions/{session}", "read", {200: models.Session})
async def get_session(session: Session, query: SessionQuery) -> JsonReply:
    """Get a session by id or name."""
    return JsonReply(session.view(with_usage=query.usage))


@routes.add("PATCH", "/v1/sessions/{session}", "run", {200: models.Session})
async def update_session(principal: Principal, session: Session, body: models.SessionUpdate) -> JsonReply:
    """Change a session's limits or metadata. A change that would cost its variables needs `allow_loss`."""
    await session.updater.update(principal, body)
    return JsonReply(session.view())


@routes.add("PUT", "/v1/sessions/{session}/sharing", "run", {200: models.Session})
async def share_session(
    access_control: AccessControl, principal: Principal, session: Session, body: models.SharingRequest
) -> JsonReply:
    """Set who may use a private session besides its owner. Each can do there what their role allows."""
    await share(session.context, access_control, principal, body)
    return JsonReply(session.view())


@routes.add("DELETE", "/v1/sessions/{session}", "run", {204: None})
async def delete_session(manager: SessionManager, principal: Principal, session: Session) -> None:
    """Destroy a session, with its files and its history."""
    await manager.delete(principal, session)


@routes.add("GET", "/v1/sessions/{session}/kernels", "read", {200: Page[models.Kernel]})
async def list_kernels(session: Session) -> JsonReply:
    """List a session's kernels."""
    return JsonReply(Page(items=session.kernels.list_all()))


@routes.add("POST", "/v1/sessions/{session}/kernels", "run", {201: models.Kernel})
async def create_kernel(session: Session, body: KernelRequest) -> JsonReply:
    """Start another kernel on the same workspace."""
    return JsonReply(await session.kernels.create(body.language, body.cwd), 201)


@routes.add("DELETE", "/v1/sessions/{session}/kernels/{kernel_id}", "run", {204: None})
async def delete_kernel(session: Session, kernel_id: str) -> None:
    """End a kernel other than the session's first."""
    await session.kernels.remove(session.kernels.resolve(kernel_id))


@routes.add("POST", "/v1/sessions/{session}/interrupt", "run", {200: models.Session})
async def interrupt(session: Session, body: KernelChoice, query: KernelQuery) -> JsonReply:
    """Stop the running cell of one kernel, or of all. Answers when it has ended."""
    await session.kernels.interrupt(body.kernel_id or query.kernel_id)
    return JsonReply(session.view())


@routes.add("POST", "/v1/sessions/{session}/restart", "run", {200: models.Session})
async def restart(session: Session, body: KernelChoice, query: KernelQuery) -> JsonReply:
    """Restart a kernel, by default the first. Files stay; queued cells are cancelled."""
    await session.kernels.restart(session.kernels.resolve(body.kernel_id or query.kernel_id))
    return JsonReply(session.view())


@routes.add("GET", "/v1/sessions/{session}/notebook", "read", {200: dict})
async def export_notebook(
    manager: SessionManager, session: Session, query: KernelQuery
) -> GeneratedFileReply:
    """Export the history as a notebook with outputs: the cells of one kernel, or of all."""
    record = session.record
    kernelspec = record.kernels[session.kernels.resolve(query.kernel_id)]
    jupyter_name = manager.catalog.kernelspec_name(record.image.name, kernelspec)
    cells = as_notebook(session, query.kernel_id, jupyter_name)
    return GeneratedFileReply(f"{session.view().name or session.id}.ipynb", "application/x-ipynb+json", cells)


@routes.add("GET", "/v1/sessions/{session}/variables", "read", {200: Page[models.Variable]})
async def list_variables(session: Session, query: VariablesQuery) -> JsonReply:
    """List a kernel's variables, by default the first's, without running any of the user's code."""
    kernel_id = session.kernels.resolve(query.kernel_id)
    return JsonReply(Page(items=await session.kernels.variables(kernel_id, wake=query.wake)))


@routes.add("POST", "/v1/sessions/{session}/completions", "run", {200: models.Completions})
async def complete(session: Session, body: models.CompletionRequest) -> JsonReply:
    """Ask an idle kernel how the code at the cursor may go on."""
    return JsonReply(await session.completer.complete(body))
