"""Takes each job from its queue to its end. Whatever the sandbox does, the job gets a status."""

import asyncio
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from typing import Any

from interpreter.common.tasks import first_of
from interpreter.errors import RequestError
from interpreter.sandbox.supervisor import Done, LinkLost, Refused, Supervisor
from interpreter.sessions import notes
from interpreter.sessions.attachment import UNRESPONSIVE, Attachment
from interpreter.sessions.gate import Gate, NeverFree
from interpreter.sessions.jobs.executions import Execution
from interpreter.sessions.jobs.job import Job, Scope
from interpreter.sessions.keeper import SandboxKeeper
from interpreter.sessions.saving.trials import Abandon, Trials

# The supervisor keeps the deadline. Ours comes a little later, and matters only if the sandbox is stuck.
_BACKSTOP_S = 1.0


class Runner:
    def __init__(self, scope: Scope, keeper: SandboxKeeper, gate: Gate, trials: Trials) -> None:
        self._record, self._log, self._settings = scope.record, scope.log, scope.settings
        self._keeper, self._gate, self._trials = keeper, gate, trials
        # asyncio's locks are fair, so each is a kernel's queue.
        self.turns: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        self.holds: defaultdict[str, set[asyncio.Task[Any]]] = defaultdict(set)
        """By kernel, the restarts under way. No cell starts before they end."""

    async def run(self, job: Job[Any]) -> None:
        if job.has_ended.is_set():
            return
        kernel_id = job.model.kernel_id if isinstance(job, Execution) else ""
        async with self.turns[kernel_id] if kernel_id else nullcontext():
            while holds := self.holds.get(kernel_id):
                await asyncio.wait(holds)
            if not job.has_ended.is_set():
                with self._ending_on_refusal(job):
                    await self._run_in_turn(job)

    async def preview(self, double: Job[Any]) -> None:
        """After the cells before it, but it holds up later ones only while the copy is made."""
        turn = self.turns[double.model.kernel_id] if isinstance(double, Execution) else None
        if not double.has_ended.is_set():
            with self._ending_on_refusal(double):
                await self._trials.dry_run(double, self._deliver, turn)

    @contextmanager
    def _ending_on_refusal(self, job: Job[Any]) -> Iterator[None]:
        try:
            yield
        except NeverFree:
            if not job.has_ended.is_set():
                job.end("cancelled", None, notes.never_free(job.model.timeout_s))
        except RequestError as error:
            self._give_up(job, error)

    async def _run_in_turn(self, job: Job[Any]) -> None:
        if isinstance(job, Execution) and job.model.dry_run:
            await self._trials.dry_run(job, self._deliver)
        elif isinstance(job, Execution) and job.model.rollback_on_error:
            await self._trials.guard(job, self._deliver)
        else:
            async with self._gate.enter(
                "visit" if isinstance(job, Execution) else "command", unless=job.has_ended
            ):
                await self._deliver(job, (await self._attachment_for(job)).supervisor, self._keeper.abandon)

    async def _attachment_for(self, job: Job[Any]) -> Attachment:
        """A job that was saved in mid-run will go on whenever its session wakes, so it cannot be given up."""
        while True:
            try:
                return await self._keeper.attachment()
            except RequestError as error:
                if not job.model.started_at or self._record.state != "hibernated":
                    raise
                await first_of(job.has_ended, within_s=error.retry_after_s or _BACKSTOP_S)

    def _give_up(self, job: Job[Any], error: RequestError) -> None:
        if job.has_ended.is_set():
            return
        if self._keeper.current or self._record.state == "hibernated":
            job.end("cancelled", None, f"Nothing was run. {error.message}")
        else:
            job.end("killed", "sandbox_lost", f"Nothing was run. {error.message}")

    async def _deliver(self, job: Job[Any], supervisor: Supervisor, abandon: Abandon) -> None:
        try:
            await self._see_through(job, supervisor)
        except (TimeoutError, Refused):
            abandon(supervisor, UNRESPONSIVE)
        except LinkLost as error:
            # The journal's reader comes to the loss too, after the entries that arrived before it.
            await first_of(job.has_stopped, within_s=self._settings.unresponsive_s)
            abandon(supervisor, str(error))
        if not job.has_stopped.is_set():
            job.lose_sandbox(notes.sandbox_lost("it died"))

    async def _see_through(self, job: Job[Any], supervisor: Supervisor) -> None:
        if job.model.status == "queued":
            job.start()
        await self._log.commit(patiently=True)
        if job.has_stopped.is_set():
            return
        job.supervisor = supervisor
        name, arguments, parts = job.call()
        await supervisor.call(
            name, {**arguments, "job": job.id, "timeout_s": job.model.timeout_s}, Done, parts=parts
        )
        job.mark_delivered()
        await first_of(
            job.has_begun, job.should_stop, job.has_stopped, within_s=self._settings.start_timeout_s
        )
        await first_of(job.should_stop, job.has_stopped, within_s=job.model.timeout_s + _BACKSTOP_S)
        if not job.has_stopped.is_set():
            await self._stop(job, supervisor)

    async def _stop(self, job: Job[Any], supervisor: Supervisor) -> None:
        """The supervisor interrupts, then kills. If it does neither, the caller replaces the sandbox."""
        job.stop("timeout")
        arguments = {"job": job.id, "reason": job.books.stop_reason}
        await supervisor.call("stop", arguments, Done, extra_s=2 * self._settings.stop_grace_s)
        while not job.has_stopped.is_set():
            position = supervisor.journal.position
            with suppress(TimeoutError):
                await asyncio.wait_for(job.has_stopped.wait(), self._settings.unresponsive_s)
                return
            # A full disk or a checkpoint holds up the journal through no fault of the sandbox's.
            if not (self._log.failure or supervisor.is_paused) and position == supervisor.journal.position:
                raise TimeoutError
