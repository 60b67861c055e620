"""One sandbox that a Docker engine runs."""

import asyncio
import time
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

from interpreter.common.limits import MIB
from interpreter.common.tasks import Background
from interpreter.kernels.link.pipe import BytePipe
from interpreter.models import Limits, SandboxUsage
from interpreter.sandbox.contract import Checkpoint, SandboxError
from interpreter.sandbox.docker.attach import AttachedPipe
from interpreter.sandbox.docker.containers import Containers
from interpreter.sandbox.docker.engine import Engine
from interpreter.sandbox.ownership import container_name
from interpreter.sandbox.reaper import Reaper

_MEASURE_EVERY_S = 5
_EXIT_REASON_WAIT_S = 3


class DockerSandbox:
    """A `Sandbox` that is a container. Its usage is measured in the background."""

    tracing = None

    def __init__(
        self, sandbox_id: str, descriptor: int, engine: Engine, containers: Containers, reaper: Reaper
    ) -> None:
        self.id, self._name = sandbox_id, container_name(sandbox_id)
        self._engine, self._containers, self._reaper = engine, containers, reaper
        self._attached = AttachedPipe(descriptor, self._wait_for_exit_reason)
        self.pipe: BytePipe = self._attached
        self._background = Background()
        self._removal: asyncio.Task[None] | None = None
        self._measuring: asyncio.Task[None] | None = None
        self._memory_bytes = 0
        self._usage = SandboxUsage(memory_mb=0, cpu_ms=0, measured_at=datetime.now(UTC))
        self._started_at = self._measured_at = time.monotonic()
        self._was_out_of_memory, self._engine_error = False, ""

    def memory_bytes(self) -> int:
        self._measure_if_due()
        return self._memory_bytes

    def usage(self) -> SandboxUsage:
        self._measure_if_due()
        return self._usage

    def _measure_if_due(self) -> None:
        """Start a measurement if the last is too old. A young sandbox is measured more often."""
        now = time.monotonic()
        is_due = now - self._measured_at >= min(_MEASURE_EVERY_S, (now - self._started_at) / 2)
        if is_due and self._removal is None and (self._measuring is None or self._measuring.done()):
            # Set here too, so that a measurement that fails is not repeated at once.
            self._measured_at = now
            self._measuring = self._background.spawn(self._measure())

    async def _measure(self) -> None:
        with suppress(SandboxError, KeyError):
            async with self._engine.stats_semaphore:
                stats: Any = await self._engine.call(
                    self._engine.api.stats, self._name, stream=False, one_shot=True
                )
            memory = stats["memory_stats"]
            # The page cache is shared, and can be reclaimed.
            self._memory_bytes = (
                memory["usage"] - memory["stats"]["active_file"] - memory["stats"]["inactive_file"]
            )
            cpu_ms = stats["cpu_stats"]["cpu_usage"]["total_usage"] // 10**6
            self._usage = SandboxUsage(
                memory_mb=self._memory_bytes // MIB, cpu_ms=cpu_ms, measured_at=datetime.now(UTC)
            )
        self._measured_at = time.monotonic()

    async def _wait_for_exit_reason(self) -> None:
        """Ask the engine why the container ended, waiting only briefly for the answer."""
        fetching = self._background.spawn(self._fetch_exit_reason())
        # Not a timeout, which would wait for the thread that calls the engine.
        await asyncio.wait([fetching], timeout=_EXIT_REASON_WAIT_S)

    async def _fetch_exit_reason(self) -> None:
        try:
            state = (await self._engine.call(self._engine.api.inspect_container, self._name))["State"]
        except SandboxError as error:
            self._engine_error = str(error)
        else:
            self._was_out_of_memory = state["OOMKilled"]

    def reached_memory_cap(self) -> bool:
        return self._was_out_of_memory

    def stderr_tail(self) -> str:
        return self._attached.streams.stderr.decode(errors="replace").strip() or self._engine_error

    def freeze(self) -> None:
        """Do nothing: `docker pause` leaves the Sentry's clock ticking, and so would save no CPU."""

    def thaw(self) -> None:
        pass

    def use_spare_cpu_only(self, spare_only: bool) -> None:
        """Do nothing: runsc cannot change a running container's CPU share."""

    def set_kill_on_server_exit(self, enabled: bool) -> None:
        if self._removal is None:
            self._reaper.mark(self._name, enabled)

    async def resize(self, limits: Limits) -> None:
        raise SandboxError("the docker backend cannot resize a sandbox")

    async def checkpoint(self) -> Checkpoint:
        raise SandboxError("the docker backend cannot save memory")

    async def destroy(self) -> None:
        if self._removal is None:
            self._removal = self._background.spawn(self._remove())
        await asyncio.shield(self._removal)

    async def _remove(self) -> None:
        if self._measuring:
            self._measuring.cancel()
        try:
            self.pipe.close()
        finally:
            await self._containers.remove(self.id)
            self._reaper.mark(self._name, False)
