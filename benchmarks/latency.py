"""A warm `1+1`, at three pacings: Cellblock over HTTP and over Jupyter's WebSocket, and both peers."""

import time
from collections import defaultdict
from contextlib import ExitStack, closing
from functools import partial

from benchmarks.peers import SocketKernel, cellblock
from benchmarks.report import GATEWAY, IPYKERNEL, OURS, Row, cpu_s, timed_ms

WARM_UP = 50
PACINGS = {"back to back": (0, 100), "50 ms apart": (0.05, 20), "500 ms apart": (0.5, 4)}


def measure(gateway, bare, rounds=10):
    times, server_cpu = defaultdict(list), defaultdict(list)
    with cellblock(pool_size=0) as ours, ExitStack() as stack:
        starts = {
            "http": ours.start,
            "socket": partial(SocketKernel, ours, "python3"),
            "gateway": gateway.start,
            "bare": bare.start,
        }
        kernels = {name: stack.enter_context(closing(start())) for name, start in starts.items()}
        for kernel in kernels.values():
            for _ in range(WARM_UP):
                kernel.run("1+1")
        for pacing, (pause_s, cells) in PACINGS.items():
            for name, kernel in list(kernels.items()) * rounds:
                server = gateway if name == "gateway" else ours.server.process
                before = cpu_s([server])
                for _ in range(cells):
                    time.sleep(pause_s)
                    times[name, pacing].append(timed_ms(partial(kernel.run, "1+1"), "2"))
                server_cpu[name, pacing].append((cpu_s([server]) - before) * 1000 / cells)

    def row(title, door, pacing, against, target=None):
        names = {OURS: door, GATEWAY: "gateway", IPYKERNEL: "bare"}
        return Row(
            f"{title}, {pacing}", {k: times[name, pacing] for k, name in names.items()}, against, target
        )

    cpu = {OURS: server_cpu["http", "back to back"], GATEWAY: server_cpu["gateway", "back to back"]}
    return [
        *(row("Warm `1+1`", "http", pacing, IPYKERNEL, 1.2) for pacing in PACINGS),
        *(row("Over Jupyter's socket", "socket", pacing, GATEWAY, 0.35) for pacing in PACINGS),
        Row("The server's CPU time for a cell", cpu, GATEWAY),
    ]
