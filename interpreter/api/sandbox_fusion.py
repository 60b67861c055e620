"""SandboxFusion's /run_code, as its SDK and verl call it: one script, one process, one fresh sandbox."""

import asyncio
import base64
import secrets
from contextlib import suppress
from typing import Annotated, Literal, NamedTuple

from pydantic import BaseModel, BeforeValidator, Field

from interpreter import models
from interpreter.api.base_handlers import Services
from interpreter.api.request_body import RequestBody, parse_json
from interpreter.api.routing import JsonReply, LenientModel, Routes
from interpreter.api.script_languages import Script, Step
from interpreter.common import limits
from interpreter.errors import Forbidden, Invalid, NotFound, RequestError, TooLarge, TooMany, Unavailable
from interpreter.models import CommandRequest, LimitsRequest, SandboxPath, Seconds, SessionRequest
from interpreter.policy.roles import Principal
from interpreter.sessions.jobs.commands import Command
from interpreter.sessions.session import Session

routes = Routes()
_FOLDER, _STDIN_FILE = "/workspace", "/tmp/.stdin"
_CAPACITY_ERROR_CODES = (
    "too_many_sessions",
    "memory_exhausted",
    "memory_overcommitted",
    "server_busy",
    "quota_exceeded",
)
_GATEWAY_TIMEOUT = 504


def _from_base64(encoded: object) -> object:
    return base64.b64decode("".join(encoded.split()), validate=True) if isinstance(encoded, str) else encoded


class RunCodeRequest(LenientModel):
    """The body of POST /run_code."""

    code: str = Field(max_length=limits.MAX_CODE_CHARS)
    language: str = Field("python", max_length=64)
    stdin: str | None = None
    compile_timeout: Seconds = 10
    run_timeout: Seconds = 10
    memory_limit_mb: int | None = Field(None, alias="memory_limit_MB", le=10**7)
    """The limit on the script's address space. None, 0 and -1 mean the session's own limit."""
    files: dict[SandboxPath, Annotated[bytes | None, BeforeValidator(_from_base64)]] = Field(
        {}, max_length=limits.MAX_SCRIPT_FILES
    )
    fetch_files: list[SandboxPath] = Field([], max_length=limits.MAX_SCRIPT_FILES)


class RunResult(BaseModel):
    """The exit status, times and output of a script, or of its compiler."""

    status: Literal["Finished", "Error", "TimeLimitExceeded"]
    execution_time: float
    cpu_time: float
    return_code: int | None
    stdout: str
    stderr: str


class RunCodeResponse(BaseModel):
    """The reply to POST /run_code."""

    status: Literal["Success", "Failed", "SandboxError"]
    message: str
    compile_result: RunResult | None = None
    run_result: RunResult | None = None
    executor_pod_name: None = None
    files: dict[str, str] = {}


class _Outcome(NamedTuple):
    """How a compiler or a script ended."""

    result: RunResult
    message: str
    has_lost_sandbox: bool

    @property
    def is_success(self) -> bool:
        return self.result.status == "Finished" and self.result.return_code == 0


@routes.add("POST", "/run_code", "run", {})
async def run_code(services: Services, principal: Principal, upload: RequestBody) -> JsonReply:
    """Run one script in a fresh sandbox.

    The status is 200 whatever happens, except for 504, which is the only one that verl retries.
    """
    try:
        data = await upload.read(limits.MAX_SCRIPT_BYTES)
        request, size = parse_json(RunCodeRequest.model_validate_json, data), len(data)
        del data
        script = Script(request.language, request.code)
        deadline = asyncio.get_running_loop().time() + services.settings.run_code_wait_s
        async with services.script_queue.slot(principal.project_id, size, services.settings.run_code_wait_s):
            session = await _create_session(services, principal, request, deadline)
            try:
                return JsonReply(await _run(principal, session, request, script))
            finally:
                await services.sessions.delete(principal, session)
    except RequestError as error:
        await upload.drain()
        may_retry = isinstance(error, TooMany | Unavailable)
        return JsonReply(
            RunCodeResponse(status="SandboxError", message=error.message),
            _GATEWAY_TIMEOUT if may_retry else 200,
        )


async def _create_session(
    services: Services, principal: Principal, script: RunCodeRequest, deadline: float
) -> Session:
    """Create an ephemeral session for a script, retrying until `deadline` while the server is full.

    Any memory limit but the default costs a cold start, so it is changed only to raise it.
    """
    settings, requested_mb = services.settings, script.memory_limit_mb or 0
    session_limits = LimitsRequest(
        memory_mb=requested_mb if requested_mb > settings.default_memory_mb else None
    )
    request = SessionRequest(image=settings.run_code_image, limits=session_limits, ephemeral=True)
    while True:
        try:
            return (await services.sessions.creator.create(principal, request))[0]
        except RequestError as error:
            if error.code not in _CAPACITY_ERROR_CODES or asyncio.get_running_loop().time() >= deadline:
                raise
            await asyncio.sleep(1)


async def _run(
    principal: Principal, session: Session, request: RunCodeRequest, script: Script
) -> RunCodeResponse:
    """Write the script and its files to the session, compile and run it, and collect the result."""
    image = session.record.image
    if script.language == "python" and not image.python:
        raise _missing_program(session, script, ["Python 3"])
    for path, content in {**request.files, script.name: script.source.encode()}.items():
        if content is not None:
            await session.files.write_bytes(principal, path, content)
    compiled = ran = None
    if step := script.compile_step():
        compiled = await _run_step(principal, session, script, step, request.compile_timeout)
    if compiled is None or compiled.is_success:
        step = script.run_step(image.python, max(request.memory_limit_mb or 0, 0))
        # The guards have seen a compiled script already, and an approver should be asked once.
        ran = await _run_step(
            principal, session, script, step, request.run_timeout, request.stdin, is_screened=bool(compiled)
        )
    last = ran or compiled
    assert last is not None
    return RunCodeResponse(
        status="Success" if last.is_success else "Failed",
        message=last.message,
        compile_result=compiled.result if compiled else None,
        run_result=ran.result if ran else None,
        files={} if last.has_lost_sandbox else await _fetch_files(principal, session, request.fetch_files),
    )


async def _run_step(
    principal: Principal,
    session: Session,
    script: Script,
    step: Step,
    timeout_s: float,
    stdin: str | None = None,
    *,
    is_screened: bool = False,
) -> _Outcome:
    stdin_in_file = None
    if stdin and len(encoded := stdin.encode()) > limits.MAX_STDIN_BYTES:
        await session.files.write_bytes(principal, _STDIN_FILE, encoded)
        stdin, stdin_in_file = None, stdin
    # No script can know it, and so none can pass for a fault of the image's.
    if_missing = f"missing-{secrets.token_hex(8)}"
    request = CommandRequest(
        argv=step.argv(if_missing, _STDIN_FILE if stdin_in_file else None),
        stdin=stdin,
        cwd=_FOLDER,
        # Buffer the output: a write for each print would make a fast solution slow.
        env={"PYTHONUNBUFFERED": ""},
        timeout_s=timeout_s,
    )
    job = await session.submitter.run_command(
        principal, request, script=None if is_screened else script.source, stdin_in_file=stdin_in_file
    )
    command = await job.wait_for_result()
    if session.record.state == "closed" or (command.started_at is None and command.status != "rejected"):
        raise Unavailable("sandbox_lost", job.explanation)
    if command.stderr.strip() == if_missing:
        raise _missing_program(session, script, [choice[0] for choice in step.choices])
    stdout, stderr, loss_message = (
        await _full_output(session, job) if command.truncated else (command.stdout, command.stderr, "")
    )
    result = RunResult(
        status=_status(command, is_complete=not loss_message),
        execution_time=command.usage.wall_ms / 1000,
        cpu_time=command.usage.cpu_ms / 1000,
        return_code=None if command.status == "timeout" else command.exit_code,
        stdout=stdout,
        stderr=stderr,
    )
    message = " ".join(filter(None, (job.explanation, loss_message)))
    return _Outcome(result, message, command.cause == "sandbox_lost")


def _missing_program(session: Session, script: Script, programs: list[str]) -> Invalid:
    return Invalid(
        "unknown_language",
        f"The image {session.record.image.name!r} cannot run {script.language}: it has no "
        f"{' or '.join(programs)}. Set run_code_image to one that has, such as `full`.",
    )


def _status(
    command: models.Command, *, is_complete: bool
) -> Literal["Finished", "Error", "TimeLimitExceeded"]:
    """Map a command's result to SandboxFusion's run status.

    Code that wrecks its sandbox has failed. Calling that a SandboxError would have it run again.
    """
    if command.status == "timeout":
        return "TimeLimitExceeded"
    return "Finished" if command.exit_code is not None and is_complete else "Error"


async def _full_output(session: Session, job: Command) -> tuple[str, str, str]:
    """Read a command's stdout and stderr from the log, with a message if any of it was lost.

    Grading needs all of the output, and a truncated result has only its start and end.
    """
    pieces: dict[str, list[str]] = {"stdout": [], "stderr": []}
    loss_message = ""
    async for page in session.history.events_of(job):
        for event in page:
            if event["type"] == "command_output":
                pieces[event["stream"]].append(event["text"])
            elif event["type"] in ("gap", "dropped"):
                loss_message = "The output was too large to keep whole (ephemeral_log_quota_mb)."
    return "".join(pieces["stdout"]), "".join(pieces["stderr"]), loss_message


async def _fetch_files(principal: Principal, session: Session, paths: list[str]) -> dict[str, str]:
    """Read files as base64, by path. One that is missing, or is no readable file, is left out."""
    fetched, bytes_left = {}, limits.MAX_SCRIPT_BYTES
    for path in paths:
        with suppress(NotFound, Invalid, Forbidden):
            async with session.files.read(principal, path) as (entry, chunks):
                if (bytes_left := bytes_left - max(entry.size, 0)) < 0:
                    message = f"The files to fetch may have {limits.MAX_SCRIPT_BYTES:,} bytes together."
                    raise TooLarge("request_too_large", message)
                fetched[path] = base64.b64encode(b"".join([chunk async for chunk in chunks])).decode()
    return fetched
