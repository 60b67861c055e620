"""A queue for batch runs, so that a time limit measures the code and not the load on the host."""

from collections import Counter
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager

from interpreter.common import limits
from interpreter.common.turns import Turns
from interpreter.errors import TooMany


def _refusal(waited_s: float) -> TooMany:
    message = f"Its turn did not come in {waited_s:g} s. Send fewer at once."
    return TooMany("server_busy", message, retry_after_s=5)


class RunQueue:
    """Lets a fixed number of runs go at once. Projects take turns, and each has a queue of its own."""

    def __init__(self, slots: int) -> None:
        self._turns = Turns(slots, ceiling=slots, refusal=_refusal)
        self._counts: Counter[str] = Counter()
        self._bytes: Counter[str] = Counter()

    @asynccontextmanager
    async def slot(self, project_id: str, held_bytes: int, within_s: float) -> AsyncIterator[None]:
        """Wait for a slot and hold it. `held_bytes` is the memory that the request takes while it waits."""
        count, size = self._counts[project_id], self._bytes[project_id]
        if count >= limits.MAX_QUEUED_SCRIPTS or size + held_bytes > limits.MAX_QUEUED_SCRIPT_BYTES:
            message = f"The project's queue is full: {count} requests, of {size:,} bytes. Send fewer."
            raise TooMany("queue_full", message, retry_after_s=5)
        self._counts[project_id], self._bytes[project_id] = count + 1, size + held_bytes
        async with AsyncExitStack() as held:
            try:
                await held.enter_async_context(self._turns.slot(project_id, within_s))
            finally:
                self._counts -= Counter({project_id: 1})
                self._bytes -= Counter({project_id: held_bytes})
            yield
