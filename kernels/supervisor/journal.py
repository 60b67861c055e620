"""The journal: the sandbox's outputs and events, in order, kept until the host has stored them."""

import asyncio
from collections.abc import Callable, Mapping, Sequence

from ..link.channels import Channel
from ..link.records import encode_record

_SOFT_LIMIT = 1 << 20
_HARD_LIMIT = 24 << 20
_CHUNK = 256 * 1024
_BATCH_DELAY_S = 0.01


class Journal:
    """A buffer of encoded entries. A position is a byte offset from the first entry ever written."""

    def __init__(self) -> None:
        self._buffer = bytearray()
        self._start = self._flushed = 0
        self._flush_timer: asyncio.TimerHandle | None = None
        self._grew = asyncio.Event()
        self._shrank = asyncio.Event()

    @property
    def end(self) -> int:
        return self._start + len(self._buffer)

    def append(self, fields: Mapping[str, object], parts: Sequence[bytes] = (), *, now: bool = False) -> None:
        """Add an entry.

        Unless `now`, sending is delayed to batch entries: a short cell then wakes the host once, not six
        times.
        """
        self._buffer += encode_record(fields, parts)
        if now or self.end - self._flushed >= _CHUNK:
            self._flush()
        elif self._flush_timer is None:
            self._flush_timer = asyncio.get_running_loop().call_later(_BATCH_DELAY_S, self._flush)

    def _flush(self) -> None:
        if self._flush_timer:
            self._flush_timer.cancel()
        self._flush_timer, self._flushed = None, self.end
        self._grew.set()

    async def wait_for_room(self, is_urgent: Callable[[], bool]) -> None:
        """Wait until the journal is under its size limit.

        Producers wait here, and so user code blocks on a full pipe when the host is slow or away.

        Code that is being stopped gets more room: it must be able to report that it has stopped.
        """
        while len(self._buffer) > (_HARD_LIMIT if is_urgent() else _SOFT_LIMIT):
            self._shrank.clear()
            await self._shrank.wait()

    def wake_producers(self) -> None:
        """Make the producers that wait for room check their limit again."""
        self._shrank.set()

    def acknowledge(self, position: int) -> None:
        """Drop the entries before a position, which the host has stored."""
        if self.holds(position):
            del self._buffer[: position - self._start]
            self._start = position
            self._shrank.set()

    def holds(self, position: int) -> bool:
        """Return whether the journal can still be read from a position."""
        return self._start <= position <= self.end

    async def stream(self, channel: Channel, position: int) -> None:
        """Send the journal from a position, and then each new entry, until cancelled."""
        while True:
            self._grew.clear()
            while position < self.end:
                offset = position - self._start
                data = bytes(self._buffer[offset : offset + _CHUNK])
                position += len(data)
                await channel.write(data)
            await self._grew.wait()
