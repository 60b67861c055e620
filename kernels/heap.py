"""Tuning of glibc's allocator. Under gVisor, mapping memory anew costs far more than reusing it."""

import ctypes

LARGEST_REUSED = 31 << 20
"""glibc maps a larger block on its own, whatever has gone before."""


def reuse_blocks(size: int) -> None:
    """Have blocks of up to this size come from the heap, which then keeps up to twice as much free.

    glibc does that by itself once it has freed such a block. So `MALLOC_` variables still take precedence.
    """
    bytes(size)


def give_back() -> None:
    """Return the heap's free pages to the system."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
