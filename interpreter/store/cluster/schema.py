"""The cluster's tables. A change here needs a migration in `migrations/versions`; a test compares the two."""

from sqlalchemy import (
    BigInteger,
    Boolean,
    Column,
    Double,
    Index,
    Integer,
    MetaData,
    String,
    Table,
    Text,
    text,
)
from sqlalchemy.dialects.postgresql import ARRAY

from interpreter.store import schema

metadata = MetaData()

# These are as a single server has them, and the same queries serve both.
blob_references = schema.blob_references.to_metadata(metadata)
saved_bytes = schema.saved_bytes.to_metadata(metadata)
saved_bytes_by_account = schema.saved_bytes_by_account.to_metadata(metadata)
run_keys = schema.run_keys.to_metadata(metadata)
batch_runs = schema.batch_runs.to_metadata(metadata)
usage_totals = schema.usage_totals.to_metadata(metadata)
usage_history = schema.usage_history.to_metadata(metadata)
usage_progress = schema.usage_progress.to_metadata(metadata)
alerts = schema.alerts.to_metadata(metadata)

cluster = Table(
    "cluster",
    metadata,
    Column("id", String(36), primary_key=True),
    # The key that the secrets' and environments' own keys are encrypted with.
    Column("key_id", String(16), nullable=False),
    Column("registry_revision", BigInteger, nullable=False),
    # The latest revision whose removals the registry no longer shows.
    Column("purged_revision", BigInteger, nullable=False),
)

nodes = Table(
    "nodes",
    metadata,
    # A node is its data folder, whatever its name. `run_id` is new at each start.
    Column("id", String(36), primary_key=True),
    Column("run_id", String(36), nullable=False),
    Column("name", String(128), nullable=False),
    Column("url", Text, nullable=False),
    Column("version", String(32), nullable=False),
    # What all running nodes must have alike, as JSON.
    Column("agreement", Text, nullable=False),
    Column("started_at", Double, nullable=False),
    Column("lease_until", Double, nullable=False),
    Column("state", String(16), nullable=False),
    Column("sessions", Integer, nullable=False),
    Column("awake_sessions", Integer, nullable=False),
    Column("load", Double, nullable=False),
)

# The directory.
sessions = Table(
    "sessions",
    metadata,
    Column("id", String(36), primary_key=True),
    Column("project_id", String(64), nullable=False),
    # A hash, as in `aliases`.
    Column("name", String(64)),
    Column("created_at", Double, nullable=False),
    Column("closed_at", Double),
    Column("close_reason", String(32)),
    Column("last_seq", BigInteger, nullable=False),
    Column("document", Text, nullable=False),
    Column("node_id", String(36)),
    Column("epoch", BigInteger, nullable=False),
    # Whether code may have run since the bundle was published.
    Column("is_awake", Boolean, nullable=False),
    Column("has_jobs", Boolean, nullable=False),
    Column("bundle", Text),
    # What a save that is not yet published will add to its project's saved bytes.
    Column("reserved_bytes", BigInteger, nullable=False, server_default=text("0")),
    Column("has_approvals", Boolean, nullable=False),
    Column("memory_mb", Integer, nullable=False),
    Column("is_e2b", Boolean, nullable=False),
    Column("has_notebook", Boolean, nullable=False),
    Column("unused_since", Double, nullable=False),
    # When an open session's time is up, or a closed one's row is removed.
    Column("ends_at", Double),
    Column("assets", String(64), nullable=False),
    Column("last_activity", Double, nullable=False),
    Column("image_name", Text, nullable=False),
    Column("kernels", Text, nullable=False),
    Column("readers", Text, nullable=False, server_default=""),
    Index("open_by_age", "project_id", "created_at", postgresql_where=text("closed_at IS NULL")),
    Index("e2b_by_age", "project_id", "created_at", postgresql_where=text("closed_at IS NULL AND is_e2b")),
    Index(
        "notebooks_by_age",
        "project_id",
        "created_at",
        postgresql_where=text("closed_at IS NULL AND has_notebook"),
    ),
    Index("closed_by_age", "project_id", "created_at", postgresql_where=text("close_reason != 'deleted'")),
    Index(
        "closed_by_name", "project_id", "name", "created_at", postgresql_where=text("closed_at IS NOT NULL")
    ),
    Index("sessions_by_node", "node_id", "project_id", postgresql_where=text("node_id IS NOT NULL")),
    Index("awake_by_project", "project_id", postgresql_where=text("is_awake")),
    Index("reserving_by_project", "project_id", postgresql_where=text("reserved_bytes > 0")),
    Index("approvals_by_project", "project_id", postgresql_where=text("has_approvals")),
    Index("unowned_with_jobs", "id", postgresql_where=text("node_id IS NULL AND has_jobs")),
    Index("unowned_by_use", "unused_since", postgresql_where=text("node_id IS NULL AND closed_at IS NULL")),
    Index("unowned_by_end", "ends_at", postgresql_where=text("node_id IS NULL AND closed_at IS NULL")),
    Index("closed_by_end", "ends_at", postgresql_where=text("node_id IS NULL AND closed_at IS NOT NULL")),
)

# What finds an open session besides its id. Values are hashed, so that any text fits and none shows.
aliases = Table(
    "aliases",
    metadata,
    Column("session_id", String(36), primary_key=True),
    Column("kind", String(16), primary_key=True),
    Column("value", String(64), primary_key=True),
    Column("project_id", String(64), nullable=False),
    Index("aliases_by_value", "value", "project_id"),
    Index("unique_names", "project_id", "value", unique=True, postgresql_where=text("kind = 'name'")),
)

# The running totals of each project's open sessions. Its row is also the lock on the project's quotas.
project_usage = Table(
    "project_usage",
    metadata,
    Column("project_id", String(64), primary_key=True),
    Column("sessions", BigInteger, nullable=False),
    Column("memory_mb", BigInteger, nullable=False),
    Column("is_deleted", Boolean, nullable=False, server_default=text("false")),
)

# Organisations, projects, tokens, secrets, snapshots and images' names. Every node keeps all in memory.
registry = Table(
    "registry",
    metadata,
    Column("kind", String(16), primary_key=True),
    Column("id", String(512), primary_key=True),
    # Null for a removed one, until every node has had time to hear of that.
    Column("document", Text),
    Column("revision", BigInteger, nullable=False, server_default=text("0")),
    Column("removed_at", Double),
    Index("registry_by_revision", "revision"),
    Index("registry_by_removal", "removed_at", postgresql_where=text("removed_at IS NOT NULL")),
)

# Every blob in the object store. One with no name is being written by `writer`, or else is garbage.
objects = Table(
    "objects",
    metadata,
    # New for each upload, so that a late deletion cannot hit a later upload of the same blob.
    Column("key", String(255), primary_key=True),
    Column("name", String(255, collation="C"), unique=True),
    Column("writer", String(36)),
    Column("created_at", Double, nullable=False),
    # When it may have lost its last reference.
    Column("released_at", Double),
    Index("unnamed_objects", "created_at", postgresql_where=text("name IS NULL")),
    Index("released_objects", "released_at", postgresql_where=text("released_at IS NOT NULL")),
)

# Sealed parts of the nodes' audit chains. These rows form a chain of their own.
audit_segments = Table(
    "audit_segments",
    metadata,
    Column("number", BigInteger, primary_key=True, autoincrement=False),
    Column("chain", String(36), nullable=False),
    Column("first_seq", BigInteger, nullable=False),
    Column("last_seq", BigInteger, nullable=False),
    Column("last_hash", String(64), nullable=False),
    Column("hash", String(64), nullable=False),
    # The ids of the projects, sessions and executions that it has records of.
    Column("subjects", ARRAY(Text), nullable=False),
    # The span of its records' times. An older segment has none.
    Column("earliest", Double),
    Column("latest", Double),
    Index("audit_segments_by_chain", "chain", "first_seq", unique=True),
    Index("audit_segments_by_subject", "subjects", postgresql_using="gin"),
)
