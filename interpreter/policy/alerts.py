"""The alerts that have been raised and are yet to be stored, with the repeats and floods left out."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Mapping
from datetime import datetime
from typing import NamedTuple
from urllib.parse import urlsplit

from interpreter.common import limits
from interpreter.models.policy import AlertType
from interpreter.observability import telemetry
from interpreter.policy import addresses
from interpreter.policy.rate_limiter import RateLimiter

_REMEMBERED = 10_000


def check_webhook(url: str) -> None:
    """Raise `ValueError` unless a URL is a valid http or https one, and no metadata service's address."""
    parts = urlsplit(url)
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
        raise ValueError("it looks like https://alerts.example.com/cellblock")
    host = addresses.parse_host(f"[{parts.hostname}]" if ":" in parts.hostname else parts.hostname)
    if not isinstance(host, str) and addresses.is_metadata(host):
        raise ValueError("it is the address of a cloud's metadata service")


class Alert(NamedTuple):
    """Something that a project's policy wants its webhooks told of."""

    project_id: str
    type: AlertType
    subject: str
    """What it is about. Another alert of this type and subject is a repeat."""
    time: datetime
    fields: Mapping[str, object]

    @property
    def quiet_s(self) -> float:
        """How long its repeats are dropped."""
        return limits.QUOTA_ALERT_QUIET_S if self.type == "quota_nearly_spent" else limits.ALERT_QUIET_S


class RaisedAlerts:
    """A queue that never blocks whoever raises an alert."""

    def __init__(self) -> None:
        self.waiting: list[Alert] = []
        self.has_more = asyncio.Event()
        self._quiet_until: dict[tuple[str, str, str], float] = {}
        self._rates: defaultdict[tuple[str, str], RateLimiter] = defaultdict(RateLimiter)

    def add(self, alert: Alert) -> None:
        if self._quiet_until.get(key := alert[:3], 0) > time.monotonic():
            return
        # Each type has its own rate, so that a flood of one cannot hide another.
        if self._rates[alert[:2]].take(limits.ALERTS_PER_MINUTE) or len(self.waiting) >= _REMEMBERED:
            telemetry.ALERTS.labels(alert.project_id, "dropped").inc()
            return
        self._quiet_until.pop(key, None)
        self._quiet_until[key] = time.monotonic() + alert.quiet_s
        if len(self._quiet_until) > _REMEMBERED:
            del self._quiet_until[next(iter(self._quiet_until))]
        self.waiting.append(alert)
        self.has_more.set()

    def forget_repeats(self, project_id: str) -> None:
        """Let a project's alerts be raised again, as its policy may have a new webhook."""
        self._quiet_until = {key: until for key, until in self._quiet_until.items() if key[0] != project_id}
