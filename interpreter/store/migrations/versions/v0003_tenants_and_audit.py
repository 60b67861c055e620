"""Organisations, projects, tokens and secrets; the audit log."""

from alembic import op
from sqlalchemy import BigInteger, Column, Integer, String, Text

revision = "0003"
down_revision = "0002"


def upgrade() -> None:
    op.create_table(
        "registry",
        Column("kind", String(16), primary_key=True),
        Column("id", String(512), primary_key=True),
        Column("document", Text, nullable=False),
    )
    op.create_table(
        "audit",
        Column("seq", BigInteger().with_variant(Integer, "sqlite"), primary_key=True, autoincrement=False),
        Column("project_id", String(64), nullable=False),
        Column("session_id", String(36)),
        Column("execution_id", String(36)),
        Column("hash", String(64), nullable=False),
        Column("document", Text, nullable=False),
    )
    op.create_index("audit_by_project", "audit", ["project_id", "seq"])
    op.create_index("audit_by_session", "audit", ["session_id", "seq"])
    op.create_index("audit_by_execution", "audit", ["execution_id", "seq"])
