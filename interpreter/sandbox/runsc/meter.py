"""Samples of what a sandbox costs the host. Reading a cgroup can block, so threads take them."""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime

from interpreter.common.limits import MIB
from interpreter.common.tasks import Background, first_of
from interpreter.kernels.link.pipe import DescriptorPipe
from interpreter.models import SandboxUsage
from interpreter.sandbox.runsc.cgroups import Cgroup
from interpreter.sandbox.runsc.folder import SandboxFolder
from interpreter.sandbox.runsc.threads import in_host_thread

_EVERY_S = 0.25
# A sandbox with hundreds of processes is slow to sample, and so is sampled less often.
_LARGEST_SHARE_OF_A_CORE = 0.01


class Meter:
    """The latest sample of one sandbox's memory and CPU time, and when the next is due."""

    def __init__(self, folder: SandboxFolder, cgroup: Cgroup | None, after_each: Callable[[], None]) -> None:
        """Start with an empty sample. `after_each` is called in the thread that took one."""
        self._folder, self._cgroup, self._after_each = folder, cgroup, after_each
        self.memory_bytes = 0
        self.usage = SandboxUsage(memory_mb=0, cpu_ms=0 if cgroup else None, measured_at=datetime.now(UTC))
        self.reached_memory_cap = False
        self._is_frozen = False
        self._pause_s = _EVERY_S
        self._is_due, self._sampling = asyncio.Event(), asyncio.Lock()

    def set_frozen(self, is_frozen: bool) -> None:
        """Take a sample now, and then no more for as long as the sandbox is frozen."""
        self._is_frozen = is_frozen
        self._is_due.set()

    def refresh_soon(self) -> None:
        self._is_due.set()

    async def refresh_when_due(self) -> None:
        """Wait until the next sample is due, which none is while the sandbox is frozen, and take it."""
        await first_of(self._is_due, within_s=None if self._is_frozen else self._pause_s)
        self._is_due.clear()
        await self.refresh()

    async def refresh(self) -> None:
        async with self._sampling:
            await in_host_thread(self.sample)

    def sample(self) -> None:
        """Take a sample. Blocking."""
        started, memory_bytes, cpu_ms = time.thread_time(), 0, self.usage.cpu_ms
        # The sandbox may not be there yet, or no longer.
        with suppress(OSError, ValueError):
            if self._cgroup:
                self.reached_memory_cap = self._cgroup.reached_memory_cap()
                memory_bytes, cpu_ms = self._cgroup.memory_in_use(), self._cgroup.cpu_ms()
            else:
                memory_bytes = self._folder.sentry_resident_bytes()
        self.memory_bytes = memory_bytes
        self.usage = SandboxUsage(memory_mb=memory_bytes // MIB, cpu_ms=cpu_ms, measured_at=datetime.now(UTC))
        self._pause_s = max(_EVERY_S, (time.thread_time() - started) / _LARGEST_SHARE_OF_A_CORE)
        self._after_each()


class MeteredPipe(DescriptorPipe):
    """A sandbox's pipe, which has a last sample taken before it reports its end.

    Whoever learns that the sandbox has died can thus ask at once whether it reached its memory cap.
    """

    def __init__(self, reading: int, writing: int, meter: Meter, on_close: Callable[[], None]) -> None:
        super().__init__(reading, writing)
        self._meter, self._on_close = meter, on_close
        self._background = Background()
        self._last_sample: asyncio.Task[None] | None = None
        self.has_answered = asyncio.Event()

    def listen(self, on_data: Callable[[bytes], None]) -> None:
        def receive(data: bytes) -> None:
            if not data:
                self._take_last_sample().add_done_callback(lambda _: on_data(b""))
                return
            if not self.has_answered.is_set():
                self.has_answered.set()
                # A restore has just brought in all its memory.
                self._meter.refresh_soon()
            on_data(data)

        super().listen(receive)

    async def write(self, data: bytes) -> None:
        try:
            await super().write(data)
        except OSError:
            await asyncio.wait([self._take_last_sample()])
            raise

    def close(self) -> None:
        self._on_close()
        super().close()

    def _take_last_sample(self) -> asyncio.Task[None]:
        self._last_sample = self._last_sample or self._background.spawn(self._meter.refresh())
        return self._last_sample
