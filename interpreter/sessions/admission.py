"""Decides whether the host has room for one more session, and makes a request wait its turn."""

import asyncio
import math
import os
from collections.abc import AsyncIterator, Callable, Collection
from contextlib import asynccontextmanager
from typing import Protocol

from interpreter import limits
from interpreter.errors import Invalid, RequestError, TooMany, Unavailable
from interpreter.limits import MIB
from interpreter.settings import Settings

_SHARE_OF_HOST = 0.8
_SMALL_SESSION_MB = 150
_POLL_S = 0.05
_STARTS_PER_CORE = 2


class Tenant(Protocol):
    @property
    def memory_mb(self) -> int:
        """What it was promised."""

    def memory_bytes(self) -> int:
        """What it uses."""


class Admission:
    def __init__(
        self, settings: Settings, host_memory_bytes: int, tenants: Callable[[], Collection[Tenant]]
    ) -> None:
        self.total_memory_mb = settings.total_memory_mb or int(host_memory_bytes * _SHARE_OF_HOST / MIB)
        self.max_sessions = settings.max_sessions or max(1, self.total_memory_mb // _SMALL_SESSION_MB)
        self._promisable_mb = self.total_memory_mb * settings.memory_overcommit
        self._wait_s = settings.admission_wait_s
        self._start_wait_s = settings.start_timeout_s
        self._tenants = tenants
        self._front_of_queue = asyncio.Lock()
        self._starts = asyncio.Semaphore(_STARTS_PER_CORE * len(os.sched_getaffinity(0)))
        self._waiting = 0

    def _obstacle(self, memory_mb: int) -> RequestError | None:
        tenants, retry = self._tenants(), max(1, math.ceil(self._wait_s / 2))
        advice = "Delete sessions that you no longer need, or try again."
        if len(tenants) >= self.max_sessions:
            message = f"The server has its maximum of {self.max_sessions} sessions. {advice}"
            return TooMany("too_many_sessions", message, retry_after_s=retry)
        if sum(tenant.memory_mb for tenant in tenants) + memory_mb > self._promisable_mb:
            message = (
                f"The sessions' memory limits would add up to over {self._promisable_mb:.0f} MB. {advice}"
            )
            return Unavailable("memory_overcommitted", message, retry_after_s=retry)
        # One that is still starting will soon need as much as a small one does.
        in_use_mb = sum(max(tenant.memory_bytes() // MIB, _SMALL_SESSION_MB) for tenant in tenants)
        if tenants and in_use_mb + _SMALL_SESSION_MB > self.total_memory_mb:
            message = (
                f"Sessions use {in_use_mb} MB of the {self.total_memory_mb} MB that they share. {advice}"
            )
            return Unavailable("memory_exhausted", message, retry_after_s=retry)
        return None

    async def admit(self, memory_mb: int, unless: Callable[[], bool]) -> None:
        """Returns when there is room, or no need of it. The caller must become a tenant before it awaits."""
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
                while not unless() and self._obstacle(memory_mb):
                    await asyncio.sleep(_POLL_S)
        except TimeoutError:
            raise self._obstacle(memory_mb) or crowded from None
        finally:
            self._waiting -= 1

    @asynccontextmanager
    async def turn_to_start(self) -> AsyncIterator[None]:
        """Starting is heavy on the CPU. Many at once would all time out, and starve the cells that run."""
        try:
            await asyncio.wait_for(self._starts.acquire(), self._start_wait_s)
        except TimeoutError:
            raise Unavailable(
                "server_busy", "Too many sessions are starting. Try again.", retry_after_s=5
            ) from None
        try:
            yield
        finally:
            self._starts.release()
