"""The rules for whether a failed request is sent again, and when."""

import asyncio
import random
import time

from interpreter.errors import NoConnection, RequestError

_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 0.05, 2.0
# An attempt that lasted this long was being served, as a long cell is until a proxy gives up on it.
_SERVED_AFTER_S = 30


def is_worth_retrying(error: RequestError, *, is_repeatable: bool, was_sent: bool) -> bool:
    """Return whether sending a request again after `error` is safe, and might succeed."""
    if error.status == 429 or not was_sent:
        return error.retry_after_s is not None
    # After a lost sandbox a retry would succeed in an empty one, and hide the loss.
    return is_repeatable and error.retry_after_s is not None and error.code != "sandbox_lost"


class Backoff:
    """Exponential backoff with jitter and a time limit, for one request or stream."""

    def __init__(self, limit_s: float) -> None:
        self._limit_s = limit_s
        self._deadline: float | None
        self.reset()

    def reset(self) -> None:
        """Go back to the shortest pause and the full time limit, after progress."""
        self._pause_s, self._deadline, self._attempted_at = _FIRST_PAUSE_S, None, time.monotonic()

    async def pause_after(self, error: RequestError) -> None:
        """Sleep until the next attempt, or raise `error` if the time is up."""
        if time.monotonic() - self._attempted_at > _SERVED_AFTER_S:
            self.reset()
        deadline = self._deadline or time.monotonic() + self._limit_s
        if (left_s := deadline - time.monotonic()) <= 0:
            raise error from None
        is_down = isinstance(error, NoConnection) or error.code == "shutting_down"
        pause_s = self._pause_s if is_down else max(self._pause_s, error.retry_after_s or 0)
        await asyncio.sleep(min(left_s, pause_s * random.uniform(1, 1.5)))
        self._pause_s = min(2 * self._pause_s, _LONGEST_PAUSE_S)
        self._deadline, self._attempted_at = deadline, time.monotonic()
