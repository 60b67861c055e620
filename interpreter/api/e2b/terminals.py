"""E2B's `pty`. It is one of the session's terminals, and its pid is the real one."""

import asyncio
import weakref
from collections.abc import AsyncGenerator

from interpreter.api.e2b import connect_framing
from interpreter.api.e2b.handlers import encode_stream_error, not_found
from interpreter.api.e2b.process_events import KEEPALIVE, encode_event, encode_exit, encode_output
from interpreter.api.routing import StreamReply
from interpreter.common import limits
from interpreter.errors import RequestError
from interpreter.models.terminals import Terminal, TerminalEnded, TerminalRequest
from interpreter.policy.roles import Principal
from interpreter.sessions.session import Session
from interpreter.sessions.terminals.viewer import Output

_EXPLANATIONS = {
    "deleted": "The terminal was killed, or reached its timeout.",
    "policy": "The project's policy no longer allows terminals.",
    "sandbox_lost": "The terminal was lost with the sandbox's memory.",
}


def running(session: Session) -> dict[int, Terminal]:
    """Return the running terminals by pid."""
    listed = session.terminals.list()
    return {terminal.pid: terminal for terminal in listed if terminal.pid and terminal.status == "running"}


async def start(
    principal: Principal, session: Session, request: TerminalRequest, timeout_s: float
) -> StreamReply:
    """Open a terminal and stream it. It is closed after `timeout_s`, unless that is 0."""

    async def open_with_timer() -> Terminal:
        terminal, _ = await session.terminals.open(principal, request)
        if timeout_s:
            # Weakly, so that a long timeout does not keep a hibernated or closed session in memory.
            arguments = weakref.ref(session), principal, terminal.id
            asyncio.get_running_loop().call_later(timeout_s, _close_if_awake, *arguments)
        return terminal

    # A terminal opens even if its client leaves, and must then still get its timer.
    return stream(
        principal, session, await asyncio.shield(session.context.background.spawn(open_with_timer()))
    )


def _close_if_awake(reference: weakref.ref[Session], principal: Principal, terminal_id: str) -> None:
    if (session := reference()) and session.record.state == "running":
        session.context.background.spawn(session.terminals.close(principal, terminal_id))


async def write(principal: Principal, session: Session, terminal: Terminal, data: bytes) -> None:
    for start in range(0, len(data), limits.MAX_TERMINAL_INPUT_BYTES):
        await session.terminals.write(
            principal, terminal.id, data[start : start + limits.MAX_TERMINAL_INPUT_BYTES]
        )


def stream(principal: Principal, session: Session, terminal: Terminal) -> StreamReply:
    """Stream a terminal's output, from the start of its scrollback, and its exit."""
    events = _events(principal, session, terminal)
    return StreamReply(session.log, connect_framing.CONTENT_TYPE, events, KEEPALIVE)


async def _events(principal: Principal, session: Session, terminal: Terminal) -> AsyncGenerator[bytes, None]:
    try:
        async with session.terminals.attach(principal, terminal.id) as viewer:
            yield encode_event(start={"pid": terminal.pid})
            async for event in viewer:
                if isinstance(event, Output):
                    yield encode_output("pty", event.data)
                elif isinstance(event, TerminalEnded):
                    yield encode_exit(event.exit_code, _EXPLANATIONS.get(event.end_reason, ""))
    except RequestError as error:
        yield encode_stream_error(not_found(session.id) if session.record.state == "closed" else error)
