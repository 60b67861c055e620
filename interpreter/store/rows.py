"""The rows of the tables in `schema`."""

from typing import NamedTuple


class SessionRow(NamedTuple):
    id: str
    project_id: str
    name: str | None
    created_at: float
    closed_at: float | None
    close_reason: str | None
    last_seq: int
    document: str


class JobRow(NamedTuple):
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
    session_id: str
    seq: int
    job_id: str | None
    time: float
    size: int
    """What it counts towards the log's quota."""
    document: str


class SnapshotRow(NamedTuple):
    id: str
    project_id: str
    document: str


class AuditRow(NamedTuple):
    seq: int
    project_id: str
    session_id: str | None
    execution_id: str | None
    hash: str
    document: str
