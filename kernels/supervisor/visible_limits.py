"""Showing the session's limits in the places from which libraries size their caches and thread pools.

Nothing here enforces a limit. The total in /proc/meminfo and sysinfo(2) is set by the host.
"""

import math
import os
import shutil
from contextlib import nullcontext, suppress

from . import user

_CGROUPS = "/sys/fs/cgroup"
_CPUS = "/sys/devices/system/cpu"
_PERIOD_US = 100_000
_WRITE_FLAGS = os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_NONBLOCK


def _write(folder: str, files: dict[str, object]) -> None:
    # Root may have put anything in their place, and then only its own libraries are misled.
    with suppress(OSError) if user.is_root() else nullcontext():
        for name, value in files.items():
            os.makedirs(os.path.dirname(path := f"{folder}/{name}"), exist_ok=True)
            with open(os.open(path, _WRITE_FLAGS, 0o644), "wb", buffering=0) as file:
                file.write(f"{value}\n".encode())


def _cpu_list(count: int) -> str:
    return f"0-{count - 1}" if count > 1 else "0"


def publish(memory_mb: int, cpus: float, possible: int) -> int:
    """Set the cgroup files, the CPUs online and the affinity that processes inherit. Return the CPU count."""
    count = min(math.ceil(cpus), possible)
    # gVisor's affinity is only for show: it ties no thread to a core of the host's.
    os.sched_setaffinity(0, range(count))
    online = _cpu_list(count)
    _write(_CPUS, {"online": online, "present": online, "possible": _cpu_list(possible)})
    for cpu in range(count, possible):
        shutil.rmtree(f"{_CPUS}/cpu{cpu}", ignore_errors=True)
    for cpu in range(count):
        topology = {"thread_siblings_list": cpu, "thread_siblings": f"{1 << cpu:x}"}
        _write(f"{_CPUS}/cpu{cpu}/topology", topology | {"core_siblings": f"{(1 << count) - 1:x}"})
    _write(
        _CGROUPS,
        {
            "memory/memory.limit_in_bytes": memory_mb << 20,
            "cpu/cpu.cfs_period_us": _PERIOD_US,
            "cpu/cpu.cfs_quota_us": round(cpus * _PERIOD_US),
            "cpuset/cpuset.cpus": online,
            # Much code looks only for cgroup v2's names.
            "memory.max": memory_mb << 20,
            "cpu.max": f"{round(cpus * _PERIOD_US)} {_PERIOD_US}",
        },
    )
    return count
