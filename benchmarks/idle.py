"""What sessions cost while no one uses them: 100 live ones, then 300 hibernated ones against 30."""

import statistics
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor

import psutil

from benchmarks.peers import cellblock
from benchmarks.report import cpu_s, figures, percentiles, timed_ms
from benchmarks.starts import SUM, first_result_ms
from interpreter.sessions.state.saved import SavedState
from interpreter.settings import Settings

LIVE, FEW, MANY = 100, 30, 300
WATCH_S, ROUNDS = 30, 30
SMALL = "import pandas as pd\ntable = pd.DataFrame({'n': range(1000)}); table.to_csv('table.csv'); len(table)"
PEER_KERNELS = 10


def small_sessions(peer, count, then=lambda session: None):
    def make(_):
        session = peer.start()
        assert session.run(SMALL) == "1000"
        then(session)
        return session

    with ThreadPoolExecutor(2) as clients:
        return list(clients.map(make, range(count)))


def family(pid):
    return [psutil.Process(pid), *psutil.Process(pid).children(recursive=True)]


def live(ours, gateway):
    available = psutil.virtual_memory().available
    sessions = small_sessions(ours, LIVE)
    each_mb = (available - psutil.virtual_memory().available) / LIVE / 2**20
    kernels = small_sessions(gateway, PEER_KERNELS)
    # Each session has written a file, and is thawed once more to have that saved.
    time.sleep(Settings().autosave_after_s + 10)
    groups = [family(ours.server.process.pid), family(gateway.pid)]
    before = list(map(cpu_s, groups))
    time.sleep(WATCH_S)
    own, theirs = ((cpu_s(group) - earlier) / WATCH_S for group, earlier in zip(groups, before, strict=True))
    thaws = [timed_ms(lambda session=session: session.run("1+1"), "2") for session in sessions]
    for kernel in kernels:
        kernel.close()
    return sessions, (
        f"{LIVE} idle live sessions: {own:.1%} of a core in all, the server included (target 10%); Kernel "
        f"Gateway with {PEER_KERNELS} idle kernels: {theirs:.1%}. Each session holds {each_mb:.0f} MB, and "
        f"its next cell takes {figures(thaws)} ms."
    )


def measure(gateway):
    with cellblock() as many, cellblock() as few:
        empty_mb = many.server.resident_mb()
        sessions, said = live(many, gateway)
        with ThreadPoolExecutor(2) as clients:
            list(clients.map(lambda session: session.hibernate(), sessions))
        for peer, count in ((many, MANY - LIVE), (few, FEW)):
            small_sessions(peer, count, lambda session: session.hibernate())
        times = defaultdict(list)
        for peer in (few, many) * ROUNDS:
            for server in (few.server, many.server):
                server.wait_for_stock(ready=2)
            for _ in range(10):
                listed = timed_ms(
                    lambda peer=peer: len(peer.call("GET", f"/v1/sessions?limit={FEW}")["items"]), FEW
                )
                times["list", peer].append(listed)
            times["create", peer].append(first_result_ms(peer.start, *SUM))
        sizes = [
            SavedState.model_validate(many.server.record(session.id)["saved"]).stored_bytes / 2**20
            for session in sessions
        ]
        time.sleep(2)
        many.server.wait_for_stock(ready=2).wait_for_spare()
        # Less the pool's two, and the spare runsc.
        sandboxes = len(many.server.sandboxes()) - 3
        lines = [
            said,
            f"A small hibernated session: {statistics.median(sizes):.1f} MB on disk, at most "
            f"{max(sizes):.1f} (target 10). {MANY} of them have {sandboxes} sandboxes; the server holds "
            f"{many.server.resident_mb():.0f} MB, against {few.server.resident_mb():.0f} with {FEW} and "
            f"{empty_mb:.0f} with none.",
        ]
    for what in ("create", "list"):
        ratio = percentiles(times[what, many])[0] / percentiles(times[what, few])[0]
        lines.append(
            f"To {what}: {figures(times[what, few])} ms with {FEW} hibernated, "
            f"{figures(times[what, many])} ms with {MANY}: {ratio:.2f}x."
        )
    return "\n".join(lines)
