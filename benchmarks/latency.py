"""A warm `1+1`, at three pacings: Cellblock over HTTP and over Jupyter's WebSocket, and both peers."""

import time
from collections import defaultdict
from contextlib import ExitStack, closing
from functools import partial

from benchmarks.peers import SocketKernel, cellblock
from benchmarks.report import Row, timed_ms

ROUNDS, WARM_UP = 10, 50
PACINGS = {"back to back": (0, 100), "50 ms apart": (0.05, 20), "500 ms apart": (0.5, 4)}


def measure(gateway, bare):
    times = defaultdict(list)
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
            for name, kernel in list(kernels.items()) * ROUNDS:
                for _ in range(cells):
                    time.sleep(pause_s)
                    times[name, pacing].append(timed_ms(partial(kernel.run, "1+1"), "2"))
    doors = (
        ("Warm `1+1`", "http", "Bare ipykernel", 1.7),
        ("Jupyter socket", "socket", "Kernel Gateway", 0.35),
    )
    return [
        Row(
            f"{title}, {pacing}",
            tuple(times[name, pacing] for name in (door, "gateway", "bare")),
            against,
            target,
        )
        for title, door, against, target in doors
        for pacing in PACINGS
    ]
