"""Everyday work in a sandbox and out of one: prints, a command, imports, pandas, and a whole notebook."""

import json
import time
from collections import defaultdict
from contextlib import closing
from functools import partial
from pathlib import Path

from benchmarks.bare_runsc import PRELOAD, bare_runsc
from benchmarks.peers import cellblock
from benchmarks.report import GATEWAY, OURS, RUNSC, Row, timed_ms
from benchmarks.starts import SETTLE_S, first_result_ms, without_retries

NOTEBOOK = Path(__file__).parents[1] / "notebooks/analysis.ipynb"
PRINTS = "for number in range(20_000): print(number)"
PANDAS = """
import numpy as np, pandas as pd
random, n = np.random.default_rng(0), 1_000_000
rows = pd.DataFrame({"key": random.integers(0, 1000, n), "kind": random.choice([*"abcdefgh"], n)})
rows["x"], rows["y"] = random.random(n), random.normal(size=n)
groups = rows.groupby(["key", "kind"]).agg(mean=("x", "mean"), total=("y", "sum")).reset_index()
joined = rows.merge(groups, on=["key", "kind"]).sort_values("x")
"""
# A new kernel runs these in turn, after importing pandas and matplotlib. Each has its target.
FIRST_CELLS = {
    "A pandas job on 1,000,000 rows": (PANDAS, 1.1),
    "Importing scikit-learn and seaborn": ("import sklearn.ensemble, sklearn.linear_model, seaborn", 1.1),
    "Importing SymPy, of which nothing is preloaded": ("import sympy", None),
}
# A process that is to be another user's must be forked. Only one that stays the same user's can use vfork.
BARE_COMMAND = "import subprocess; subprocess.run(['true'], user=0)"
WARM_CELL = "A warm cell"
COMMANDS = 20


def notebook_cells():
    cells = json.loads(NOTEBOOK.read_text())["cells"]
    return ["".join(cell["source"]) for cell in cells if cell["cell_type"] == "code"]


def cell_ms(kernel, code):
    """A cell that fails has no last value, which ends the benchmark."""
    time.sleep(SETTLE_S)
    return timed_ms(lambda: kernel.run(f"{code}\n0") or "0", "0")


class WholeNotebook:
    def __init__(self, peer):
        self._kernel = peer.start()
        self.close = self._kernel.close

    def run(self, cells):
        return all(self._kernel.run(f"{code}\n0") for code in cells)


def measure(gateway, _bare, rounds=9):
    times, cells = defaultdict(lambda: defaultdict(list)), notebook_cells()
    with cellblock() as ours, bare_runsc() as runsc:
        for _ in range(rounds):
            for name, peer in ((OURS, ours), (GATEWAY, gateway), (RUNSC, runsc)):
                with closing(peer.start()) as kernel:
                    ours.server.wait_for_stock(ready=2)
                    if name == RUNSC:
                        bare_command = partial(kernel.run, BARE_COMMAND)
                        times["command"][RUNSC] += [timed_ms(bare_command) for _ in range(COMMANDS)]
                    cell_ms(kernel, PRELOAD if name == RUNSC else "import pandas, matplotlib.pyplot")
                    for title, (code, _) in FIRST_CELLS.items():
                        times[title][name].append(cell_ms(kernel, code))
                    if name != RUNSC:
                        times["prints"][name].append(cell_ms(kernel, PRINTS))
                    for _ in range(COMMANDS if name == OURS else 0):
                        times["command"][OURS].append(timed_ms(partial(kernel.command, "true"), 0))
                    for _ in range(COMMANDS if name == OURS else 0):
                        times["command"][WARM_CELL].append(timed_ms(partial(kernel.run, "1+1"), "2"))
            for name, peer in ((OURS, ours), (GATEWAY, gateway)):
                times["notebook"][name].append(first_result_ms(partial(WholeNotebook, peer), cells, True))
                ours.server.wait_for_stock(ready=2)
    times["notebook"][GATEWAY] = without_retries(times["notebook"][GATEWAY])
    return [
        Row("20,000 prints", times["prints"], GATEWAY, 1.5),
        *(Row(title, times[title], GATEWAY, target) for title, (_, target) in FIRST_CELLS.items()),
        Row("A whole notebook, from a new session", times["notebook"], GATEWAY, 0.6),
        Row("The command `true`", times["command"], WARM_CELL, 3),
    ]
