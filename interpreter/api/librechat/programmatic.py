"""LibreChat's /exec/programmatic: code that calls LibreChat's tools, as the functions of a cell.

A reply with calls has a continuation token, which LibreChat sends back with their results. The token holds
all that is needed to go on, so any node can, and so can the next server.
"""

import asyncio
import base64
from typing import Any, Literal, Self

from pydantic import BaseModel, Field

from interpreter import models
from interpreter.api.base_handlers import Services
from interpreter.api.librechat import inputs, languages, results, sessions
from interpreter.api.librechat.execution import CodeRequest
from interpreter.api.librechat.stored_files import StoredFiles
from interpreter.api.librechat.tools import Tool, cell_for
from interpreter.api.librechat.users import ChatPrincipal
from interpreter.api.request_body import RequestBody, parse_json
from interpreter.api.routing import JsonReply, LenientModel, RequestHeaders, Routes, json_reply
from interpreter.common import limits
from interpreter.errors import Conflict, Invalid, NotFound, RequestError
from interpreter.models import UNFINISHED, FunctionResultRequest
from interpreter.sessions.jobs.executions import Execution
from interpreter.sessions.messages import Json
from interpreter.sessions.results.clipping import clip
from interpreter.sessions.session import Session

routes = Routes()
_MAX_TOOLS = 10_000
# LibreChat does not say when it gives a run up, which then holds its kernel for this long.
_TOOL_TIMEOUT_S = 600
# LibreChat allows a run 20 replies with calls, so those that are made together should share one.
_QUIET_S, _MAX_QUIET_CHECKS = {"py": 0.02, "bash": 0.1}, 10


class Run(BaseModel):
    """What a continuation token holds."""

    version: Literal[1] = 1
    session_id: str
    execution_id: str
    lang: Literal["py", "bash"]
    renamed: dict[str, str]
    """The names of the tools whose functions have other names."""
    notes: list[str]
    call_ids: list[str] = []

    @property
    def token(self) -> str:
        return base64.urlsafe_b64encode(self.model_dump_json().encode()).decode()

    @classmethod
    def from_token(cls, token: str) -> Self:
        try:
            return cls.model_validate_json(base64.urlsafe_b64decode(token))
        except ValueError:
            raise Invalid("invalid_request", "continuation_token: it is not one of this server's.") from None


class StartRequest(CodeRequest):
    """The body that starts a run."""

    tools: list[Tool] = Field(max_length=_MAX_TOOLS)


class ToolResult(LenientModel):
    """A tool's result or error."""

    call_id: str = Field(max_length=128)
    result: Any = None
    is_error: bool = False
    error_message: str | None = None

    def answer(self) -> FunctionResultRequest:
        if not self.is_error:
            return FunctionResultRequest(id=self.call_id, value=self.result)
        message = clip(self.error_message or "The tool failed.", limits.MAX_FUNCTION_ERROR_CHARS // 2)
        return FunctionResultRequest(id=self.call_id, error=message)


class Continuation(LenientModel):
    """The body that goes on with a run. With no token, it is a `StartRequest`."""

    continuation_token: str | None = None
    tool_results: list[ToolResult] = Field([], max_length=limits.MAX_FUNCTION_CALLS)


@routes.add("POST", "/librechat/exec/programmatic", "run", {})
async def execute_with_tools(
    services: Services,
    principal: ChatPrincipal,
    stored: StoredFiles,
    upload: RequestBody,
    headers: RequestHeaders,
) -> JsonReply:
    data = await upload.read(limits.MAX_JSON_BYTES)
    if (body := parse_json(Continuation.model_validate_json, data)).continuation_token is None:
        start = parse_json(StartRequest.model_validate_json, data)
        step = _start(services, principal, stored, start, headers.idempotency_key)
    else:
        run = Run.from_token(body.continuation_token)
        if sorted(result.call_id for result in body.tool_results) != sorted(run.call_ids):
            message = (
                "tool_results must have one result for each call that came with this continuation_token."
            )
            raise Invalid("call_not_pending", message)
        step = _go_on(services, principal, stored, run, body.tool_results)
    try:
        return json_reply(await step)
    except RequestError as error:
        return json_reply(results.describe_refusal(error) | {"status": "error", "error": error.code})


async def _start(
    services: Services, principal: ChatPrincipal, stored: StoredFiles, body: StartRequest, key: str | None
) -> Json:
    lang = languages.canonical(body.lang)
    cell, names = await cell_for(
        principal.project_id, lang, body.code, body.tools, function_timeout_s=_TOOL_TIMEOUT_S
    )
    session = await sessions.for_code(services, principal, body.runtime_session_hint, key)
    async with sessions.in_use(services, principal, session):
        notes = await inputs.place(principal, session, stored, body.files or [])
        cell.timeout_s, cell.kernel_id = body.timeout_s(session), await _free_kernel(session, key)
        script = body.code if lang == "bash" else None
        execution = await session.submitter.execute(principal, cell, key, script=script)
        renamed = {function: tool for function, tool in names.items() if function != tool}
        run = Run(session_id=session.id, execution_id=execution.id, lang=lang, renamed=renamed, notes=notes)
        return await _next_reply(principal, session, stored, execution, run)


async def _free_kernel(session: Session, key: str | None) -> str | None:
    """Choose a kernel beside a workspace's first, so that a run which was given up holds up no other code."""
    if sessions.purpose_of(session) == "call":
        return None
    for kernel_id, kernelspec in session.record.kernels.items():
        is_free = all(
            key and cell.metadata.idempotency_key == key for cell in session.jobs.in_kernel(kernel_id)
        )
        if kernelspec == "python3" and kernel_id != session.id and is_free:
            return kernel_id
    if len(session.record.kernels) >= limits.MAX_KERNELS:
        message = (
            f"Too many scripts are waiting for tools. Each ends within {_TOOL_TIMEOUT_S} s of its last call."
        )
        raise Conflict("too_many_kernels", message)
    return (await session.kernels.create("python")).id


async def _go_on(
    services: Services, principal: ChatPrincipal, stored: StoredFiles, run: Run, answers: list[ToolResult]
) -> Json:
    found = await services.sessions.directory.find_in_project(principal, id=run.session_id)
    if not (found and sessions.is_users(found[0], principal)):
        raise NotFound("session_not_found", "The script's sandbox has ended while it waited for its tools.")
    await (session := found[0]).has_started.wait()
    async with sessions.in_use(services, principal, session):
        execution = await session.history.find(Execution, run.execution_id)

        async def give(answer: ToolResult) -> None:
            try:
                await session.submitter.answer_function(principal, execution, answer.answer())
            except Conflict as error:
                # The code has stopped waiting, or this request has been here before.
                if error.code != "call_not_pending":
                    raise

        with results.stopping_on_hang_up(session, execution):
            await asyncio.gather(*map(give, answers))
        return await _next_reply(principal, session, stored, execution, run)


async def _calls_or_end(execution: Execution, quiet_s: float) -> models.Execution:
    """Wait until the cell has ended, or has calls and has stopped adding to them."""
    view = await execution.wait_for_result()
    for _ in range(_MAX_QUIET_CHECKS):
        if view.status not in UNFINISHED:
            break
        await asyncio.sleep(quiet_s)
        earlier, view = view, await execution.wait_for_result()
        if view.function_calls == earlier.function_calls:
            break
    return view


async def _next_reply(
    principal: ChatPrincipal, session: Session, stored: StoredFiles, execution: Execution, run: Run
) -> Json:
    with results.stopping_on_hang_up(session, execution):
        view = await _calls_or_end(execution, _QUIET_S[run.lang])
    if view.status not in UNFINISHED:
        # With the status `error`, LibreChat would drop the output and the files of code that has failed.
        status = "completed" if view.started_at else "error"
        return await results.describe(principal, session, stored, view, run.notes) | {"status": status}
    run.call_ids = [call.id for call in view.function_calls]
    return {
        "status": "tool_call_required",
        "continuation_token": run.token,
        "tool_calls": [
            {"id": call.id, "name": run.renamed.get(call.name, call.name), "input": call.arguments}
            for call in view.function_calls
        ],
    }
