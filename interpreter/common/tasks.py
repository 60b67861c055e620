"""Background work that is neither forgotten nor allowed to fail unseen."""

import asyncio
import logging
from collections.abc import Callable, Coroutine
from concurrent.futures import Executor
from typing import Any, TypeVar

from interpreter.errors import RequestError

logger = logging.getLogger(__name__)
Outcome = TypeVar("Outcome")


async def first_of(*events: asyncio.Event, within_s: float | None = None) -> None:
    if any(event.is_set() for event in events):
        return
    waits = [asyncio.ensure_future(event.wait()) for event in events]
    try:
        await asyncio.wait(waits, timeout=within_s, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for wait in waits:
            wait.cancel()


async def in_thread(
    work: Callable[..., Outcome], *arguments: Any, threads: Executor | None = None
) -> Outcome:
    """Even if cancelled, it returns only when the thread is done with what it was given."""
    running = asyncio.get_running_loop().run_in_executor(threads, work, *arguments)
    try:
        return await asyncio.shield(running)
    except asyncio.CancelledError:
        await asyncio.wait([running])
        running.exception()
        raise


class Background:
    def __init__(self) -> None:
        self._tasks: set[asyncio.Task[Any]] = set()

    def spawn(self, work: Coroutine[Any, Any, Outcome]) -> asyncio.Task[Outcome]:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._on_done)
        return task

    def _on_done(self, task: asyncio.Task[Any]) -> None:
        self._tasks.discard(task)
        # A refusal is for whoever awaited the task, and is no fault if they have left.
        if not task.cancelled() and (error := task.exception()) and not isinstance(error, RequestError):
            logger.error("a background task failed", exc_info=error)

    async def finish(self, within_s: float) -> None:
        """Wait for all work, including what it spawns, then cancel what is left."""
        deadline = asyncio.get_running_loop().time() + within_s
        while self._tasks and (left := deadline - asyncio.get_running_loop().time()) > 0:
            await asyncio.wait(self._tasks, timeout=left)
        for task in self._tasks:
            task.cancel()
        if self._tasks:
            await asyncio.wait(self._tasks, timeout=1)
