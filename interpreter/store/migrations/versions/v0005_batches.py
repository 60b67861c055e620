"""The runs of batches."""

from alembic import op
from sqlalchemy import BigInteger, Column, Double, Integer, String, Text, text

revision = "0005"
down_revision = "0004"


def upgrade() -> None:
    op.create_table(
        "batch_runs",
        Column("batch_id", String(36), primary_key=True),
        Column("number", Integer, primary_key=True, autoincrement=False),
        Column("status", String(32), nullable=False),
        Column("holder", String(36)),
        Column("claimed_at", Double),
        Column("size", BigInteger, nullable=False),
        Column("note", Text),
        Column("request", Text),
        Column("sealed_inputs", Text),
        Column("result", Text),
    )
    op.create_index("batch_runs_by_status", "batch_runs", ["batch_id", "status", "number", "size"])
    op.create_index("held_batch_runs", "batch_runs", ["holder"], sqlite_where=text("holder IS NOT NULL"))
