"""A cluster against a single server, a large directory against a small one, and the stores' load."""

import json
import random
import re
import tempfile
import time
import uuid
from collections import defaultdict
from contextlib import ExitStack, contextmanager
from pathlib import Path

import psutil

from benchmarks.growth import timed
from benchmarks.peers import Cellblock, cellblock
from benchmarks.report import figures, percentiles
from benchmarks.starts import PLOT, SETTLE_S, SUM, first_result_ms
from tests.support.cluster import Cluster
from tests.support.server import TOKEN
from tests.support.stores import Stores

ROUNDS, CELLS, LOOKUPS, PAGE = 20, 1000, 200, 20
FEW, MANY = 1000, 1_000_000
IDLE_S, REPEATS = 30, 20


@contextmanager
def cluster_of(stores, *names, **settings):
    with tempfile.TemporaryDirectory() as folder, Cluster(stores, Path(folder), **settings) as cluster:
        cluster.skip_image_upload()
        # One after the other, so that the later ones take the first one's template.
        yield cluster, [Cellblock(cluster.add(name).wait_for_stock()) for name in names]


def run_cell(peer, session_id, code=SUM[0], **headers):
    sent = {"Authorization": f"Bearer {TOKEN}", **headers}
    result = json.loads(peer.send("POST", f"/v1/sessions/{session_id}/executions", {"code": code}, sent))
    assert (result["status"], result["state_lost"]) == ("ok", False), result


def release_all(peer):
    """Leave all of a node's sessions on no node."""
    for method in ("POST", "DELETE"):
        peer.call(method, f"/v1/nodes/{peer.server.name}/drain")


def table(head, rows):
    lines = [f"| p50 / p95 in ms | {head} | Ratio of p50 | Target |", "|---" * 5 + "|"]
    for title, base, sample, target in rows:
        ratio = percentiles(sample)[0] / percentiles(base)[0]
        verdict = f"{target:g}x" + ", **missed**" * (ratio > target) if target else ""
        lines.append(f"| {title} | {figures(base)} | {figures(sample)} | {ratio:.2f}x | {verdict} |")
    return "\n".join(lines)


def speed(stores):
    times = defaultdict(list)
    with cellblock(command=None) as single, cluster_of(stores, "a", "b") as (_, nodes):

        def settle():
            for peer in (single, *nodes):
                peer.server.wait_for_stock(ready=2)
            time.sleep(SETTLE_S)

        own, shared = (peer.call("POST", "/v1/sessions", {})["id"] for peer in (single, nodes[0]))
        for peer, session_id in ((single, own), (nodes[0], shared)):
            run_cell(peer, session_id, PLOT[0])
        settle()
        # As the SDK sends it, and then as a client that does not say how old its request is.
        ways = {
            "single": (single, own, {"Idempotency-Age": "0"}),
            "owner": (nodes[0], shared, {"Idempotency-Age": "0"}),
            "other": (nodes[1], shared, {"Idempotency-Age": "0"}),
            "no age": (nodes[0], shared, {}),
        }
        for _ in range(CELLS):
            for way in random.sample(list(ways), len(ways)):
                peer, session_id, headers = ways[way]
                keyed = headers | {"Idempotency-Key": uuid.uuid4().hex}
                times[way].append(timed(lambda p=peer, s=session_id, h=keyed: run_cell(p, s, **h)))
        for peer in (single, nodes[0]) * ROUNDS:
            settle()
            times["start", peer].append(first_result_ms(peer.start, *SUM))
        own, shared = (peer.call("POST", "/v1/sessions", {})["id"] for peer in (single, nodes[0]))
        for peer, session_id in ((single, own), (nodes[0], shared)):
            run_cell(peer, session_id, PLOT[0])
        for number in range(ROUNDS):
            single.call("POST", f"/v1/sessions/{own}/hibernate")
            release_all(nodes[number % 2])
            for way, peer, session_id in (("wake", single, own), ("far wake", nodes[1 - number % 2], shared)):
                settle()
                times[way].append(timed(run_cell, peer, session_id))
        rows = [
            ("A warm cell, on its owner", times["single"], times["owner"], 1.05),
            ("A warm cell, through another node", times["single"], times["other"], 1.4),
            (
                "A warm cell on its owner, with a key and no `Idempotency-Age`",
                times["single"],
                times["no age"],
                None,
            ),
            ("A first result, from the pool", times["start", single], times["start", nodes[0]], 1.5),
            ("A wake; in the cluster, on another node", times["wake"], times["far wake"], 1.5),
        ]
    return table("A single server | A cluster", rows)


def fill(cluster, peer, count):
    """Make one real session that no node holds, and copy its row. The copies share its bundle."""
    session_id = peer.call("POST", "/v1/sessions", {"name": "first"})["id"]
    run_cell(peer, session_id)
    peer.server.stop()
    columns = [
        name
        for [name] in cluster.sql(
            "SELECT column_name FROM information_schema.columns WHERE table_name = 'sessions'"
        )
    ]
    made_at = "to_json(to_timestamp(created_at - n / 1000.0))"
    document = """replace(replace(document, id, own), '"name":"first"', '"name":"copy-' || n || '"')"""
    changed = {
        "id": "own",
        "name": "encode(sha256(('copy-' || n)::bytea), 'hex')",
        "created_at": "created_at - n / 1000.0",
        "kernels": "replace(kernels, id, own)",
        "document": f"""regexp_replace({document}, '(?<="created_at":)"[^"]*"', {made_at}::text)""",
    }
    copies = (
        f"(SELECT n, md5(n::text)::uuid::text AS own FROM generate_series(1, {count - 1}) AS n) AS copies"
    )
    cluster.sql(f"""
        INSERT INTO sessions ({", ".join(columns)})
            SELECT {", ".join(changed.get(name, name) for name in columns)} FROM sessions, {copies};
        INSERT INTO aliases SELECT id, 'name', name, project_id FROM sessions WHERE id != '{session_id}';
        UPDATE project_usage SET sessions = {count}, memory_mb = memory_mb * {count};
        VACUUM ANALYZE; CHECKPOINT""")
    peer.server.start()
    return Cellblock(peer.server)


def directory(stores):
    times = defaultdict(list)
    with ExitStack() as stack:
        peers = {}
        for count in (FEW, MANY):
            cluster, [peer] = stack.enter_context(
                cluster_of(stores, "a", pool_size=1, max_open_sessions=2 * MANY)
            )
            peers[count] = fill(cluster, peer, count)
            # Or the end would delete them one by one.
            stack.callback(cluster.sql, "TRUNCATE sessions")
            stack.callback(peer.server.stop)
        [[size]] = cluster.sql("SELECT pg_database_size(current_database())")
        paths = {
            "A session by its name, from no node": lambda count: (
                f"/v1/sessions/copy-{random.randrange(1, count)}"
            ),
            "A Jupyter URL of a name that is not there": lambda count: (
                f"/s/{uuid.uuid4().hex[:8]}/api/kernels"
            ),
            "The first page of sessions": lambda count: f"/v1/sessions?limit={PAGE}",
            "A page from the middle": lambda count: f"/v1/sessions?limit={PAGE}&after={middle[count]}",
            "E2B's sandboxes": lambda count: "/e2b/api/v2/sandboxes",
            "Jupyter's sessions": lambda count: "/api/sessions",
            "Approvals": lambda count: "/v1/approvals",
        }
        middle = {
            count: float(peer.call("GET", "/v1/sessions?limit=1")["next"]) + count / 2000
            for count, peer in peers.items()
        }
        # The first comes last, as the nodes later give up what it has had them claim.
        for title, path in reversed(paths.items()):
            for count in (FEW, MANY) * LOOKUPS:
                times[title, count].append(timed(peers[count].send, "GET", path(count)))
    rows = [(title, times[title, FEW], times[title, MANY], 1.5) for title in paths]
    return table(f"{FEW:,} sessions | {MANY:,}", rows) + f"\n\nThe larger takes {int(size) / 2**30:.1f} GB."


def costs(stores):
    """What each kind of work asks of the stores, beyond what the nodes ask when idle."""
    with cluster_of(stores, "a", "b", autosave_after_s=0.2, pool_size=1) as (cluster, nodes):

        def totals():
            postgres = psutil.Process(stores.database_process.pid)
            cpu_s = sum(postgres.cpu_times()[:4]) + sum(
                sum(child.cpu_times()[:2]) for child in postgres.children()
            )
            metrics = "".join(peer.send("GET", "/metrics").decode() for peer in nodes)
            calls = [
                sum(map(float, re.findall(rf'cluster_call_seconds_count{{store="{store}"}} (\S+)', metrics)))
                for store in ("database", "objects")
            ]
            [[wal]] = cluster.sql("SELECT pg_current_wal_lsn() - '0/0'")
            return time.monotonic(), calls[0], cpu_s * 1000, float(wal) / 1024, calls[1]

        def cost_of(work, repeats):
            before = totals()
            for number in range(repeats):
                work(number)
            return [after - start for start, after in zip(before, totals(), strict=True)]

        def short_session(_):
            nodes[0].call("DELETE", f"/v1/sessions/{nodes[0].call('POST', '/v1/sessions', {})['id']}")

        def autosave(number):
            saved_at = nodes[0].call("GET", path)["saved_at"]
            run_cell(nodes[0], session_id, f"open('f', 'w').write('{number}')")
            while nodes[0].call("GET", path)["saved_at"] == saved_at:
                time.sleep(0.05)

        def move(number):
            nodes[number % 2].call("POST", f"{path}/hibernate")
            release_all(nodes[number % 2])
            nodes[1 - number % 2].call("POST", f"{path}/resume")

        def revoke(_):
            nodes[0].call(
                "DELETE", f"/v1/tokens/{nodes[0].call('POST', '/v1/tokens', {'role': 'runner'})['id']}"
            )

        session_id = nodes[0].call("POST", "/v1/sessions", {})["id"]
        path = f"/v1/sessions/{session_id}"
        nodes[0].call("POST", f"{path}/hibernate")
        nodes[0].call("POST", f"{path}/resume")
        time.sleep(10)
        elapsed_s, *idle = cost_of(lambda _: time.sleep(1), IDLE_S)
        idle = [total / elapsed_s for total in idle]
        rows = {"An idle node, each second": [rate / len(nodes) for rate in idle]}
        for title, work in (
            ("A session is created and deleted", short_session),
            ("An autosave", autosave),
            ("A session hibernates, leaves its node and wakes on another", move),
            ("A token is made and revoked", revoke),
        ):
            elapsed_s, *used = cost_of(work, REPEATS)
            rows[title] = [
                (total - rate * elapsed_s) / REPEATS for total, rate in zip(used, idle, strict=True)
            ]
    head = "| For each | Calls to PostgreSQL | Its CPU, in ms | Its WAL, in KB | Calls to the object store |"
    lines = [
        f"| {title} | {' | '.join(f'{value:.1f}' for value in values)} |" for title, values in rows.items()
    ]
    return "\n".join([head, "|---" * 5 + "|", *lines])


def measure():
    with Stores() as stores:
        for part in (speed, costs):
            print(part(stores), end="\n\n", flush=True)
        return directory(stores)
