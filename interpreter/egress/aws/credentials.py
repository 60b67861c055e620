"""AWS credentials, and the cache of those that sessions have from their roles. It is in memory only."""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field

from interpreter.egress.request_record import EgressError
from interpreter.policy.secrets import AwsSecret

LIFETIME_S = 900
"""The shortest that STS gives. A request needs its credentials only as it starts."""
RENEW_WITHIN_S = 300
MAX_CACHED = 10_000
_USABLE_WITHIN_S = 30


@dataclass(frozen=True, repr=False)
class Credentials:
    """A secret's own key, or one from STS with its token."""

    access_key_id: str
    secret_access_key: str
    session_token: str | None = None
    expires_at: float = math.inf
    """On the monotonic clock."""

    @property
    def values(self) -> tuple[str, str, str | None]:
        return self.access_key_id, self.secret_access_key, self.session_token

    @property
    def seconds_left(self) -> float:
        return self.expires_at - time.monotonic()


@dataclass
class _Entry:
    secret: AwsSecret
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)
    credentials: Credentials | None = None
    attempts: int = 0
    failure: EgressError | None = None

    @property
    def seconds_left(self) -> float:
        return self.credentials.seconds_left if self.credentials else 0


class RoleCredentials:
    """Each session's credentials for each secret that has a role. A session goes by its placeholder seed."""

    def __init__(self) -> None:
        self._entries: dict[tuple[str, str], _Entry] = {}
        """The most recently used comes last."""

    def cached(self, seed: str, secret: AwsSecret) -> Credentials | None:
        """Return the credentials that a session last had, which a reply might show."""
        entry = self._entries.get((seed, secret.name))
        return entry.credentials if entry else None

    async def get(
        self, seed: str, secret: AwsSecret, assume_role: Callable[[], Awaitable[Credentials]]
    ) -> Credentials:
        """Return a session's credentials, renewed if they end soon, or raise `EgressError`.

        Requests that come during a call to STS share its outcome. While STS is down, old credentials
        serve for as long as they last.
        """
        entry = self._entry(seed, secret)
        attempts = entry.attempts
        async with entry.lock:
            if entry.seconds_left < RENEW_WITHIN_S and entry.attempts == attempts:
                try:
                    entry.credentials, entry.failure = await assume_role(), None
                except EgressError as failure:
                    entry.failure = failure
                entry.attempts += 1
            if entry.failure and (entry.failure.status < 500 or entry.seconds_left < _USABLE_WITHIN_S):
                raise EgressError(str(entry.failure), entry.failure.status)
            assert entry.credentials is not None
            return entry.credentials

    def _entry(self, seed: str, secret: AwsSecret) -> _Entry:
        entries = self._entries
        entry = entries.pop((seed, secret.name), None)
        while entries:
            key, oldest = next(iter(entries.items()))
            if len(entries) < MAX_CACHED and (oldest.seconds_left > 0 or oldest.lock.locked()):
                break
            del entries[key]
        entry = entries[seed, secret.name] = entry if entry and entry.secret == secret else _Entry(secret)
        return entry
