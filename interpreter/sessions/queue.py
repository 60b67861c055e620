"""Makes batch work wait its turn, so that a time limit measures the code and not the crowd."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from interpreter.common import limits
from interpreter.errors import TooMany


class FairQueue:
    def __init__(self, places: int) -> None:
        self._places = asyncio.Semaphore(places)
        self._count = self._bytes = 0

    @asynccontextmanager
    async def turn(self, held_bytes: int, within_s: float) -> AsyncIterator[None]:
        if (
            self._count >= limits.MAX_QUEUED_SCRIPTS
            or self._bytes + held_bytes > limits.MAX_QUEUED_SCRIPT_BYTES
        ):
            message = f"The queue is full: {self._count} requests, of {self._bytes:,} bytes. Send fewer."
            raise TooMany("queue_full", message, retry_after_s=5)
        self._count, self._bytes = self._count + 1, self._bytes + held_bytes
        try:
            async with asyncio.timeout(within_s):
                await self._places.acquire()
        except TimeoutError:
            message = f"Its turn did not come in {within_s:g} s. Send fewer at once."
            raise TooMany("server_busy", message, retry_after_s=5) from None
        finally:
            self._count, self._bytes = self._count - 1, self._bytes - held_bytes
        try:
            yield
        finally:
            self._places.release()
