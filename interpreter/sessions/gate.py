"""Keeps the ways of using a session's sandbox from spoiling one another."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Literal

from interpreter.common.tasks import first_of

Use = Literal["visit", "command", "copy", "sole"]
"""A cell or a file transfer; a command; a checkpoint; hibernation, or a cell that may be rolled back."""

# A command may run for hours, and a copy simply has its process too.
SHARED: list[set[Use]] = [{"visit"}, {"command"}, {"visit", "command"}, {"copy", "command"}]


class NeverFree(Exception):
    """The wait ran out, or was called off."""


class Gate:
    """Whoever waits holds no one else up, so work that depends on other work cannot deadlock here."""

    def __init__(self) -> None:
        self.inside: Counter[Use] = Counter()
        self._waiting: dict[asyncio.Event, Use] = {}

    @property
    def is_empty(self) -> bool:
        return not self.inside.total()

    def _let_in(self, use: Use) -> bool:
        if fits := all({use, other} in SHARED for other, count in self.inside.items() if count):
            self.inside[use] += 1
        return fits

    @asynccontextmanager
    async def enter(
        self, use: Use, *, within_s: float | None = None, unless: asyncio.Event | None = None
    ) -> AsyncIterator[None]:
        if not self._let_in(use):
            await self._wait(use, within_s, unless)
        try:
            yield
        finally:
            self._leave(use)

    async def _wait(self, use: Use, within_s: float | None, unless: asyncio.Event | None) -> None:
        is_in = asyncio.Event()
        self._waiting[is_in] = use
        try:
            await first_of(is_in, *filter(None, [unless]), within_s=within_s)
        except asyncio.CancelledError:
            if is_in.is_set():
                self._leave(use)
            raise
        finally:
            self._waiting.pop(is_in, None)
        if not is_in.is_set():
            raise NeverFree

    def _leave(self, use: Use) -> None:
        self.inside[use] -= 1
        for is_in, wanted in list(self._waiting.items()):
            if self._let_in(wanted):
                del self._waiting[is_in]
                is_in.set()
