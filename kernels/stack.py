"""A workaround that keeps Python calls cheap at every stack depth.

CPython maps its frame stack in chunks of 16 KiB, and unmaps one as soon as it is empty. A loop whose calls
cross a chunk's edge pays for both each time: under gVisor, 2,000 times the cost of the call.
"""

from collections.abc import Callable


def with_deep_stack(work: Callable[[], object]) -> None:
    """Call `work` with about 512 KiB of frame stack already mapped.

    Chunks are powers of two, so a frame of just over 512 KiB leaves as much again for the frames above it.
    """
    work()


with_deep_stack.__code__ = with_deep_stack.__code__.replace(co_stacksize=1 << 16)
