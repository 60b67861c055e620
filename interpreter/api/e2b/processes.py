"""`commands`. A process is a command, and its pid is a handle that no real process has."""

import base64
import re
import signal
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field
from pydantic_core import to_json

from interpreter.api.base import Services
from interpreter.api.bodies import Body, parse_json
from interpreter.api.e2b import envelopes
from interpreter.api.e2b.files import absolute
from interpreter.api.e2b.handlers import SANDBOX, not_found, unsupported
from interpreter.api.routing import Json, Lenient, RequestHeaders, Routes, Stream, reply
from interpreter.errors import Invalid, NotFound, RequestError
from interpreter.models import CommandRequest
from interpreter.policy.roles import Principal
from interpreter.sessions.execution.job_input import send_signal, write_stdin
from interpreter.sessions.jobs.commands import Command
from interpreter.sessions.session import Session

routes = Routes()
Message = TypeVar("Message", bound=BaseModel)
_SERVICE = SANDBOX + "/process.Process"
_FIRST_PID = 10_000_000


class Program(Lenient):
    cmd: str
    args: list[str] = Field(default_factory=list)
    envs: dict[str, str] = Field(default_factory=dict)
    cwd: str | None = None


class Start(Lenient):
    process: Program
    pty: Any = None
    stdin: bool = True


class Selector(Lenient):
    pid: int


class About(Lenient):
    process: Selector


class Input(Lenient):
    model_config = ConfigDict(val_json_bytes="base64")
    stdin: bytes = b""


class Data(Lenient):
    input: Input


class SendInput(About, Data):
    pass


class StreamedInput(Lenient):
    start: About | None = None
    data: Data | None = None


class SendSignal(About):
    signal: Literal["SIGNAL_SIGTERM", "SIGNAL_SIGKILL"]


def _pid(command: Command) -> int:
    return _FIRST_PID + command.metadata.number


def _running(session: Session) -> dict[int, Command]:
    return {_pid(job): job for job in session.jobs.unfinished() if isinstance(job, Command)}


def _find(session: Session, about: About) -> Command:
    if (command := _running(session).get(about.process.pid)) is None:
        raise NotFound("command_not_found", f"No command with the pid {about.process.pid} is running.")
    return command


async def _only_message(upload: Body, model: type[Message]) -> Message:
    found = None
    async for message in envelopes.unwrap(upload.chunks()):
        if found is not None:
            raise Invalid("invalid_request", "This call takes one message.")
        found = message
    return parse_json(model.model_validate_json, found or b"")


@routes.add("POST", _SERVICE + "/Start", "run", {})
async def start(
    services: Services, principal: Principal, session: Session, upload: Body, headers: RequestHeaders
) -> Stream:
    body = await _only_message(upload, Start)
    if body.pty is not None:
        raise unsupported("terminals")
    if not re.fullmatch(r"[0-9]{1,12}", timeout_ms := headers.get("Connect-Timeout-Ms", "0")):
        raise Invalid("invalid_request", "Connect-Timeout-Ms must be a number.")
    program, longest_s = body.process, services.settings.max_execution_timeout_s
    fields = {
        "argv": [program.cmd, *program.args],
        "env": program.envs,
        "cwd": absolute(program.cwd or ""),
        "keep_stdin_open": body.stdin,
        "timeout_s": min(int(timeout_ms) / 1000 or longest_s, longest_s),
    }
    request = parse_json(CommandRequest.model_validate_json, to_json(fields))
    return _stream(session, await session.submitter.run_command(principal, request), 0)


@routes.add("POST", _SERVICE + "/Connect", "read", {})
async def connect(session: Session, upload: Body) -> Stream:
    return _stream(session, _find(session, await _only_message(upload, About)), session.log.stored_seq)


def _event(**fields: object) -> bytes:
    return envelopes.wrap({"event": fields})


def _stream(session: Session, command: Command, after: int) -> Stream:
    return Stream(session.log, envelopes.CONTENT_TYPE, _events(session, command, after), _event(keepalive={}))


async def _events(session: Session, command: Command, after: int) -> AsyncGenerator[bytes, None]:
    def data(stream: str, text: str) -> bytes:
        return _event(data={stream: base64.b64encode(text.encode()).decode()})

    yield _event(start={"pid": _pid(command)})
    try:
        async with aclosing(session.history.events_of(command, after)) as pages:
            async for page in pages:
                if outputs := [data(e["stream"], e["text"]) for e in page if e["type"] == "command_output"]:
                    yield b"".join(outputs)
                if any(event["type"] == "gap" for event in page):
                    yield data("stderr", "[Some output was read too late, and is gone]\n")
    except RequestError as error:
        yield envelopes.ending("unavailable", error.message)
    else:
        yield _end(session, command)


def _end(session: Session, command: Command) -> bytes:
    if session.record.state == "closed":
        return envelopes.ending("unavailable", not_found(session.id).message)
    if command.model.status == "rejected":
        return envelopes.ending("permission_denied", command.explanation)
    if command.model.status == "timeout":
        return envelopes.ending("deadline_exceeded", command.explanation)
    code = command.model.exit_code
    if code is not None and code >= 0:
        end = {"exitCode": code, "exited": True, "status": f"exit status {code}"}
    else:
        name = signal.strsignal(-code) if code and -code < signal.NSIG else "lost"
        end = {"exitCode": -1, "exited": False, "status": f"signal: {str(name).lower()}"}
    if end["exitCode"]:
        end["error"] = command.explanation or end["status"]
    return _event(end=end) + envelopes.ending()


@routes.add("POST", _SERVICE + "/List", "read", {})
async def list_processes(session: Session) -> Json:
    listed = ((pid, *command.model.argv) for pid, command in _running(session).items())
    return reply(
        {"processes": [{"pid": pid, "config": {"cmd": cmd, "args": args}} for pid, cmd, *args in listed]}
    )


@routes.add("POST", _SERVICE + "/SendInput", "run", {})
async def send_input(session: Session, body: SendInput) -> Json:
    await write_stdin(_find(session, body), body.input.stdin, close=False)
    return reply({})


@routes.add("POST", _SERVICE + "/StreamInput", "run", {})
async def stream_input(session: Session, upload: Body) -> Stream:
    async def feed() -> AsyncGenerator[bytes, None]:
        command = None
        async for encoded in envelopes.unwrap(upload.chunks()):
            message = parse_json(StreamedInput.model_validate_json, encoded)
            command = _find(session, message.start) if message.start else command
            if command is None:
                raise Invalid("invalid_request", "The first message must name the process.")
            if message.data:
                await write_stdin(command, message.data.input.stdin, close=False)
        yield envelopes.wrap({}) + envelopes.ending()

    return Stream(session.log, envelopes.CONTENT_TYPE, feed())


@routes.add("POST", _SERVICE + "/CloseStdin", "run", {})
async def close_stdin(session: Session, body: About) -> Json:
    await write_stdin(_find(session, body), b"", close=True)
    return reply({})


@routes.add("POST", _SERVICE + "/SendSignal", "run", {})
async def signal_process(session: Session, body: SendSignal) -> Json:
    command = _find(session, body)
    await send_signal(command, body.signal.removeprefix("SIGNAL_"))
    if body.signal == "SIGNAL_SIGKILL":
        await command.wait_for_result()
    return reply({})
