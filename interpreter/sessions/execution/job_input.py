"""Sends input to a running job: an answer to a cell's prompt, or a command's stdin or a signal."""

import asyncio
from contextlib import suppress
from typing import Any

from interpreter.errors import Conflict
from interpreter.sandbox.supervisor import EmptyReply, Refused
from interpreter.sessions.control.sandbox_access import link_faults_as_errors
from interpreter.sessions.jobs.commands import Command
from interpreter.sessions.jobs.executions import Execution
from interpreter.sessions.jobs.job import Job


async def answer_prompt(execution: Execution, value: str) -> None:
    """Answer a cell's `input()`, and wait until its status shows that."""
    if execution.model.status != "waiting_for_input":
        message = f"The execution is not waiting for input: its status is {execution.model.status}."
        raise Conflict("not_waiting_for_input", message)
    prompt = execution.model.input_request
    await _call(execution, "answer", {"value": value})
    # The journal confirms it, a moment after the reply.
    with suppress(TimeoutError):
        async with asyncio.timeout(execution.context.settings.unresponsive_s):
            while execution.model.input_request is prompt:
                await execution.context.log.next_write.wait()


async def write_stdin(command: Command, data: bytes, *, close: bool) -> None:
    await _call(command, "feed", {"close": close}, data)


async def send_signal(command: Command, name: str) -> None:
    await _call(command, "signal", {"signal": name})


async def _call(job: Job[Any], name: str, arguments: dict[str, Any], data: bytes = b"") -> None:
    """Make a call about a job to the supervisor that runs it, once that has the job."""
    if job.is_deferred:
        raise Conflict("awaiting_approval", f"The {job.kind} has not started: it waits for an approver.")
    await job.wait_until_delivered()
    supervisor = job.supervisor
    if job.has_stopped.is_set() or supervisor is None:
        raise Conflict("already_finished", f"The {job.kind} has ended, with status {job.model.status}.")
    with link_faults_as_errors(job.context.record):
        try:
            await supervisor.call(name, {"job": job.id, **arguments}, EmptyReply, parts=[data])
        except Refused as refusal:
            known = refusal.code in ("stdin_closed", "not_waiting_for_input")
            code = refusal.code if known else "already_finished"
            raise Conflict(code, f"The {job.kind} cannot take this: {refusal.message}.") from None
