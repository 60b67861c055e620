"""OpenAI's HumanEval (MIT licence), through /v1/run, in batches, and in fresh Gateway kernels."""

import argparse
import time
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

from benchmarks.peers import cellblock, unsandboxed

CLIENTS, TASKS_A_TURN = 4, 41
BROKEN = "    return None\n"
GATEWAY, SINGLE, BATCH = "Kernel Gateway", "Cellblock, `/v1/run`", "Cellblock, a batch"
REUSING = "Cellblock, a batch with `reuse_sandboxes`"
TARGETS = {SINGLE: 1, BATCH: 2.5, REUSING: 2.5}


def programs(task):
    """Each with the status that it must end with."""
    checks = f"\n{task['test']}\ncheck({task['entry_point']})\n"
    return [
        ("ok", task["prompt"] + task["canonical_solution"] + checks),
        ("error", task["prompt"] + BROKEN + checks),
    ]


def run_batch(ours, codes, **options):
    """From the submission to the last page of results."""
    batch = ours.call("POST", "/v1/batches", {"runs": [{"code": code} for code in codes], **options})
    statuses, after = [], 0
    while after is not None:
        page = ours.call("GET", f"/v1/batches/{batch['id']}?wait=true&limit=1000&after={after}")
        statuses, after = statuses + [result["status"] for result in page["items"]], page["next"]
    return statuses


def measure(gateway, task_count=None):
    from human_eval.data import read_problems

    def on_gateway(code):
        with closing(gateway.start("slim")) as kernel:
            [reply] = [message for message in kernel.exchange(code) if message["msg_type"] == "execute_reply"]
        return reply["content"]["status"]

    tasks = list(read_problems().values())[:task_count]
    seconds, outcomes = defaultdict(float), defaultdict(Counter)
    with cellblock(default_image="slim") as ours, ThreadPoolExecutor(CLIENTS) as clients:

        def run_one(code):
            return ours.call("POST", "/v1/run", {"code": code})["status"]

        peers = {
            GATEWAY: lambda codes: clients.map(on_gateway, codes),
            SINGLE: lambda codes: clients.map(run_one, codes),
            BATCH: lambda codes: run_batch(ours, codes),
            REUSING: lambda codes: run_batch(ours, codes, reuse_sandboxes=True),
        }
        for start in range(0, len(tasks), TASKS_A_TURN):
            wanted, codes = zip(
                *(pair for task in tasks[start : start + TASKS_A_TURN] for pair in programs(task)),
                strict=True,
            )
            for name, run_all in peers.items():
                ours.server.wait_for_stock(ready=2)
                started = time.perf_counter()
                outcomes[name].update(zip(wanted, run_all(codes), strict=True))
                # What a turn took from the pool counts against it.
                ours.server.wait_for_stock(ready=2)
                seconds[name] += time.perf_counter() - started
    lines = [
        "| | Reference solutions that pass | Broken ones that fail | Programs a second | Ratio | Target |",
        "|---" * 6 + "|",
    ]
    for name, counts in outcomes.items():
        scores = " | ".join(f"{counts[status, status]} of {len(tasks)}" for status in ("ok", "error"))
        ratio, target = seconds[GATEWAY] / seconds[name], TARGETS.get(name)
        verdict = f"{target:g}x" + ", **missed**" * (ratio < target) if target else ""
        lines.append(
            f"| {name} | {scores} | {counts.total() / seconds[name]:.2f} | {ratio:.2f}x | {verdict} |"
        )
    return "\n".join([*lines, ""])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", type=int, help="how many of the 164 to run; by default, all")
    with unsandboxed() as (running_gateway, _):
        print(measure(running_gateway, parser.parse_args().tasks))
