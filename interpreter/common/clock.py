"""The current time, as it is stored and shown."""

from datetime import UTC, datetime


def now() -> datetime:
    return datetime.now(UTC)
