"""Many clients at once: bursts of new sessions, and the most cells that one server process can take."""

import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.peers import cellblock
from benchmarks.report import figures, timed_ms

BURST, BURSTS, EVERY_S = 20, 3, 60
CLIENTS, CELLS = (1, 4, 16), 2000


def bursts(ours):
    def first_result(_):
        started = time.perf_counter()
        session = ours.start()
        assert session.run("1+1") == "2"
        return session, (time.perf_counter() - started) * 1000

    lines = [
        "| Burst | Ready before it | Served from the pool | A first result, p50 / p95 in ms |",
        "|---" * 4 + "|",
    ]
    for number in range(1, BURSTS + 1):
        began, [stock] = time.monotonic(), ours.call("GET", "/v1/pool")["items"]
        pooled = {folder.id for folder in ours.server.sandboxes() if folder.sentry_pid.exists()}
        with ThreadPoolExecutor(BURST) as clients:
            sessions, times = zip(*clients.map(first_result, range(BURST)), strict=True)
        served = sum(ours.server.sandbox_of(session.id).id in pooled for session in sessions)
        lines.append(f"| {number} | {stock['ready']} | {served} of {BURST} | {figures(times)} |")
        for session in sessions:
            session.close()
        time.sleep(max(0, began + EVERY_S - time.monotonic()) * (number < BURSTS))
    return "\n".join(lines)


def event_loop_cpu_s(pid):
    return int(Path(f"/proc/{pid}/task/{pid}/schedstat").read_text().split()[0]) / 1e9


def ceiling(ours):
    """The sandboxes share the cores here. With cores enough, the limit is the event loop's one."""
    lines = [
        "| Busy sessions | Cells a second | The event loop's share of a core | So at most |",
        "|---" * 4 + "|",
    ]
    pid = ours.server.process.pid
    for count in CLIENTS:
        sessions = [ours.start() for _ in range(count)]

        def run_all(sessions=sessions, cells=CELLS // count):
            with ThreadPoolExecutor(len(sessions)) as clients:
                return set(clients.map(lambda s: "".join({s.run("1+1") for _ in range(cells)}), sessions))

        before = event_loop_cpu_s(pid)
        seconds = timed_ms(run_all, {"2"}) / 1000
        busy = event_loop_cpu_s(pid) - before
        lines.append(f"| {count} | {CELLS / seconds:.0f} | {busy / seconds:.0%} | {CELLS / busy:.0f} |")
        for session in sessions:
            session.close()
    return "\n".join(lines)


def measure():
    with cellblock(max_pool_size=None) as growing:
        growing.server.wait_for_stock(ready=2)
        report = bursts(growing)
    with cellblock(pool_size=0) as ours:
        return f"{report}\n\n{ceiling(ours)}"
