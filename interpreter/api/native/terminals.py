"""Routes for a session's terminals, and the WebSocket that carries each."""

from typing import Annotated, Literal

from pydantic import Field, TypeAdapter

from interpreter.api.base_handlers import error_body
from interpreter.api.native.sockets import NativeSocket
from interpreter.api.request_body import parse_json, parse_query
from interpreter.api.route_handler import query_arguments
from interpreter.api.routing import JsonReply, Query, RequestHeaders, Routes
from interpreter.api.terminal_socket import TerminalSocket
from interpreter.errors import RequestError
from interpreter.models import Page
from interpreter.models.terminals import (
    Terminal,
    TerminalInput,
    TerminalOutput,
    TerminalRequest,
    TerminalSize,
)
from interpreter.policy.roles import Principal
from interpreter.sessions.session import Session
from interpreter.sessions.terminals.viewer import Output, TerminalEvent

routes = Routes()
_TERMINALS = "/v1/sessions/{session}/terminals"
PATH = _TERMINALS + "/{terminal}"


@routes.add("POST", _TERMINALS, "run", {201: Terminal, 200: Terminal})
async def create_terminal(
    principal: Principal, session: Session, body: TerminalRequest, headers: RequestHeaders
) -> JsonReply:
    """Open a terminal, or get the running one that has this name."""
    terminal, is_new = await session.terminals.open(principal, body, headers.idempotency_key)
    location = PATH.format(session=session.id, terminal=terminal.id)
    return JsonReply(terminal, 201 if is_new else 200, location)


@routes.add("GET", _TERMINALS, "read", {200: Page[Terminal]})
async def list_terminals(session: Session) -> JsonReply:
    """List the running terminals, and the last few that have ended."""
    return JsonReply(Page(items=session.terminals.list()))


@routes.add("GET", PATH, "read", {200: Terminal})
async def get_terminal(session: Session, terminal: str) -> JsonReply:
    """Get a terminal by id or name. The same URL takes a WebSocket, for its input and output."""
    return JsonReply(session.terminals.get(terminal))


@routes.add("PATCH", PATH, "run", {200: Terminal})
async def resize_terminal(
    principal: Principal, session: Session, terminal: str, body: TerminalSize
) -> JsonReply:
    """Resize a terminal."""
    return JsonReply(await session.terminals.resize(principal, terminal, body))


@routes.add("POST", PATH + "/input", "run", {204: None})
async def write_terminal(principal: Principal, session: Session, terminal: str, body: TerminalInput) -> None:
    """Type into a terminal."""
    await session.terminals.write(principal, terminal, body.data.encode())


@routes.add("DELETE", PATH, "run", {204: None})
async def delete_terminal(principal: Principal, session: Session, terminal: str) -> None:
    """Close a terminal, and end its processes."""
    await session.terminals.close(principal, terminal)


class AttachQuery(Query):
    """The query of a terminal's WebSocket."""

    after: int = Field(0, ge=0, lt=2**53)
    """The `position` of the last output already seen."""
    wake: bool = True
    """With false, a hibernated session stays so, and the output comes when something else wakes it."""


class _Input(TerminalInput):
    """Text to type. A binary message does the same with any bytes."""

    type: Literal["input"]


class _Resize(TerminalSize):
    """A request to resize the terminal."""

    type: Literal["resize"]


_REQUEST: TypeAdapter[_Input | _Resize] = TypeAdapter(
    Annotated[_Input | _Resize, Field(discriminator="type")]
)


class NativeTerminalSocket(NativeSocket, TerminalSocket):
    """The WebSocket that sends a terminal's output, and takes its input and size."""

    route_name = f"WebSocket {PATH}"

    async def find_subject(self) -> None:
        query = parse_query(AttachQuery, query_arguments(self))
        session = await self.services.sessions.directory.find(self.principal, self.path_kwargs["session"])
        self.choose(session, self.path_kwargs["terminal"], query.after, wake=query.wake)

    async def send_event(self, event: TerminalEvent) -> None:
        message = (
            TerminalOutput.model_validate(event._asdict() | {"data": event.text})
            if isinstance(event, Output)
            else event
        )
        await self.write_message(message.model_dump_json())

    async def send_refusal(self, error: RequestError) -> None:
        await self.write_message({"type": "error", **error_body(error).model_dump()})

    async def receive(self, message: str | bytes) -> None:
        if isinstance(message, bytes):
            await self.type_in(message)
        elif isinstance(request := parse_json(_REQUEST.validate_json, message.encode()), _Input):
            await self.type_in(request.data.encode())
        else:
            await self.resize(request)
