"""What sign-in and the trace cost, and how a report on usage grows with its period."""

import json
import random
import tempfile
import time
import uuid
from collections import defaultdict
from contextlib import ExitStack
from datetime import UTC, datetime
from functools import partial
from pathlib import Path

from sqlalchemy import create_engine

from benchmarks.oversight import Runner, warm_cells
from benchmarks.peers import Cellblock, cellblock
from benchmarks.report import comparison, timed_ms
from benchmarks.work import NOTEBOOK, notebook_cells
from interpreter.store import usage
from interpreter.store.rows import UsageTotals
from tests.support.provider import Realm, provider
from tests.support.server import Server

NOTEBOOK_RUNS, REPORTS = 15, 60
EXECUTIONS, USERS, PROJECTS, DAY_S = 1_000_000, 500, 10, 24 * 3600


class WithToken(Cellblock):
    def __init__(self, server, token):
        super().__init__(server)
        self._headers = {"Authorization": f"Bearer {token}"}

    def send(self, method, path, body=None, headers=None):
        return super().send(method, path, body, self._headers)


def jwts():
    with provider() as url, ExitStack() as stack:
        realm = Realm(url)
        operator = stack.enter_context(
            cellblock(oidc=json.dumps(realm.setting()), pool_size=0, freeze_after_s=3600)
        )
        project = operator.call("POST", "/v1/projects", {"org": "acme", "name": "data"})
        token = operator.call("POST", "/v1/tokens", {"project_id": project["id"], "role": "runner"})["token"]
        tokens = {
            "A project's token": token,
            "A JWT": realm.jwt("ana", "analysts", exp=int(time.time()) + 3600),
        }
        clients = {name: WithToken(operator.server, token) for name, token in tokens.items()}
        return warm_cells(clients, stack, sessions_each=4)


def run_notebook(client, cells):
    session = client.start()
    for code in cells:
        assert client.call("POST", f"{session.path}/executions", {"code": code})["status"] == "ok"
    return session


def traces():
    cells = notebook_cells()
    with cellblock(pool_size=1, freeze_after_s=3600) as operator, ExitStack() as stack:
        clients = {
            "Untraced": Runner(operator, "plain", {}),
            "Traced": Runner(operator, "traced", {"trace": True}),
        }
        times = {name: [] for name in clients}
        for _ in range(NOTEBOOK_RUNS):
            for name, client in random.sample(list(clients.items()), 2):
                operator.server.wait_for_stock(ready=1)
                started = time.perf_counter()
                session = run_notebook(client, cells)
                times[name].append((time.perf_counter() - started) * 1000)
                session.close()
        return comparison(f"{NOTEBOOK.name} in a new session", times) + "\n\n" + warm_cells(clients, stack)


def store_a_month(database, end):
    """Through the server's own code for storing usage, each execution in a second of its own."""
    accounts = [(f"project-{number % PROJECTS}", str(uuid.uuid4())) for number in range(USERS)]
    one = UsageTotals(cpu_ms=50, memory_mb_ms=10**6, executions=1)
    seconds = (end - 30 * DAY_S + number * 30 * DAY_S // EXECUTIONS for number in range(EXECUTIONS))
    by_day = defaultdict(list)
    for second in seconds:
        by_day[second // DAY_S].append(usage.Entry(random.choice(accounts), second, one))
    with create_engine(f"sqlite:///{database}").begin() as connection:
        for entries in by_day.values():
            usage.add(connection, entries)


def reports():
    end = int(time.time()) // DAY_S * DAY_S
    with tempfile.TemporaryDirectory() as folder:
        with (server := Server(Path(folder), pool_size=0, use_templates=False)):
            pass
        store_a_month(server.data_dir / "cellblock.db", end)
        with server:
            operator = Cellblock(server)
            # The server thins out old history as it starts, which is not what is measured.
            while not server.query(
                "SELECT 1 FROM usage_progress WHERE id = 'thinning' AND document + 0 > ?", end - DAY_S / 2
            ):
                time.sleep(1)

            def executions(days):
                since = datetime.fromtimestamp(end - days * DAY_S, UTC).date()
                items = operator.call("GET", f"/v1/usage?group_by=user&since={since}")["items"]
                return sum(item["executions"] for item in items)

            times = {"A day": [], "A month": []}
            for _ in range(REPORTS):
                for own, days in zip(times.values(), (1, 30), strict=True):
                    own.append(timed_ms(partial(executions, days), EXECUTIONS * days // 30))
    return comparison(f"Usage by user, of {EXECUTIONS:,} executions", times)


def measure():
    return "\n\n".join([jwts(), traces(), reports()])
