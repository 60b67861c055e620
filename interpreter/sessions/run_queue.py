"""A queue for batch runs, so that a time limit measures the code and not the load on the host."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from interpreter.common import limits
from interpreter.errors import TooMany


class RunQueue:
    """Lets a fixed number of runs go at once, first come first served."""

    def __init__(self, slots: int) -> None:
        self._slots = asyncio.Semaphore(slots)
        self._count = self._bytes = 0

    @asynccontextmanager
    async def slot(self, held_bytes: int, within_s: float) -> AsyncIterator[None]:
        """Wait for a slot and hold it. `held_bytes` is the memory that the request takes while it waits."""
        if (
            self._count >= limits.MAX_QUEUED_SCRIPTS
            or self._bytes + held_bytes > limits.MAX_QUEUED_SCRIPT_BYTES
        ):
            message = f"The queue is full: {self._count} requests, of {self._bytes:,} bytes. Send fewer."
            raise TooMany("queue_full", message, retry_after_s=5)
        self._count, self._bytes = self._count + 1, self._bytes + held_bytes
        try:
            async with asyncio.timeout(within_s):
                await self._slots.acquire()
        except TimeoutError:
            message = f"Its turn did not come in {within_s:g} s. Send fewer at once."
            raise TooMany("server_busy", message, retry_after_s=5) from None
        finally:
            self._count, self._bytes = self._count - 1, self._bytes - held_bytes
        try:
            yield
        finally:
            self._slots.release()
