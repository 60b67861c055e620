"""What a long history costs: 100,000 closed and 10,000 hibernated sessions, against a new server."""

import asyncio
import json
import tempfile
import time
import uuid
from collections import defaultdict
from contextlib import ExitStack, closing
from datetime import timedelta
from pathlib import Path

import psutil
from sqlalchemy import insert, select

from benchmarks.peers import Cellblock
from benchmarks.report import figures, percentiles
from interpreter.sessions.state.record import SessionRecord
from interpreter.store import audit, audit_chain, blob_references, hibernated, schema
from interpreter.store.database import Database
from interpreter.store.keys import Keyring
from interpreter.store.rows import SessionRow
from tests.support.server import TOKEN, Server

CLOSED, HIBERNATED, PAGE = 100_000, 10_000, 20
STARTS, RUNS, LISTS = 5, 30, 100
PAGED_LISTS = {
    "A page of open sessions": f"/v1/sessions?limit={PAGE}",
    "A page of closed sessions": f"/v1/sessions?limit={PAGE}&state=closed&order=newest",
    "E2B's sandboxes": "/e2b/api/v2/sandboxes",
    "Jupyter's sessions": "/api/sessions",
    "Jupyter's kernels, at a session's URL": "/s/first/api/kernels",
    "Approvals": "/v1/approvals",
    "Metrics": "/metrics",
}


def keyed_run(peer):
    headers = {"Authorization": f"Bearer {TOKEN}", "Idempotency-Key": uuid.uuid4().hex}
    result = json.loads(peer.send("POST", "/v1/run", {"code": "1 + 1"}, headers))
    assert result["text"].strip() == "2", result
    return result["session_id"]


def copy_of(record, number, **changes):
    own = str(uuid.uuid4())
    times = {"created_at": record.created_at - timedelta(milliseconds=number + 1)}
    return record.model_copy(update={"id": own, "kernels": {own: "python3"}, **times, **changes})


def add_copies(connection, folder, original_id, count):
    """Store copies of a session with its jobs, events and audit records. A copy's blobs are empty files."""

    def rows_of(table):
        return connection.execute(select(table).filter_by(session_id=original_id)).mappings().all()

    row = SessionRow(*connection.execute(select(schema.sessions).filter_by(id=original_id)).one())
    original, jobs, events = SessionRecord.from_row(row), rows_of(schema.jobs), rows_of(schema.events)
    kinds = [json.loads(record["document"])["type"] for record in rows_of(schema.audit)]
    for number in range(count):
        name = {"idempotency_name": f"run/{number}"} if original.is_one_shot else {"name": f"copy-{number}"}
        record = copy_of(original, number, **name)
        if record.saved:
            text = record.saved.model_dump_json()
            for blob in record.saved.sizes:
                text = text.replace(blob, f"{blob}-{number}")
                (folder / "saved" / f"{blob}-{number}").touch()
            record.saved = type(record.saved).model_validate_json(text)
        own, lookups = {"session_id": record.id}, record.lookups()
        connection.execute(insert(schema.sessions), record.to_row(row.last_seq)._asdict())
        connection.execute(insert(schema.jobs), [{**job, **own, "id": str(uuid.uuid4())} for job in jobs])
        connection.execute(insert(schema.events), [{**event, **own} for event in events])
        audit.append(connection, [audit_chain.entry(kind, record.project_id, record.id) for kind in kinds])
        if record.is_one_shot:
            key = {
                "project_id": record.project_id,
                "name": record.idempotency_name,
                "created_at": time.time(),
            }
            connection.execute(insert(schema.run_keys), own | key)
        else:
            blob_references.replace(connection, record.id, record.project_id, lookups.blobs)
            hibernated.replace(connection, record.id, lookups.hibernated, lookups.aliases)


def fill(server, closed, asleep):
    """Make one real session of each kind, and copy those in the stopped server's database."""
    peer = Cellblock(server.wait_for_stock())
    run_id, session = keyed_run(peer), peer.call("POST", "/v1/sessions", {"name": "first"})
    peer.call("POST", f"/v1/sessions/{session['id']}/executions", {"code": "open('a', 'w').write('a')"})
    server.stop()
    folder = server.data_dir

    def add_all(connection):
        add_copies(connection, folder, run_id, closed - 1)
        add_copies(connection, folder, session["id"], asleep - 1)

    with closing(Database(folder / "cellblock.db", Keyring(folder / "keys"))) as database:
        asyncio.run(database.transact(add_all))


def timed(work, *arguments):
    started = time.perf_counter()
    work(*arguments)
    return (time.perf_counter() - started) * 1000


def measure():
    times = defaultdict(list)
    with ExitStack() as stack:
        servers = [
            Server(Path(stack.enter_context(tempfile.TemporaryDirectory())), max_open_sessions=2 * HIBERNATED)
            for _ in range(2)
        ]
        new, old = servers
        # The new one has just enough to fill a page, so that both send the same.
        for server, counts in ((new, (PAGE + 1, PAGE + 1)), (old, (CLOSED, HIBERNATED))):
            stack.callback(server.start().stop)
            fill(server, *counts)
        for server in servers * STARTS:
            times["Start-up", server].append(timed(server.start))
            user_s, system_s, *_ = psutil.Process(server.process.pid).cpu_times()
            times["Start-up, the server's CPU time", server].append((user_s + system_s) * 1000)
            server.wait_for_stock(ready=2).stop()
        peers = [Cellblock(server.start().wait_for_stock(ready=2)) for server in servers]
        for peer in peers * RUNS:
            for server in servers:
                server.wait_for_stock(ready=2)
            times["A keyed `/v1/run`", peer.server].append(timed(keyed_run, peer))
        for server in servers:
            server.wait_for_stock(ready=2)
        for title, path in PAGED_LISTS.items():
            for peer in peers * LISTS:
                times[title, peer.server].append(timed(peer.send, "GET", path))
        memory_mb = [server.resident_mb() for server in servers]
        all_kernels = [timed(peers[1].send, "GET", "/api/kernels") for _ in range(STARTS)]

    head = f"{PAGE + 1} of each | {CLOSED:,} closed and {HIBERNATED:,} hibernated"
    lines = [f"| p50 / p95 in ms | {head} | Ratio of p50 (target 1.5x) |", "|---|---|---|---|"]
    for title in dict.fromkeys(title for title, _ in times):
        ratio = percentiles(times[title, old])[0] / percentiles(times[title, new])[0]
        lines.append(
            f"| {title} | {figures(times[title, new])} | {figures(times[title, old])} | {ratio:.2f}x |"
        )
    return "\n".join(
        [
            *lines,
            f"\nThe servers then hold {memory_mb[0]:.0f} and {memory_mb[1]:.0f} MB. Jupyter's list of "
            f"a project's kernels has no pages: with {HIBERNATED:,}, it takes {figures(all_kernels)} ms.",
        ]
    )
