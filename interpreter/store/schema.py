"""The tables. A change here needs a migration in `migrations/versions`; a test compares the two."""

from sqlalchemy import (
    BigInteger,
    Column,
    Double,
    Index,
    Integer,
    MetaData,
    String,
    Table,
    Text,
    UniqueConstraint,
)

metadata = MetaData()

sessions = Table(
    "sessions",
    metadata,
    Column("id", String(36), primary_key=True),
    Column("project_id", String(64), nullable=False),
    Column("name", String(128)),
    Column("created_at", Double, nullable=False),
    Column("closed_at", Double),
    Column("close_reason", String(32)),
    Column("last_seq", BigInteger, nullable=False),
    Column("document", Text, nullable=False),
    Index("sessions_by_name", "project_id", "name"),
    Index("sessions_by_age", "project_id", "created_at"),
    Index("sessions_by_closing", "closed_at"),
)

jobs = Table(
    "jobs",
    metadata,
    Column("id", String(36), primary_key=True),
    Column("session_id", String(36), nullable=False),
    Column("kind", String(16), nullable=False),
    Column("number", BigInteger, nullable=False),
    Column("idempotency_key", String(255)),
    Column("fingerprint", String(64), nullable=False),
    Column("first_seq", BigInteger),
    Column("last_seq", BigInteger),
    Column("finished_at", Double),
    Column("document", Text, nullable=False),
    # The large fields are kept apart, so that the log's quota can drop them and keep the outcome.
    Column("bulk", Text),
    UniqueConstraint("session_id", "idempotency_key", name="jobs_by_key"),
    Index("jobs_in_order", "session_id", "number"),
)

snapshots = Table(
    "snapshots",
    metadata,
    Column("id", String(36), primary_key=True),
    Column("project_id", String(64), nullable=False),
    Column("document", Text, nullable=False),
)

events = Table(
    "events",
    metadata,
    Column("session_id", String(36), primary_key=True),
    Column("seq", BigInteger, primary_key=True, autoincrement=False),
    Column("job_id", String(36)),
    Column("time", Double, nullable=False),
    Column("size", Integer, nullable=False),
    Column("document", Text, nullable=False),
    Index("events_by_age", "time"),
)

# Organisations, projects, tokens and secrets. All are read at start and kept in memory.
registry = Table(
    "registry",
    metadata,
    Column("kind", String(16), primary_key=True),
    Column("id", String(512), primary_key=True),
    Column("document", Text, nullable=False),
)

audit = Table(
    "audit",
    metadata,
    Column("seq", BigInteger().with_variant(Integer, "sqlite"), primary_key=True, autoincrement=False),
    Column("project_id", String(64), nullable=False),
    Column("session_id", String(36)),
    Column("execution_id", String(36)),
    Column("hash", String(64), nullable=False),
    Column("document", Text, nullable=False),
    Index("audit_by_project", "project_id", "seq"),
    Index("audit_by_session", "session_id", "seq"),
    Index("audit_by_execution", "execution_id", "seq"),
)
