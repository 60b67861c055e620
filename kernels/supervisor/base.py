"""Constants, the error class and the task helpers that all parts of the supervisor use."""

import asyncio
import ctypes
from collections.abc import Coroutine
from typing import Any

WORKSPACE = "/workspace"
libc = ctypes.CDLL(None, use_errno=True)

_background: set[asyncio.Task[Any]] = set()


class CallError(Exception):
    """A failure of a call. The host gets the code and the message in the reply."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(message)
        self.code = code


def spawn(work: Coroutine[Any, Any, Any]) -> asyncio.Task[Any]:
    """Start a background task, which goes on even if the call that asked for it is abandoned."""
    task = asyncio.create_task(work)
    _background.add(task)
    task.add_done_callback(_background.discard)
    return task


async def wait_for_event(event: asyncio.Event, timeout_s: float) -> bool:
    """Wait for an event, and return whether it was set in time."""
    try:
        async with asyncio.timeout(timeout_s):
            return await event.wait()
    except TimeoutError:
        return False
