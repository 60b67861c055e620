"""Sends a job to a sandbox's supervisor, and watches it until its code is over."""

import asyncio
import logging
from contextlib import suppress
from typing import Any

from interpreter.common.tasks import first_of
from interpreter.sandbox.supervisor import EmptyReply, LinkLost, Refused, Supervisor
from interpreter.sessions.control.sandbox_controller import SandboxController
from interpreter.sessions.execution.function_replies import serve_calls
from interpreter.sessions.jobs.executions import Execution
from interpreter.sessions.jobs.job import Job
from interpreter.sessions.provisioning.connected_sandbox import UNRESPONSIVE
from interpreter.sessions.state import losses

logger = logging.getLogger(__name__)
# The supervisor keeps the deadline. Ours comes a little later, and matters only if the sandbox is stuck.
_BACKSTOP_S = 1.0


async def run_in_session(job: Job[Any], supervisor: Supervisor, controller: SandboxController) -> None:
    """Run a job in the session's own sandbox, until it is over or parked. Give up a sandbox that fails."""
    if why := await deliver(job, supervisor):
        controller.abandon(supervisor, why)
    if not (job.has_stopped.is_set() or job.is_parked.is_set()):
        job.lose_sandbox(losses.sandbox_lost(job.context.record, "it died").notice.note)


async def deliver(job: Job[Any], supervisor: Supervisor) -> str | None:
    """Run a job until its code is over. If the sandbox fails first, return why it must be given up."""
    try:
        await _run(job, supervisor)
    except (TimeoutError, Refused):
        return UNRESPONSIVE
    except LinkLost as error:
        # The journal's reader comes to the loss too, after the entries that arrived before it.
        await first_of(job.has_stopped, within_s=job.context.settings.unresponsive_s)
        return str(error)
    except Exception:
        if job.supervisor is None:
            raise
        logger.exception("a running job could not be followed", extra={"job": job.id})
        return await _stop_after_fault(job, supervisor)
    return None


async def _run(job: Job[Any], supervisor: Supervisor) -> None:
    if job.model.status == "queued":
        job.start()
    else:
        # It was parked, or an earlier server may have sent it. The supervisor ignores an id that it knows.
        job.supervisor = supervisor
    await job.context.log.commit(retry_forever=True)
    if job.has_stopped.is_set():
        return
    name, arguments, parts = job.supervisor_call()
    job.supervisor = supervisor
    await supervisor.call(
        name, {**arguments, "job": job.id, "timeout_s": job.model.timeout_s}, EmptyReply, parts=parts
    )
    job.mark_delivered()
    start_timeout_s = job.context.settings.start_timeout_s
    await first_of(job.has_begun, job.should_stop, job.has_stopped, within_s=start_timeout_s)
    backstop_s = job.model.timeout_s + _BACKSTOP_S
    if isinstance(job, Execution) and job.function_calls:
        await serve_calls(job, job.function_calls, supervisor, backstop_s)
    else:
        await first_of(job.should_stop, job.has_stopped, within_s=backstop_s)
    if not (job.has_stopped.is_set() or job.is_parked.is_set()):
        job.stop("timeout")
        await _stop(job, supervisor)


async def _stop(job: Job[Any], supervisor: Supervisor) -> None:
    """Have the supervisor interrupt a job, then kill it. Raise `TimeoutError` if it does neither."""
    settings, log = job.context.settings, job.context.log
    arguments = {"job": job.id, "reason": job.metadata.stop_reason}
    await supervisor.call("stop", arguments, EmptyReply, extra_s=2 * settings.stop_grace_s)
    while not job.has_stopped.is_set():
        position = supervisor.journal.position
        with suppress(TimeoutError):
            await asyncio.wait_for(job.has_stopped.wait(), settings.unresponsive_s)
            return
        # A full disk or a checkpoint holds up the journal through no fault of the sandbox's.
        if not (log.is_failing or supervisor.is_paused) and position == supervisor.journal.position:
            raise TimeoutError


async def _stop_after_fault(job: Job[Any], supervisor: Supervisor) -> str | None:
    """Stop a job that may be running unwatched. If even that fails, return why the sandbox must go."""
    try:
        job.stop_after_fault()
        if not job.has_stopped.is_set():
            await _stop(job, supervisor)
    except Exception:
        return "the server failed, and could not stop the code that was running"
    return None
