"""Jupyter's /api/sessions, which tie documents to kernels. One path has one tie."""

import asyncio
import uuid
from typing import NamedTuple
from weakref import WeakValueDictionary

from pydantic import Field

from interpreter.api.jupyter.site import Kernel, Site
from interpreter.api.routing import Json, Lenient, Routes, reply
from interpreter.errors import NotFound
from interpreter.models import Identifier, SandboxPath
from interpreter.sessions.state.record import JupyterSession

routes = Routes()
_TIE = "/api/sessions/{tie_id}"
_locks: WeakValueDictionary[tuple[object, ...], asyncio.Lock] = WeakValueDictionary()


class KernelChoice(Lenient):
    id: str | None = Field(None, max_length=128)
    name: str | None = Field(None, max_length=128)


class Change(Lenient):
    path: SandboxPath | None = None
    name: SandboxPath | None = None
    type: Identifier | None = None
    kernel: KernelChoice | None = None


class Opening(Change):
    path: SandboxPath


class Tie(NamedTuple):
    id: str
    kernel: Kernel
    document: JupyterSession


def _lock(site: Site, subject: str) -> asyncio.Lock:
    """Starting a kernel takes a while, and a second request meanwhile must not start another."""
    return _locks.setdefault((site.principal.project_id, site.pinned, subject), asyncio.Lock())


def _ties(site: Site) -> list[Tie]:
    return [
        Tie(tie_id, Kernel(session, document.kernel_id), document)
        for session in site.sessions()
        for tie_id, document in session.record.jupyter_sessions.items()
        if document.is_pinned == (site.pinned is not None)
    ]


def _find(site: Site, tie_id: str) -> Tie:
    for tie in _ties(site):
        if tie.id == tie_id:
            return tie
    raise NotFound("session_not_found", f"Session not found: {tie_id[:64]}. Its kernel may have expired.")


def _describe(site: Site, tie: Tie) -> dict[str, object]:
    fields = tie.document.model_dump(include={"path", "name", "type"})
    older = (
        {"notebook": {"path": fields["path"], "name": fields["name"]}} if fields["type"] == "notebook" else {}
    )
    return {"id": tie.id, **fields, "kernel": site.describe(tie.kernel), **older}


async def _kernel(site: Site, choice: KernelChoice) -> Kernel:
    return site.kernel(choice.id) if choice.id else await site.start(choice.name, {})


async def _store(tie: Tie) -> None:
    await tie.kernel.session.kernels.save_jupyter_session(tie.id, tie.document)


async def _drop(site: Site, tie: Tie) -> None:
    tie.kernel.session.kernels.remove_jupyter_session(tie.id)
    await site.shut_down(tie.kernel)


@routes.add("GET", "/api/sessions", "read", {200: list})
async def list_ties(site: Site) -> Json:
    return reply([_describe(site, tie) for tie in _ties(site)])


@routes.add("POST", "/api/sessions", "run", {201: dict})
async def open_tie(site: Site, body: Opening) -> Json:
    async with _lock(site, body.path):
        tie = next((tie for tie in _ties(site) if tie.document.path == body.path), None)
        if tie is None:
            kernel = await _kernel(site, body.kernel or KernelChoice())
            document = JupyterSession(
                path=body.path,
                name=body.name or "",
                type=body.type or "notebook",
                kernel_id=kernel.id,
                is_pinned=site.pinned is not None,
            )
            await _store(tie := Tie(str(uuid.uuid4()), kernel, document))
    return reply(_describe(site, tie), 201, site.url(f"/api/sessions/{tie.id}"))


@routes.add("GET", _TIE, "read", {200: dict})
async def get_tie(site: Site, tie_id: str) -> Json:
    return reply(_describe(site, _find(site, tie_id)))


@routes.add("PATCH", _TIE, "run", {200: dict})
async def change_tie(site: Site, tie_id: str, body: Change) -> Json:
    async with _lock(site, tie_id):
        old = _find(site, tie_id)
        choice = body.kernel
        kernel = await _kernel(site, choice) if choice and (choice.id or choice.name) else old.kernel
        changes = body.model_dump(exclude={"kernel"}, exclude_none=True)
        new = Tie(tie_id, kernel, old.document.model_copy(update={**changes, "kernel_id": kernel.id}))
        await _store(new)
        if kernel.session is not old.kernel.session:
            await _drop(site, old)
    return reply(_describe(site, new))


@routes.add("DELETE", _TIE, "run", {204: None})
async def delete_tie(site: Site, tie_id: str) -> None:
    async with _lock(site, tie_id):
        await _drop(site, _find(site, tie_id))
