"""No query grows with history, and deleted history gives its space back."""

import asyncio
import os
import re
import sqlite3
from contextlib import closing

import pytest

from interpreter.store import database as database_module
from interpreter.store.database import Database
from interpreter.store.queries import Store
from interpreter.store.rows import EventRow, JobRow, SessionRow
from tests.support.tenants import new_tenant

# Each reads a table that is small or is wanted whole, or one narrow index and no row of its table.
ALLOWED_SCANS = re.compile(
    r"SCAN (saved_bytes(_by_account)?|usage_totals|snapshots|alembic_version|sqlite_\w+|CONSTANT ROW"
    r"|hibernated USING COVERING INDEX hibernated_by_(age|assets))$"
)
# Searches that would still go through all of a project's history.
TOO_WIDE = re.compile(r"INDEX (sessions_by_name|aliases_by_value) \(project_id=\?\)|\(closed_at>\?\)")


@pytest.fixture
def statements(monkeypatch):
    """Every statement that a database runs, with its parameters filled in."""
    found, configure = set(), database_module._configure

    def configure_and_trace(connection, record):
        configure(connection, record)
        connection.set_trace_callback(found.add)

    monkeypatch.setattr(database_module, "_configure", configure_and_trace)
    return found


async def use_everything(api, clock):
    keyed = {"headers": {"Idempotency-Key": "k"}}
    box, doomed = await api.create(name="one"), await api.create(limits={"ttl_s": 100})
    cell = (await box.request("POST", "/executions", {"code": "1"}, **keyed)).expect(200)
    snapshot = await box.post("/snapshots")
    (await api.request("POST", "/api/sessions", {"path": "a.ipynb"})).expect(201)
    for _ in range(2):
        for ephemeral in (False, True):
            options = {"headers": {"Idempotency-Key": f"{ephemeral}"}}
            await api.request("POST", "/v1/run", {"code": "1", "ephemeral": ephemeral}, **options)
        await api.server.restart()
    for path in (
        *(
            f"/v1/sessions?{q}&order={o}&after=1"
            for q in ("state=open", "state=closed")
            for o in ("oldest", "newest")
        ),
        *("/e2b/api/v2/sandboxes", "/api/kernels", "/api/sessions", "/api/sessions/x", "/api/kernels/x"),
        *("/v1/sessions/one", "/v1/sessions/none", f"{box.path}/events", f"{box.path}/executions"),
        *(f"{box.path}/executions/{cell['id']}", f"/v1/audit?session_id={box.id}"),
        *("/v1/audit?project_id=default", f"/v1/audit?execution_id={cell['id']}"),
    ):
        assert (await api.request("GET", path)).status in (200, 404)
    async with new_tenant(api) as tenant:
        own = await tenant.box()
        job = await own.run("1")
        for query in (f"session_id={own.id}", f"execution_id={job['id']}"):
            (await (await tenant.client("admin")).request("GET", f"/v1/audit?{query}")).expect(200)
    await box.text("1")
    (await api.request("DELETE", f"/v1/snapshots/{snapshot['id']}")).expect(204)
    (await box.request("DELETE")).expect(204)
    await clock.advance(400)
    assert (await doomed.request("GET")).status == 404


@pytest.mark.in_memory
async def test_every_query_of_a_server_at_work_uses_an_index(statements, own_server, clock):
    api = await own_server(log_retention_s=150)
    statements.clear()
    await use_everything(api, clock)
    # A restart's new database in memory is migrated too, while it is empty.
    of_migration = re.compile(r"SELECT id FROM (sessions|snapshots)$")
    queries = [
        sql for sql in statements if re.match(r"SELECT|UPDATE|DELETE", sql) and not of_migration.match(sql)
    ]
    assert {"jobs", "events", "run_keys", "sessions"} <= {
        *re.findall(r"DELETE FROM (\w+)", "\n".join(queries))
    }
    slow = {}
    with closing(sqlite3.connect(api.server.data_dir / "cellblock.db")) as database:
        for sql in queries:
            plan = [step for *_, step in database.execute(f"EXPLAIN QUERY PLAN {sql}")]
            scans = [step for step in plan if step.startswith("SCAN") and not ALLOWED_SCANS.match(step)]
            # A page that is sorted has first been read whole.
            is_sorted = "LIMIT" in sql and any("TEMP B-TREE" in s for s in plan)
            is_audit_of_one = re.search(r"audit\.(session|execution)_id =", sql)
            if (
                scans
                or is_sorted
                or TOO_WIDE.search(str(plan))
                or (is_audit_of_one and "by_project" in str(plan))
            ):
                slow[sql.partition("FROM")[2]] = plan
    assert slow == {}


async def write_history(store, session_id, megabytes, closed_at):
    session = SessionRow(session_id, "p", None, 0, closed_at, closed_at and "deleted", 0, "{}")
    for number in range(megabytes):
        text = os.urandom(2**18).hex()
        job = JobRow(f"{session_id}{number}", session_id, "execution", number, None, "", 0, 0, 9, "{}", text)
        await store.write(session, [job], [EventRow(session_id, number, None, 9, len(text), text)], [])


async def test_deleted_history_gives_its_space_back_while_other_queries_go_on(tmp_path):
    def size_mb():
        return sum(path.stat().st_size for path in tmp_path.glob("db*")) / 2**20

    with closing(Database(tmp_path / "db")) as database:
        store = Store(database)
        await write_history(store, "deleted", 30, closed_at=5)
        # Behind the other, so that its pages must be moved.
        await write_history(store, "kept", 2, closed_at=None)
        assert size_mb() > 32
        sweep, turns = asyncio.create_task(store.sweep(older_than=1, deleted_before=6)), 0
        while not sweep.done():
            assert len(await store.job_ids("kept")) == 2
            turns += 1
        await sweep
        assert size_mb() < 3
        assert turns > 30
        assert len(await store.events_after("kept", -1, 9)) == 2
