"""Renews, pauses and ends the timeout of a session that was made through E2B's API."""

from interpreter.common.clock import now
from interpreter.sessions.closing import SessionCloser
from interpreter.sessions.control.sandbox_access import SandboxAccess
from interpreter.sessions.jobs.active import ActiveJobs
from interpreter.sessions.saver import Saver
from interpreter.sessions.state.context import SessionContext
from interpreter.sessions.state.record import E2bTimeout


class E2bTimer:
    """Runs a session's `E2bTimeout`. Only `has_run_out` and `start` apply to a session that has none."""

    def __init__(
        self,
        context: SessionContext,
        jobs: ActiveJobs,
        access: SandboxAccess,
        saver: Saver,
        closer: SessionCloser,
    ) -> None:
        self._record, self._log, self._background = context.record, context.log, context.background
        self._jobs, self._access, self._saver, self._closer = jobs, access, saver, closer

    @property
    def timeout(self) -> E2bTimeout:
        assert self._record.e2b_timeout is not None
        return self._record.e2b_timeout

    @property
    def is_paused(self) -> bool:
        return self.timeout.ends_at is None

    @property
    def has_run_out(self) -> bool:
        timeout = self._record.e2b_timeout
        return timeout is not None and timeout.ends_at is not None and timeout.ends_at <= now()

    def start(self) -> None:
        """Start a new session's timeout, now that its sandbox is up."""
        if timeout := self._record.e2b_timeout:
            self._record.e2b_timeout = timeout.renewed(timeout.length_s)

    async def renew(self, length_s: float) -> None:
        """Have it run out `length_s` from now, sooner or later than before. A paused session wakes."""
        if self.is_paused:
            await self._access.wake()
        self._record.e2b_timeout = self.timeout.renewed(length_s)
        self._log.save()
        await self._log.commit()

    async def pause(self) -> None:
        """Hibernate the session, and stop its timeout until it is renewed."""
        await self._saver.hibernate_on_request()
        self._stop_counting()
        await self._log.commit()

    def _stop_counting(self) -> None:
        self.timeout.ends_at = None
        self._log.save()

    def expire(self) -> None:
        """Close the session or, if it was made so, stop its jobs and pause it."""
        if self.timeout.pauses_at_end:
            self._stop_counting()
            self._background.spawn(self._stop_jobs_and_hibernate())
        else:
            self._closer.close("ttl")

    async def _stop_jobs_and_hibernate(self) -> None:
        jobs = self._jobs.unfinished()
        for job in reversed(jobs):
            job.stop("cancel")
        for job in jobs:
            await job.has_ended.wait()
        if self.is_paused:
            await self._saver.hibernate_if_unused("idle")
