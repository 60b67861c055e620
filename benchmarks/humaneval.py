"""OpenAI's HumanEval (MIT licence), each program in a fresh sandbox or a fresh Gateway kernel."""

import time
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

from benchmarks.peers import cellblock

CLIENTS, TASKS_A_TURN = 4, 41
BROKEN = "    return None\n"


def programs(task):
    """Each with the status that it must end with."""
    checks = f"\n{task['test']}\ncheck({task['entry_point']})\n"
    return [
        ("ok", task["prompt"] + task["canonical_solution"] + checks),
        ("error", task["prompt"] + BROKEN + checks),
    ]


def measure(gateway):
    from human_eval.data import read_problems

    def on_gateway(code):
        with closing(gateway.start("slim")) as kernel:
            [reply] = [message for message in kernel.exchange(code) if message["msg_type"] == "execute_reply"]
        return reply["content"]["status"]

    tasks, seconds, outcomes = list(read_problems().values()), defaultdict(float), defaultdict(Counter)
    with cellblock(default_image="slim") as ours, ThreadPoolExecutor(CLIENTS) as clients:
        peers = {
            "Cellblock": lambda code: ours.call("POST", "/v1/run", {"code": code})["status"],
            "Kernel Gateway": on_gateway,
        }
        for start in range(0, len(tasks), TASKS_A_TURN):
            wanted, codes = zip(
                *(pair for task in tasks[start : start + TASKS_A_TURN] for pair in programs(task)),
                strict=True,
            )
            for name, run in peers.items():
                ours.server.wait_for_stock(ready=2)
                started = time.perf_counter()
                outcomes[name].update(zip(wanted, clients.map(run, codes), strict=True))
                # What a turn took from the pool counts against it.
                ours.server.wait_for_stock(ready=2)
                seconds[name] += time.perf_counter() - started
    lines = [
        "| | Reference solutions that pass | Broken ones that fail | Programs a second |",
        "|---" * 4 + "|",
    ]
    for name, counts in outcomes.items():
        scores = " | ".join(f"{counts[status, status]} of {len(tasks)}" for status in ("ok", "error"))
        lines.append(f"| {name} | {scores} | {counts.total() / seconds[name]:.2f} |")
    ratio = seconds["Kernel Gateway"] / seconds["Cellblock"]
    return "\n".join([*lines, "", f"That is {ratio:.2f}x Kernel Gateway; the target is 1x.", ""])
