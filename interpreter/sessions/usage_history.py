"""Recent samples of the CPU, memory and disk that a session uses, for E2B's metrics."""

import asyncio
from collections import deque
from contextlib import suppress
from typing import NamedTuple

from pydantic import BaseModel

from interpreter.common import limits
from interpreter.common.clock import now
from interpreter.errors import RequestError
from interpreter.models import Limits
from interpreter.sandbox.journal import Count
from interpreter.sandbox.supervisor import Refused
from interpreter.sessions.control.sandbox_access import SandboxAccess
from interpreter.sessions.control.sandbox_controller import SandboxController
from interpreter.sessions.state.context import SessionContext
from interpreter.sessions.state.machine import State

_EVERY_S = 5
_SOONEST_S = 1
"""How soon after one sample a reader gets another."""


class Sample(NamedTuple):
    """What a session used at one time. All but the disk is the host's own measurement."""

    time: float
    limits: Limits
    busy_cpus: float
    """The mean since the sample before. It is 0 on a host without cgroups."""
    memory_mb: int
    disk_bytes: int
    """The size of the workspace. It is 0 where the supervisor is too old to say."""


class _CpuReading(NamedTuple):
    """A sandbox's CPU time so far."""

    sandbox_id: str
    time: float
    cpu_ms: int


class _DiskUsage(BaseModel):
    """The reply to `disk_usage`."""

    used_bytes: Count


class UsageHistory:
    """Samples an awake session that was made through E2B's API. That is no use of it, and never wakes it."""

    def __init__(self, context: SessionContext, controller: SandboxController, access: SandboxAccess) -> None:
        self._record, self._state, self._background = context.record, context.state, context.background
        self._controller, self._access = controller, access
        self._samples: deque[Sample] = deque(maxlen=limits.USAGE_SAMPLES)
        self._sampling: asyncio.Task[None] | None = None
        self._sampled_at = 0.0
        self._last_cpu: _CpuReading | None = None
        self._disk_bytes = 0
        self._disk_is_current_at: int | None = None
        """The controller's count of acquisitions, if the disk was measured with the sandbox frozen."""

    def sample_if_due(self, every_s: float = _EVERY_S) -> None:
        if self._record.e2b_timeout is None or not self._state.is_in(State.RUNNING, State.FROZEN):
            return
        time = now().timestamp()
        if abs(time - self._sampled_at) >= every_s and (self._sampling is None or self._sampling.done()):
            self._sampled_at, self._sampling = time, self._background.spawn(self._sample())

    async def read(self) -> list[Sample]:
        """Return the samples, oldest first, after taking a fresh one if the session is awake."""
        self.sample_if_due(_SOONEST_S)
        if self._sampling:
            await asyncio.wait([self._sampling], timeout=_SOONEST_S)
        return list(self._samples)

    async def _sample(self) -> None:
        if (connected := self._controller.current) is None:
            return
        usage, time = connected.sandbox.usage(), now().timestamp()
        # A frozen sandbox is not measured again, as nothing changes.
        measured_at = time if self._state.is_in(State.FROZEN) else usage.measured_at.timestamp()
        last, cpu = self._last_cpu, _CpuReading(connected.sandbox.id, measured_at, usage.cpu_ms or 0)
        if last is None or last.sandbox_id != cpu.sandbox_id:
            self._last_cpu = cpu
        elif cpu.time > last.time:
            self._last_cpu = cpu
            busy_cpus = max(0, cpu.cpu_ms - last.cpu_ms) / 1000 / (cpu.time - last.time)
            await self._measure_disk()
            self._samples.append(
                Sample(time, self._record.limits, busy_cpus, usage.memory_mb, self._disk_bytes)
            )

    async def _measure_disk(self) -> None:
        """Ask the sandbox. A frozen one is thawed for that only once after each use."""
        controller, was_frozen = self._controller, self._state.is_in(State.FROZEN)
        if self._disk_is_current_at == controller.acquisitions:
            return
        with suppress(RequestError, Refused):
            async with self._access.borrow(wake=False) as supervisor:
                self._disk_is_current_at = controller.acquisitions if was_frozen else None
                used_bytes = (await supervisor.call("disk_usage", {}, _DiskUsage)).used_bytes
            self._disk_bytes = min(used_bytes, self._record.limits.disk_mb * limits.MIB)
