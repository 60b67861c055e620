"""The sandbox's memory and CPUs, and changing them while its processes run."""

import asyncio
import os
from collections.abc import Iterable, Mapping
from contextlib import suppress

from . import procfs, user, visible_limits
from .base import CallError, spawn
from .jobs import Services
from .kernel import Kernel
from .processes import all_processes

# A kernel whose code holds the GIL answers later, and its next cell still finds the change.
_KERNEL_WAIT_S = 2


class Budget:
    """What the host has given the sandbox, as the memory guard holds it and libraries see it."""

    def __init__(self, memory_mb: int, cpus: float) -> None:
        self._possible_cpus = len(os.sched_getaffinity(0))
        self._publish(memory_mb, cpus)

    def _publish(self, memory_mb: int, cpus: float) -> None:
        self.memory_mb, self.cpus = memory_mb, cpus
        self.cpu_count = visible_limits.publish(memory_mb, cpus, self._possible_cpus)

    async def change(
        self,
        services: Services,
        kernels: Iterable[Kernel],
        memory_mb: int,
        cpus: float,
        *,
        only_if_it_fits: bool,
    ) -> None:
        used_mb = self.memory_mb - (services.memory.free_bytes() >> 20)
        if only_if_it_fits and memory_mb < self.memory_mb and used_mb >= memory_mb:
            raise CallError("memory_in_use", f"the session is using {used_mb} MB of memory")
        before, cpus_before = user.sizes(self.memory_mb, self.cpu_count), self.cpu_count
        self._publish(memory_mb, cpus)
        services.memory.set_limit(memory_mb, cpus)
        if self.cpu_count != cpus_before:
            _set_affinity_of_all(self.cpu_count)
        after, environment = user.sizes(memory_mb, self.cpu_count), services.launcher.environment
        # What the session's own `env` has set stays.
        changes = {
            name: (before[name], value)
            for name, value in after.items()
            if value != before[name] == environment[name]
        }
        environment.update({name: value for name, (_, value) in changes.items()})
        told = [spawn(_tell(kernel, changes)) for kernel in kernels if kernel.process and changes]
        if told:
            await asyncio.wait(told, timeout=_KERNEL_WAIT_S)


async def _tell(kernel: Kernel, changes: Mapping[str, tuple[str, str]]) -> None:
    if (process := await kernel.ready()).is_builtin:
        await process.send_request("control", "resize_request", {"env": changes})


def _set_affinity_of_all(count: int) -> None:
    for process in all_processes():
        with suppress(OSError), user.as_user():
            for thread in os.listdir(procfs.path(f"{process.pid}/task")):
                os.sched_setaffinity(int(thread), range(count))
