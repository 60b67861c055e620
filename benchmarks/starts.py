"""From asking for a kernel to its first result. The peers take turns, so that the host's moods touch all."""

import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor

from benchmarks.peers import cellblock
from benchmarks.report import Row, timed_ms
from tests.support import docker

ROUNDS = 20
SUM = "1+1", "2"
PLOT = (
    "import pandas as pd, matplotlib.pyplot as plt\npd.DataFrame({'a': [3, 1, 4, 1, 5]}).plot(); plt.show()",
    "image/png",
)
SETTLE_S = 0.3
BURSTS, BURST, CLIENTS = 3, 24, 4


def first_result_ms(start, code, expected):
    started = []

    def work():
        started.append(start())
        return started[0].run(code)

    time.sleep(SETTLE_S)
    try:
        return timed_ms(work, expected)
    finally:
        started[0].close()


def measure(gateway, bare):
    times = defaultdict(list)
    with cellblock() as pooled, cellblock(pool_size=0) as unpooled:
        sleeper, parent = unpooled.start(), unpooled.start()
        for session in (sleeper, parent):
            session.run(f"kept = 2\n{PLOT[0]}")
        first_result_ms(bare.start, *PLOT)
        for _ in range(ROUNDS):
            for cell in (SUM, PLOT):
                for name, peer in (("pool", pooled), ("gateway", gateway), ("bare", bare)):
                    pooled.server.wait_for_stock(ready=2)
                    times[name, cell].append(first_result_ms(peer.start, *cell))
            times["no pool"].append(first_result_ms(unpooled.start, *SUM))
            times["fork"].append(first_result_ms(parent.fork, "kept", "2"))
            sleeper.hibernate()
            time.sleep(SETTLE_S)
            times["wake"].append(timed_ms(lambda: sleeper.run("kept"), "2"))

    def row(measure, ours, cell, target):
        return Row(
            measure, (times[ours], times["gateway", cell], times["bare", cell]), "Kernel Gateway", target
        )

    return [
        row("Create to first result, from the pool", ("pool", SUM), SUM, 0.1),
        row("The same, pool empty", "no pool", SUM, 0.7),
        row("Create to first plot, from the pool", ("pool", PLOT), PLOT, 0.25),
        row("Wake to result", "wake", SUM, 1.5),
        row("Fork to result", "fork", SUM, 1.5),
    ]


def on_docker(gateway, bare):
    if why := docker.why_left_out():
        print(f"Docker was left out. {why}. As root, `.ci/engine with make bench` provides an engine.\n")
        return []
    times = defaultdict(list)
    with cellblock(backend="docker") as pooled, cellblock(backend="docker", pool_size=0) as unpooled:
        for _ in range(ROUNDS):
            for name, peer in (("pool", pooled), ("gateway", gateway), ("bare", bare), ("no pool", unpooled)):
                pooled.server.wait_for_stock(ready=2)
                times[name].append(first_result_ms(peer.start, *SUM))
    return [
        Row(measure, (times[ours], times["gateway"], times["bare"]), "Kernel Gateway", target)
        for measure, ours, target in (
            ("On Docker, from the pool", "pool", 0.15),
            ("On Docker, pool empty", "no pool", None),
        )
    ]


def throughput(gateway, bare):
    """Each is started, runs a cell and is ended. A burst is twelve times the pool."""
    seconds = defaultdict(float)
    with cellblock(default_image="slim") as ours:
        peers = {"Cellblock": ours, "Kernel Gateway": gateway, "Bare ipykernel": bare}
        for _ in range(BURSTS):
            for name, peer in peers.items():

                def one_life(_, peer=peer):
                    kernel = peer.start("slim")
                    assert kernel.run(SUM[0]) == SUM[1]
                    kernel.close()

                ours.server.wait_for_stock(ready=2)
                started = time.perf_counter()
                with ThreadPoolExecutor(CLIENTS) as clients:
                    list(clients.map(one_life, range(BURST)))
                if peer is ours:
                    # What the burst took from the pool counts against it.
                    ours.server.wait_for_stock(ready=2)
                seconds[name] += time.perf_counter() - started
    rates = ", ".join(f"{name} {BURSTS * BURST / spent:.2f}" for name, spent in seconds.items())
    ratio = seconds["Kernel Gateway"] / seconds["Cellblock"]
    return (
        f"Fresh kernels a second, slim image: {rates}. That is {ratio:.2f}x Kernel Gateway; the target is 1x."
    )
