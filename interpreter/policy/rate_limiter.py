"""Rate limits."""

import time
from collections.abc import Callable


class RateLimiter:
    """A token-bucket rate limiter. A minute's worth may come at once, and is then refilled evenly."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._used, self._updated_at = 0.0, clock()

    def take(self, per_minute: int) -> float:
        """Count one use and return 0, or return the seconds to wait if the limit is reached."""
        now = self._clock()
        self._used = min(per_minute, max(0.0, self._used - (now - self._updated_at) * per_minute / 60))
        self._updated_at = now
        if (excess := self._used + 1 - per_minute) > 0:
            return excess * 60 / per_minute
        self._used += 1
        return 0


class ClientRateLimiter:
    """A rate limiter for each of the clients that were seen most recently."""

    def __init__(self, per_minute: int, max_clients: int) -> None:
        self._per_minute, self._max_clients = per_minute, max_clients
        self._limiters: dict[str, RateLimiter] = {}

    def take(self, client: str) -> float:
        """Count one use by a client and return 0, or return the seconds that it must wait."""
        limiter = self._limiters[client] = self._limiters.pop(client, RateLimiter())
        if len(self._limiters) > self._max_clients:
            del self._limiters[next(iter(self._limiters))]
        return limiter.take(self._per_minute)
