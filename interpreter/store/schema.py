"""The tables. A change here needs a migration in `migrations/versions`; a test compares the two."""

from sqlalchemy import (
    BigInteger,
    Boolean,
    Column,
    ColumnElement,
    Computed,
    Double,
    Index,
    Integer,
    MetaData,
    String,
    Table,
    Text,
    UniqueConstraint,
    text,
    true,
)

from interpreter.store.rows import UsageTotals

metadata = MetaData()

# A query uses a partial index only if it has the index's condition word for word, with no parameter.
WAS_DELETED = text("close_reason = 'deleted'")
CLOSED_BUT_NOT_DELETED = text("close_reason != 'deleted'")
HAS_HOLDER = text("holder IS NOT NULL")


def is_for_reader(table: Table, reader: str | None) -> ColumnElement[bool]:
    """Return the condition that a user may see a session. With no `reader`, every one counts."""
    return true() if reader is None else (table.c.readers == "") | table.c.readers.contains(reader)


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
    Column("readers", Text, nullable=False, server_default=""),
    Index("sessions_by_name", "project_id", "name", "created_at"),
    Index("sessions_by_closing", "closed_at", "id"),
    Index("closed_sessions_by_age", "project_id", "created_at", sqlite_where=CLOSED_BUT_NOT_DELETED),
    Index("deleted_sessions", "closed_at", sqlite_where=WAS_DELETED),
)

# What the server asks about hibernated sessions without loading them. It is kept apart from `sessions`, whose
# row every cell rewrites.
hibernated = Table(
    "hibernated",
    metadata,
    Column("id", String(36), primary_key=True),
    Column("project_id", String(64), nullable=False),
    Column("created_at", Double, nullable=False),
    Column("memory_mb", Integer, nullable=False),
    Column("is_e2b", Boolean, nullable=False),
    Column("has_notebook", Boolean, nullable=False),
    Column("unused_since", Double, nullable=False),
    Column("ends_at", Double),
    Column("assets", String(64), nullable=False),
    Column("last_activity", Double, nullable=False),
    Column("image_name", Text, nullable=False),
    Column("kernels", Text, nullable=False),
    Index("hibernated_by_age", "project_id", "created_at", "memory_mb"),
    Index("hibernated_by_api", "project_id", "is_e2b", "created_at"),
    Index("hibernated_by_notebook", "project_id", "has_notebook", "created_at"),
    Index("hibernated_by_use", "unused_since"),
    Index("hibernated_by_end", "ends_at"),
    Index("hibernated_by_assets", "assets", "id"),
)

# What finds a hibernated session besides its id: its names, kernels and notebooks.
aliases = Table(
    "aliases",
    metadata,
    Column("session_id", String(36), primary_key=True),
    Column("kind", String(16), primary_key=True),
    Column("value", Text, primary_key=True),
    Column("project_id", String(64), nullable=False),
    Index("aliases_by_value", "project_id", "kind", "value"),
)

blob_references = Table(
    "blob_references",
    metadata,
    Column("owner_id", String(36), primary_key=True),
    Column("blob", String(255), primary_key=True),
    Column("project_id", String(64), nullable=False),
    Column("size", BigInteger, nullable=False),
    Column("account", Text, nullable=False, server_default=""),
    Index("blob_references_by_blob", "blob", "project_id", "size"),
)

# The running total of `blob_references` for each project, with each blob counted once.
saved_bytes = Table(
    "saved_bytes",
    metadata,
    Column("project_id", String(64), primary_key=True),
    Column("size", BigInteger, nullable=False),
)

# The part of each such total that counts for a user. The rest is the project's own.
saved_bytes_by_account = Table(
    "saved_bytes_by_account",
    metadata,
    Column("project_id", String(64), primary_key=True),
    Column("account", Text, primary_key=True),
    Column("size", BigInteger, nullable=False),
)


def _usage_totals() -> list[Column[int]]:
    return [Column(name, BigInteger, nullable=False) for name in UsageTotals._fields]


# What each user of a project has used in all, and the second in which that last changed.
usage_totals = Table(
    "usage_totals",
    metadata,
    Column("project_id", String(64), primary_key=True),
    Column("account", Text, primary_key=True),
    Column("second", BigInteger, nullable=False),
    *_usage_totals(),
)

# Those totals as they were at the end of earlier seconds. A period's usage is the difference of two rows.
usage_history = Table(
    "usage_history",
    metadata,
    Column("project_id", String(64), primary_key=True),
    Column("account", Text, primary_key=True),
    Column("second", BigInteger, primary_key=True, autoincrement=False),
    *_usage_totals(),
    Index("usage_history_by_age", "second"),
    sqlite_with_rowid=False,
)

# How far each node has counted usage, and how far the history has been thinned.
usage_progress = Table(
    "usage_progress",
    metadata,
    Column("id", String(36), primary_key=True),
    Column("document", Text, nullable=False),
)

# The alerts that wait to be sent, and those that keep their repeats from being sent.
alerts = Table(
    "alerts",
    metadata,
    Column("key", String(64), primary_key=True),
    Column("project_id", String(64), nullable=False),
    Column("quiet_until", Double, nullable=False),
    Column("attempts", Integer, nullable=False),
    # Null once it is delivered or given up.
    Column("due_at", Double),
    Column("document", Text, nullable=False),
    Index("alerts_by_project", "project_id"),
    Index("alerts_by_due", "due_at"),
)

# The Idempotency-Keys of one-shot runs, hashed. An ephemeral run leaves no job on the disk to hold its key.
run_keys = Table(
    "run_keys",
    metadata,
    Column("project_id", String(64), primary_key=True),
    Column("name", String(128), primary_key=True),
    Column("session_id", String(36), nullable=False),
    Column("created_at", Double, nullable=False),
    Index("run_keys_by_age", "created_at"),
)

# The runs of batches. A batch itself is a document in `registry`.
batch_runs = Table(
    "batch_runs",
    metadata,
    Column("batch_id", String(36), primary_key=True),
    Column("number", Integer, primary_key=True, autoincrement=False),
    Column("status", String(32), nullable=False),
    # The id of the node that is working on it. A single server's is empty.
    Column("holder", String(36)),
    Column("claimed_at", Double),
    Column("size", BigInteger, nullable=False),
    Column("note", Text),
    Column("request", Text),
    # The request's env, stdin and files.
    Column("sealed_inputs", Text),
    Column("result", Text),
    Index("batch_runs_by_status", "batch_id", "status", "number", "size"),
    Index("held_batch_runs", "holder", sqlite_where=HAS_HOLDER, postgresql_where=HAS_HOLDER),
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
    Index("jobs_by_end", "finished_at", "session_id"),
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


def _from_document(expression: str) -> Computed:
    """Derive a column from an audit record, so that the two cannot disagree. A damaged record gives null."""
    return Computed(f"CASE WHEN json_valid(document) THEN {expression} END", persisted=False)


audit = Table(
    "audit",
    metadata,
    Column("seq", BigInteger().with_variant(Integer, "sqlite"), primary_key=True, autoincrement=False),
    Column("project_id", String(64), nullable=False),
    Column("session_id", String(36)),
    Column("execution_id", String(36)),
    Column("hash", String(64), nullable=False),
    Column("document", Text, nullable=False),
    Column("type", Text, _from_document("json_extract(document, '$.type')")),
    # Without its Z, a time sorts as text whether or not it has a fraction.
    Column("time", Text, _from_document("rtrim(json_extract(document, '$.time'), 'Z')")),
    Column("owner_id", Text, _from_document("json_extract(document, '$.owner_id')")),
    Index("audit_by_type", "type", "seq"),
    Index("audit_by_time", "time"),
    Index("audit_by_project", "project_id", "seq"),
    Index("audit_by_session", "session_id", "seq"),
    Index("audit_by_execution", "execution_id", "seq"),
)

# The runs of audit records that retention has moved to the archive.
archived_segments = Table(
    "archived_segments",
    metadata,
    Column("first_seq", BigInteger, primary_key=True, autoincrement=False),
    Column("last_seq", BigInteger, nullable=False),
    Column("last_hash", String(64), nullable=False),
    Column("earliest", Double, nullable=False),
    Column("latest", Double, nullable=False),
)
