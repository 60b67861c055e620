"""Lets a cell run an event loop, as with `asyncio.run`, although the kernel's own is running.

The kernel's loop is set aside for the length of the call. Within any other loop, asyncio's rules hold.
"""

import asyncio
import functools
import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

suspended_tasks: list[asyncio.Task[Any] | None] = []
"""The tasks of the kernel's loop that are in such a call, the innermost last."""


def _wake_on_signals(loop: asyncio.AbstractEventLoop) -> None:
    # With any such handler set, every signal wakes the loop, whichever thread receives it.
    loop.add_signal_handler(signal.SIGRTMAX, lambda: None)


@contextmanager
def _suspended(loop: Any) -> Iterator[None]:
    """Make the running loop look stopped, so that it or another can be run."""
    task, thread_id, callbacks = asyncio.current_task(), loop._thread_id, len(loop._ready)
    suspended_tasks.append(task)
    try:
        if task:
            asyncio._leave_task(loop, task)
        loop._thread_id = None
        asyncio._set_running_loop(None)
        yield
    finally:
        asyncio._set_running_loop(loop)
        asyncio.set_event_loop(loop)
        loop._thread_id = thread_id
        if task:
            asyncio._enter_task(loop, task)
        suspended_tasks.pop()
        # The suspended iteration has counted its callbacks, and fails if they have been run meanwhile.
        for _ in range(callbacks - len(loop._ready)):
            loop.call_soon(lambda: None)
        _wake_on_signals(loop)


def apply(kernel_loop: asyncio.AbstractEventLoop) -> None:
    def outside_kernel_loop(function: Callable[..., Any]) -> Any:
        @functools.wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            __tracebackhide__ = True
            if asyncio._get_running_loop() is not kernel_loop:
                return function(*args, **kwargs)
            with _suspended(kernel_loop):
                return function(*args, **kwargs)

        return call

    loops: Any = asyncio.BaseEventLoop
    run_until_complete = outside_kernel_loop(loops.run_until_complete)

    @functools.wraps(run_until_complete)
    def run_in_its_loop(loop: asyncio.AbstractEventLoop, future: Any) -> Any:
        __tracebackhide__ = True
        # In a cell, `gather` and the like take the kernel's loop, whichever the code has set.
        if loop is not kernel_loop and not (asyncio.isfuture(future) and future.get_loop() is kernel_loop):
            return run_until_complete(loop, future)
        future = asyncio.ensure_future(future, loop=kernel_loop)
        try:
            return run_until_complete(kernel_loop, future)
        finally:
            # After an interrupt it would otherwise go on between cells.
            future.cancel()

    loops.run_until_complete = run_in_its_loop
    loops.run_forever = outside_kernel_loop(loops.run_forever)
    asyncio.Runner.run = outside_kernel_loop(asyncio.Runner.run)  # type: ignore[method-assign]
    asyncio.run = asyncio.runners.run = outside_kernel_loop(asyncio.run)
    # Scripts close the loop that `get_event_loop` gave them.
    vars(kernel_loop)["close"] = lambda: None
    _wake_on_signals(kernel_loop)
