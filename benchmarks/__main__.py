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
    humaneval,
    idle,
    images,
    latency,
    many_files,
    oversight,
    report,
    starts,
    transfer,
    volumes,
)
from benchmarks.peers import unsandboxed

# The parts that need no peer. Each returns its report.
WITHOUT_PEERS = {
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
PARTS = ("starts", "docker", "latency", "throughput", "humaneval", "idle", "transfer", *WITHOUT_PEERS)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", action="append", choices=PARTS, help="a part to run; by default, all")
    parser.add_argument("--chart", type=Path, help="write the table as an SVG chart to this file")
    options = parser.parse_args()
    parts = options.only or PARTS
    with unsandboxed() as (gateway, bare):
        timings = {"starts": starts.measure, "docker": starts.on_docker, "latency": latency.measure}
        rows = [row for part, measure in timings.items() if part in parts for row in measure(gateway, bare)]
        if rows:
            print(report.table(rows), end="\n\n", flush=True)
        if options.chart:
            options.chart.write_text(report.chart(rows))
        if "throughput" in parts:
            print(starts.throughput(gateway, bare), flush=True)
        if "humaneval" in parts:
            print(humaneval.measure(gateway), flush=True)
        if "idle" in parts:
            print(idle.measure(gateway), flush=True)
    if "transfer" in parts:
        transfer.main()
    for part, module in WITHOUT_PEERS.items():
        if part in parts:
            print(module.measure(), flush=True)


main()
