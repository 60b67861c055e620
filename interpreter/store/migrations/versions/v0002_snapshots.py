"""Snapshots."""

from alembic import op
from sqlalchemy import Column, String, Text

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
    op.create_table(
        "snapshots",
        Column("id", String(36), primary_key=True),
        Column("project_id", String(64), nullable=False),
        Column("document", Text, nullable=False),
    )
