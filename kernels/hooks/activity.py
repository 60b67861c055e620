"""Whether anything of the user's could run in this kernel with no cell to start it."""

import asyncio
import signal
import sys
import threading

_own_threads: set[int] = set()
# Every progress bar leaves this behind, and it has nothing to do while no bar moves.
_HARMLESS_THREADS = ("tqdm._monitor",)
_TURN_WAIT_S = 0.5


def note_own_threads() -> None:
    _own_threads.update(sys._current_frames())


def has_work(loop: asyncio.AbstractEventLoop) -> bool:
    """Call it from the control thread, so that the main thread's loop has no task of ours."""
    if _sees_work(loop):
        return True
    # An alarm or a callback that has just fired may be about to set the next.
    has_turned = threading.Event()
    loop.call_soon_threadsafe(has_turned.set)
    return not has_turned.wait(_TURN_WAIT_S) or _sees_work(loop)


def _sees_work(loop: asyncio.AbstractEventLoop) -> bool:
    harmless = {
        thread.ident for thread in threading.enumerate() if type(thread).__module__ in _HARMLESS_THREADS
    }
    timers: list[asyncio.TimerHandle] = list(getattr(loop, "_scheduled", ()))
    return bool(
        sys._current_frames().keys() - _own_threads - harmless - {threading.get_ident()}
        or asyncio.all_tasks(loop)
        or any(not timer.cancelled() for timer in timers)
        or signal.getitimer(signal.ITIMER_REAL)[0]
    )
