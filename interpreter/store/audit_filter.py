"""Which audit records a reader wants, and may see."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime

from interpreter.store.audit_chain import Record


@dataclass(frozen=True)
class AuditFilter:
    """Conditions on audit records. The empty one takes all that the database holds."""

    equal: Mapping[str, str] = field(default_factory=dict)
    """Values of `project_id`, `session_id` and `execution_id`."""
    types: frozenset[str] = frozenset()
    since: datetime | None = None
    until: datetime | None = None
    """The first time that is left out."""
    of_sessions_only: bool = False
    reader: str | None = None
    """Leave out the records of all private sessions but this user's."""
    with_archive: bool = False
    """Also read the records that retention has moved out of the database."""

    def matches(self, record: Record) -> bool:
        time = datetime.fromisoformat(record["time"]).timestamp()
        return (
            self.equal.items() <= record.items()
            and (not self.types or record["type"] in self.types)
            and self.overlaps(time, time)
            and not (self.of_sessions_only and record["session_id"] is None)
            and (self.reader is None or record.get("owner_id") in (None, self.reader))
        )

    def overlaps(self, earliest: float, latest: float) -> bool:
        """Return whether any time in a span is wanted."""
        return not (self.since and latest < self.since.timestamp()) and not (
            self.until and earliest >= self.until.timestamp()
        )


EVERYTHING = AuditFilter(with_archive=True)


def time_span(records: list[Record]) -> tuple[float, float]:
    """Return the earliest and the latest time of some records, which are only nearly in order of time."""
    times = [datetime.fromisoformat(record["time"]).timestamp() for record in records]
    return min(times), max(times)
