"""How large a pool should be: as large as its recent bursts, between a minimum and a maximum."""

import time
from collections import deque
from typing import Self

from interpreter.settings import Settings

BURST_S = 10
"""Requests within this time count as one burst."""
REMEMBERED_S = 300
_DEFAULT_MAXIMUM = 32


class PoolSize:
    """Counts the requests for one pool."""

    def __init__(self, minimum: int, maximum: int) -> None:
        self.minimum = minimum
        self._requests: deque[float] = deque(maxlen=max(minimum, maximum))
        self._reached_at: dict[int, float] = {}
        """When a burst was last of each size."""

    @classmethod
    def from_settings(cls, settings: Settings) -> Self:
        """Return the settings' size. Without templates a member is costly, so none is added unasked."""
        maximum = settings.max_pool_size
        if maximum is None:
            maximum = _DEFAULT_MAXIMUM if settings.pool_size and settings.use_templates else 0
        return cls(settings.pool_size, maximum)

    def note_request(self) -> None:
        self._requests.append(now := time.monotonic())
        self._reached_at[sum(now - at <= BURST_S for at in self._requests)] = now

    @property
    def target(self) -> int:
        now = time.monotonic()
        return max(
            [self.minimum, *(size for size, at in self._reached_at.items() if now - at < REMEMBERED_S)]
        )
