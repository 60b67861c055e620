"""Long work on the user's files, done in short slices so that the supervisor goes on serving."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Generator
from contextlib import closing
from typing import TypeVar

from .user import as_user

Result = TypeVar("Result")
Steps = Generator[bool | None, None, Result]
"""Work that yields wherever it may be paused or abandoned. Yielding True asks for a pause."""

SHORT_SLICE_S = 0.002
LONG_SLICE_S = 0.01
"""For work that the host is waiting for. Each slice costs several system calls."""


async def _let_others_run() -> None:
    await asyncio.sleep(0)


async def run_in_slices(
    steps: Steps[Result],
    pause: Callable[[], Awaitable[None]] = _let_others_run,
    slice_s: float = SHORT_SLICE_S,
) -> Result:
    """Do the steps with the user's rights, await `pause` every `slice_s`, and return their result."""
    with closing(steps):
        while True:
            deadline = time.monotonic() + slice_s
            with as_user():
                try:
                    while not next(steps) and time.monotonic() < deadline:
                        pass
                except StopIteration as finished:
                    result: Result = finished.value
                    return result
            await pause()
