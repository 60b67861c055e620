"""Constants, the error class and the task helpers that all parts of the supervisor use."""

import asyncio
import ctypes
from collections.abc import Coroutine
from typing import Any

from ..link.channels import ChannelClosed

WORKSPACE = "/workspace"
libc = ctypes.CDLL(None, use_errno=True)

_background: set[asyncio.Task[Any]] = set()


class CallError(Exception):
    """A failure of a call. The host gets the code and the message in the reply."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(message)
        self.code = code


# A `CallError` is for whoever awaits the task, and a closed channel only means that the host has left.
_EXPECTED_ERRORS = (CallError, ChannelClosed)


def spawn(work: Coroutine[Any, Any, Any]) -> asyncio.Task[Any]:
    """Start a background task, which goes on even if the call that asked for it is abandoned.

    An unexpected exception in it goes to the loop's handler at once, and so ends the supervisor.
    """
    task = asyncio.create_task(work)
    _background.add(task)
    task.add_done_callback(_on_task_done)
    return task


def _on_task_done(task: asyncio.Task[Any]) -> None:
    _background.discard(task)
    # asyncio itself reports a failure only when the task is freed, which a kept reference prevents.
    if not task.cancelled() and (error := task.exception()) and not isinstance(error, _EXPECTED_ERRORS):
        task.get_loop().call_exception_handler({"message": "a background task failed", "exception": error})


async def wait_for_event(event: asyncio.Event, timeout_s: float) -> bool:
    """Wait for an event, and return whether it was set in time."""
    try:
        async with asyncio.timeout(timeout_s):
            return await event.wait()
    except TimeoutError:
        return False
