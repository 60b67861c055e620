"""Decides whether the host has room for one more sandbox, and makes a request wait its turn."""

import asyncio
import math
import os
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

from interpreter.common import limits
from interpreter.common.limits import MIB
from interpreter.errors import Invalid, RequestError, TooMany, Unavailable
from interpreter.settings import Settings

SMALL_SESSION = 150 * MIB
_SHARE_OF_HOST = 0.8
_POLL_S = 0.05
_STARTS_PER_CORE = 2


class Room:
    """One sandbox's place on the host."""

    def __init__(self, rooms: set["Room"], promised_mb: int, expected_bytes: int) -> None:
        self._rooms, self.promised_mb = rooms, promised_mb
        self.meter: Callable[[], int] = lambda: expected_bytes
        """What it uses; until it has started, what it will."""
        rooms.add(self)

    def leave(self) -> None:
        self._rooms.discard(self)


class Admission:
    def __init__(self, settings: Settings, host_memory_bytes: int) -> None:
        self.total_memory_mb = settings.total_memory_mb or int(host_memory_bytes * _SHARE_OF_HOST / MIB)
        self.max_sessions = settings.max_sessions or max(1, self.total_memory_mb * MIB // SMALL_SESSION)
        self._count_stands_for_memory = settings.max_sessions is None
        self._promisable_mb = self.total_memory_mb * settings.memory_overcommit
        self._wait_s = settings.admission_wait_s
        self._start_wait_s = settings.start_timeout_s
        self._rooms: set[Room] = set()
        self._front_of_queue = asyncio.Lock()
        cores = len(os.sched_getaffinity(0))
        self._starts = asyncio.Semaphore(_STARTS_PER_CORE * cores)
        self.saves = asyncio.Semaphore(cores)
        """Each save stages a whole copy of a sandbox."""
        self._waiting = 0
        self.make_room: Callable[[], None] = lambda: None
        """Starts to hibernate an idle session, if there is one."""

    def spare_bytes(self) -> int:
        return self.total_memory_mb * MIB - sum(max(room.meter(), SMALL_SESSION) for room in self._rooms)

    def _obstacle(self, memory_mb: int, expected_bytes: int) -> RequestError | None:
        rooms, retry = self._rooms, max(1, math.ceil(self._wait_s / 2))
        advice = "Delete or hibernate sessions that you do not need now, or try again."
        if len(rooms) >= self.max_sessions:
            message = f"The server has its maximum of {self.max_sessions} sessions awake. {advice}"
            return TooMany("too_many_sessions", message, retry_after_s=retry)
        if sum(room.promised_mb for room in rooms) + memory_mb > self._promisable_mb:
            message = (
                f"The sessions' memory limits would add up to over {self._promisable_mb:.0f} MB. {advice}"
            )
            return Unavailable("memory_overcommitted", message, retry_after_s=retry)
        if rooms and (spare := self.spare_bytes()) < max(expected_bytes, SMALL_SESSION):
            in_use_mb = self.total_memory_mb - spare // MIB
            message = (
                f"Sessions use {in_use_mb} MB of the {self.total_memory_mb} MB that they share. {advice}"
            )
            return Unavailable("memory_exhausted", message, retry_after_s=retry)
        return None

    def occupy(self, memory_mb: int, expected_bytes: int = 0) -> Room:
        """For a sandbox that is there already."""
        return Room(self._rooms, memory_mb, expected_bytes)

    async def admit(
        self,
        memory_mb: int,
        expected_bytes: int = 0,
        *,
        is_waking: bool = False,
        unless: Callable[[], bool] = lambda: False,
    ) -> Room:
        """Returns when there is room, or no need of it.

        Idle sessions give way when memory is short. At a count that the operator chose, they give way only
        to a session that wakes: that one was let in once.
        """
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
                while not unless() and (obstacle := self._obstacle(memory_mb, expected_bytes)):
                    if is_waking or self._count_stands_for_memory or not isinstance(obstacle, TooMany):
                        self.make_room()
                    await asyncio.sleep(_POLL_S)
                return self.occupy(memory_mb, expected_bytes)
        except TimeoutError:
            raise self._obstacle(memory_mb, expected_bytes) or crowded from None
        finally:
            self._waiting -= 1

    @asynccontextmanager
    async def turn_to_start(self) -> AsyncIterator[None]:
        """Starting is heavy on the CPU. Many at once would all time out, and starve the cells that run."""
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
