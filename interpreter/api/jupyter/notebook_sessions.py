"""Jupyter's /api/sessions, which bind documents to kernels. A path has at most one.

They are called notebook sessions here, to tell them from Cellblock's. `tie_id` in a route is the id of one.
"""

import asyncio
import uuid
from typing import Literal, NamedTuple
from weakref import WeakValueDictionary

from pydantic import Field

from interpreter.api.jupyter.scope import JupyterScope, KernelRef
from interpreter.api.routing import JsonReply, LenientModel, Routes, json_reply
from interpreter.errors import NotFound
from interpreter.models import Identifier, SandboxPath
from interpreter.sessions.directory import ListedKernels
from interpreter.sessions.messages import Json
from interpreter.sessions.state.record import JupyterSession, SessionRecord

routes = Routes()
_SESSION_PATH = "/api/sessions/{tie_id}"
_locks: WeakValueDictionary[tuple[object, ...], asyncio.Lock] = WeakValueDictionary()


class KernelSelector(LenientModel):
    """The id of a running kernel, or the kernelspec name of one to start."""

    id: str | None = Field(None, max_length=128)
    name: str | None = Field(None, max_length=128)


class UpdateRequest(LenientModel):
    """The body of PATCH /api/sessions/{tie_id}."""

    path: SandboxPath | None = None
    name: SandboxPath | None = None
    type: Identifier | None = None
    kernel: KernelSelector | None = None


class CreateRequest(UpdateRequest):
    """The body of POST /api/sessions."""

    path: SandboxPath


class NotebookSession(NamedTuple):
    """One Jupyter session: its id, its kernel, and the stored description of its document."""

    id: str
    kernel: KernelRef
    document: JupyterSession


def _lock(scope: JupyterScope, subject: str) -> asyncio.Lock:
    """Return the lock for a path or an id, so that two requests at once do not start two kernels."""
    return _locks.setdefault((scope.principal.project_id, scope.pinned, subject), asyncio.Lock())


def _documents(scope: JupyterScope, record: SessionRecord) -> dict[str, JupyterSession]:
    """Return those of a session's notebook sessions that show in this scope, by id."""
    is_pinned = scope.pinned is not None
    return {key: found for key, found in record.jupyter_sessions.items() if found.is_pinned == is_pinned}


async def _candidates(
    scope: JupyterScope, kind: Literal["notebook", "path"], value: str
) -> list[NotebookSession]:
    """Return the notebook sessions of the sessions that may have this notebook session's id, or this path."""
    return [
        NotebookSession(notebook_id, KernelRef(session, document.kernel_id), document)
        for session in await scope.sessions_with(**{kind: value})
        for notebook_id, document in _documents(scope, session.record).items()
    ]


async def _find(scope: JupyterScope, notebook_id: str) -> NotebookSession:
    for notebook in await _candidates(scope, "notebook", notebook_id):
        if notebook.id == notebook_id:
            return notebook
    raise NotFound(
        "session_not_found", f"Session not found: {notebook_id[:64]}. Its kernel may have expired."
    )


async def _with_path(scope: JupyterScope, path: str) -> NotebookSession | None:
    candidates = await _candidates(scope, "path", path)
    return next((notebook for notebook in candidates if notebook.document.path == path), None)


def _describe(scope: JupyterScope, notebook: NotebookSession) -> Json:
    return _model(notebook.id, notebook.document, scope.describe(notebook.kernel))


def _model(notebook_id: str, document: JupyterSession, kernel: Json) -> Json:
    fields = document.model_dump(include={"path", "name", "type"})
    legacy_fields = (
        {"notebook": {"path": fields["path"], "name": fields["name"]}} if fields["type"] == "notebook" else {}
    )
    return {"id": notebook_id, **fields, "kernel": kernel, **legacy_fields}


async def _store(notebook: NotebookSession) -> None:
    await notebook.kernel.session.kernels.save_jupyter_session(notebook.id, notebook.document)


async def _create(scope: JupyterScope, body: CreateRequest) -> NotebookSession:
    """Make a path's notebook session, unless another node makes one while the kernel starts."""
    selector = body.kernel or KernelSelector()
    kernel = await (scope.kernel(selector.id) if selector.id else scope.start_kernel(selector.name, {}))
    document = JupyterSession(
        path=body.path,
        name=body.name or "",
        type=body.type or "notebook",
        kernel_id=kernel.id,
        is_pinned=scope.pinned is not None,
    )
    notebook, is_kernel_spare = NotebookSession(str(uuid.uuid4()), kernel, document), not selector.id
    try:
        async with scope.path_locked(body.path):
            if earlier := await _with_path(scope, body.path):
                return earlier
            is_kernel_spare = False
            await _store(notebook)
            return notebook
    finally:
        if is_kernel_spare:
            await scope.shut_down(kernel)


async def _remove(scope: JupyterScope, notebook: NotebookSession) -> None:
    """Delete a notebook session, and shut its kernel down."""
    notebook.kernel.session.kernels.remove_jupyter_session(notebook.id)
    await scope.shut_down(notebook.kernel)


@routes.add("GET", "/api/sessions", "read", {200: list})
async def list_notebook_sessions(scope: JupyterScope) -> JsonReply:
    models = []
    async for status in scope.with_notebooks():
        kernels = ListedKernels.of(status)
        for notebook_id, document in _documents(scope, status.record).items():
            models.append(_model(notebook_id, document, scope.describe_listed(kernels, document.kernel_id)))
    return json_reply(models)


@routes.add("POST", "/api/sessions", "run", {201: dict})
async def create_notebook_session(scope: JupyterScope, body: CreateRequest) -> JsonReply:
    """Return the path's notebook session, creating it if there is none."""
    async with _lock(scope, body.path):
        notebook = await _with_path(scope, body.path) or await _create(scope, body)
    return json_reply(_describe(scope, notebook), 201, scope.url(f"/api/sessions/{notebook.id}"))


@routes.add("GET", _SESSION_PATH, "read", {200: dict})
async def get_notebook_session(scope: JupyterScope, tie_id: str) -> JsonReply:
    return json_reply(_describe(scope, await _find(scope, tie_id)))


@routes.add("PATCH", _SESSION_PATH, "run", {200: dict})
async def update_notebook_session(scope: JupyterScope, tie_id: str, body: UpdateRequest) -> JsonReply:
    """Rename a notebook session, or give it another kernel."""
    async with _lock(scope, tie_id):
        old = await _find(scope, tie_id)
        selector, kernel = body.kernel or KernelSelector(), old.kernel
        if selector.id:
            kernel = await scope.kernel_here(selector.id)
        elif selector.name:
            kernel = await scope.start_kernel(selector.name, {})
        changes = body.model_dump(exclude={"kernel"}, exclude_none=True)
        new = NotebookSession(
            tie_id, kernel, old.document.model_copy(update={**changes, "kernel_id": kernel.id})
        )
        await _store(new)
        if kernel.session is not old.kernel.session:
            await _remove(scope, old)
    return json_reply(_describe(scope, new))


@routes.add("DELETE", _SESSION_PATH, "run", {204: None})
async def delete_notebook_session(scope: JupyterScope, tie_id: str) -> None:
    async with _lock(scope, tie_id):
        await _remove(scope, await _find(scope, tie_id))
