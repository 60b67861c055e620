"""The lock that says which uses of a session's sandbox may overlap."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Literal

from interpreter.common.tasks import first_of

LockMode = Literal["shared", "command", "functions", "checkpoint", "hibernation", "exclusive"]
"""`shared` is for cells and file transfers, and `exclusive` for whatever replaces the sandbox.

A cell with functions holds `functions` too, and keeps only that while it is parked.
"""

# A command may run for hours, and a checkpoint simply has its process too.
_COMPATIBLE: list[set[LockMode]] = [
    {"shared"},
    {"command"},
    {"functions"},
    {"shared", "command"},
    {"shared", "functions"},
    {"command", "functions"},
    {"checkpoint", "command"},
    {"hibernation", "functions"},
]


class LockTimeout(Exception):
    """The wait for the lock ran out, or was called off."""


class SandboxLock:
    """A lock with modes. A waiter holds no one up, so work that needs other work cannot deadlock here."""

    def __init__(self) -> None:
        self._holders: Counter[LockMode] = Counter()
        self._waiting: dict[asyncio.Event, LockMode] = {}

    @property
    def is_free(self) -> bool:
        """Whether nothing holds it but parked cells."""
        return self._holders.total() == self._holders["functions"]

    @property
    def is_held(self) -> bool:
        return self._holders.total() > 0

    @property
    def is_held_for_a_save(self) -> bool:
        return bool(self._holders["checkpoint"] or self._holders["hibernation"] or self._holders["exclusive"])

    def _try_acquire(self, mode: LockMode) -> bool:
        if fits := all({mode, other} in _COMPATIBLE for other, count in self._holders.items() if count):
            self._holders[mode] += 1
        return fits

    @asynccontextmanager
    async def hold(
        self, mode: LockMode, *, within_s: float | None = None, unless: asyncio.Event | None = None
    ) -> AsyncIterator[None]:
        """Hold the lock for the block. Raise `LockTimeout` after `within_s`, or once `unless` is set."""
        if not self._try_acquire(mode):
            await self._wait(mode, within_s, unless)
        try:
            yield
        finally:
            self._release(mode)

    async def _wait(self, mode: LockMode, within_s: float | None, unless: asyncio.Event | None) -> None:
        is_acquired = asyncio.Event()
        self._waiting[is_acquired] = mode
        try:
            await first_of(is_acquired, *filter(None, [unless]), within_s=within_s)
        except asyncio.CancelledError:
            if is_acquired.is_set():
                self._release(mode)
            raise
        finally:
            self._waiting.pop(is_acquired, None)
        if not is_acquired.is_set():
            raise LockTimeout

    def _release(self, mode: LockMode) -> None:
        self._holders[mode] -= 1
        for is_acquired, wanted in list(self._waiting.items()):
            if self._try_acquire(wanted):
                del self._waiting[is_acquired]
                is_acquired.set()
