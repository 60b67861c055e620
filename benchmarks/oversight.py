"""What tenants, guards, the audit log and the proxy cost."""

import random
import statistics
import tempfile
import time
from collections import defaultdict
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from benchmarks.peers import Cellblock, NativeSession
from benchmarks.report import comparison, timed_ms
from tests.support.origin import AUTHORITY, origin
from tests.support.server import Server

SESSIONS, ROUNDS, IN_A_ROW, WARM_UP = 2, 60, 10, 30
MEGABYTES, DOWNLOADS = 100, 5
POLICY = {
    "deny": [rf"(?i)\bforbidden_{number}\s*\(" for number in range(10)],
    "approve": [rf"\b(shutil|os)\.remove_{number}\b" for number in range(10)],
    "mask": ["email", "card", "key"],
    "max_sessions": 100,
}


class Runner(Cellblock):
    """A project's client."""

    def __init__(self, operator, name, policy):
        super().__init__(operator.server)
        self.operator = operator
        project = operator.call("POST", "/v1/projects", {"org": "bench", "name": name, "policy": policy})
        self.path = f"/v1/projects/{project['id']}"
        self._token = operator.call("POST", "/v1/tokens", {"project_id": project["id"], "role": "runner"})[
            "token"
        ]
        operator.call("PUT", f"{self.path}/secrets/UNUSED", {"value": "x" * 40, "hosts": ["api.example"]})

    def send(self, method, path, body=None, headers=None):
        return super().send(method, path, body, {"Authorization": f"token {self._token}"})


def warm_cells(clients, stack, sessions_each=SESSIONS):
    """Several sessions each, since one sandbox is a few percent faster than the next."""
    sessions = [(name, client.start()) for name, client in clients.items() for _ in range(sessions_each)]
    times = {name: [] for name in clients}
    for _, session in sessions:
        stack.callback(session.close)
        for _ in range(WARM_UP):
            session.run("1+1")
    for _ in range(ROUNDS):
        for name, session in random.sample(sessions, len(sessions)):
            session.run("1+1")
            times[name] += [timed_ms(partial(session.run, "1+1"), "2") for _ in range(IN_A_ROW)]
    return comparison("Warm `1+1`", times)


def downloads(runner, stack):
    plain, unseen, seen, scrubbed = (
        stack.enter_context(origin(scheme)) for scheme in ("http", *["https"] * 3)
    )
    rules = [{"match": server.place} for server in (plain, unseen, scrubbed)]
    runner.operator.call("PUT", f"{runner.path}/policy", {"egress": [*rules, {"match": f"{seen.url}/big"}]})
    runner.operator.call("PUT", f"{runner.path}/secrets/KEY", {"value": "k" * 40, "hosts": [scrubbed.place]})
    session = NativeSession(runner, runner.call("POST", "/v1/sessions", {}))
    stack.callback(session.close)
    session.run(
        f"import os; open('big', 'wb').write(os.urandom({MEGABYTES} * 10**6))\n"
        f"open('ca.pem', 'w').write({AUTHORITY.certificate!r} + open(os.environ['SSL_CERT_FILE']).read())"
    )

    def by_files_api():
        assert len(runner.send("GET", f"{session.path}/files/big")) == MEGABYTES * 10**6

    def by_curl(server):
        argv = ["curl", "-sS", "--cacert", "ca.pem", "-o", "/dev/null", "-w", "%{size_download}"]
        done = runner.call(
            "POST", f"{session.path}/commands", {"argv": [*argv, f"{server.url}/big?{MEGABYTES}"]}
        )
        assert done["stdout"] == str(MEGABYTES * 10**6), done

    def by_requests(server):
        chunks = (
            f"requests.get('{server.url}/big?{MEGABYTES}', stream=True, verify='ca.pem').iter_content(2**20)"
        )
        assert session.run(f"import requests; sum(map(len, {chunks}))") == str(MEGABYTES * 10**6)

    ways = {
        "Plain HTTP": plain,
        "TLS, passed through": unseen,
        "TLS, ended for a path rule": seen,
        "TLS, ended and scrubbed of a secret": scrubbed,
    }
    clients = (by_requests, by_curl)
    downloaders = {(name, client): partial(client, ways[name]) for name in ways for client in clients}
    speeds = defaultdict(list)
    for key, download in [("files", by_files_api), *downloaders.items()] * DOWNLOADS:
        started = time.perf_counter()
        download()
        speeds[key].append(MEGABYTES / (time.perf_counter() - started))
    medians = {key: statistics.median(sample) for key, sample in speeds.items()}
    cells = {key: f"{speed:.0f} MB/s, {speed / medians['files']:.2f}x" for key, speed in medians.items()}
    rows = (f"| {name} | {' | '.join(cells[name, client] for client in clients)} |" for name in ways)
    head = f"| Through the proxy, against {medians['files']:.0f} MB/s for the files API | requests | curl |"
    return "\n".join([head, "|---|---|---|", *rows])


def measure():
    with ExitStack() as stack:

        def folder():
            return Path(stack.enter_context(tempfile.TemporaryDirectory()))

        def serve(**settings):
            return Cellblock(
                stack.enter_context(
                    Server(folder(), pool_size=0, freeze_after_s=600, **settings)
                ).wait_for_stock()
            )

        outside = stack.enter_context(origin())
        outside.pages |= {"/v1/traces": b"", "/judge": b'{"decision": "allow"}'}
        (trusted := folder() / "origins.pem").write_text(AUTHORITY.certificate)
        traced = serve(otlp_endpoint=outside.url, egress_ca_path=trusted)
        guarded = Runner(traced, "guarded", POLICY)
        clients = {
            "With no configuration": serve(),
            "All on, but for a judge": guarded,
            "With a judge on loopback too": Runner(
                traced, "judged", POLICY | {"judge": {"url": f"{outside.url}/judge"}}
            ),
        }
        return f"{warm_cells(clients, stack)}\n\n{downloads(guarded, stack)}"
