"""Resizes the thread pools of libraries that read the count of CPUs when they were loaded."""

import os
import sys
from collections.abc import Mapping
from contextlib import suppress


def resize(env: Mapping[str, str]) -> None:
    """Have Python and the loaded libraries follow these changed environment variables."""
    if "PYTHON_CPU_COUNT" in env:
        count = int(env["PYTHON_CPU_COUNT"])
        for name in ("cpu_count", "process_cpu_count"):
            if hasattr(os, name):
                setattr(os, name, lambda: count)
    if "OMP_NUM_THREADS" not in env:
        return
    threads = int(env["OMP_NUM_THREADS"])
    # These may be half imported, or be the user's own modules. No cell may fail for that.
    for module, setter in (("pyarrow", "set_cpu_count"), ("torch", "set_num_threads")):
        with suppress(Exception):
            getattr(sys.modules[module], setter)(threads)
    if "numpy" in sys.modules:
        with suppress(Exception):
            __import__("threadpoolctl").threadpool_limits(threads)
