"""Tuning of glibc's allocator. Under gVisor, mapping memory anew costs far more than reusing it.

With another C library, these do nothing.
"""

import ctypes

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_libc = ctypes.CDLL(None)


def reuse_blocks(largest_mb: int, keep_free_mb: int) -> None:
    """Have blocks of up to `largest_mb` come from the heap, and let that keep some freed memory for them."""
    if mallopt := getattr(_libc, "mallopt", None):
        mallopt(_M_MMAP_THRESHOLD, largest_mb << 20)
        mallopt(_M_TRIM_THRESHOLD, keep_free_mb << 20)


def give_back() -> None:
    """Return the heap's free pages to the system."""
    if trim := getattr(_libc, "malloc_trim", None):
        trim(0)
