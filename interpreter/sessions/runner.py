"""Takes each job from its queue to its end. Whatever the sandbox does, the job gets a status."""

import asyncio
from collections import defaultdict
from contextlib import nullcontext, suppress
from typing import Any

from interpreter.errors import RequestError
from interpreter.sandbox.supervisor import Done, LinkLost, Refused, Supervisor
from interpreter.sessions.executions import Execution
from interpreter.sessions.jobs import Job, Scope
from interpreter.sessions.keeper import UNRESPONSIVE, SandboxKeeper
from interpreter.tasks import first_of

# The supervisor keeps the deadline. Ours comes a little later, and matters only if the sandbox is stuck.
_BACKSTOP_S = 1.0


class Runner:
    def __init__(self, scope: Scope, keeper: SandboxKeeper) -> None:
        self._log, self._settings, self._keeper = scope.log, scope.settings, keeper
        # asyncio's locks are fair, so each is a kernel's queue.
        self.turns: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        self.holds: defaultdict[str, set[asyncio.Task[Any]]] = defaultdict(set)
        """By kernel, the restarts under way. No cell starts before they end."""

    async def run(self, job: Job[Any]) -> None:
        kernel_id = job.model.kernel_id if isinstance(job, Execution) else ""
        async with self.turns[kernel_id] if kernel_id else nullcontext():
            while holds := self.holds.get(kernel_id):
                await asyncio.wait(holds)
            if job.has_ended.is_set():
                return
            try:
                supervisor = await self._keeper.supervisor()
            except RequestError as error:
                if not job.has_ended.is_set():
                    job.end("killed", "sandbox_lost", f"Nothing was run. {error.message}")
                return
            try:
                await self._see_through(job, supervisor)
            except (TimeoutError, Refused):
                self._keeper.abandon(supervisor, UNRESPONSIVE)
            except LinkLost as error:
                # The journal's reader comes to the loss too, after the entries that arrived before it.
                await first_of(job.has_ended, within_s=self._settings.unresponsive_s)
                self._keeper.abandon(supervisor, str(error))
            if not job.has_ended.is_set():
                job.lose_sandbox("it died")

    async def _see_through(self, job: Job[Any], supervisor: Supervisor) -> None:
        if job.model.status == "queued":
            job.start()
        await self._log.commit(patiently=True)
        if job.has_ended.is_set():
            return
        name, arguments, parts = job.call()
        await supervisor.call(
            name, {**arguments, "job": job.id, "timeout_s": job.model.timeout_s}, Done, parts=parts
        )
        job.mark_delivered()
        await first_of(job.has_begun, job.should_stop, job.has_ended, within_s=self._settings.start_timeout_s)
        await first_of(job.should_stop, job.has_ended, within_s=job.model.timeout_s + _BACKSTOP_S)
        if not job.has_ended.is_set():
            await self._stop(job, supervisor)

    async def _stop(self, job: Job[Any], supervisor: Supervisor) -> None:
        """The supervisor interrupts, then kills. If it does neither, the caller replaces the sandbox."""
        job.stop("timeout")
        arguments = {"job": job.id, "reason": job.books.stop_reason}
        await supervisor.call("stop", arguments, Done, extra_s=2 * self._settings.stop_grace_s)
        while not job.has_ended.is_set():
            position = supervisor.journal.position
            with suppress(TimeoutError):
                await asyncio.wait_for(job.has_ended.wait(), self._settings.unresponsive_s)
                return
            # A full disk holds up the journal through no fault of the sandbox's.
            if self._log.failure is None and position == supervisor.journal.position:
                raise TimeoutError
