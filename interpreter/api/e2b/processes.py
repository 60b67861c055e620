"""E2B's process API. A process is one of our commands, and its pid is a handle that no real process has."""

import base64
import re
import signal
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any, Literal

from pydantic import ConfigDict, Field
from pydantic_core import to_json

from interpreter.api.base_handlers import Services
from interpreter.api.e2b import connect_framing
from interpreter.api.e2b.files import absolute_path
from interpreter.api.e2b.handlers import SANDBOX_PREFIX, not_found, unsupported
from interpreter.api.request_body import RequestBody, parse_json
from interpreter.api.routing import JsonReply, LenientModel, RequestHeaders, Routes, StreamReply, json_reply
from interpreter.errors import Invalid, NotFound, RequestError
from interpreter.models import CommandRequest
from interpreter.policy.roles import Principal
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


class StartRequest(LenientModel):
    """The message of Start."""

    process: ProcessConfig
    pty: Any = None
    stdin: bool = True


class ProcessSelector(LenientModel):
    """A reference to a process, by its pid."""

    pid: int


class ProcessRequest(LenientModel):
    """A message that names one process."""

    process: ProcessSelector


class ProcessInput(LenientModel):
    """Bytes for a process's stdin."""

    model_config = ConfigDict(val_json_bytes="base64")
    stdin: bytes = b""


class InputData(LenientModel):
    """A message that carries input."""

    input: ProcessInput


class SendInputRequest(ProcessRequest, InputData):
    """The message of SendInput."""


class StreamInputRequest(LenientModel):
    """One message of StreamInput: the first names the process, and the others carry input."""

    start: ProcessRequest | None = None
    data: InputData | None = None


class SendSignalRequest(ProcessRequest):
    """The message of SendSignal."""

    signal: Literal["SIGNAL_SIGTERM", "SIGNAL_SIGKILL"]


def _pid(command: Command) -> int:
    return _FIRST_PID + command.metadata.number


def _running_commands(session: Session) -> dict[int, Command]:
    return {_pid(job): job for job in session.jobs.unfinished() if isinstance(job, Command)}


def _find(session: Session, request: ProcessRequest) -> Command:
    if (command := _running_commands(session).get(request.process.pid)) is None:
        raise NotFound("command_not_found", f"No command with the pid {request.process.pid} is running.")
    return command


@routes.add("POST", _SERVICE + "/Start", "run", {})
async def start(
    services: Services, principal: Principal, session: Session, upload: RequestBody, headers: RequestHeaders
) -> StreamReply:
    """Start a command, and stream its output and its exit."""
    body = await connect_framing.read_single_message(upload, StartRequest)
    if body.pty is not None:
        raise unsupported("terminals")
    if not re.fullmatch(r"[0-9]{1,12}", timeout_ms := headers.get("Connect-Timeout-Ms", "0")):
        raise Invalid("invalid_request", "Connect-Timeout-Ms must be a number.")
    program, max_timeout_s = body.process, services.settings.max_execution_timeout_s
    fields = {
        "argv": [program.cmd, *program.args],
        "env": program.envs,
        "cwd": absolute_path(program.cwd or ""),
        "keep_stdin_open": body.stdin,
        "timeout_s": min(int(timeout_ms) / 1000 or max_timeout_s, max_timeout_s),
    }
    request = parse_json(CommandRequest.model_validate_json, to_json(fields))
    return _stream(session, await session.submitter.run_command(principal, request), 0)


@routes.add("POST", _SERVICE + "/Connect", "read", {})
async def connect(session: Session, upload: RequestBody) -> StreamReply:
    """Stream a running command's output from now on."""
    return _stream(
        session,
        _find(session, await connect_framing.read_single_message(upload, ProcessRequest)),
        session.log.stored_seq,
    )


def _encode_event(**fields: object) -> bytes:
    return connect_framing.encode_message({"event": fields})


def _stream(session: Session, command: Command, after: int) -> StreamReply:
    return StreamReply(
        session.log,
        connect_framing.CONTENT_TYPE,
        _events(session, command, after),
        _encode_event(keepalive={}),
    )


async def _events(session: Session, command: Command, after: int) -> AsyncGenerator[bytes, None]:
    def data(stream: str, text: str) -> bytes:
        return _encode_event(data={stream: base64.b64encode(text.encode()).decode()})

    yield _encode_event(start={"pid": _pid(command)})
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
        yield _encode_exit(session, command)


def _encode_exit(session: Session, command: Command) -> bytes:
    """Encode the last messages of a command's stream: its exit status, or an error."""
    if session.record.state == "closed":
        return connect_framing.encode_end_of_stream("unavailable", not_found(session.id).message)
    if command.model.status == "rejected":
        return connect_framing.encode_end_of_stream("permission_denied", command.explanation)
    if command.model.status == "timeout":
        return connect_framing.encode_end_of_stream("deadline_exceeded", command.explanation)
    code = command.model.exit_code
    if code is not None and code >= 0:
        end = {"exitCode": code, "exited": True, "status": f"exit status {code}"}
    else:
        name = signal.strsignal(-code) if code and -code < signal.NSIG else "lost"
        end = {"exitCode": -1, "exited": False, "status": f"signal: {str(name).lower()}"}
    if end["exitCode"]:
        end["error"] = command.explanation or end["status"]
    return _encode_event(end=end) + connect_framing.encode_end_of_stream()


@routes.add("POST", _SERVICE + "/List", "read", {})
async def list_processes(session: Session) -> JsonReply:
    listed = ((pid, *command.model.argv) for pid, command in _running_commands(session).items())
    return json_reply(
        {"processes": [{"pid": pid, "config": {"cmd": cmd, "args": args}} for pid, cmd, *args in listed]}
    )


@routes.add("POST", _SERVICE + "/SendInput", "run", {})
async def send_input(session: Session, body: SendInputRequest) -> JsonReply:
    await write_stdin(_find(session, body), body.input.stdin, close=False)
    return json_reply({})


@routes.add("POST", _SERVICE + "/StreamInput", "run", {})
async def stream_input(session: Session, upload: RequestBody) -> StreamReply:
    async def feed() -> AsyncGenerator[bytes, None]:
        command = None
        async for encoded in connect_framing.decode_messages(upload.chunks()):
            message = parse_json(StreamInputRequest.model_validate_json, encoded)
            command = _find(session, message.start) if message.start else command
            if command is None:
                raise Invalid("invalid_request", "The first message must name the process.")
            if message.data:
                await write_stdin(command, message.data.input.stdin, close=False)
        yield connect_framing.encode_message({}) + connect_framing.encode_end_of_stream()

    return StreamReply(session.log, connect_framing.CONTENT_TYPE, feed())


@routes.add("POST", _SERVICE + "/CloseStdin", "run", {})
async def close_stdin(session: Session, body: ProcessRequest) -> JsonReply:
    await write_stdin(_find(session, body), b"", close=True)
    return json_reply({})


@routes.add("POST", _SERVICE + "/SendSignal", "run", {})
async def signal_process(session: Session, body: SendSignalRequest) -> JsonReply:
    command = _find(session, body)
    await send_signal(command, body.signal.removeprefix("SIGNAL_"))
    if body.signal == "SIGNAL_SIGKILL":
        await command.wait_for_result()
    return json_reply({})
