"""Rate limits."""

import time
from collections.abc import Callable


class RateLimiter:
    """A token-bucket rate limiter. A minute's worth may come at once, and is then refilled evenly."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._used, self._updated_at = 0.0, clock()

    def take(self, per_minute: float) -> float:
        """Count one use and return 0, or return the seconds to wait if the limit is reached."""
        # A node's share may be less than one a minute.
        now, burst = self._clock(), max(per_minute, 1)
        self._used = min(burst, max(0.0, self._used - (now - self._updated_at) * per_minute / 60))
        self._updated_at = now
        if (excess := self._used + 1 - burst) > 0:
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
