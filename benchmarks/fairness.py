"""What one project's large saves cost another, and what an autosave costs the session's own cells."""

import json
import threading
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor

from benchmarks.peers import NativeSession, cellblock
from benchmarks.report import figures, percentiles, timed_ms

FILES, ROUNDS, SAMPLES = 50_000, 2, 4
MANY_FILES = f"""import os
for folder in range({FILES // 500}):
    os.makedirs(f'many/{{folder}}', exist_ok=True)
    for n in range(500): open(f'many/{{folder}}/{{n}}', 'wb').write(os.urandom(2000))
1"""
LARGE_FILE = "import os; open('large', 'wb').write(os.urandom(200 << 20)); 1"


def row(what, alone, loaded, target=""):
    ratio = percentiles(loaded)[0] / percentiles(alone)[0]
    return f"| {what} | {figures(alone)} | {figures(loaded)} | {ratio:.2f}x | {target} |"


def time_operations(ours, session, times):
    session.hibernate()
    times["Wake"].append(timed_ms(lambda: session.run("k"), "7"))
    forks = []
    times["Fork"].append(timed_ms(lambda: forks.append(session.fork()) or forks[0].run("k"), "7"))
    forks[0].close()
    cell = {"code": "k = 8; 1 / 0", "rollback_on_error": True}
    times["Rollback"].append(
        timed_ms(lambda: ours.call("POST", f"{session.path}/executions", cell)["rolled_back"], True)
    )


def beside_large_saves():
    """Another project hibernates and wakes two sessions of many files, over and over."""
    with cellblock() as ours, ThreadPoolExecutor(2) as threads:
        project = ours.call("POST", "/v1/projects", {"org": "other", "name": "other"})["id"]
        token = ours.call("POST", "/v1/tokens", {"project_id": project, "role": "runner"})["token"]
        made = (ours.send("POST", "/v1/sessions", {}, {"Authorization": f"token {token}"}) for _ in range(2))
        crowd, session = [NativeSession(ours, json.loads(each)) for each in made], ours.start()
        session.run("k = 7; k")
        alone, loaded = defaultdict(list), defaultdict(list)

        def save_until(is_done, large):
            while not is_done.is_set():
                large.run("1")
                large.hibernate()

        for _ in range(ROUNDS):
            # New contents, so that the next save of each is a whole one.
            list(threads.map(lambda large: large.run(MANY_FILES), crowd))
            is_done = threading.Event()
            saving = [threads.submit(save_until, is_done, large) for large in crowd]
            for _ in range(SAMPLES):
                time_operations(ours, session, loaded)
            is_done.set()
            for each in saving:
                each.result()
            ours.server.wait_for_stock(ready=2)
            for _ in range(SAMPLES):
                time_operations(ours, session, alone)
    return [row(f"{what}, beside another project's saves", alone[what], loaded[what], "3x") for what in alone]


def during_an_autosave(what, code):
    """Cells are sent 20 ms apart: while the changes wait to be saved, and then until they are."""
    wait_s, before, during = 4, [], []
    with cellblock(autosave_after_s=wait_s) as ours:
        for _ in range(ROUNDS):
            session = ours.start()
            session.run(code)
            while not any((ours.server.data_dir / "saved").glob(".unfinished-files-*")):
                before.append(timed_ms(lambda session=session: session.run("1+1"), "2"))
                time.sleep(0.02)
            while any((ours.server.data_dir / "saved").glob(".unfinished-files-*")):
                during.append(timed_ms(lambda session=session: session.run("1+1"), "2"))
                time.sleep(0.02)
            session.close()
    return row(f"A cell, during its session's autosave of {what}", before, during)


def measure():
    header = ["| p50 / p95 in ms | Alone | Under load | Ratio of p50 | Target |", "|---" * 5 + "|"]
    return "\n".join([*header, *beside_large_saves(), during_an_autosave("200 MB", LARGE_FILE)])
