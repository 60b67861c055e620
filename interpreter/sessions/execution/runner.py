"""Takes a job from its queue to its end, by the path that it asks for."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from interpreter.common.tasks import first_of
from interpreter.errors import RequestError
from interpreter.sandbox.supervisor import Supervisor
from interpreter.sessions import notes
from interpreter.sessions.control.sandbox_controller import SandboxController
from interpreter.sessions.control.sandbox_lock import LockTimeout
from interpreter.sessions.execution.delivery import run_in_session
from interpreter.sessions.execution.dry_run import DryRunner
from interpreter.sessions.execution.function_replies import wait_while_parked
from interpreter.sessions.execution.kernel_queues import KernelQueues
from interpreter.sessions.execution.rollback import RollbackRunner
from interpreter.sessions.execution.run_files import fetch_files
from interpreter.sessions.jobs.executions import Execution
from interpreter.sessions.jobs.function_calls import FunctionCalls
from interpreter.sessions.jobs.job import Job
from interpreter.sessions.state.coordinator import SessionMoving
from interpreter.sessions.state.machine import State, StateMachine

logger = logging.getLogger(__name__)
_WAKE_RETRY_S = 1


@contextmanager
def ending_on_fault(job: Job[Any]) -> Iterator[None]:
    """Log an unexpected exception in the block, and end the job for it instead of raising."""
    try:
        yield
    except Exception:
        logger.exception("a job failed unexpectedly", extra={"job": job.id})
        job.end_after_fault()


class JobRunner:
    """Runs a session's jobs. When `run` or `preview` returns, the job has a status."""

    def __init__(
        self,
        state: StateMachine,
        queues: KernelQueues,
        controller: SandboxController,
        dry_runs: DryRunner,
        rollbacks: RollbackRunner,
    ) -> None:
        self._state, self._queues, self._controller = state, queues, controller
        self._dry_runs, self._rollbacks = dry_runs, rollbacks

    async def run(self, job: Job[Any]) -> None:
        """Wait for the job's turn, and run it."""
        if job.has_ended.is_set():
            return
        async with self._queues.turn(job):
            if job.has_ended.is_set():
                return
            with ending_on_fault(job), self._ending_on_refusal(job):
                if job.is_dry_run:
                    await self._dry_runs.run(job)
                elif isinstance(job, Execution) and job.model.rollback_on_error:
                    await self._rollbacks.run(job)
                elif isinstance(job, Execution) and job.function_calls:
                    await self._run_with_functions(job, job.function_calls)
                else:
                    await self._run_plainly(job)
                if isinstance(job, Execution) and job.awaits_fetch:
                    await self._fetch_files(job)

    async def preview(self, job: Job[Any]) -> None:
        """Dry-run a job after the cells before it. Later ones wait only while the checkpoint is taken."""
        if not job.has_ended.is_set():
            with ending_on_fault(job), self._ending_on_refusal(job):
                await self._dry_runs.run(job, self._queues.turn(job))

    async def _run_with_functions(self, cell: Execution, calls: FunctionCalls) -> None:
        """Run a cell, and let go of the sandbox whenever it is parked. Its session may then hibernate."""
        async with self._controller.lock.hold("functions", unless=cell.has_ended):
            while True:
                await wait_while_parked(cell, calls)
                if cell.has_stopped.is_set():
                    return
                await self._run_plainly(cell)

    async def _run_plainly(self, job: Job[Any]) -> None:
        async with self._controller.lock.hold(
            "shared" if isinstance(job, Execution) else "command", unless=job.has_ended
        ):
            await run_in_session(job, await self._supervisor_for(job), self._controller)

    async def _fetch_files(self, cell: Execution) -> None:
        async with self._controller.lock.hold("shared", unless=cell.has_ended):
            supervisor = await self._supervisor_for(cell)
            if cell.awaits_fetch:
                await fetch_files(cell, supervisor)

    async def _supervisor_for(self, job: Job[Any]) -> Supervisor:
        """Acquire the sandbox. A job that was saved in mid-run keeps trying, as it will go on at any wake."""
        acquire = self._controller.acquire if job.model.started_at else self._controller.acquire_for_code
        while True:
            try:
                return (await acquire()).supervisor
            except RequestError as error:
                will_go_on = job.model.started_at or isinstance(error, SessionMoving)
                if not will_go_on or not self._state.is_in(State.HIBERNATED, State.WAKING):
                    raise
                await first_of(job.has_ended, within_s=error.retry_after_s or _WAKE_RETRY_S)

    @contextmanager
    def _ending_on_refusal(self, job: Job[Any]) -> Iterator[None]:
        """End a job that could not get its sandbox, with the reason."""
        try:
            yield
        except LockTimeout:
            if not job.has_ended.is_set():
                job.end("cancelled", None, notes.session_stayed_busy(job.model.timeout_s))
        except RequestError as error:
            if job.has_ended.is_set():
                return
            if isinstance(job, Execution) and job.awaits_fetch:
                job.end_fetch({}, f"Its fetch_files were not fetched. {error.message}")
            elif self._state.is_in(State.LOST, State.REPLACING):
                job.end("killed", "sandbox_lost", f"Nothing was run. {error.message}")
            else:
                job.end("cancelled", None, f"Nothing was run. {error.message}")
