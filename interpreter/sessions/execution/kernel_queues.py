"""The order of work on each kernel: one cell at a time, and none during a restart."""

import asyncio
from collections import defaultdict
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from interpreter.sessions.jobs.executions import Execution
from interpreter.sessions.jobs.job import Job


class KernelQueues:
    """A first-come queue for each of a session's kernels."""

    def __init__(self) -> None:
        # asyncio's locks are fair, so each is a queue.
        self._queues: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._restarts: defaultdict[str, set[asyncio.Task[Any]]] = defaultdict(set)

    @asynccontextmanager
    async def turn(self, job: Job[Any]) -> AsyncIterator[None]:
        """Wait for a cell's turn on its kernel, and keep it for the block. A command needs none."""
        if not isinstance(job, Execution):
            yield
            return
        async with self._queues[job.model.kernel_id]:
            await self.wait_for_restarts(job.model.kernel_id)
            yield

    def pause_for(self, kernel_id: str, restart: asyncio.Task[Any]) -> None:
        """Start no cell on a kernel until its restart or removal is over."""
        self._restarts[kernel_id].add(restart)
        restart.add_done_callback(self._restarts[kernel_id].discard)

    async def wait_for_restarts(self, kernel_id: str) -> None:
        while restarts := self._restarts.get(kernel_id):
            await asyncio.wait(restarts)
