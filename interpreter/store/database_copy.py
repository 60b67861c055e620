"""A copy of the database for a backup: making it, reading what it needs, and readying it for a new server.

A copy is not migrated, so all of this works on a database of any revision. Every call blocks.
"""

import json
import re
import secrets
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from alembic.script import ScriptDirectory

from interpreter.errors import SetupError
from interpreter.store import audit_chain, audit_file
from interpreter.store.database import MIGRATIONS

_OPEN_SESSIONS = "FROM sessions WHERE closed_at IS NULL"


@contextmanager
def _opened(path: Path, mode: str, failure: str) -> Iterator[sqlite3.Connection]:
    try:
        with closing(sqlite3.connect(f"{path.as_uri()}?mode={mode}", uri=True)) as connection, connection:
            yield connection
    except sqlite3.Error as error:
        raise SetupError(f"{failure}: {error}.") from None


def _reading(copy: Path) -> closing[sqlite3.Connection]:
    return closing(sqlite3.connect(f"{copy.as_uri()}?mode=ro", uri=True))


def make(source: Path, copy: Path) -> None:
    """Copy a database as it is at one instant, without its free pages. Its server goes on writing."""
    copy.touch(mode=0o600)
    with _opened(source, "ro", f"Cannot copy the database {source}") as connection:
        _require_known_revision(connection)
        connection.execute("VACUUM INTO ?", [str(copy)])


def _require_known_revision(connection: sqlite3.Connection) -> None:
    known = {(script.revision,) for script in ScriptDirectory(MIGRATIONS).walk_revisions()}
    if connection.execute("SELECT version_num FROM alembic_version").fetchone() not in known:
        raise SetupError("The database is from a newer release of Cellblock. Upgrade.")


def blob_names(copy: Path) -> list[str] | None:
    """Return the blobs that sessions and snapshots need, or None if the database is too old to say."""
    with _reading(copy) as connection:
        if not connection.execute("SELECT 1 FROM sqlite_master WHERE name = 'blob_references'").fetchall():
            return None
        return [name for (name,) in connection.execute("SELECT DISTINCT blob FROM blob_references")]


def digests(copy: Path) -> set[str]:
    """Return every digest of the open sessions, snapshots and projects' images, and so of their assets."""
    query = f"SELECT document {_OPEN_SESSIONS} UNION ALL SELECT document FROM snapshots"
    with _reading(copy) as connection:
        if connection.execute("SELECT 1 FROM sqlite_master WHERE name = 'registry'").fetchone():
            query += " UNION ALL SELECT document FROM registry WHERE kind = 'project_image'"
        return {
            digest
            for (document,) in connection.execute(query)
            for digest in re.findall("[0-9a-f]{64}", document)
        }


def describe_audit_log(copy: Path) -> str:
    """Check the hash chain, and say how it is. A broken one is evidence, and no reason to lose the rest."""
    try:
        start = audit_file.archived_head(copy)
        part = f" after its {start.seq:,} archived records" if start.seq else ""
        head = audit_chain.verify(audit_file.read(copy, None), start=start)
        return f"The audit log is intact{part}, and its head is {head}"
    except audit_chain.BrokenChain as error:
        return f"NOTE: the audit log is NOT intact. {error}"


def prepare_for_new_server(copy: Path) -> None:
    """Check a restored database, and have its sessions name sandboxes that do not exist.

    A new server then takes those as lost. The real ones may still be running, under the original server.
    """
    with _opened(copy, "rw", "The backup's database is damaged") as connection:
        if (problem := connection.execute("PRAGMA quick_check(1)").fetchone()[0]) != "ok":
            raise sqlite3.DatabaseError(problem)
        _require_known_revision(connection)
        awake = f"SELECT id, document {_OPEN_SESSIONS} AND json_extract(document, '$.sandbox_id') IS NOT NULL"
        for session_id, document in connection.execute(awake).fetchall():
            changed = json.dumps(json.loads(document) | {"sandbox_id": secrets.token_hex(8)})
            connection.execute("UPDATE sessions SET document = ? WHERE id = ?", [changed, session_id])
