"""Jupyter's /api/terminals, and terminado's WebSocket: the pinned session's terminals."""

import json
from itertools import count
from typing import Literal

from pydantic import TypeAdapter, ValidationError

from interpreter.api.jupyter.handler import JupyterErrorMixin
from interpreter.api.jupyter.scope import JupyterScope
from interpreter.api.routing import JsonReply, LenientModel, Routes, json_reply
from interpreter.api.terminal_socket import TerminalSocket
from interpreter.common import limits
from interpreter.errors import Invalid, NotFound, RequestError
from interpreter.models import SandboxPath, SessionName
from interpreter.models.terminals import Terminal, TerminalEnded, TerminalRequest, TerminalSize
from interpreter.policy.roles import Principal
from interpreter.sessions.messages import Json, timestamp
from interpreter.sessions.session import Session
from interpreter.sessions.terminals.viewer import Output, TerminalEvent

routes = Routes()
SOCKET_PATH = "/terminals/websocket/{name}"
_Message = (
    tuple[Literal["stdin"], str]
    | tuple[Literal["set_size"], int, int]
    # JupyterLab adds the size in pixels.
    | tuple[Literal["set_size"], int, int, float | None, float | None]
)
_MESSAGE: TypeAdapter[_Message] = TypeAdapter(_Message)


class CreateRequest(LenientModel):
    """The body of POST /api/terminals."""

    name: SessionName | None = None
    cwd: SandboxPath | None = None


def _require_pinned(scope: JupyterScope) -> None:
    if scope.pinned is None:
        raise NotFound(
            "no_workspace", "Terminals belong to a session. Use /s/{session}/ as the server's URL."
        )


def _describe(terminal: Terminal) -> Json:
    return {"name": terminal.name or terminal.id, "last_activity": timestamp(terminal.last_activity)}


def _running(session: Session) -> list[Terminal]:
    """List the terminals that Jupyter knows. It has none that has ended."""
    return [terminal for terminal in session.terminals.list() if terminal.status == "running"]


async def _find(scope: JupyterScope, name: str) -> tuple[Session, Terminal]:
    _require_pinned(scope)
    for session in await scope.sessions_with():
        for terminal in _running(session):
            if name in (terminal.name, terminal.id):
                return session, terminal
    raise NotFound("terminal_not_found", f"Terminal not found: {name[:128]}")


async def _open(session: Session, principal: Principal, name: str | None, cwd: str | None) -> Terminal:
    """Open a terminal with this name, or else with the first free number."""
    while True:
        taken = {terminal.name for terminal in _running(session)}
        chosen = name or next(str(number) for number in count(1) if str(number) not in taken)
        terminal, is_new = await session.terminals.open(principal, TerminalRequest(name=chosen, cwd=cwd))
        if is_new or name:
            return terminal


@routes.add("GET", "/api/terminals", "read", {200: list})
async def list_terminals(scope: JupyterScope) -> JsonReply:
    _require_pinned(scope)
    sessions = await scope.sessions_with()
    return json_reply([_describe(terminal) for session in sessions for terminal in _running(session)])


@routes.add("POST", "/api/terminals", "run", {200: dict})
async def create_terminal(scope: JupyterScope, body: CreateRequest) -> JsonReply:
    _require_pinned(scope)
    session = await scope.pinned_session()
    try:
        terminal = await _open(session, scope.principal, body.name, body.cwd)
    except Invalid as error:
        if not (body.cwd and error.code == "terminal_start_failed"):
            raise
        # Jupyter Server ignores a folder that is not there.
        terminal = await _open(session, scope.principal, body.name, None)
    return json_reply(_describe(terminal))


@routes.add("GET", "/api/terminals/{name}", "read", {200: dict})
async def get_terminal(scope: JupyterScope, name: str) -> JsonReply:
    return json_reply(_describe((await _find(scope, name))[1]))


@routes.add("DELETE", "/api/terminals/{name}", "run", {204: None})
async def delete_terminal(scope: JupyterScope, name: str) -> None:
    session, terminal = await _find(scope, name)
    await session.terminals.close(scope.principal, terminal.id)


class TerminadoSocket(JupyterErrorMixin, TerminalSocket):
    """A terminal's WebSocket, as terminado has it. That has no errors, so they are printed on the screen."""

    route_name = f"WebSocket {SOCKET_PATH}"

    async def find_subject(self) -> None:
        scope = JupyterScope(self.services, self.principal, self.path_kwargs["pinned"])
        session, terminal = await _find(scope, self.path_kwargs["name"])
        self.choose(session, terminal.id)

    def open(self, *_: str, **__: str) -> None:
        self.write_message(json.dumps(["setup", {}]))
        super().open()

    async def _send(self, *message: object) -> None:
        await self.write_message(json.dumps(message))

    async def send_event(self, event: TerminalEvent) -> None:
        if isinstance(event, Output):
            await self._send("stdout", event.text)
        elif isinstance(event, TerminalEnded):
            await self._send("disconnect", 1)

    async def send_refusal(self, error: RequestError) -> None:
        await self._send("stdout", f"\r\n[cellblock] {error.message}\r\n")
        if error.status == 410:
            await self._send("disconnect", 1)

    async def receive(self, message: str | bytes) -> None:
        try:
            request = _MESSAGE.validate_json(message)
        except ValidationError:
            expected = '["stdin", text] or ["set_size", rows, columns]'
            raise Invalid("invalid_request", f"A message must be {expected}.") from None
        if request[0] == "stdin":
            await self.type_in(request[1].encode())
        # A client sends its size unasked, also if it may only watch, or its window is hidden.
        elif self.principal.may("run") and min(request[1], request[2]) > 0:
            rows, cols = (min(side, limits.MAX_TERMINAL_SIDE) for side in (request[1], request[2]))
            await self.resize(TerminalSize(rows=rows, cols=cols))
