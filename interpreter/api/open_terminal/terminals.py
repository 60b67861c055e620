"""The shell that a user opens beside a chat. It ends with its socket, as Open WebUI never reattaches."""

import asyncio
import secrets
from contextlib import suppress
from weakref import WeakKeyDictionary

from pydantic import ValidationError

from interpreter.api.open_terminal.caller import Caller, UserPrincipal, acting_for
from interpreter.api.open_terminal.commands import InputRequest
from interpreter.api.open_terminal.handlers import Arguments, DetailErrorMixin
from interpreter.api.open_terminal.tools import TOOL
from interpreter.api.routing import JsonReply, Routes, json_reply
from interpreter.api.terminal_socket import TerminalSocket
from interpreter.common import limits
from interpreter.errors import NotFound, RequestError
from interpreter.models.terminals import Side, Terminal, TerminalRequest, TerminalSize
from interpreter.policy.access_control import AccessControl
from interpreter.policy.roles import Principal
from interpreter.sessions.messages import Json
from interpreter.sessions.session import Session
from interpreter.sessions.terminals.viewer import Output, TerminalEvent

routes = Routes()
PATH = "/api/terminals/{terminal_id}"
RECENT_BYTES = 64 * limits.KIB
"""The end of a shell's output that a model can read."""
CONNECT_WITHIN_S = 3600
_TICKET_PURPOSE, _NAME_PREFIX = "open terminal", "open-webui:"
_WRONG_TOKEN, _ALREADY_CONNECTED = 4001, 4009
_screens: WeakKeyDictionary[Session, dict[str, bytearray]] = WeakKeyDictionary()
"""The recent output of each terminal that has a socket, by its id."""


class Message(Arguments):
    """A text message from the client: `auth`, `resize` or `ping`."""

    type: str
    token: str = ""
    rows: Side = 24
    cols: Side = 80


def _running(session: Session | None, name_prefix: str) -> list[Terminal]:
    found = session.terminals.list() if session else []
    return [each for each in found if each.status == "running" and (each.name or "").startswith(name_prefix)]


def _own_prefix(caller: Caller) -> str:
    return f"{_NAME_PREFIX}{caller.chat_key}:"


def _find(caller: Caller, public_id: str) -> tuple[Session, Terminal]:
    for terminal in _running(caller.session, _own_prefix(caller)):
        if caller.session and terminal.id == public_id.partition(".")[0]:
            return caller.session, terminal
    raise NotFound("terminal_not_found", "This chat has no such terminal.")


def _connected(caller: Caller) -> tuple[Session, str]:
    """Return the session and the id of the chat's newest terminal that has a socket."""
    for terminal in reversed(_running(caller.session, _own_prefix(caller))):
        if caller.session and terminal.id in _screens.get(caller.session, {}):
            return caller.session, terminal.id
    raise NotFound("terminal_not_found", "The user has no shell open in this chat.")


def _describe(access_control: AccessControl, caller: Caller, terminal: Terminal) -> Json:
    """Describe a terminal. Its id holds a ticket, by which a socket's handshake can reach its node."""
    expiry = int(terminal.created_at.timestamp()) + CONNECT_WITHIN_S
    ticket = access_control.issue_ticket(caller.principal, expiry, _TICKET_PURPOSE, terminal.id)
    return {"id": f"{terminal.id}.{ticket}", "created_at": terminal.created_at, "pid": terminal.pid}


async def _make_room(caller: Caller, session: Session) -> None:
    """At the limit, close the oldest shell that has no socket, such as one that a server's death left."""
    if len(_running(session, "")) >= limits.MAX_TERMINALS:
        unused = (
            each for each in _running(session, _NAME_PREFIX) if each.id not in _screens.get(session, {})
        )
        if oldest := next(unused, None):
            await session.terminals.close(caller.principal, oldest.id)


@routes.add("POST", "/api/terminals", "run", {})
async def open_shell(access_control: AccessControl, caller: Caller) -> JsonReply:
    await _make_room(caller, session := await caller.open())
    request = TerminalRequest(name=_own_prefix(caller) + secrets.token_hex(4), cwd=caller.cwd)
    terminal, _ = await session.terminals.open(caller.principal, request)
    return json_reply(_describe(access_control, caller, terminal))


@routes.add("GET", "/api/terminals", "read", {})
async def list_shells(access_control: AccessControl, caller: Caller) -> JsonReply:
    terminals = _running(caller.session, _own_prefix(caller))
    return json_reply([_describe(access_control, caller, terminal) for terminal in terminals])


@routes.add("GET", PATH, "read", {})
async def get_shell(access_control: AccessControl, caller: Caller, terminal_id: str) -> JsonReply:
    return json_reply(_describe(access_control, caller, _find(caller, terminal_id)[1]))


@routes.add("DELETE", PATH, "run", {})
async def close_shell(caller: Caller, terminal_id: str) -> JsonReply:
    session, terminal = _find(caller, terminal_id)
    await session.terminals.close(caller.principal, terminal.id)
    return json_reply({"status": "deleted"})


@routes.add("GET", "/api/terminals/user/output", "read", TOOL)
async def read_user_terminal(caller: Caller) -> JsonReply:
    """Read the recent output of the shell that the user has open."""
    session, terminal_id = _connected(caller)
    return json_reply({"output": _screens[session][terminal_id].decode(errors="replace")})


@routes.add("POST", "/api/terminals/user/input", "run", TOOL)
async def send_user_terminal_input(caller: Caller, body: InputRequest) -> JsonReply:
    """Type into the shell that the user has open. Read it first, as a program may be running there."""
    session, terminal_id = _connected(caller)
    await session.terminals.write(caller.principal, terminal_id, body.input.encode())
    return json_reply({"status": "ok"})


class ShellSocket(DetailErrorMixin, TerminalSocket):
    """A shell's bytes, both ways. None pass until the client's first message has given the token."""

    route_name = f"WebSocket {PATH}"
    principal: UserPrincipal
    _screen: bytearray | None = None

    async def authenticate(self) -> Principal:
        self.require_known_origin()
        terminal_id, _, ticket = self.path_kwargs["terminal_id"].partition(".")
        (principal := self.verify_ticket(ticket, _TICKET_PURPOSE, terminal_id)).require("run")
        return acting_for(principal, self.request.headers, self.path_kwargs["scope"])

    async def find_subject(self) -> None:
        caller = Caller(self.services.sessions, self.principal, self.path_kwargs["scope"])
        await caller.look_up()
        session, terminal = _find(caller, self.path_kwargs["terminal_id"])
        self.choose(session, terminal.id)

    async def get(self, *args: str, **kwargs: str) -> None:
        try:
            await super().get(*args, **kwargs)
        finally:
            if self._screen is not None:
                del _screens[self._session][self._terminal_id]
                with suppress(RequestError):
                    await self._session.terminals.close(self.principal, self._terminal_id)

    def open(self, *_: str, **__: str) -> None:
        self._deadline = asyncio.get_running_loop().call_later(limits.ANONYMOUS_TIMEOUT_S, self._refuse)
        self._cleanup.callback(self._deadline.cancel)

    def _refuse(self) -> None:
        self._has_token_ended = True
        self.close(_WRONG_TOKEN, "The first message must give the token that opened this terminal.")

    async def _is_own_token(self, message: Message | None) -> bool:
        with suppress(RequestError):
            if message and message.type == "auth":
                sender = await self.services.authenticate(message.token.strip())
                return sender.token_id == self.principal.token_id
        return False

    async def _begin(self, message: Message | None) -> None:
        self._deadline.cancel()
        screens = _screens.setdefault(self._session, {})
        if not await self._is_own_token(message):
            self._refuse()
        elif self._terminal_id in screens:
            self.close(_ALREADY_CONNECTED, "This terminal has a client already.")
        else:
            self._screen = screens[self._terminal_id] = bytearray()
            super().open()

    async def receive(self, message: str | bytes) -> None:
        parsed = None
        if isinstance(message, str):
            with suppress(ValidationError):
                parsed = Message.model_validate_json(message)
        if self._screen is None:
            await self._begin(parsed)
        elif isinstance(message, bytes):
            for start in range(0, len(message), limits.MAX_TERMINAL_INPUT_BYTES):
                await self.type_in(message[start : start + limits.MAX_TERMINAL_INPUT_BYTES])
        elif parsed and parsed.type == "resize":
            await self.resize(TerminalSize(rows=parsed.rows, cols=parsed.cols))

    async def send_event(self, event: TerminalEvent) -> None:
        if isinstance(event, Output) and self._screen is not None:
            self._screen += event.data
            del self._screen[:-RECENT_BYTES]
            await self.write_message(event.data, binary=True)

    async def send_refusal(self, error: RequestError) -> None:
        await self.write_message(f"\r\n[{error.message}]\r\n".encode(), binary=True)
