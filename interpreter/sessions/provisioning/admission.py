"""Decides whether the host has room for one more sandbox, and makes a request wait its turn."""

import asyncio
import math
import os
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

from interpreter.common import limits
from interpreter.common.limits import MIB
from interpreter.errors import Invalid, RequestError, TooMany, Unavailable
from interpreter.sandbox.contract import Sandbox
from interpreter.sessions.state.log import shutting_down
from interpreter.sessions.state.record import SessionRecord
from interpreter.settings import Settings

SMALL_SESSION = 150 * MIB
_SHARE_OF_HOST = 0.8
_POLL_S = 0.05
_STARTS_PER_CORE = 2


class Reservation:
    """One sandbox's share of the host."""

    def __init__(self, reservations: set["Reservation"], promised_mb: int, expected_bytes: int) -> None:
        self._reservations, self.promised_mb = reservations, promised_mb
        self._expected_bytes = expected_bytes
        self._sandbox: Sandbox | None = None
        reservations.add(self)

    def track(self, sandbox: Sandbox | None) -> None:
        """Count what this sandbox really uses from now on, instead of what was expected."""
        self._sandbox, self._expected_bytes = sandbox, 0

    def used_bytes(self) -> int:
        return self._sandbox.memory_bytes() if self._sandbox else self._expected_bytes

    def release(self) -> None:
        self._reservations.discard(self)


class Admission:
    """Counts awake sandboxes and their memory against the host's ceilings."""

    def __init__(self, settings: Settings, host_memory_bytes: int) -> None:
        self.total_memory_mb = settings.total_memory_mb or int(host_memory_bytes * _SHARE_OF_HOST / MIB)
        self.max_sessions = settings.max_sessions or max(1, self.total_memory_mb * MIB // SMALL_SESSION)
        self._count_stands_for_memory = settings.max_sessions is None
        self._promisable_mb = self.total_memory_mb * settings.memory_overcommit
        self._wait_s = settings.admission_wait_s
        self._start_wait_s = settings.start_timeout_s
        self._reservations: set[Reservation] = set()
        self._front_of_queue = asyncio.Lock()
        self._starts = asyncio.Semaphore(_STARTS_PER_CORE * len(os.sched_getaffinity(0)))
        self._waiting = 0
        self.needs_room = asyncio.Event()
        """Set while a request waits for an idle session to hibernate. Whoever sees to that clears it."""
        self.is_shutting_down = False

    def refuse_new_sessions(self) -> None:
        self.is_shutting_down = True

    def require_serving(self) -> None:
        if self.is_shutting_down:
            raise shutting_down()

    def spare_bytes(self) -> int:
        """Return how much of the sessions' shared memory is free. It is negative when they use too much."""
        used = (max(reservation.used_bytes(), SMALL_SESSION) for reservation in self._reservations)
        return self.total_memory_mb * MIB - sum(used)

    def _refusal(self, memory_mb: int, expected_bytes: int) -> RequestError | None:
        """Return why one more sandbox does not fit now, or None if it does."""
        reservations, retry = self._reservations, max(1, math.ceil(self._wait_s / 2))
        advice = "Delete or hibernate sessions that you do not need now, or try again."
        if len(reservations) >= self.max_sessions:
            message = f"The server has its maximum of {self.max_sessions} sessions awake. {advice}"
            return TooMany("too_many_sessions", message, retry_after_s=retry)
        if sum(other.promised_mb for other in reservations) + memory_mb > self._promisable_mb:
            message = (
                f"The sessions' memory limits would add up to over {self._promisable_mb:.0f} MB. {advice}"
            )
            return Unavailable("memory_overcommitted", message, retry_after_s=retry)
        if reservations and (spare := self.spare_bytes()) < max(expected_bytes, SMALL_SESSION):
            in_use_mb = self.total_memory_mb - spare // MIB
            message = (
                f"Sessions use {in_use_mb} MB of the {self.total_memory_mb} MB that they share. {advice}"
            )
            return Unavailable("memory_exhausted", message, retry_after_s=retry)
        return None

    def reserve(self, memory_mb: int, expected_bytes: int = 0) -> Reservation:
        """Count a sandbox without checking for room."""
        return Reservation(self._reservations, memory_mb, expected_bytes)

    async def admit(
        self,
        record: SessionRecord,
        expected_bytes: int = 0,
        *,
        is_waking: bool = False,
        unless: Callable[[], bool] = lambda: False,
    ) -> Reservation:
        """Wait for room, and reserve it. If `unless` comes true meanwhile, stop waiting and reserve anyway.

        Idle sessions give way when memory is short. At a count that the operator chose, they give way only
        to a session that wakes: that one was let in once.
        """
        memory_mb = record.limits.memory_mb
        if memory_mb > self._promisable_mb:
            message = (
                f"limits.memory_mb is {memory_mb}, above the server's total of {self._promisable_mb:.0f}."
            )
            raise Invalid("limit_exceeded", message)
        crowded = TooMany(
            "server_busy", "Too many requests are waiting for a session. Try again.", retry_after_s=5
        )
        if self._waiting >= limits.MAX_WAITING_FOR_ADMISSION:
            raise crowded
        self._waiting += 1
        try:
            async with asyncio.timeout(self._wait_s), self._front_of_queue:
                while not unless() and (refusal := self._refusal(memory_mb, expected_bytes)):
                    if is_waking or self._count_stands_for_memory or not isinstance(refusal, TooMany):
                        self.needs_room.set()
                    await asyncio.sleep(_POLL_S)
                return self.reserve(memory_mb, expected_bytes)
        except TimeoutError:
            raise self._refusal(memory_mb, expected_bytes) or crowded from None
        finally:
            self._waiting -= 1

    @asynccontextmanager
    async def start_slot(self) -> AsyncIterator[None]:
        """Limit how many sandboxes start at once. Too many would all time out, and starve running cells."""
        try:
            async with asyncio.timeout(self._start_wait_s):
                await self._starts.acquire()
        except TimeoutError:
            raise Unavailable(
                "server_busy", "Too many sessions are starting. Try again.", retry_after_s=5
            ) from None
        try:
            yield
        finally:
            self._starts.release()
