"""Runs the cells of a notebook that is open in Open WebUI's viewer, in a kernel of the user's session."""

import asyncio
from contextlib import suppress

from pydantic import Field
from pydantic_core import from_json, to_json

from interpreter.api.base_handlers import Services
from interpreter.api.open_terminal.caller import Caller, absolute
from interpreter.api.open_terminal.files import OnePath, read_whole
from interpreter.api.open_terminal.handlers import Arguments
from interpreter.api.routing import JsonReply, Routes, json_reply
from interpreter.api.tools import rewriting
from interpreter.common import limits
from interpreter.errors import Conflict, Invalid, NotFound, RequestError
from interpreter.models import ExecutionRequest
from interpreter.sessions.messages import Json
from interpreter.sessions.session import Session
from interpreter.sessions.state.record import DEFAULT_KERNELSPEC, JupyterSession

routes = Routes()
CELL_TIMEOUT_S = 280
"""Open WebUI gives up on a request after 300 s."""
_DOCUMENT_TYPE = "open-webui"


class CellRequest(Arguments):
    """The body of POST /notebooks/{notebook_id}/execute."""

    cell_index: int
    source: str | None = Field(None, max_length=limits.MAX_CODE_CHARS)


def _parse(data: bytes) -> Json:
    with suppress(ValueError):
        match notebook := from_json(data):
            case {"nbformat": 4, "cells": list(cells)} if all(isinstance(cell, dict) for cell in cells):
                return dict(notebook)
    raise Invalid("invalid_notebook", "The file is not a notebook of format 4.")


async def _read(caller: Caller, path: str) -> Json:
    return await asyncio.to_thread(_parse, await read_whole(caller, path, rewriting.MAX_FILE_BYTES))


def _cell(notebook: Json, index: int) -> Json:
    if not 0 <= index < len(notebook["cells"]):
        raise Invalid("invalid_cell", f"There is no cell {index}: the notebook has {len(notebook['cells'])}.")
    cell: Json = notebook["cells"][index]
    return cell


def _source(cell: Json) -> str:
    source = cell.get("source", "")
    text = "".join(map(str, source)) if isinstance(source, list) else str(source)
    if len(text) > limits.MAX_CODE_CHARS:
        raise Invalid("invalid_cell", f"A cell may have {limits.MAX_CODE_CHARS:,} characters.")
    return text


def _open_notebooks(session: Session) -> dict[str, JupyterSession]:
    documents = session.record.jupyter_sessions.items()
    return {key: document for key, document in documents if document.type == _DOCUMENT_TYPE}


def _find(caller: Caller, notebook_id: str) -> tuple[Session, JupyterSession]:
    if caller.session and (document := _open_notebooks(caller.session).get(notebook_id)):
        return caller.session, document
    raise NotFound("kernel_not_found", "This notebook's kernel has stopped. Restart it.")


async def _make_room(session: Session) -> None:
    """Stop the oldest idle notebook if no kernel can be added. A browser that is closed stops none."""
    if len(session.record.kernels) >= limits.MAX_KERNELS:
        kernels = (document.kernel_id for document in _open_notebooks(session).values())
        if oldest := next((kernel for kernel in kernels if not session.jobs.in_kernel(kernel)), None):
            await session.kernels.remove(oldest)


@routes.add("POST", "/notebooks", "run", {})
async def start_notebook(caller: Caller, body: OnePath) -> JsonReply:
    match await _read(caller, path := absolute(body.path)):
        case {"metadata": {"kernelspec": {"name": str(kernelspec)}}}:
            pass
        case _:
            kernelspec = DEFAULT_KERNELSPEC
    session = await caller.open()
    await _make_room(session)
    kernel = await session.kernels.create(kernelspec[:128], path.rpartition("/")[0])
    document = JupyterSession(path=path, name="", type=_DOCUMENT_TYPE, kernel_id=kernel.id, is_pinned=True)
    await session.kernels.save_jupyter_session(kernel.id, document)
    return json_reply({"id": kernel.id, "kernel": kernel.name, "status": "ready"})


@routes.add("GET", "/notebooks/{notebook_id}", "read", {})
async def get_notebook(caller: Caller, notebook_id: str) -> JsonReply:
    session, document = _find(caller, notebook_id)
    kernel = session.kernels.view(document.kernel_id)
    status = "busy" if kernel.busy else "ready"
    return json_reply({"id": notebook_id, "path": document.path, "kernel": kernel.name, "status": status})


@routes.add("POST", "/notebooks/{notebook_id}/execute", "run", {})
async def run_cell(services: Services, caller: Caller, notebook_id: str, body: CellRequest) -> JsonReply:
    """Run a cell, and save it in the notebook with its outputs."""
    session, document = _find(caller, notebook_id)
    if session.jobs.in_kernel(document.kernel_id):
        raise Conflict("kernel_busy", "A cell of this notebook is running. Wait for it.")
    cell = _cell(await _read(caller, document.path), body.cell_index)
    if cell.get("cell_type") != "code":
        return json_reply({"status": "ok", "execution_count": None, "outputs": []})
    request = ExecutionRequest(
        code=_source(cell) if body.source is None else body.source,
        kernel_id=document.kernel_id,
        timeout_s=min(CELL_TIMEOUT_S, services.settings.max_execution_timeout_s),
    )
    result = await (await session.submitter.execute(caller.principal, request)).wait_for_result(
        until_end=True
    )
    outputs = [*result.outputs, *(_as_output(note) for note in result.notes)]
    ran = {"execution_count": result.execution_count, "outputs": outputs}
    try:
        await _save(caller, document.path, body.cell_index, {"source": request.code, **ran})
    except RequestError as error:
        outputs.append(_as_output(f"The notebook was not saved: {error.message}"))
    return json_reply({"status": "ok" if result.status == "ok" else "error", **ran})


def _as_output(note: str) -> Json:
    return {"output_type": "stream", "name": "stderr", "text": f"[{note}]\n"}


async def _save(caller: Caller, path: str, index: int, fields: Json) -> None:
    """Change one cell of the notebook as it now is. Its other cells may have been edited meanwhile."""

    def change(data: bytes) -> tuple[bytes, None]:
        _cell(notebook := _parse(data), index).update(fields)
        return to_json(notebook, indent=1) + b"\n", None

    await rewriting.rewrite(await caller.open(), caller.principal, path, change)


@routes.add("DELETE", "/notebooks/{notebook_id}", "run", {})
async def stop_notebook(caller: Caller, notebook_id: str) -> JsonReply:
    session, document = _find(caller, notebook_id)
    await session.kernels.remove(document.kernel_id)
    return json_reply({"status": "stopped"})
