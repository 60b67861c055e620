"""The threads in which the backend starts processes, and reads and writes cgroups and folders."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from interpreter.common.tasks import in_thread

Outcome = TypeVar("Outcome")

# A pool of their own, so that these short steps never wait behind saves.
_THREADS = ThreadPoolExecutor(8, thread_name_prefix="runsc")


async def in_host_thread(work: Callable[..., Outcome], *arguments: Any) -> Outcome:
    """Call a function that blocks briefly on the host's kernel. If cancelled, still wait for it."""
    return await in_thread(work, *arguments, threads=_THREADS)
