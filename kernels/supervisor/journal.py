"""All that the sandbox has to tell, in order, kept until the host has stored it."""

import asyncio
from collections.abc import Callable, Mapping, Sequence

from ..link.channels import Channel
from ..link.records import encode_record

_SOFT_LIMIT = 1 << 20
_HARD_LIMIT = 24 << 20
_SLICE = 256 * 1024
_LINGER_S = 0.01


class Journal:
    def __init__(self) -> None:
        self._kept = bytearray()
        self._start = self._announced = 0
        self._linger: asyncio.TimerHandle | None = None
        self._grew = asyncio.Event()
        self._shrank = asyncio.Event()

    @property
    def end(self) -> int:
        return self._start + len(self._kept)

    def append(self, fields: Mapping[str, object], parts: Sequence[bytes] = (), *, now: bool = False) -> None:
        """Unless `now`, it lingers for company: a short cell then wakes the host once, not six times."""
        self._kept += encode_record(fields, parts)
        if now or self.end - self._announced >= _SLICE:
            self._announce()
        elif self._linger is None:
            self._linger = asyncio.get_running_loop().call_later(_LINGER_S, self._announce)

    def _announce(self) -> None:
        if self._linger:
            self._linger.cancel()
        self._linger, self._announced = None, self.end
        self._grew.set()

    async def room(self, is_urgent: Callable[[], bool]) -> None:
        """Producers wait here, and so user code blocks on a full pipe when the host is slow or away.

        Code that is being stopped gets more room: it must be able to report that it has stopped.
        """
        while len(self._kept) > (_HARD_LIMIT if is_urgent() else _SOFT_LIMIT):
            self._shrank.clear()
            await self._shrank.wait()

    def wake_producers(self) -> None:
        self._shrank.set()

    def acknowledge(self, position: int) -> None:
        if self.holds(position):
            del self._kept[: position - self._start]
            self._start = position
            self._shrank.set()

    def holds(self, position: int) -> bool:
        return self._start <= position <= self.end

    async def stream(self, channel: Channel, position: int) -> None:
        while True:
            self._grew.clear()
            while position < self.end:
                offset = position - self._start
                data = bytes(self._kept[offset : offset + _SLICE])
                position += len(data)
                await channel.write(data)
            await self._grew.wait()
