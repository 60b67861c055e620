"""Routes for executions and commands."""

import asyncio
from typing import Any

from pydantic import Field

from interpreter import models
from interpreter.api.native.approvals import view_for_principal
from interpreter.api.other_nodes import OtherNodes
from interpreter.api.routing import (
    MAX_SEQ,
    EventStreamReply,
    JsonReply,
    Paging,
    Query,
    Reply,
    RequestHeaders,
    Routes,
)
from interpreter.models import (
    UNFINISHED,
    CancelRequest,
    CommandRequest,
    ExecutionRequest,
    FunctionResultRequest,
    InputRequest,
    Page,
    RunRequest,
    SignalRequest,
)
from interpreter.policy.roles import Principal
from interpreter.sessions.execution.job_input import answer_prompt, send_signal, write_stdin
from interpreter.sessions.jobs.commands import Command
from interpreter.sessions.jobs.executions import Execution
from interpreter.sessions.jobs.job import Job
from interpreter.sessions.manager import SessionManager
from interpreter.sessions.session import Session

routes = Routes()
_EXECUTIONS = "/v1/sessions/{session}/executions"
_COMMANDS = "/v1/sessions/{session}/commands"
_CANCEL_S = 30
_EXECUTION_RESPONSES = {200: models.Execution, 202: models.Execution}


class HistoryQuery(Paging):
    """The query of a list of executions or commands."""

    after: int = Field(0, ge=0, le=MAX_SEQ)
    unfinished: bool = False
    """List only those that are queued, held or running."""


class JobQuery(Query):
    """The query of one execution or command."""

    wait: bool = False
    """Wait, through any approval, until it ends, asks for input or calls a function."""
    after: int = Field(0, ge=0, le=MAX_SEQ)
    """With `Accept: text/event-stream`, the last seq already seen."""


class StdinQuery(Query):
    """The query of a write to a command's stdin."""

    close: bool = False
    """End the command's input after these bytes."""


async def _submission_reply(session: Session, job: Job[Any], headers: RequestHeaders, *, wait: bool) -> Reply:
    """Reply to a new job with its event stream, its result, or a 202."""
    if headers.wants_events:
        return _event_stream(session, job, headers, 0)
    view = await (job.wait_for_result(or_held=True) if wait else job.stored_view())
    return JsonReply(view, 202 if view.status in UNFINISHED or not wait else 200, _location(job))


async def _answer_reply(execution: Execution, *, wait: bool) -> JsonReply:
    view = await (execution.wait_for_result(or_held=True) if wait else execution.stored_view())
    return JsonReply(view, 202 if view.status in UNFINISHED else 200)


async def _job_reply(
    session: Session, principal: Principal, job: Job[Any], query: JobQuery, headers: RequestHeaders
) -> Reply:
    """Reply to a GET of a job with its event stream or its view."""
    if headers.wants_events:
        return _event_stream(session, job, headers, query.after)
    view = await (job.wait_for_result() if query.wait else job.stored_view())
    return JsonReply(await view_for_principal(principal, session, job, view), 200, _location(job))


def _location(job: Job[Any]) -> str:
    return f"/v1/sessions/{job.model.session_id}/{job.kind}s/{job.id}"


def _event_stream(session: Session, job: Job[Any], headers: RequestHeaders, after: int) -> EventStreamReply:
    return EventStreamReply(
        session.log, session.history.follow(job, headers.cursor(session.log, after)), _location(job)
    )


async def _page(session: Session, kind: type[Job[Any]], query: HistoryQuery) -> JsonReply:
    items, cursor = await session.history.page(
        kind, query.after, query.limit, only_unfinished=query.unfinished
    )
    return JsonReply(Page(items=items, next=cursor))


async def _cancel(job: Job[Any]) -> JsonReply:
    job.stop("cancel")
    return JsonReply(await job.wait_for_result(until_end=True))


@routes.add("POST", "/v1/run", "run", _EXECUTION_RESPONSES, events=True)
async def run(
    manager: SessionManager, principal: Principal, body: RunRequest, headers: RequestHeaders
) -> Reply:
    """Run code in a fresh sandbox, which is then destroyed."""
    session, execution = await manager.creator.run(principal, body, headers.idempotency_key)
    return await _submission_reply(session, execution, headers, wait=body.wait)


@routes.add("POST", "/v1/cancel", "run", {204: None})
async def cancel_by_key(
    manager: SessionManager, principal: Principal, body: CancelRequest, others: OtherNodes
) -> None:
    """Cancel whatever was started with an Idempotency-Key, when its id is not known. Answers at its end."""
    await asyncio.gather(manager.cancel(principal, body.idempotency_key), others.repeat(_CANCEL_S))


@routes.add("POST", _EXECUTIONS, "run", _EXECUTION_RESPONSES, events=True)
async def execute(
    session: Session, principal: Principal, body: ExecutionRequest, headers: RequestHeaders
) -> Reply:
    """Run code in a session. It goes on if the connection drops."""
    return await _submission_reply(
        session,
        await session.submitter.execute(principal, body, headers.idempotency_key),
        headers,
        wait=body.wait,
    )


@routes.add("GET", _EXECUTIONS, "read", {200: Page[models.Execution]})
async def list_executions(session: Session, query: HistoryQuery) -> JsonReply:
    """List a session's executions, oldest first."""
    return await _page(session, Execution, query)


@routes.add("GET", _EXECUTIONS + "/{execution_id}", "read", {200: models.Execution}, events=True)
async def get_execution(
    session: Session, principal: Principal, execution_id: str, query: JobQuery, headers: RequestHeaders
) -> Reply:
    """Get an execution as it stands, wait for it, or stream its events."""
    execution = await session.history.find(Execution, execution_id)
    return await _job_reply(session, principal, execution, query, headers)


@routes.add("POST", _EXECUTIONS + "/{execution_id}/input", "run", _EXECUTION_RESPONSES)
async def answer_input(session: Session, execution_id: str, body: InputRequest) -> JsonReply:
    """Answer `input()` or `getpass()`."""
    execution = await session.history.find(Execution, execution_id)
    await answer_prompt(execution, body.value)
    return await _answer_reply(execution, wait=body.wait)


@routes.add("POST", _EXECUTIONS + "/{execution_id}/function-results", "run", _EXECUTION_RESPONSES)
async def answer_function(
    session: Session, principal: Principal, execution_id: str, body: FunctionResultRequest
) -> JsonReply:
    """Answer one of an execution's `function_calls`, with a value or an error."""
    execution = await session.history.find(Execution, execution_id)
    await session.submitter.answer_function(principal, execution, body)
    return await _answer_reply(execution, wait=body.wait)


@routes.add("POST", _EXECUTIONS + "/{execution_id}/cancel", "run", {200: models.Execution})
async def cancel_execution(session: Session, execution_id: str) -> JsonReply:
    """Take an execution off its queue, or stop it. One that has ended is returned as it is."""
    return await _cancel(await session.history.find(Execution, execution_id))


@routes.add("POST", _COMMANDS, "run", {200: models.Command, 202: models.Command}, events=True)
async def run_command(
    session: Session, principal: Principal, body: CommandRequest, headers: RequestHeaders
) -> Reply:
    """Run a process beside the kernels. No shell is involved."""
    return await _submission_reply(
        session,
        await session.submitter.run_command(principal, body, headers.idempotency_key),
        headers,
        wait=body.wait,
    )


@routes.add("GET", _COMMANDS, "read", {200: Page[models.Command]})
async def list_commands(session: Session, query: HistoryQuery) -> JsonReply:
    """List a session's commands, oldest first."""
    return await _page(session, Command, query)


@routes.add("GET", _COMMANDS + "/{command_id}", "read", {200: models.Command}, events=True)
async def get_command(
    session: Session, principal: Principal, command_id: str, query: JobQuery, headers: RequestHeaders
) -> Reply:
    """Get a command as it stands, wait for it, or stream its events."""
    command = await session.history.find(Command, command_id)
    return await _job_reply(session, principal, command, query, headers)


@routes.add("POST", _COMMANDS + "/{command_id}/stdin", "run", {204: None})
async def feed_command(session: Session, command_id: str, body: bytes, query: StdinQuery) -> None:
    """Send bytes to a command that was started with `keep_stdin_open`."""
    await write_stdin(await session.history.find(Command, command_id), body, close=query.close)


@routes.add("POST", _COMMANDS + "/{command_id}/signal", "run", {204: None})
async def signal_command(session: Session, command_id: str, body: SignalRequest) -> None:
    """Send a signal to a command's process group."""
    await send_signal(await session.history.find(Command, command_id), body.signal)


@routes.add("POST", _COMMANDS + "/{command_id}/cancel", "run", {200: models.Command})
async def cancel_command(session: Session, command_id: str) -> JsonReply:
    """Stop a command: SIGTERM, then SIGKILL for all that it started."""
    return await _cancel(await session.history.find(Command, command_id))
