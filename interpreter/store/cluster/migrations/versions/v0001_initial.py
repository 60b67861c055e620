"""The cluster's first tables."""

from alembic import op
from sqlalchemy import (
    BigInteger,
    Boolean,
    Column,
    Double,
    Index,
    Integer,
    String,
    Text,
    text,
)
from sqlalchemy.dialects.postgresql import ARRAY

revision = "0001"
down_revision = None


def upgrade() -> None:
    op.create_table(
        "cluster",
        Column("id", String(36), primary_key=True),
        Column("key_id", String(16), nullable=False),
        Column("registry_revision", BigInteger, nullable=False),
        Column("purged_revision", BigInteger, nullable=False),
    )
    op.create_table(
        "nodes",
        Column("id", String(36), primary_key=True),
        Column("run_id", String(36), nullable=False),
        Column("name", String(128), nullable=False),
        Column("url", Text, nullable=False),
        Column("version", String(32), nullable=False),
        Column("agreement", Text, nullable=False),
        Column("started_at", Double, nullable=False),
        Column("lease_until", Double, nullable=False),
        Column("state", String(16), nullable=False),
        Column("sessions", Integer, nullable=False),
        Column("awake_sessions", Integer, nullable=False),
        Column("load", Double, nullable=False),
    )
    op.create_table(
        "sessions",
        Column("id", String(36), primary_key=True),
        Column("project_id", String(64), nullable=False),
        Column("name", String(64)),
        Column("created_at", Double, nullable=False),
        Column("closed_at", Double),
        Column("close_reason", String(32)),
        Column("last_seq", BigInteger, nullable=False),
        Column("document", Text, nullable=False),
        Column("node_id", String(36)),
        Column("epoch", BigInteger, nullable=False),
        Column("is_awake", Boolean, nullable=False),
        Column("has_jobs", Boolean, nullable=False),
        Column("bundle", Text),
        Column("reserved_bytes", BigInteger, nullable=False, server_default=text("0")),
        Column("has_approvals", Boolean, nullable=False),
        Column("memory_mb", Integer, nullable=False),
        Column("is_e2b", Boolean, nullable=False),
        Column("has_notebook", Boolean, nullable=False),
        Column("unused_since", Double, nullable=False),
        Column("ends_at", Double),
        Column("assets", String(64), nullable=False),
        Column("last_activity", Double, nullable=False),
        Column("image_name", Text, nullable=False),
        Column("kernels", Text, nullable=False),
        Index("open_by_age", "project_id", "created_at", postgresql_where=text("closed_at IS NULL")),
        Index(
            "e2b_by_age", "project_id", "created_at", postgresql_where=text("closed_at IS NULL AND is_e2b")
        ),
        Index(
            "notebooks_by_age",
            "project_id",
            "created_at",
            postgresql_where=text("closed_at IS NULL AND has_notebook"),
        ),
        Index(
            "closed_by_age", "project_id", "created_at", postgresql_where=text("close_reason != 'deleted'")
        ),
        Index(
            "closed_by_name",
            "project_id",
            "name",
            "created_at",
            postgresql_where=text("closed_at IS NOT NULL"),
        ),
        Index("sessions_by_node", "node_id", "project_id", postgresql_where=text("node_id IS NOT NULL")),
        Index("awake_by_project", "project_id", postgresql_where=text("is_awake")),
        Index("reserving_by_project", "project_id", postgresql_where=text("reserved_bytes > 0")),
        Index("approvals_by_project", "project_id", postgresql_where=text("has_approvals")),
        Index("unowned_with_jobs", "id", postgresql_where=text("node_id IS NULL AND has_jobs")),
        Index(
            "unowned_by_use", "unused_since", postgresql_where=text("node_id IS NULL AND closed_at IS NULL")
        ),
        Index("unowned_by_end", "ends_at", postgresql_where=text("node_id IS NULL AND closed_at IS NULL")),
        Index("closed_by_end", "ends_at", postgresql_where=text("node_id IS NULL AND closed_at IS NOT NULL")),
    )
    op.create_table(
        "aliases",
        Column("session_id", String(36), primary_key=True),
        Column("kind", String(16), primary_key=True),
        Column("value", String(64), primary_key=True),
        Column("project_id", String(64), nullable=False),
        Index("aliases_by_value", "value", "project_id"),
        Index("unique_names", "project_id", "value", unique=True, postgresql_where=text("kind = 'name'")),
    )
    op.create_table(
        "project_usage",
        Column("project_id", String(64), primary_key=True),
        Column("sessions", BigInteger, nullable=False),
        Column("memory_mb", BigInteger, nullable=False),
        Column("is_deleted", Boolean, nullable=False, server_default=text("false")),
    )
    op.create_table(
        "registry",
        Column("kind", String(16), primary_key=True),
        Column("id", String(512), primary_key=True),
        Column("document", Text),
        Column("revision", BigInteger, nullable=False, server_default=text("0")),
        Column("removed_at", Double),
        Index("registry_by_revision", "revision"),
        Index("registry_by_removal", "removed_at", postgresql_where=text("removed_at IS NOT NULL")),
    )
    op.create_table(
        "objects",
        Column("key", String(255), primary_key=True),
        Column("name", String(255, collation="C"), unique=True),
        Column("writer", String(36)),
        Column("created_at", Double, nullable=False),
        Column("released_at", Double),
        Index("unnamed_objects", "created_at", postgresql_where=text("name IS NULL")),
        Index("released_objects", "released_at", postgresql_where=text("released_at IS NOT NULL")),
    )
    op.create_table(
        "audit_segments",
        Column("number", BigInteger, primary_key=True, autoincrement=False),
        Column("chain", String(36), nullable=False),
        Column("first_seq", BigInteger, nullable=False),
        Column("last_seq", BigInteger, nullable=False),
        Column("last_hash", String(64), nullable=False),
        Column("hash", String(64), nullable=False),
        Column("subjects", ARRAY(Text), nullable=False),
        Index("audit_segments_by_chain", "chain", "first_seq", unique=True),
        Index("audit_segments_by_subject", "subjects", postgresql_using="gin"),
    )
    op.create_table(
        "blob_references",
        Column("owner_id", String(36), primary_key=True),
        Column("blob", String(255), primary_key=True),
        Column("project_id", String(64), nullable=False),
        Column("size", BigInteger, nullable=False),
        Index("blob_references_by_blob", "blob", "project_id", "size"),
    )
    op.create_table(
        "saved_bytes",
        Column("project_id", String(64), primary_key=True),
        Column("size", BigInteger, nullable=False),
    )
    op.create_table(
        "run_keys",
        Column("project_id", String(64), primary_key=True),
        Column("name", String(128), primary_key=True),
        Column("session_id", String(36), nullable=False),
        Column("created_at", Double, nullable=False),
        Index("run_keys_by_age", "created_at"),
    )
