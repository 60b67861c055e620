"""Cellblock, Jupyter Kernel Gateway and bare ipykernel, in one run."""

import argparse
from pathlib import Path

from benchmarks import (
    cluster,
    company,
    databases,
    doors,
    fairness,
    functions,
    growth,
    hibernation,
    humaneval,
    idle,
    images,
    latency,
    load,
    many_files,
    oversight,
    report,
    starts,
    transfer,
    volumes,
    work,
)
from benchmarks.bare_runsc import runsc
from benchmarks.peers import unsandboxed

# The parts that need no peer. Each returns its report.
WITHOUT_PEERS = {
    "transfer": transfer,
    "hibernation": hibernation,
    "load": load,
    "doors": doors,
    "functions": functions,
    "oversight": oversight,
    "company": company,
    "fairness": fairness,
    "many_files": many_files,
    "growth": growth,
    "cluster": cluster,
    "volumes": volumes,
    "databases": databases,
    "images": images,
}
# The parts that return rows, for a table and the chart.
TIMINGS = {
    "starts": starts.measure,
    "docker": starts.on_docker,
    "latency": latency.measure,
    "work": work.measure,
}
PARTS = (*TIMINGS, "throughput", "humaneval", "idle", *WITHOUT_PEERS)
QUICK_ROUNDS = {"starts": 5, "latency": 2, "work": 2, "transfer": 3, "hibernation": 1}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", action="append", choices=PARTS, help="a part to run; by default, all")
    parser.add_argument("--quick", action="store_true", help="only the headline rows, in under five minutes")
    parser.add_argument("--chart", type=Path, help="write the timings as an SVG chart to this file")
    options = parser.parse_args()
    parts = options.only or (QUICK_ROUNDS if options.quick else PARTS)

    def rounds(part):
        return {"rounds": QUICK_ROUNDS[part]} if options.quick and part in QUICK_ROUNDS else {}

    def show(text):
        print(text, end="\n\n", flush=True)

    show(f"runsc {runsc().version}")
    with unsandboxed() as (gateway, bare):
        charted = []
        for part, measure in TIMINGS.items():
            if part in parts and (rows := measure(gateway, bare, **rounds(part))):
                show(report.table(rows))
                charted += rows
        if options.chart:
            options.chart.write_text(report.chart(charted))
        if "throughput" in parts:
            show(starts.throughput(gateway, bare))
        if "humaneval" in parts:
            show(humaneval.measure(gateway))
        if "idle" in parts:
            show(idle.measure(gateway))
    for part, module in WITHOUT_PEERS.items():
        if part in parts:
            show(module.measure(**rounds(part)))


main()
