"""Hibernating a session with 1 GB of random floats, against writing 1 GB to the same disk."""

import os
from collections import defaultdict
from contextlib import closing
from functools import partial

from benchmarks.bare_runsc import bare_runsc
from benchmarks.peers import cellblock
from benchmarks.report import OURS, RUNSC, Row, table, timed_ms

ARRAYS = "import numpy; arrays = [numpy.random.rand(12_500_000) for _ in range(10)]\nlen(arrays)"
DISK = "Writing to the disk"


def write_gigabyte(path):
    block = os.urandom(10**6)
    with path.open("wb") as file:
        file.writelines([block] * 1000)
        file.flush()
        os.fsync(file.fileno())


def measure(rounds=5):
    """A bare runsc only copies the memory to a tmpfs, which must be over before anything can be stored."""
    times = defaultdict(list)
    with cellblock(pool_size=0) as ours, bare_runsc() as runsc:
        for _ in range(rounds):
            with closing(ours.start()) as session:
                assert session.run(ARRAYS) == "10"
                times[OURS].append(timed_ms(session.hibernate))
            times[DISK].append(timed_ms(partial(write_gigabyte, ours.server.data_dir / "gigabyte")))
            (ours.server.data_dir / "gigabyte").unlink()
            with closing(runsc.start()) as sandbox:
                sandbox.run(ARRAYS)
                times[RUNSC].append(timed_ms(lambda sandbox=sandbox: bool(sandbox.checkpoint()), True))
            runsc.remove_checkpoints()
            os.sync()
    return table([Row("Hibernating 1 GB of arrays", times, DISK, 2)])
