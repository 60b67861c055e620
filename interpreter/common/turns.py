"""Slots that projects share by turns, so that one project's backlog never holds up another."""

import asyncio
from collections import Counter, deque
from collections.abc import AsyncIterator, Callable, Hashable
from contextlib import asynccontextmanager

from interpreter.errors import RequestError


class Turns:
    """Limits how much of one kind of work goes on at once.

    A free slot goes to the waiting owner that holds the fewest, and among those to each in turn. An owner
    that holds none need not wait for a free one, as long as fewer than `ceiling` are held in all.
    """

    def __init__(self, slots: int, *, ceiling: int, refusal: Callable[[float], RequestError]) -> None:
        self._slots, self._ceiling, self._refusal = slots, ceiling, refusal
        self._held: Counter[Hashable] = Counter()
        self._waiting: dict[Hashable, deque[asyncio.Event]] = {}
        """Each owner's queue. The owner that was served last is last."""

    @asynccontextmanager
    async def slot(self, owner: Hashable, within_s: float | None) -> AsyncIterator[None]:
        """Hold a slot for the block. If none is given within `within_s`, raise the refusal for that wait."""
        is_given = asyncio.Event()
        self._waiting.setdefault(owner, deque()).append(is_given)
        try:
            self._give_slots()
            try:
                async with asyncio.timeout(within_s):
                    await is_given.wait()
            except TimeoutError:
                raise self._refusal(within_s or 0) from None
            yield
        finally:
            if is_given.is_set():
                self._held -= Counter([owner])
                self._give_slots()
            else:
                self._waiting[owner].remove(is_given)
                if not self._waiting[owner]:
                    del self._waiting[owner]

    def _give_slots(self) -> None:
        while self._waiting:
            owner = min(self._waiting, key=self._held.__getitem__)
            if self._held.total() >= (self._slots if self._held[owner] else self._ceiling):
                return
            queue = self._waiting.pop(owner)
            queue.popleft().set()
            self._held[owner] += 1
            if queue:
                self._waiting[owner] = queue
