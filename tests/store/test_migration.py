"""The migration of a database that release 0.1.0 made."""

import json
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from interpreter.sessions.snapshots import Snapshot
from interpreter.sessions.state.record import SessionRecord, blob_sizes
from interpreter.store import database as database_module
from interpreter.store.database import Database
from interpreter.store.keys import Keyring
from interpreter.store.queries import Store

RELEASE = Path(__file__).parents[1] / "releases/0.1.0/data"
ENV = {"PASSWORD": "correct horse battery " * 300}
NOTEBOOK = {"path": "a.ipynb", "name": "", "type": "notebook", "kernel_id": "second", "is_pinned": False}


@pytest.fixture
def folder(tmp_path):
    """The release's data with more in it, and with copies of an `env` left in free pages and in the WAL."""
    folder = shutil.copytree(RELEASE, tmp_path / "live")
    with closing(sqlite3.connect(folder / "cellblock.db", isolation_level=None)) as old:
        old.executescript("PRAGMA journal_mode=WAL; PRAGMA secure_delete=OFF")
        [(text,)] = old.execute("SELECT document FROM sessions WHERE name = 'kept'")
        session = json.loads(text) | {
            "env": ENV,
            "retry_name": "retry/1",
            "jupyter_sessions": {"n": NOTEBOOK},
        }
        session["kernels"]["second"] = "bash"
        session["limits"]["ttl_s"] = 1e9
        session["lease"] = {"length_s": 5, "ends_at": "2030-01-01T00:00:00Z"}
        session["saved"]["imprint"]["template"] = "template-1"
        old.execute("UPDATE sessions SET document = ? WHERE name = 'kept'", [json.dumps(session)])
        old.execute("UPDATE sessions SET name = 'run/1' WHERE name IS NULL")
        old.execute(
            "UPDATE snapshots SET document = json_set(document, '$.likeness.env', json(?))", [json.dumps(ENV)]
        )
        for number in range(300):
            old.execute("INSERT INTO registry VALUES ('gone', ?, ?)", [number, json.dumps(ENV)])
        old.execute("PRAGMA wal_checkpoint")
        old.execute("DELETE FROM registry WHERE kind = 'gone'")
        # As its server's death would leave it.
        return shutil.copytree(folder, tmp_path / "data")


def opened(folder):
    return closing(Database(folder / "cellblock.db", Keyring(folder / "keys")))


def on_disk(folder):
    return b"".join(path.read_bytes() for path in folder.glob("cellblock.db*"))


def query(folder, sql):
    with closing(sqlite3.connect(folder / "cellblock.db")) as connection:
        return connection.execute(sql).fetchall()


async def test_every_env_is_sealed_and_no_plain_copy_is_left(folder):
    assert on_disk(folder).count(b"correct horse") > 10_000
    with opened(folder) as database:
        assert b"correct horse" not in on_disk(folder)
        assert len(on_disk(folder)) < 500_000
        store = Store(database)
        [record] = map(SessionRecord.from_row, await store.hibernated.one_for_each_assets())
        record.seal_with(database.sealer)
        [snapshot] = (Snapshot.model_validate_json(row.document) for row in await store.snapshots())
        assert record.env == database.sealer.open(snapshot.id, snapshot.sealed_env) == ENV
    assert query(folder, "PRAGMA auto_vacuum") == [(2,)]


def test_a_server_that_dies_before_the_file_is_rebuilt_leaves_that_to_the_next(folder, monkeypatch):
    with monkeypatch.context() as patched:
        patched.setattr(database_module, "_rebuild_if_old", lambda _: None)
        with opened(folder):
            pass
    assert b"correct horse" in on_disk(folder)
    with opened(folder):
        assert b"correct horse" not in on_disk(folder)


async def test_the_new_tables_hold_what_todays_server_would_have_written(folder):
    with opened(folder) as database:
        store = Store(database)
        [record] = map(SessionRecord.from_row, await store.hibernated.one_for_each_assets())
        [snapshot] = (Snapshot.model_validate_json(row.document) for row in await store.snapshots())
        assert await store.saved_bytes() == {record.project_id: 12_940_576 + 12_954_733}
        [(run_id,)] = query(folder, "SELECT id FROM sessions WHERE name = 'run/1'")
        assert await store.run_keys.holder(record.project_id, "run/1") == run_id
    lookups = record.lookups()
    assert query(folder, "SELECT * FROM hibernated") == [lookups.hibernated]
    assert {*query(folder, "SELECT kind, value FROM aliases")} == lookups.aliases
    assert len(lookups.aliases) == 5
    for owner in (record, snapshot):
        references = query(folder, f"SELECT blob, size FROM blob_references WHERE owner_id = '{owner.id}'")
        assert dict(references) == blob_sizes(owner.saved)
