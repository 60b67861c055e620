"""E2B's code interpreter: `run_code` and contexts. A context is a kernel."""

import json
import re
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing
from datetime import datetime

from pydantic import Field

from interpreter import models
from interpreter.api.base_handlers import Services
from interpreter.api.e2b.files import absolute_path
from interpreter.api.e2b.handlers import SANDBOX_PREFIX, not_found
from interpreter.api.routing import JsonReply, LenientModel, RequestHeaders, Routes, StreamReply, json_reply
from interpreter.common import limits
from interpreter.models import Environment, ExecutionRequest, Identifier, SandboxPath
from interpreter.policy.roles import Principal
from interpreter.sessions import messages
from interpreter.sessions.jobs.executions import Execution
from interpreter.sessions.results.terminal import strip_codes
from interpreter.sessions.session import Session

routes = Routes()
_CONTEXTS = SANDBOX_PREFIX + "/contexts"
_FORMATS = {
    "text/plain": "text",
    "text/html": "html",
    "text/markdown": "markdown",
    "text/latex": "latex",
    "image/svg+xml": "svg",
    "image/png": "png",
    "image/jpeg": "jpeg",
    "application/pdf": "pdf",
    "application/json": "json",
    "application/javascript": "javascript",
}
_EXTRACTED = {
    "application/vnd.cellblock.chart+json": "chart",
    "application/vnd.cellblock.columns+json": "data",
}
_KEEPALIVE = b'{"type": "keepalive"}\n'
_ERROR_NAME_BY_CAUSE = {"timeout": "TimeoutError", "out_of_memory": "MemoryError"}
_QUOTED = re.compile(r"""(['"])(.*)\1""", re.DOTALL)


class ExecuteRequest(LenientModel):
    """The body of POST /execute."""

    code: str = Field(max_length=limits.MAX_CODE_CHARS)
    context_id: Identifier | None = None
    language: Identifier | None = None
    env_vars: Environment | None = None


class CreateContextRequest(LenientModel):
    """The body of POST /contexts."""

    language: Identifier = "python"
    cwd: SandboxPath | None = None


@routes.add("GET", SANDBOX_PREFIX + "/health", "read", {})
async def health(session: Session) -> None:
    """Report that the sandbox is running. The handler has already refused one that is gone or paused."""


@routes.add("POST", SANDBOX_PREFIX + "/execute", "run", {})
async def execute(
    services: Services, principal: Principal, session: Session, body: ExecuteRequest, headers: RequestHeaders
) -> StreamReply:
    """Run a cell, and stream its output as JSON lines.

    The Python SDK enforces its time limit by hanging up after a silence, so it gets no keep-alive. The
    JavaScript one has a timer, and needs one: Node's `fetch` gives up after five silent minutes.
    """
    request = ExecutionRequest(
        code=body.code,
        kernel_id=body.context_id,
        language=body.language,
        env=body.env_vars or {},
        timeout_s=services.settings.max_execution_timeout_s,
    )
    keepalive = _KEEPALIVE if headers.get("Sec-Fetch-Mode") else b""
    return StreamReply(session.log, "application/x-ndjson", _run(principal, session, request), keepalive)


async def _run(
    principal: Principal, session: Session, request: ExecutionRequest
) -> AsyncGenerator[bytes, None]:
    """Submit a cell and yield its output. The cell is interrupted if the client leaves."""
    job = await session.submitter.execute(principal, request, extract_data=True)
    try:
        # An empty chunk sends the headers. Only then does the JavaScript SDK start the cell's timer.
        yield b""
        async with aclosing(session.history.events_of(job)) as pages:
            async for page in pages:
                if session.record.state == "closed":
                    raise not_found(session.id)
                # ASCII only: the SDK splits lines at U+2028 too.
                if lines := "".join(
                    f"{json.dumps(line)}\n" for event in page for line in _event_lines(event, job)
                ):
                    yield lines.encode()
    finally:
        if not session.log.blocked_by:
            job.stop("interrupt")


def _event_lines(event: messages.Json, job: Execution) -> Iterator[messages.Json]:
    """Convert one event of the log to E2B's output lines."""

    def stream_line(stream: str, text: str) -> messages.Json:
        time_ns = int(datetime.fromisoformat(event["time"]).timestamp() * 1e9)
        return {"type": stream, "text": text, "timestamp": time_ns}

    match event:
        case {"type": "output", "output": {"output_type": "stream", "name": stream, "text": text}}:
            yield stream_line(stream, text)
        case {"type": "output", "output": {"output_type": "execute_result" | "display_data"} as output}:
            yield _result_line(output)
        case {"type": "gap" | "dropped"}:
            yield stream_line("stderr", "[Some output was too large, and was dropped]\n")
        case {"type": "finished"}:
            if job.model.background_outputs:
                yield stream_line("stderr", "[From background work of earlier cells:]\n")
            for output in job.model.background_outputs:
                yield from _event_lines({**event, "type": "output", "output": output}, job)
            if job.explanation:
                yield stream_line("stderr", f"[{job.explanation}]\n")
            if job.model.status != "ok":
                yield _error_line(job.model, job.explanation)
            yield {"type": "number_of_executions", "execution_count": job.model.execution_count}


def _result_line(output: messages.Json) -> messages.Json:
    data = output["data"]
    result = {name: data[kind] for kind, name in _FORMATS.items() if kind in data}
    # E2B shows a string without its quotes.
    if quoted := _QUOTED.fullmatch(result.get("text", "")):
        result["text"] = quoted[2]
    result |= {name: data[kind] for kind, name in _EXTRACTED.items() if isinstance(data.get(kind), dict)}
    extra = {kind: value for kind, value in data.items() if kind not in _FORMATS and kind not in _EXTRACTED}
    return {
        "type": "result",
        **result,
        "extra": extra,
        "is_main_result": output["output_type"] == "execute_result",
    }


def _error_line(execution: models.Execution, explanation: str) -> messages.Json:
    """Build E2B's error line for a cell that failed.

    The exception's name and value stay as they are: smolagents carries its final answer in them.
    """
    name, value = _ERROR_NAME_BY_CAUSE.get(execution.cause or "", "ExecutionStopped"), explanation
    if execution.error and execution.status != "timeout":
        name, value = execution.error.ename, execution.error.evalue
    traceback = strip_codes("\n".join(execution.error.traceback)) if execution.error else ""
    return {"type": "error", "name": name, "value": value, "traceback": traceback}


def _context_info(kernel: models.Kernel) -> messages.Json:
    return {"id": kernel.id, "language": kernel.language, "cwd": absolute_path(kernel.cwd or "")}


@routes.add("POST", _CONTEXTS, "run", {})
async def create_context(session: Session, body: CreateContextRequest) -> JsonReply:
    return json_reply(
        _context_info(await session.kernels.create(body.language, body.cwd and absolute_path(body.cwd)))
    )


@routes.add("GET", _CONTEXTS, "read", {})
async def list_contexts(session: Session) -> JsonReply:
    return json_reply(list(map(_context_info, session.kernels.list_all())))


@routes.add("DELETE", _CONTEXTS + "/{kernel_id}", "run", {})
async def remove_context(session: Session, kernel_id: str) -> None:
    await session.kernels.remove(session.kernels.resolve(kernel_id))


@routes.add("POST", _CONTEXTS + "/{kernel_id}/restart", "run", {})
async def restart_context(session: Session, kernel_id: str) -> None:
    await session.kernels.restart(session.kernels.resolve(kernel_id))
