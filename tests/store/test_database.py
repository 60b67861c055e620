import sqlite3
from contextlib import closing

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

from interpreter.errors import SetupError, Unavailable
from interpreter.store import audit_chain
from interpreter.store.audit import AuditTable
from interpreter.store.audit_filter import AuditFilter
from interpreter.store.database import Database
from interpreter.store.queries import Store
from interpreter.store.rows import EventRow, SessionRow
from interpreter.store.schema import metadata


@pytest.fixture
def database(tmp_path):
    with closing(Database(tmp_path / "db")) as opened:
        yield opened


async def test_the_migrations_arrive_at_the_schema(database):
    assert (
        await database.transact(
            lambda connection: compare_metadata(MigrationContext.configure(connection), metadata)
        )
        == []
    )


async def test_a_write_is_all_or_nothing(database):
    session, event = SessionRow("s", "p", None, 0, None, None, 1, "{}"), EventRow("s", 1, None, 0, 2, "{}")
    with pytest.raises(Unavailable):
        await Store(database).write(session, [], [event, event], [audit_chain.entry("act", "p")])
    assert await Store(database).active_sessions() == []
    assert await AuditTable(database).page(AuditFilter(), 0, 1) == ([], False)


def test_a_newer_or_damaged_database_is_refused_untouched(tmp_path):
    path = tmp_path / "db"
    Database(path).close()
    with closing(sqlite3.connect(path)) as connection, connection:
        connection.execute("UPDATE alembic_version SET version_num = '9999'")
    with pytest.raises(SetupError, match="newer release"):
        Database(path)

    (tmp_path / "other").write_bytes(b"not a database" * 99)
    with pytest.raises(SetupError, match="not a database"):
        Database(tmp_path / "other")
    assert (tmp_path / "other").read_bytes() == b"not a database" * 99
