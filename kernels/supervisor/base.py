"""What all parts of the supervisor use."""

import asyncio
import ctypes
from collections.abc import Coroutine
from typing import Any

WORKSPACE = "/workspace"
libc = ctypes.CDLL(None, use_errno=True)

_background: set[asyncio.Task[Any]] = set()


class Refusal(Exception):
    """A call cannot be carried out. The host gets the code and the message."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(message)
        self.code = code


def spawn(work: Coroutine[Any, Any, Any]) -> asyncio.Task[Any]:
    """Run work that goes on even if the call that asked for it is abandoned."""
    task = asyncio.create_task(work)
    _background.add(task)
    task.add_done_callback(_background.discard)
    return task


async def happens(event: asyncio.Event, within_s: float) -> bool:
    try:
        async with asyncio.timeout(within_s):
            return await event.wait()
    except TimeoutError:
        return False
