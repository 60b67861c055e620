"""The check that no user code is running, so that freezing the sandbox would hold nothing up."""

import asyncio
import os
from collections.abc import Collection
from contextlib import suppress

from . import procfs
from .kernel import Kernel
from .processes import all_processes

_ANSWER_WAIT_S = 1


def has_running_thread(pid: int) -> bool:
    """Return whether any thread of a process is running, according to /proc.

    Python cannot see the threads of C libraries. Those that only wait for work do not matter.
    """
    with suppress(OSError):
        for thread in os.listdir(procfs.path(f"{pid}/task")):
            with (
                suppress(OSError),
                open(procfs.path(f"{pid}/task/{thread}/stat"), "rb", buffering=0) as status,
            ):
                if status.read(256).rpartition(b") ")[2].startswith(b"R"):
                    return True
    return False


async def is_idle(kernels: Collection[Kernel], waiting: Collection[int]) -> bool:
    """Return whether the kernels have no work and no other process exists, but for those that are `waiting`.

    In doubt the answer is no, as with a third-party kernel, which cannot be asked.
    """
    processes = [kernel.process for kernel in kernels if kernel.process]
    if any(not p.is_ready or not p.is_builtin or has_running_thread(p.child.pid) for p in processes):
        return False
    known, with_helper = {process.child.pid for process in processes}, set[int]()
    for process in processes:
        try:
            async with asyncio.timeout(_ANSWER_WAIT_S):
                answer = (await process.send_request("control", "activity_request", {})).content
        except TimeoutError:
            return False
        if answer.get("has_work") is not False:
            return False
        if answer.get("helper"):
            with_helper.add(process.child.pid)
        process.drain()
    others = [
        process for process in all_processes() if process.pid not in known and process.pid not in waiting
    ]
    # A helper is known by its parent, since with root the kernel has another id for it than we have.
    parents = [process.parent for process in others]
    return len(parents) == len(with_helper.intersection(parents))
