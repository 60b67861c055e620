"""The Idempotency-Key: how a retried request finds what its first attempt made.

A key names at most one thing in its scope, and is stored with that thing. The scope of a job's key is its
session. That of a one-shot run's is its project, and `run_attempts` stores it apart. A new session's or a
fork's is the request itself within the project, so the same key with another request makes another session.
"""

import hashlib
from dataclasses import dataclass
from typing import Any, Self

from pydantic import BaseModel

from interpreter.common.limits import MAX_IDEMPOTENCY_KEY_CHARS
from interpreter.errors import Conflict, Invalid


class SentKey(str):
    """An Idempotency-Key header, with what the Idempotency-Age header says of it."""

    age_s: float | None = None
    """How long ago an attempt was first sent that may have arrived. It is 0 if none may have."""


@dataclass(frozen=True)
class IdempotencyKey:
    """A client's key, with the fingerprint of the request that it came with."""

    value: str
    fingerprint: str
    age_s: float | None = None

    @classmethod
    def of(cls, value: str | None, request: BaseModel) -> Self | None:
        """Check a client's key, and pair it with its request. Return None if the client sent none."""
        if value is None:
            return None
        if not 0 < len(value) <= MAX_IDEMPOTENCY_KEY_CHARS:
            message = f"An Idempotency-Key has 1 to {MAX_IDEMPOTENCY_KEY_CHARS} characters."
            raise Invalid("invalid_request", message)
        # Whether a retry waits is no part of what it asks to run.
        asked = request.model_dump(mode="json", exclude={"wait"}, exclude_defaults=True)
        fingerprint = _sha256(repr((type(request).__name__, _sorted(asked))))
        return cls(str(value), fingerprint, value.age_s if isinstance(value, SentKey) else None)

    def require_same_request(self, stored_fingerprint: str, made: str) -> None:
        """Refuse a key that was first used for another request. `made` names what that one made."""
        if stored_fingerprint != self.fingerprint:
            message = f"This Idempotency-Key was used for another request, {made}. Use a new key."
            raise Conflict("idempotency_conflict", message)

    # These names are stored, so their form is fixed. No client can choose a name with a slash.

    def name_for_run(self) -> str:
        """Return the hidden name of the one-shot session that runs this request."""
        return f"run/{_sha256(self.value)}"

    def name_for_job(self, session_id: str) -> str:
        """Return the name under which a cluster notes that a session has taken this key."""
        return f"job/{_sha256(session_id + self.value)}"

    def name_for_session(self, parent_id: str = "") -> str:
        """Return the hidden name of the session, or the fork of `parent_id`, that this request makes."""
        return f"retry/{_sha256(parent_id + self.fingerprint + self.value)}"


def _sha256(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


def _sorted(value: Any) -> Any:
    return sorted((key, _sorted(item)) for key, item in value.items()) if isinstance(value, dict) else value
