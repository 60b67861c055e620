"""From asking for a kernel to its first result. The peers take turns, so that the host's moods touch all."""

import shutil
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

from benchmarks.bare_runsc import PRELOAD, bare_runsc
from benchmarks.peers import cellblock
from benchmarks.report import GATEWAY, IPYKERNEL, OURS, RUNSC, Row, figures, timed_ms
from tests.support import docker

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


def without_retries(times):
    """The Gateway often waits half a second to ask a new kernel again. Such starts would flatter us."""
    return [ms for ms in times if ms < min(times) + 300]


def measure(gateway, bare, rounds=20):
    times = defaultdict(list)
    with (
        cellblock() as pooled,
        cellblock(pool_size=0) as unpooled,
        cellblock(pool_size=0, keep_spare_runsc=False) as without_spare,
        bare_runsc() as runsc,
        closing(runsc.start()) as original,
    ):
        sleeper, parent = unpooled.start(), unpooled.start()
        for session in (sleeper, parent):
            session.run(f"kept = 2\n{PLOT[0]}")
        original.run(PRELOAD)
        template = original.checkpoint()
        floors = {
            "no pool": lambda: template,
            "wake": lambda: shutil.copytree(template, runsc.checkpoints / "copy"),
            "fork": original.checkpoint,
        }
        first_result_ms(bare.start, *PLOT)
        for _ in range(rounds):
            for cell in (SUM, PLOT):
                for name, peer in (("pool", pooled), (GATEWAY, gateway), (IPYKERNEL, bare)):
                    pooled.server.wait_for_stock(ready=2)
                    times[name, cell].append(first_result_ms(peer.start, *cell))
            times["no pool"].append(first_result_ms(unpooled.start, *SUM))
            times["no spare"].append(first_result_ms(without_spare.start, *SUM))
            unpooled.server.wait_for_spare()
            times["fork"].append(first_result_ms(parent.fork, "kept", "2"))
            for name, stage in floors.items():
                times[RUNSC, name].append(first_result_ms(lambda s=stage: runsc.restore(s()), "1+1", None))
                runsc.remove_checkpoints(but=template)
            sleeper.hibernate()
            unpooled.server.wait_for_spare()
            time.sleep(SETTLE_S)
            times["wake"].append(timed_ms(lambda: sleeper.run("kept"), "2"))

    def row(measure, ours, target, cell=SUM):
        peers = {GATEWAY: without_retries(times[GATEWAY, cell]), IPYKERNEL: times[IPYKERNEL, cell]}
        floor = {RUNSC: times[RUNSC, ours]} if ours in floors else {}
        return Row(measure, {OURS: times[ours], **peers, **floor}, GATEWAY, target)

    every_start = times[GATEWAY, SUM]
    left_out = len(every_start) - len(without_retries(every_start))
    print(
        f"Of the Gateway's {rounds} starts, {left_out} waited for a retry. All: {figures(every_start)} ms.\n"
    )
    return [
        row("A first result, from the pool", ("pool", SUM), 0.1),
        row("A first plot, from the pool", ("pool", PLOT), 0.25, PLOT),
        row("A first result, with the pool empty", "no pool", 0.5),
        row("The same, with no spare runsc", "no spare", None),
        row("A wake", "wake", 0.65),
        row("A fork", "fork", 0.8),
    ]


def on_docker(gateway, bare, rounds=20):
    if why := docker.why_left_out():
        print(f"Docker was left out. {why}. As root, `.ci/engine with make bench` provides an engine.\n")
        return []
    times = defaultdict(list)
    with cellblock(backend="docker") as pooled, cellblock(backend="docker", pool_size=0) as unpooled:
        for _ in range(rounds):
            for name, peer in (
                ("pool", pooled),
                (GATEWAY, gateway),
                (IPYKERNEL, bare),
                ("no pool", unpooled),
            ):
                pooled.server.wait_for_stock(ready=2)
                times[name].append(first_result_ms(peer.start, *SUM))
    peers = {GATEWAY: without_retries(times[GATEWAY]), IPYKERNEL: times[IPYKERNEL]}
    return [
        Row("On Docker, from the pool", {OURS: times["pool"], **peers}, GATEWAY, 0.15),
        Row("On Docker, with the pool empty", {OURS: times["no pool"], **peers}, GATEWAY),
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
