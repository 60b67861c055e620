"""E2B's process API. A process is a terminal, or a command, whose pid is then only a handle."""

import re
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Literal

from pydantic import ConfigDict, Field
from pydantic_core import to_json

from interpreter.api.base_handlers import Services
from interpreter.api.e2b import connect_framing, terminals
from interpreter.api.e2b.files import absolute_path
from interpreter.api.e2b.handlers import SANDBOX_PREFIX, not_found
from interpreter.api.e2b.process_events import KEEPALIVE, encode_event, encode_exit, encode_output
from interpreter.api.request_body import RequestBody, parse_json
from interpreter.api.routing import JsonReply, LenientModel, RequestHeaders, Routes, StreamReply, json_reply
from interpreter.errors import Invalid, NotFound, RequestError
from interpreter.models import CommandRequest
from interpreter.models.terminals import Side, Terminal, TerminalRequest, TerminalSize
from interpreter.policy.roles import Principal
from interpreter.sessions import messages
from interpreter.sessions.execution.job_input import send_signal, write_stdin
from interpreter.sessions.jobs.commands import Command
from interpreter.sessions.session import Session

routes = Routes()
_SERVICE = SANDBOX_PREFIX + "/process.Process"
_FIRST_PID = 10_000_000


class ProcessConfig(LenientModel):
    """The program to run, with its arguments, environment and working directory."""

    cmd: str
    args: list[str] = Field(default_factory=list)
    envs: dict[str, str] = Field(default_factory=dict)
    cwd: str | None = None


class PtySize(LenientModel):
    """A terminal's size, in characters."""

    rows: Side
    cols: Side


class Pty(LenientModel):
    """A terminal's settings."""

    size: PtySize


class StartRequest(LenientModel):
    """The message of Start."""

    process: ProcessConfig
    pty: Pty | None = None
    stdin: bool = True


class ProcessSelector(LenientModel):
    """A reference to a process, by its pid."""

    pid: int


class ProcessRequest(LenientModel):
    """A message that names one process."""

    process: ProcessSelector


class ProcessInput(LenientModel):
    """Bytes for a command's stdin, or for a terminal."""

    model_config = ConfigDict(val_json_bytes="base64")
    stdin: bytes = b""
    pty: bytes = b""


class InputData(LenientModel):
    """A message that carries input."""

    input: ProcessInput


class SendInputRequest(ProcessRequest, InputData):
    """The message of SendInput."""


class StreamInputRequest(LenientModel):
    """One message of StreamInput: the first names the process, and the others carry input."""

    start: ProcessRequest | None = None
    data: InputData | None = None


class UpdateRequest(ProcessRequest):
    """The message of Update."""

    pty: Pty


class SendSignalRequest(ProcessRequest):
    """The message of SendSignal."""

    signal: Literal["SIGNAL_SIGTERM", "SIGNAL_SIGKILL"]


def _pid(command: Command) -> int:
    return _FIRST_PID + command.metadata.number


def _running_commands(session: Session) -> dict[int, Command]:
    return {_pid(job): job for job in session.jobs.unfinished() if isinstance(job, Command)}


def _find(session: Session, request: ProcessRequest) -> Command | Terminal:
    pid = request.process.pid
    if (found := _running_commands(session).get(pid) or terminals.running(session).get(pid)) is None:
        raise NotFound("command_not_found", f"No command or terminal with the pid {pid} is running.")
    return found


@routes.add("POST", _SERVICE + "/Start", "run", {})
async def start(
    services: Services, principal: Principal, session: Session, upload: RequestBody, headers: RequestHeaders
) -> StreamReply:
    """Start a command or a terminal, and stream its output and its exit."""
    body = await connect_framing.read_single_message(upload, StartRequest)
    if not re.fullmatch(r"[0-9]{1,12}", timeout_ms := headers.get("Connect-Timeout-Ms", "0")):
        raise Invalid("invalid_request", "Connect-Timeout-Ms must be a number.")
    program, timeout_s = body.process, int(timeout_ms) / 1000
    fields: messages.Json = {
        "argv": [program.cmd, *program.args],
        "env": program.envs,
        "cwd": absolute_path(program.cwd) if program.cwd else None,
    }
    if body.pty:
        terminal = parse_json(TerminalRequest.model_validate_json, to_json(fields | dict(body.pty.size)))
        return await terminals.start(principal, session, terminal, timeout_s)
    max_timeout_s = services.settings.max_execution_timeout_s
    fields |= {"keep_stdin_open": body.stdin, "timeout_s": min(timeout_s or max_timeout_s, max_timeout_s)}
    request = parse_json(CommandRequest.model_validate_json, to_json(fields))
    return _stream(session, await session.submitter.run_command(principal, request), 0)


@routes.add("POST", _SERVICE + "/Connect", "read", {})
async def connect(principal: Principal, session: Session, upload: RequestBody) -> StreamReply:
    """Stream a running command's output from now on, or a terminal's with its scrollback."""
    process = _find(session, await connect_framing.read_single_message(upload, ProcessRequest))
    if isinstance(process, Terminal):
        return terminals.stream(principal, session, process)
    return _stream(session, process, session.log.stored_seq)


def _stream(session: Session, command: Command, after: int) -> StreamReply:
    return StreamReply(session.log, connect_framing.CONTENT_TYPE, _events(session, command, after), KEEPALIVE)


async def _events(session: Session, command: Command, after: int) -> AsyncGenerator[bytes, None]:
    def data(stream: str, text: str) -> bytes:
        return encode_output(stream, text.encode())

    yield encode_event(start={"pid": _pid(command)})
    try:
        async with aclosing(session.history.events_of(command, after)) as pages:
            async for page in pages:
                if outputs := [data(e["stream"], e["text"]) for e in page if e["type"] == "command_output"]:
                    yield b"".join(outputs)
                if any(event["type"] == "gap" for event in page):
                    yield data("stderr", "[Some output was read too late, and is gone]\n")
    except RequestError as error:
        yield connect_framing.encode_end_of_stream("unavailable", error.message)
    else:
        if command.tells_earlier_loss:
            yield data("stderr", f"[{command.explanation}]\n")
        yield _encode_end(session, command)


def _encode_end(session: Session, command: Command) -> bytes:
    """Encode the last messages of a command's stream: its exit status, or an error."""
    if session.record.state == "closed":
        return connect_framing.encode_end_of_stream("unavailable", not_found(session.id).message)
    if command.model.status == "rejected":
        return connect_framing.encode_end_of_stream("permission_denied", command.explanation)
    if command.model.status == "timeout":
        return connect_framing.encode_end_of_stream("deadline_exceeded", command.explanation)
    return encode_exit(command.model.exit_code, command.explanation)


@routes.add("POST", _SERVICE + "/List", "read", {})
async def list_processes(session: Session) -> JsonReply:
    argvs = {pid: command.model.argv for pid, command in _running_commands(session).items()}
    argvs |= {pid: terminal.argv or ["/bin/bash"] for pid, terminal in terminals.running(session).items()}
    return json_reply(
        {
            "processes": [
                {"pid": pid, "config": {"cmd": cmd, "args": args}} for pid, (cmd, *args) in argvs.items()
            ]
        }
    )


async def _write(
    principal: Principal, session: Session, process: Command | Terminal, sent: ProcessInput
) -> None:
    if isinstance(process, Terminal) and not sent.stdin:
        await terminals.write(principal, session, process, sent.pty)
    elif isinstance(process, Command) and not sent.pty:
        await write_stdin(process, sent.stdin, close=False)
    else:
        raise Invalid(
            "invalid_request", "Send a terminal its input through pty, and a command through commands."
        )


@routes.add("POST", _SERVICE + "/SendInput", "run", {})
async def send_input(principal: Principal, session: Session, body: SendInputRequest) -> JsonReply:
    await _write(principal, session, _find(session, body), body.input)
    return json_reply({})


@routes.add("POST", _SERVICE + "/StreamInput", "run", {})
async def stream_input(principal: Principal, session: Session, upload: RequestBody) -> StreamReply:
    async def feed() -> AsyncGenerator[bytes, None]:
        process = None
        async for encoded in connect_framing.decode_messages(upload.chunks()):
            message = parse_json(StreamInputRequest.model_validate_json, encoded)
            process = _find(session, message.start) if message.start else process
            if process is None:
                raise Invalid("invalid_request", "The first message must name the process.")
            if message.data:
                await _write(principal, session, process, message.data.input)
        yield connect_framing.encode_message({}) + connect_framing.encode_end_of_stream()

    return StreamReply(session.log, connect_framing.CONTENT_TYPE, feed())


@routes.add("POST", _SERVICE + "/CloseStdin", "run", {})
async def close_stdin(session: Session, body: ProcessRequest) -> JsonReply:
    if isinstance(process := _find(session, body), Terminal):
        raise Invalid("invalid_request", "A terminal's input cannot be closed. Send it Ctrl-D, the byte 4.")
    await write_stdin(process, b"", close=True)
    return json_reply({})


@routes.add("POST", _SERVICE + "/Update", "run", {})
async def resize(principal: Principal, session: Session, body: UpdateRequest) -> JsonReply:
    if isinstance(process := _find(session, body), Command):
        raise Invalid("invalid_request", "Only a terminal can be resized, and this pid is a command's.")
    await session.terminals.resize(principal, process.id, TerminalSize(**dict(body.pty.size)))
    return json_reply({})


@routes.add("POST", _SERVICE + "/SendSignal", "run", {})
async def signal_process(principal: Principal, session: Session, body: SendSignalRequest) -> JsonReply:
    """Signal a command. Either signal closes a terminal."""
    if isinstance(process := _find(session, body), Terminal):
        await session.terminals.close(principal, process.id)
    else:
        await send_signal(process, body.signal.removeprefix("SIGNAL_"))
        if body.signal == "SIGNAL_SIGKILL":
            await process.wait_for_result()
    return json_reply({})
