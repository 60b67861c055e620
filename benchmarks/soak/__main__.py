"""Runs the soak tests. Exits 1 unless every count of faults is 0."""

import argparse
import asyncio
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

from benchmarks.soak import cluster, executions, saves
from tests.support.cluster import Cluster
from tests.support.server import Footprint, Server
from tests.support.stores import Stores

# The server is right to log this when a sandbox is killed as it starts.
KILLED_AS_IT_STARTED = "a sandbox could not start"


def run(soak, expected_error=None, **settings):
    """Run one part on a server of its own, print its counts, and return whether it found a fault."""
    footprint, started = Footprint(), time.monotonic()
    with tempfile.TemporaryDirectory() as folder:
        with Server(Path(folder), **settings) as server:
            descriptors_at_start = server.wait_for_stock(server.overrides["pool_size"]).descriptors()
            counts, faults = asyncio.run(soak(server, footprint))
            time.sleep(5)
            faults["leaked descriptors"] = max(0, server.descriptors() - descriptors_at_start)
            faults["leaked blobs and checkpoints"] = len(server.leftovers())
        errors = [error for error in server.errors() if error["message"] != expected_error]
        return report(counts, faults, footprint, errors, started)


def run_cluster(rounds, seed):
    footprint, started = Footprint(), time.monotonic()
    with Stores() as stores, tempfile.TemporaryDirectory() as folder:
        with Cluster(stores, Path(folder), **cluster.SETTINGS) as nodes:
            counts, faults = asyncio.run(cluster.soak(nodes.skip_image_upload(), footprint, rounds, seed))
        faults["broken audit chains"] = nodes.command("audit", "verify").returncode
        return report(counts, faults, footprint, nodes.errors(), started)


def report(counts, faults, footprint, errors, started):
    """Print a part's counts, and return whether it found a fault."""
    faults |= {
        "leaked processes": len(footprint.processes()),
        "leaked cgroups and folders": len(footprint.folders()),
        "errors in the server's log": len(errors),
    }
    print("| Count | |\n|---|---|")
    for name, count in {**dict(sorted(counts.items())), **faults}.items():
        print(f"| {name} | {count:,} |")
    print(*errors[:3], f"\nIt took {time.monotonic() - started:.0f} s.\n", sep="\n")
    return any(faults.values())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--only", choices=("executions", "saves", "cluster"), help="the part to run; by default, all"
    )
    parser.add_argument("--sessions", type=int, default=30, help="for the executions")
    parser.add_argument("--executions", type=int, default=5000)
    parser.add_argument("--rounds", type=int, default=25, help="for the saves")
    parser.add_argument("--cluster-rounds", type=int, default=2, help="how often each of its faults comes")
    parser.add_argument("--seed", type=int, default=1)
    options, has_failed = parser.parse_args(), False
    if options.only in (None, "executions"):
        sizes = {"sessions": options.sessions, "executions": options.executions}
        has_failed |= run(partial(executions.soak, **sizes, seed=options.seed), pool_size=0)
    if options.only in (None, "saves"):
        soak = partial(saves.soak, rounds=options.rounds, seed=options.seed)
        has_failed |= run(soak, KILLED_AS_IT_STARTED, pool_size=2, **saves.SETTINGS)
    if options.only in (None, "cluster"):
        has_failed |= run_cluster(options.cluster_rounds, options.seed)
    sys.exit(has_failed)


main()
