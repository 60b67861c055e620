"""A workspace of 50,000 files: its cells against an empty one's, and its hibernation against one file's."""

import statistics
import time
from collections import defaultdict
from functools import partial

from benchmarks.peers import cellblock
from benchmarks.report import timed_ms

FILES, FILE_BYTES = 50_000, 2000
CELL_ROUNDS, HIBERNATIONS = 100, 3
MANY = f"""
import os
for number in range({FILES}):
    if number % 100 == 0:
        os.mkdir(folder := f"folder{{number}}")
    with open(f"{{folder}}/{{number}}", "wb", buffering=0) as file:
        file.write(os.urandom({FILE_BYTES}))
1"""
ONE = f"import os\nopen('one', 'wb').write(os.urandom({FILES * FILE_BYTES}))\n1"
WRITE = "open('new', 'w').write('x')"
CELLS = {"A cell that changes nothing": "1", "A cell that writes one file": WRITE}
FIRST, AGAIN = "Hibernation, right after the files were written", "Hibernation, after a wake and one change"


def filled(peer, code):
    session = peer.start()
    assert session.run(code) == "1"
    return session


def measure():
    times = defaultdict(list)
    with cellblock(pool_size=0) as peer:
        sessions = filled(peer, MANY), filled(peer, "1")
        for _ in range(CELL_ROUNDS):
            for name, code in CELLS.items():
                for side, session in enumerate(sessions):
                    times[name, side].append(timed_ms(partial(session.run, code), "1"))
        for session in sessions:
            session.close()
        for _ in range(HIBERNATIONS):
            for side, code in enumerate((MANY, ONE)):
                session = filled(peer, code)
                times[FIRST, side].append(timed_ms(session.hibernate, None))
                session.run(WRITE)
                time.sleep(0.3)
                times[AGAIN, side].append(timed_ms(session.hibernate, None))
                session.close()
    lines = [f"| p50 in ms | {FILES:,} files | Compared with | | Ratio | Target |", "|---" * 6 + "|"]
    for name in (*CELLS, FIRST, AGAIN):
        other, target = ("no files", 3) if name in CELLS else ("one file of their total size", 5)
        ours, theirs = (statistics.median(times[name, side]) for side in (0, 1))
        verdict = f"{target}x" + ("" if ours <= target * theirs else ", **missed**")
        lines.append(f"| {name} | {ours:,.1f} | {other} | {theirs:,.1f} | {ours / theirs:.2f}x | {verdict} |")
    return "\n".join(lines)


if __name__ == "__main__":
    print(measure())
