"""What a function call's round trip costs, against a warm cell on the same session."""

import itertools
import random
import time
from collections import defaultdict

from benchmarks.peers import cellblock
from benchmarks.report import figures, percentiles, timed_ms
from interpreter import Client
from tests.support.server import TOKEN

ROUNDS, IN_A_ROW = 20, 20
LOOP = f"for n in range({IN_A_ROW + 1}): echo(n)"
SCHEMA = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}


def bare_cells(ours, path):
    def run():
        return ours.call("POST", f"{path}/executions", {"code": "1+1"})["text"][-1]

    return [timed_ms(run, "2") for _ in range(IN_A_ROW)]


def bare_calls(ours, path):
    """Time each answer, up to the reply that shows the next call."""
    body = {"code": LOOP, "functions": [{"name": "echo", "input_schema": SCHEMA}]}
    cell, times = ours.call("POST", f"{path}/executions", body), []
    while cell["function_calls"]:
        began, answer = time.perf_counter(), {"id": cell["function_calls"][0]["id"], "value": 1}
        cell = ours.call("POST", f"{path}/executions/{cell['id']}/function-results", answer)
        times.append((time.perf_counter() - began) * 1000)
    assert cell["status"] == "ok", cell["text"]
    return times[:IN_A_ROW]


def sdk_cells(session):
    return [timed_ms(lambda: session.run("1+1").value, "2") for _ in range(IN_A_ROW)]


def sdk_calls(session):
    """Time from each call of the function to the next."""
    called_at = []

    def echo(n: int):
        called_at.append(time.perf_counter())

    session.run(LOOP, functions=[echo]).check()
    return [(later - earlier) * 1000 for earlier, later in itertools.pairwise(called_at)]


def measure():
    times, order = defaultdict(list), random.Random(1)
    with cellblock() as ours, Client(ours.url, TOKEN) as client, client.session() as session:
        path = f"/v1/sessions/{session.id}"
        ways = {
            ("A bare client", "cell"): lambda: bare_cells(ours, path),
            ("A bare client", "call"): lambda: bare_calls(ours, path),
            ("Python SDK", "cell"): lambda: sdk_cells(session),
            ("Python SDK", "call"): lambda: sdk_calls(session),
        }
        ours.server.wait_for_stock(ready=2)
        for way in ways.values():
            way()
        for _ in range(ROUNDS):
            for name in order.sample(list(ways), len(ways)):
                times[name] += ways[name]()
    lines = [
        "| Client | A function call, p50 / p95 in ms | A warm cell | Ratio of p50 | Target |",
        "|---" * 5 + "|",
    ]
    for name in ("A bare client", "Python SDK"):
        call, cell = times[name, "call"], times[name, "cell"]
        ratio = percentiles(call)[0] / percentiles(cell)[0]
        target = "1x" + ", **missed**" * (ratio > 1)
        lines.append(f"| {name} | {figures(call)} | {figures(cell)} | {ratio:.2f}x | {target} |")
    return "\n".join([*lines, ""])
