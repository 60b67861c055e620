"""SandboxFusion's /run_code, as its SDK and verl call it: one script, one process, one fresh sandbox."""

import asyncio
import base64
import secrets
from contextlib import suppress
from typing import Annotated, Literal

from pydantic import BaseModel, BeforeValidator, Field

from interpreter import models
from interpreter.api.base_handlers import Services
from interpreter.api.request_body import RequestBody, parse_json
from interpreter.api.routing import JsonReply, LenientModel, Routes
from interpreter.common import limits
from interpreter.errors import Forbidden, Invalid, NotFound, RequestError, TooLarge, TooMany, Unavailable
from interpreter.models import CommandRequest, LimitsRequest, SandboxPath, Seconds, SessionRequest
from interpreter.policy.roles import Principal
from interpreter.sessions.jobs.commands import Command
from interpreter.sessions.session import Session

routes = Routes()
_SUFFIXES = {"python": ".py", "bash": ".sh"}
_STDIN_FILE = "/tmp/.stdin"
# Sets the memory limit ($1) and redirects stdin ($2), then execs the script.
_LAUNCH_SCRIPT = '[ "$1" = 0 ] || ulimit -v "$1"; [ -z "$2" ] || exec <"$2"; shift 2; exec "$@"'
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
    run_timeout: Seconds = 10
    memory_limit_mb: int | None = Field(None, alias="memory_limit_MB", le=10**7)
    """The limit on the script's address space. None, 0 and -1 mean the session's own limit."""
    files: dict[SandboxPath, Annotated[bytes | None, BeforeValidator(_from_base64)]] = Field(
        {}, max_length=limits.MAX_SCRIPT_FILES
    )
    fetch_files: list[SandboxPath] = Field([], max_length=limits.MAX_SCRIPT_FILES)


class RunResult(BaseModel):
    """The exit status, times and output of a script."""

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
    compile_result: None = None
    run_result: RunResult | None = None
    executor_pod_name: None = None
    files: dict[str, str] = {}


@routes.add("POST", "/run_code", "run", {})
async def run_code(services: Services, principal: Principal, upload: RequestBody) -> JsonReply:
    """Run one script in a fresh sandbox.

    The status is 200 whatever happens, except for 504, which is the only one that verl retries.
    """
    try:
        data = await upload.read(limits.MAX_SCRIPT_BYTES)
        script, size = parse_json(RunCodeRequest.model_validate_json, data), len(data)
        del data
        if script.language.lower() not in _SUFFIXES:
            raise Invalid(
                "unknown_language", f"/run_code has no {script.language!r}. It runs python and bash."
            )
        deadline = asyncio.get_running_loop().time() + services.settings.run_code_wait_s
        async with services.script_queue.slot(principal.project_id, size, services.settings.run_code_wait_s):
            session = await _create_session(services, principal, script, deadline)
            try:
                return JsonReply(await _run(principal, session, script))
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


async def _run(principal: Principal, session: Session, script: RunCodeRequest) -> RunCodeResponse:
    """Write the script and its files to the session, run it, and collect the result."""
    language, stdin = script.language.lower(), (script.stdin or "").encode()
    name = f"script_{secrets.token_hex(4)}{_SUFFIXES[language]}"
    source = script.code.removeprefix("\ufeff")
    files = {**script.files, name: (source.replace("\r\n", "\n") if language == "bash" else source).encode()}
    is_piped = len(stdin) <= limits.MAX_STDIN_BYTES
    for path, content in (files if is_piped else {**files, _STDIN_FILE: stdin}).items():
        if content is not None:
            await session.files.write_bytes(principal, path, content)
    argv = [session.record.image.python if language == "python" else "/bin/bash", name]
    if (memory_kb := max(script.memory_limit_mb or 0, 0) * 1024) or not is_piped:
        argv = [
            "/bin/sh",
            "-ec",
            _LAUNCH_SCRIPT,
            "sh",
            str(memory_kb),
            "" if is_piped else _STDIN_FILE,
            *argv,
        ]
    request = CommandRequest(
        argv=argv,
        stdin=script.stdin if is_piped else None,
        # Buffer the output: a write for each print would make a fast solution slow.
        env={"PYTHONUNBUFFERED": ""},
        timeout_s=script.run_timeout,
    )
    job = await session.submitter.run_command(principal, request, script=source)
    command = await job.wait_for_result()
    if session.record.state == "closed" or (command.started_at is None and command.status != "rejected"):
        raise Unavailable("sandbox_lost", job.explanation)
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
    is_success = result.status == "Finished" and result.return_code == 0
    fetched = (
        {} if command.cause == "sandbox_lost" else await _fetch_files(principal, session, script.fetch_files)
    )
    message = " ".join(filter(None, (job.explanation, loss_message)))
    return RunCodeResponse(
        status="Success" if is_success else "Failed", message=message, run_result=result, files=fetched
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
