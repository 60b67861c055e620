"""A node's own view of its lease: whether it may run code. No I/O."""

import asyncio
import time
from collections.abc import Callable

from interpreter.errors import ClusterUnavailable

_LONGEST_BEAT_S = 1


def boot_time() -> float:
    """Return a monotonic time that goes on while the machine is suspended."""
    return time.clock_gettime(time.CLOCK_BOOTTIME)


def lapsed() -> ClusterUnavailable:
    message = "This node has lost touch with the cluster's database, and has paused its sessions. Try again."
    return ClusterUnavailable("lease_lapsed", message, retry_after_s=2)


class Lease:
    """A lease is renewed at every beat, and has three ends, counted from when a renewal was sent.

    The node stops serving at the first, its watchdog pauses its sandboxes at the second, and another node may
    take its sessions at the third. Once it has lapsed, no renewal makes it hold again: only `regain` does.
    """

    def __init__(
        self, lease_s: float, pause_at: Callable[[float], None], clock: Callable[[], float] = boot_time
    ) -> None:
        self.beat_s = min(_LONGEST_BEAT_S, lease_s / 5)
        # An outage may begin just before a renewal, and end just after one has failed.
        self._serving_s = lease_s + 2 * self.beat_s
        self._pausing_s = self._serving_s + self.beat_s / 4
        self.stored_s = self._serving_s + self.beat_s
        """How long PostgreSQL keeps other nodes from its sessions."""
        self._pause_at, self._clock = pause_at, clock
        self._held_until = self._renewed_at = -self.stored_s
        self.term = 0
        """How often it has been regained."""
        self.changed = asyncio.Event()
        """Set when it is renewed or regained, and then replaced."""

    @property
    def left_s(self) -> float:
        return self._held_until - self._clock()

    @property
    def is_held(self) -> bool:
        return self.left_s > 0

    @property
    def refusal(self) -> ClusterUnavailable | None:
        return None if self.is_held else lapsed()

    def note_renewal(self, sent_at: float) -> None:
        self._renewed_at = sent_at
        if self.is_held:
            self._pause_at(sent_at + self._pausing_s)
            # Asked again, as this process may have stood still just before it told its watchdog.
            if self.is_held:
                self._held_until = sent_at + self._serving_s
        self._announce()

    @property
    def renewed_at(self) -> float | None:
        """When the last renewal was sent, if that is recent enough to go on from."""
        return self._renewed_at if self._clock() < self._renewed_at + self._serving_s else None

    def put_off_pause(self, renewed_at: float) -> bool:
        """Let the sandboxes run on the strength of a renewal. Return False if that is too old by now."""
        self._pause_at(renewed_at + self._pausing_s)
        return self._clock() < renewed_at + self._serving_s

    def regain(self, renewed_at: float) -> None:
        """Hold it again, having dropped each session that was lost before the renewal at this time."""
        self._held_until, self.term = renewed_at + self._serving_s, self.term + 1
        self._announce()

    def _announce(self) -> None:
        self.changed.set()
        self.changed = asyncio.Event()

    async def wait_until_held(self) -> None:
        while not self.is_held:
            await self.changed.wait()
