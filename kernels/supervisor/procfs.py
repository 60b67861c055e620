"""Paths in the supervisor's own /proc, where it finds itself and all processes by the ids that it knows."""

import os
from collections.abc import Iterator

_folder = "/proc"


def path(name: str) -> str:
    return f"{_folder}/{name}"


def pids(folder: str) -> Iterator[int]:
    """Yield the processes of a /proc, but for its PID 1."""
    return (int(name) for name in os.listdir(folder) if name.isdigit() and name != "1")


def keep_as_working_folder() -> None:
    """Reach /proc through the working folder from now on, so that another can be mounted in its place."""
    global _folder
    os.chdir("/proc")
    _folder = "."
