"""The rows of the tables in `schema`."""

import operator
from collections.abc import Mapping
from typing import NamedTuple


class SessionRow(NamedTuple):
    """A row of `sessions`."""

    id: str
    project_id: str
    name: str | None
    created_at: float
    closed_at: float | None
    close_reason: str | None
    last_seq: int
    document: str
    readers: str = ""
    """The ids of the users that a private session is for, with spaces between. Empty if it is for all."""


class HibernatedRow(NamedTuple):
    """A row of `hibernated`."""

    id: str
    project_id: str
    created_at: float
    memory_mb: int
    is_e2b: bool
    has_notebook: bool
    """Whether it has a Jupyter session that shows at the project's own URL."""
    unused_since: float
    ends_at: float | None
    """When its ttl or its E2B timeout runs out, whichever is first."""
    assets: str
    """A hash that is the same for sessions that need the same image, runsc and supervisor."""
    last_activity: float
    image_name: str
    kernels: str
    """The kernels that Jupyter lists, as a JSON object of kernelspec names by id."""


class ProjectUsage(NamedTuple):
    """A count of a project's sessions, and the sum of their memory limits."""

    sessions: int = 0
    memory_mb: int = 0


class Alias(NamedTuple):
    """Something besides its id that finds a session within its project."""

    kind: str
    value: str


class SessionLookups(NamedTuple):
    """The rows that are derived from a session's document, so that no query has to parse one."""

    blobs: Mapping[str, int]
    """The blobs that it needs, with the bytes that each counts for."""
    hibernated: HibernatedRow | None = None
    aliases: frozenset[Alias] = frozenset()
    account: str = ""
    """Whom its blobs count for."""


class UsageTotals(NamedTuple):
    """Amounts that have been used. `saved_bytes` is what is stored, and so can fall."""

    cpu_ms: int = 0
    memory_mb_ms: int = 0
    executions: int = 0
    egress_bytes: int = 0
    saved_bytes: int = 0

    def plus(self, other: "UsageTotals") -> "UsageTotals":
        return UsageTotals._make(map(operator.add, self, other))

    def since(self, earlier: "UsageTotals") -> "UsageTotals":
        """Return what was used after the earlier totals, with what is stored now."""
        return UsageTotals._make(map(operator.sub, self, earlier._replace(saved_bytes=0)))


class JobRow(NamedTuple):
    """A row of `jobs`: an execution or a command."""

    id: str
    session_id: str
    kind: str
    number: int
    idempotency_key: str | None
    fingerprint: str
    first_seq: int | None
    last_seq: int | None
    finished_at: float | None
    document: str
    bulk: str | None


class EventRow(NamedTuple):
    """A row of `events`: one entry of a session's log."""

    session_id: str
    seq: int
    job_id: str | None
    time: float
    size: int
    """The bytes that the event counts towards the log's quota."""
    document: str


class SnapshotRow(NamedTuple):
    """A row of `snapshots`."""

    id: str
    project_id: str
    document: str


class AuditRow(NamedTuple):
    """A row of `audit`: one record of the hash chain."""

    seq: int
    project_id: str
    session_id: str | None
    execution_id: str | None
    hash: str
    document: str


class UnreadMessage(NamedTuple):
    """A kernel's message that a Jupyter client has yet to receive. It is stored only for a move."""

    kernel_id: str
    client: str
    channel: str
    type: str
    id: str
    parts: list[bytes]
