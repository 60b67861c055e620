"""Finds the TCP ports on which the user's processes listen."""

import os
from contextlib import suppress
from typing import Any

_LISTENING = "0A"
_BUILT_IN_KERNEL = b"/launch.py\0hooks."


def _listeners() -> dict[str, tuple[int, int]]:
    """Return each listening socket's inode and port, by what a descriptor of it links to."""
    found = {}
    for table in ("/proc/net/tcp", "/proc/net/tcp6"):
        with suppress(OSError), open(table) as file:
            for fields in map(str.split, file.readlines()[1:]):
                if fields[3] == _LISTENING:
                    found[f"socket:[{fields[9]}]"] = int(fields[9]), int(fields[1].rpartition(":")[2], 16)
    return found


def _ports_of(pid: int, listeners: dict[str, tuple[int, int]]) -> list[int]:
    own = set()
    for descriptor in os.listdir(f"/proc/{pid}/fd"):
        with suppress(OSError, KeyError):
            own.add(listeners[os.readlink(f"/proc/{pid}/fd/{descriptor}")])
    with open(f"/proc/{pid}/cmdline", "rb") as file:
        # ipykernel listens for its own forks, and gVisor numbers sockets in order. Later ones are a cell's.
        skipped = _BUILT_IN_KERNEL in file.read()
    return [port for _, port in sorted(own)[skipped:]]


def listening_ports() -> dict[str, Any]:
    """List the ports, each with a process that has it open. The supervisor's own are left out."""
    listeners, ports = _listeners(), dict[int, dict[str, Any]]()
    for pid in sorted(int(name) for name in os.listdir("/proc") if name.isdigit() and name != "1"):
        with suppress(OSError), open(f"/proc/{pid}/comm", errors="replace") as file:
            name = file.read().strip()
            for port in _ports_of(pid, listeners):
                ports.setdefault(port, {"port": port, "pid": pid, "process": name})
    return {"ports": [ports[port] for port in sorted(ports)]}
