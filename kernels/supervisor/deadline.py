"""A job's time limit, which stands still while the job waits for its caller."""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import contextmanager


class Deadline:
    """A timer that can be paused."""

    def __init__(self, length_s: float, on_expiry: Callable[[], None]) -> None:
        self._left_s, self._on_expiry = length_s, on_expiry
        self._timer: asyncio.TimerHandle | None = None
        self._pauses = 0

    def start(self) -> None:
        self._timer = asyncio.get_running_loop().call_later(self._left_s, self._on_expiry)

    def stop(self) -> None:
        if self._timer:
            self._left_s = self._timer.when() - asyncio.get_running_loop().time()
            self._timer.cancel()
            self._timer = None

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Stop the timer until this block, and all that overlap it, have ended."""
        self._pauses += 1
        self.stop()
        try:
            yield
        finally:
            self._pauses -= 1
            if not self._pauses:
                self.start()
