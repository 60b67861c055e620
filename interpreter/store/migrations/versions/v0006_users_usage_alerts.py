"""Private sessions, usage, alerts, and the audit log's filters and archive."""

from alembic import op
from sqlalchemy import BigInteger, Column, Double, Integer, String, Text

revision = "0006"
down_revision = "0005"

_TOTALS = ("cpu_ms", "memory_mb_ms", "executions", "egress_bytes", "saved_bytes")
_FROM_AUDIT_RECORDS = {
    "type": "json_extract(document, '$.type')",
    "time": "rtrim(json_extract(document, '$.time'), 'Z')",
    "owner_id": "json_extract(document, '$.owner_id')",
}


def _account() -> list[Column[str]]:
    return [Column("project_id", String(64), primary_key=True), Column("account", Text, primary_key=True)]


def _totals() -> list[Column[int]]:
    return [Column(name, BigInteger, nullable=False) for name in _TOTALS]


def upgrade() -> None:
    op.add_column("sessions", Column("readers", Text, nullable=False, server_default=""))
    op.add_column("blob_references", Column("account", Text, nullable=False, server_default=""))
    op.create_table("saved_bytes_by_account", *_account(), Column("size", BigInteger, nullable=False))
    op.create_table("usage_totals", *_account(), Column("second", BigInteger, nullable=False), *_totals())
    op.create_table(
        "usage_history",
        *_account(),
        Column("second", BigInteger, primary_key=True, autoincrement=False),
        *_totals(),
        sqlite_with_rowid=False,
    )
    op.create_index("usage_history_by_age", "usage_history", ["second"])
    op.create_table(
        "usage_progress", Column("id", String(36), primary_key=True), Column("document", Text, nullable=False)
    )
    op.create_table(
        "alerts",
        Column("key", String(64), primary_key=True),
        Column("project_id", String(64), nullable=False),
        Column("quiet_until", Double, nullable=False),
        Column("attempts", Integer, nullable=False),
        Column("due_at", Double),
        Column("document", Text, nullable=False),
    )
    op.create_index("alerts_by_project", "alerts", ["project_id"])
    op.create_index("alerts_by_due", "alerts", ["due_at"])
    for name, expression in _FROM_AUDIT_RECORDS.items():
        op.execute(
            f"ALTER TABLE audit ADD COLUMN {name} TEXT "
            f"GENERATED ALWAYS AS (CASE WHEN json_valid(document) THEN {expression} END) VIRTUAL"
        )
    op.create_index("audit_by_type", "audit", ["type", "seq"])
    op.create_index("audit_by_time", "audit", ["time"])
    op.create_table(
        "archived_segments",
        Column("first_seq", BigInteger, primary_key=True, autoincrement=False),
        Column("last_seq", BigInteger, nullable=False),
        Column("last_hash", String(64), nullable=False),
        Column("earliest", Double, nullable=False),
        Column("latest", Double, nullable=False),
    )
