"""Helpers for asyncio: waiting, threads, and background tasks whose failures are logged and reported."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Coroutine
from concurrent.futures import Executor
from contextlib import suppress
from typing import Any, TypeVar

from interpreter.errors import ClusterUnavailable, RequestError

logger = logging.getLogger(__name__)
Outcome = TypeVar("Outcome")
_FIRST_RETRY_S = 0.5


async def first_of(*events: asyncio.Event, within_s: float | None = None) -> None:
    """Wait until any of the events is set, or until `within_s` has passed."""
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
    """Call a blocking function in a thread. If cancelled, still wait for it, as it holds the arguments."""
    running = asyncio.get_running_loop().run_in_executor(threads, work, *arguments)
    try:
        return await asyncio.shield(running)
    except asyncio.CancelledError:
        # Its error is of no more interest, even if a second cancellation ends this wait.
        running.add_done_callback(lambda _: running.cancelled() or running.exception())
        await asyncio.wait([running])
        raise


class Background:
    """Runs a server's background tasks, and knows which of its long-running parts are failing."""

    def __init__(self) -> None:
        self._tasks: set[asyncio.Task[Any]] = set()
        self._failing: dict[object, str] = {}

    @property
    def failing(self) -> list[str]:
        """The names of the parts that have failed and not yet recovered."""
        return sorted({*self._failing.values()})

    def mark_failing(self, part: object, name: str) -> None:
        """List a part in `failing`. Several parts may share one name."""
        self._failing[part] = name

    def mark_recovered(self, part: object) -> None:
        self._failing.pop(part, None)

    def repeat(
        self,
        name: str,
        step: Callable[[], Awaitable[None]],
        *,
        every_s: float,
        or_when: asyncio.Event | None = None,
        delay_s: float = 0,
    ) -> asyncio.Task[None]:
        """Run `step` now, and then again and again until the task is cancelled.

        It runs after `every_s`, or `delay_s` after `or_when` is set; the step itself clears that event. A
        step that raises is logged and retried with a growing pause, and is in `failing` until it succeeds.
        An outage of a cluster's stores only ends the round: as a failure, it would make every node unready.
        """

        async def loop() -> None:
            retry_s, last_error = _FIRST_RETRY_S, None
            while True:
                try:
                    with suppress(ClusterUnavailable):
                        await step()
                except Exception as error:
                    if repr(error) != last_error:
                        logger.exception("a background loop failed, and is restarted", extra={"loop": name})
                    self.mark_failing(name, name)
                    await asyncio.sleep(retry_s)
                    retry_s, last_error = min(2 * retry_s, max(every_s, _FIRST_RETRY_S)), repr(error)
                else:
                    self.mark_recovered(name)
                    retry_s, last_error = _FIRST_RETRY_S, None
                    await (first_of(or_when, within_s=every_s) if or_when else asyncio.sleep(every_s))
                    await asyncio.sleep(delay_s)

        return self.spawn(loop())

    def spawn(self, work: Coroutine[Any, Any, Outcome]) -> asyncio.Task[Outcome]:
        """Start a task that goes on if its caller leaves. An unexpected exception in it is logged."""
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
