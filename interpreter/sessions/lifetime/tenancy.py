"""Renews, pauses and ends the lease of a session that has one."""

from collections.abc import Awaitable, Callable
from typing import Any

from interpreter.common.tasks import Background
from interpreter.models import CloseReason
from interpreter.sessions.jobs.job import Job, Scope
from interpreter.sessions.lifetime.idleness import Idleness
from interpreter.sessions.record import Lease, now


class Tenancy:
    def __init__(
        self,
        scope: Scope,
        idleness: Idleness,
        background: Background,
        unfinished: Callable[[], list[Job[Any]]],
        hibernate: Callable[[], Awaitable[None]],
        wake: Callable[[], Awaitable[None]],
        close: Callable[[CloseReason], None],
    ) -> None:
        self._record, self._log, self._idleness, self._background = (
            scope.record,
            scope.log,
            idleness,
            background,
        )
        self._unfinished, self._hibernate, self._wake, self._close = unfinished, hibernate, wake, close

    @property
    def lease(self) -> Lease:
        assert self._record.lease is not None
        return self._record.lease

    @property
    def is_paused(self) -> bool:
        return self.lease.ends_at is None

    @property
    def is_over(self) -> bool:
        lease = self._record.lease
        return lease is not None and lease.ends_at is not None and lease.ends_at <= now()

    async def renew(self, length_s: float) -> None:
        """From now, be that shorter or longer than before. A paused session wakes."""
        if self.is_paused:
            await self._wake()
        self._record.lease = self.lease.renewed(length_s)
        self._log.save()
        await self._log.commit()

    async def pause(self) -> None:
        await self._hibernate()
        self._suspend()
        await self._log.commit()

    def _suspend(self) -> None:
        self.lease.ends_at = None
        self._log.save()

    def end(self) -> None:
        if self.lease.pauses_at_end:
            self._suspend()
            self._background.spawn(self._stop_and_hibernate())
        else:
            self._close("ttl")

    async def _stop_and_hibernate(self) -> None:
        jobs = self._unfinished()
        for job in reversed(jobs):
            job.stop("cancel")
        for job in jobs:
            await job.has_ended.wait()
        if self.is_paused:
            self._idleness.hibernate("idle")
