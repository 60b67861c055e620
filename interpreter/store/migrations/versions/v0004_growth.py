"""Indexes for a long history; tables of hibernated sessions, blob references and runs' keys; sealed `env`."""

import hashlib
import json
from datetime import datetime
from typing import Any

from alembic import context, op
from sqlalchemy import BigInteger, Boolean, Column, Double, Integer, String, Table, Text, text

from interpreter.store.sealing import EnvSealer

revision = "0004"
down_revision = "0003"

Document = dict[str, Any]


def upgrade() -> None:
    _replace_indexes()
    hibernated, aliases = _create_hibernated()
    references = _create_blob_references()
    _create_run_keys()

    connection = op.get_bind()
    keyring = context.config.attributes["keyring"]
    sealer = EnvSealer(connection, keyring) if keyring else None
    for table in ("sessions", "snapshots"):
        read = text(f"SELECT document FROM {table} WHERE id = :id")
        write = text(f"UPDATE {table} SET document = :document WHERE id = :id")
        for owner_id in connection.scalars(text(f"SELECT id FROM {table}")).all():
            document = json.loads(connection.execute(read, {"id": owner_id}).scalar_one())
            if _seal_env(document, sealer):
                connection.execute(write, {"id": owner_id, "document": json.dumps(document)})
            _insert(references, _references(document))
            if document.get("state") == "hibernated":
                _insert(hibernated, [_hibernated(document)])
                _insert(aliases, _aliases(document))
    op.execute(
        "INSERT INTO saved_bytes SELECT project_id, sum(size) FROM (SELECT project_id, max(size) AS size "
        "FROM blob_references GROUP BY project_id, blob) AS blobs GROUP BY project_id"
    )


def _insert(table: Table, rows: list[Document]) -> None:
    if rows:
        op.get_bind().execute(table.insert(), rows)


def _replace_indexes() -> None:
    for name in ("sessions_by_name", "sessions_by_age", "sessions_by_closing"):
        op.drop_index(name, "sessions")
    op.create_index("sessions_by_name", "sessions", ["project_id", "name", "created_at"])
    op.create_index("sessions_by_closing", "sessions", ["closed_at", "id"])
    op.create_index(
        "closed_sessions_by_age",
        "sessions",
        ["project_id", "created_at"],
        sqlite_where=text("close_reason != 'deleted'"),
    )
    op.create_index(
        "deleted_sessions", "sessions", ["closed_at"], sqlite_where=text("close_reason = 'deleted'")
    )
    op.create_index("jobs_by_end", "jobs", ["finished_at", "session_id"])


def _create_hibernated() -> tuple[Table, Table]:
    hibernated = op.create_table(
        "hibernated",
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
    )
    op.create_index("hibernated_by_age", "hibernated", ["project_id", "created_at", "memory_mb"])
    op.create_index("hibernated_by_api", "hibernated", ["project_id", "is_e2b", "created_at"])
    op.create_index("hibernated_by_notebook", "hibernated", ["project_id", "has_notebook", "created_at"])
    op.create_index("hibernated_by_use", "hibernated", ["unused_since"])
    op.create_index("hibernated_by_end", "hibernated", ["ends_at"])
    op.create_index("hibernated_by_assets", "hibernated", ["assets", "id"])
    aliases = op.create_table(
        "aliases",
        Column("session_id", String(36), primary_key=True),
        Column("kind", String(16), primary_key=True),
        Column("value", Text, primary_key=True),
        Column("project_id", String(64), nullable=False),
    )
    op.create_index("aliases_by_value", "aliases", ["project_id", "kind", "value"])
    return hibernated, aliases


def _create_blob_references() -> Table:
    references = op.create_table(
        "blob_references",
        Column("owner_id", String(36), primary_key=True),
        Column("blob", String(255), primary_key=True),
        Column("project_id", String(64), nullable=False),
        Column("size", BigInteger, nullable=False),
    )
    op.create_index("blob_references_by_blob", "blob_references", ["blob", "project_id", "size"])
    op.create_table(
        "saved_bytes",
        Column("project_id", String(64), primary_key=True),
        Column("size", BigInteger, nullable=False),
    )
    return references


def _create_run_keys() -> None:
    op.create_table(
        "run_keys",
        Column("project_id", String(64), primary_key=True),
        Column("name", String(128), primary_key=True),
        Column("session_id", String(36), nullable=False),
        Column("created_at", Double, nullable=False),
    )
    op.create_index("run_keys_by_age", "run_keys", ["created_at"])
    # Until now, a key was kept only as its session's name. SQLite takes `id` from the row of the maximum.
    op.execute(
        "INSERT INTO run_keys SELECT project_id, name, id, max(created_at) FROM sessions "
        "WHERE substr(name, 1, 4) = 'run/' GROUP BY project_id, name"
    )


# The rest reads documents of format 1, which today's models may one day no longer describe.


def _seconds(time: str) -> float:
    return datetime.fromisoformat(time).timestamp()


def _seal_env(owner: Document, sealer: EnvSealer | None) -> bool:
    """Turn a document that has an `env` into format 2. Return False for one that has none, and may stay."""
    holder = owner.get("likeness", owner)
    if not holder["env"]:
        return False
    assert sealer is not None
    owner |= {"format": 2, "sealed_env": sealer.seal(owner["id"], holder["env"])}
    holder["env"] = {}
    return True


def _references(owner: Document) -> list[Document]:
    if not (saved := owner.get("saved")):
        return []
    # Only the sum of the sizes was stored.
    template = (saved.get("imprint") or {}).get("template")
    sizes = {saved["files"]: saved["stored_bytes"], saved.get("memory"): 0, template: 0}
    own = {"owner_id": owner["id"], "project_id": owner["project_id"]}
    return [{**own, "blob": blob, "size": size} for blob, size in sizes.items() if blob]


def _hibernated(session: Document) -> Document:
    created_at, ttl_s, lease = _seconds(session["created_at"]), session["limits"]["ttl_s"], session["lease"]
    ends = [created_at + ttl_s] if ttl_s is not None else []
    if lease and lease["ends_at"]:
        ends.append(_seconds(lease["ends_at"]))
    origin = (session["saved"] or {}).get("origin")
    return {
        "id": session["id"],
        "project_id": session["project_id"],
        "created_at": created_at,
        "memory_mb": session["limits"]["memory_mb"],
        "is_e2b": lease is not None,
        "has_notebook": any(not found["is_pinned"] for found in session["jupyter_sessions"].values()),
        "unused_since": _seconds(session["last_activity"]),
        "ends_at": min(ends, default=None),
        "assets": hashlib.sha256(f"{session['image']['digest']} {origin or ''}".encode()).hexdigest(),
        "last_activity": _seconds(session["last_activity"]),
        "image_name": session["image"]["name"],
        "kernels": json.dumps({} if session["is_one_shot"] else session["kernels"]),
    }


def _aliases(session: Document) -> list[Document]:
    notebooks = {key: found for key, found in session["jupyter_sessions"].items() if not found["is_pinned"]}
    aliases = {
        *(("name", name) for name in (session["name"], session["retry_name"]) if name),
        *(("kernel", kernel_id) for kernel_id in session["kernels"] if kernel_id != session["id"]),
        *(("notebook", notebook_id) for notebook_id in notebooks),
        *(("path", notebook["path"]) for notebook in notebooks.values()),
    }
    own = {"session_id": session["id"], "project_id": session["project_id"]}
    return [{**own, "kind": kind, "value": value} for kind, value in aliases]
