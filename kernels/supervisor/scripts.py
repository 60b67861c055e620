"""Runs one of our own scripts as the user, so that no file can hold up or mislead the supervisor."""

import os
from collections.abc import Sequence
from contextlib import suppress

from ..link.pipe import ready
from .base import WORKSPACE
from .memory_guard import MemoryGuard
from .output import user_pipe
from .processes import Launcher, kill_process_tree

# What is left to the session, so that the memory guard has no cause to kill.
_SPARE_BYTES = 32 << 20
_LEAST_BYTES = 64 << 20


def path_of(script: str) -> str:
    return os.path.join(os.path.dirname(os.path.dirname(__file__)), script)


def memory_allowance(memory: MemoryGuard) -> int | None:
    """Return how many bytes a script may use, or None if the session has too few free."""
    allowance = memory.free_bytes() - _SPARE_BYTES
    return allowance if allowance >= _LEAST_BYTES else None


async def run(
    launcher: Launcher, arguments: Sequence[str], max_bytes: int, data: bytes = b""
) -> tuple[int | None, bytes]:
    """Run Python with `data` as its input. Return its exit code, or None past `max_bytes`, and its output."""
    # Isolated, or a file in the workspace could have code run that no guard has seen.
    argv = [launcher.python, "-I", *arguments]
    (stdin, writing), (reading, stdout) = user_pipe(), user_pipe()
    child, output = None, bytearray()
    try:
        try:
            child = launcher.start(argv, {}, WORKSPACE, (stdin, stdout, os.open(os.devnull, os.O_WRONLY)))
            await _write(writing, data)
        finally:
            os.close(writing)
        while len(output) <= max_bytes:
            await ready(reading)
            if not (chunk := os.read(reading, 1 << 20)):
                await child.exited.wait()
                return child.exit_code, bytes(output)
            output += chunk
        return None, bytes(output)
    finally:
        os.close(reading)
        if child and not child.exited.is_set():
            kill_process_tree(child.pid)


async def _write(descriptor: int, data: bytes) -> None:
    os.set_blocking(descriptor, False)
    view = memoryview(data)
    with suppress(BrokenPipeError):
        while view:
            await ready(descriptor, writing=True)
            with suppress(BlockingIOError):
                view = view[os.write(descriptor, view) :]
