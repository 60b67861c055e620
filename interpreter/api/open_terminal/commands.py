"""Open Terminal's processes. Each is one of our commands, and only the chat that started it sees it."""

import asyncio
import re
from collections import deque
from contextlib import suppress
from typing import Annotated

from pydantic import Field

from interpreter.api.base_handlers import Services
from interpreter.api.open_terminal.caller import Caller
from interpreter.api.open_terminal.handlers import Arguments
from interpreter.api.open_terminal.tools import TOOL
from interpreter.api.routing import MAX_SEQ, JsonReply, Routes, json_reply
from interpreter.api.tools.job_events import JobEvents
from interpreter.common import limits
from interpreter.common.clock import now
from interpreter.errors import Conflict, Forbidden, Invalid, NotFound
from interpreter.models import UNFINISHED, CommandRequest, SandboxPath
from interpreter.models.base import NO_NUL, Environment
from interpreter.sessions.execution.job_input import send_signal, write_stdin
from interpreter.sessions.jobs.commands import Command
from interpreter.sessions.messages import Json

routes = Routes()
DEFAULT_WAIT_S, MAX_WAIT_S = 10, 300
MAX_OUTPUT_CHARS = 64_000
"""The output in one reply, all of which goes to a model."""
LISTED_COMMANDS, LISTED_FOR_S = 64, 300
# One stream keeps the order of stdout and stderr, as a terminal does.
_PRELUDE = "exec 2>&1; "
_ESCAPE = re.compile(r"\\(?:x([0-9a-fA-F]{2})|u((?![dD][89a-fA-F])[0-9a-fA-F]{4})|([nrt\\]))")
_SHORT_ESCAPES = {"n": "\n", "r": "\r", "t": "\t", "\\": "\\"}
_INTERRUPT, _END_OF_INPUT = "\x03", "\x04"


class RunRequest(Arguments):
    """The body of POST /execute."""

    command: Annotated[str, Field(max_length=limits.MAX_ARGUMENT_CHARS - len(_PRELUDE)), NO_NUL]
    """A Bash command line."""
    cwd: SandboxPath | None = None
    """The folder to run it in."""
    env: Environment | None = None
    """More environment variables."""


class WaitOptions(Arguments):
    """How long to wait for a command, and how much of its output to give."""

    wait: float = Field(DEFAULT_WAIT_S, ge=0, le=MAX_WAIT_S)
    """Seconds to wait for the command to end. It goes on after that."""
    tail: int | None = Field(None, ge=1)
    """Give only the last N pieces of output."""


class StatusOptions(WaitOptions):
    """The query of a command's status."""

    offset: int = Field(0, ge=0, lt=MAX_SEQ)
    """An earlier next_offset, to get only newer output."""


class InputRequest(Arguments):
    """Text for a command or a terminal."""

    input: str = Field(max_length=limits.MAX_INPUT_CHARS)
    """The text. End a line with a newline."""


class KillOptions(Arguments):
    """The query of DELETE /execute/{process_id}."""

    force: bool = False
    """Send SIGKILL at once, and not SIGTERM first."""


def unescape(text: str) -> str:
    r"""Turn `\n`, `\x03` and the like into their characters, as models often spell them out."""
    return _ESCAPE.sub(lambda m: _SHORT_ESCAPES[m[3]] if m[3] else chr(int(m[1] or m[2], 16)), text)


def _is_callers(caller: Caller, command: Command) -> bool:
    actor = command.metadata.actor or {}
    is_own = (actor.get("user"), actor.get("chat")) == (caller.principal.user, caller.principal.chat)
    return is_own and command.model.status != "rejected"


async def _find(caller: Caller, process_id: str) -> Command:
    if caller.session:
        with suppress(NotFound):
            command = await caller.session.history.find(Command, process_id)
            if _is_callers(caller, command):
                return command
    raise NotFound("command_not_found", f"This chat has no process {process_id[:64]!r}.")


def _summary(command: Command) -> Json:
    model = command.model
    status = (
        "running" if model.status in UNFINISHED else "done" if model.status in ("ok", "error") else "killed"
    )
    # The log's quota may have dropped the arguments.
    line = model.argv[-1].removeprefix(_PRELUDE) if model.argv else ""
    return {
        "id": command.id,
        "command": line,
        "status": status,
        "exit_code": model.exit_code,
        "log_path": None,
    }


async def _output(command: Command, offset: int, tail: int | None) -> Json:
    """Read the end of what a command has written after an offset, which counts events since its start."""
    if (first := command.metadata.first_seq) is None:
        return {"output": [], "next_offset": 0, "truncated": False}
    events, pieces, size, is_truncated = JobEvents(command, first + offset), deque[str](), 0, False
    async for output in events.outputs():
        pieces.append(output["text"])
        size += len(output["text"])
        while len(pieces) > (tail or len(pieces)) or size - len(pieces[0]) >= MAX_OUTPUT_CHARS:
            size, is_truncated = size - len(pieces.popleft()), True
    # Open WebUI writes this to a terminal's screen, which needs the line ends that a terminal makes.
    text = "".join(pieces)[-MAX_OUTPUT_CHARS:].replace("\n", "\r\n")
    return {
        "output": [{"type": "output", "data": text}] if text else [],
        "next_offset": events.after - first,
        "truncated": is_truncated or size > MAX_OUTPUT_CHARS,
    }


async def _report(command: Command, options: WaitOptions, offset: int) -> Json:
    """Wait as long as is asked, and then describe a command with its output and the notes on it."""
    if options.wait:
        with suppress(TimeoutError):
            async with asyncio.timeout(options.wait):
                await command.wait_for_result()
    if command.model.status not in UNFINISHED:
        # All of its output must be in the log before a client hears of its end.
        await command.stored_view()
    summary, notes = _summary(command), [*command.model.notes]
    if approval := command.awaited_approval:
        notes.append(f"It waits for an approver: {approval.reason}")
    return summary | await _output(command, offset, options.tail) | ({"notes": notes} if notes else {})


@routes.add("POST", "/execute", "run", TOOL)
async def run_command(
    services: Services, caller: Caller, body: RunRequest, options: WaitOptions
) -> JsonReply:
    """Run a Bash command in the sandbox. If it outlasts `wait`, follow it with get_process_status.

    Its stdin is an open pipe, not a terminal.
    """
    cwd = caller.resolve(body.cwd or "")
    request = CommandRequest(
        argv=["/bin/bash", "-c", _PRELUDE + body.command],
        cwd=cwd,
        env=body.env or {},
        keep_stdin_open=True,
        timeout_s=services.settings.max_execution_timeout_s,
    )
    command = await (await caller.open()).submitter.run_command(caller.principal, request)
    if command.model.status == "rejected":
        raise Forbidden("rejected", command.explanation)
    return json_reply(await _report(command, options, 0) | {"cwd": cwd})


@routes.add("GET", "/execute", "read", TOOL)
async def list_processes(caller: Caller) -> JsonReply:
    """List this chat's running and recent commands."""
    if caller.session is None:
        return json_reply([])
    latest = await caller.session.history.latest(Command, LISTED_COMMANDS, now().timestamp() - LISTED_FOR_S)
    return json_reply([_summary(command) for command in latest if _is_callers(caller, command)])


@routes.add("GET", "/execute/{process_id}/status", "read", TOOL)
async def get_process_status(caller: Caller, process_id: str, options: StatusOptions) -> JsonReply:
    """Get a command's status and output."""
    return json_reply(await _report(await _find(caller, process_id), options, options.offset))


@routes.add("POST", "/execute/{process_id}/input", "run", TOOL)
async def send_process_input(caller: Caller, process_id: str, body: InputRequest) -> JsonReply:
    r"""Write to a running command's stdin. A last \x03 interrupts it, and a last \x04 ends its input."""
    command, text = await _find(caller, process_id), unescape(body.input)
    key = text[-1] if text.endswith((_INTERRUPT, _END_OF_INPUT)) else ""
    # Guards do not see this text, so with a shell to read it, it would be a terminal's keystrokes.
    if (typed := text.removesuffix(key)) and not (await caller.open()).terminals.are_allowed:
        message = "The project allows no typed input (allow_terminals). Pipe the text into a new command."
        raise Forbidden("terminals_not_allowed", message)
    try:
        if typed or key != _INTERRUPT:
            await write_stdin(command, typed.encode(), close=key == _END_OF_INPUT)
        if key == _INTERRUPT:
            await send_signal(command, "SIGINT")
    except Conflict as error:
        raise Invalid(error.code, error.message) from None
    return json_reply({"status": "ok"})


@routes.add("DELETE", "/execute/{process_id}", "run", TOOL)
async def kill_process(caller: Caller, process_id: str, options: KillOptions) -> JsonReply:
    """Stop a command, with all that it started."""
    command = await _find(caller, process_id)
    if options.force and command.is_running:
        with suppress(Conflict):
            await send_signal(command, "SIGKILL")
    command.stop("cancel")
    await command.wait_for_result()
    return json_reply({"status": "killed"})
