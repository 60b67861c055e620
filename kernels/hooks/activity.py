"""Detection of user code that could run between cells: threads, asyncio tasks, timers and alarms."""

import asyncio
import signal
import sys
import threading

_kernel_threads: set[int] = set()
# Every tqdm progress bar leaves a monitor thread behind, which is idle while no bar moves.
_IGNORED_THREAD_MODULES = ("tqdm._monitor",)
_LOOP_ITERATION_WAIT_S = 0.5


def record_kernel_threads() -> None:
    """Record the threads that exist now as the kernel's own, so that they do not count as user work."""
    _kernel_threads.update(sys._current_frames())


def has_work(loop: asyncio.AbstractEventLoop) -> bool:
    """Return whether user code is running or scheduled outside a cell.

    Call it from the control thread, so that the main thread's loop has no task of ours.
    """
    if _has_work_now(loop):
        return True
    # An alarm or a callback that has just fired may be about to set the next.
    loop_iterated = threading.Event()
    loop.call_soon_threadsafe(loop_iterated.set)
    return not loop_iterated.wait(_LOOP_ITERATION_WAIT_S) or _has_work_now(loop)


def _is_users(task: asyncio.Task[object]) -> bool:
    # ipykernel 7.0 waits for requests in a task that never ends.
    return getattr(task.get_coro(), "__qualname__", "") != "Kernel.dispatch_queue"


def _has_work_now(loop: asyncio.AbstractEventLoop) -> bool:
    ignored = {
        thread.ident for thread in threading.enumerate() if type(thread).__module__ in _IGNORED_THREAD_MODULES
    }
    timers: list[asyncio.TimerHandle] = list(getattr(loop, "_scheduled", ()))
    return bool(
        sys._current_frames().keys() - _kernel_threads - ignored - {threading.get_ident()}
        or any(map(_is_users, asyncio.all_tasks(loop)))
        or any(not timer.cancelled() for timer in timers)
        or signal.getitimer(signal.ITIMER_REAL)[0]
    )
