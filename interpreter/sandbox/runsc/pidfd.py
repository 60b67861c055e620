"""Process file descriptors (pidfds). Conda's builds of Python lack the standard library's calls."""

import ctypes
import os

# The same on every architecture.
_SEND_SIGNAL, _OPEN = 424, 434
_libc = ctypes.CDLL(None, use_errno=True)


def _syscall(*arguments: int) -> int:
    result: int = _libc.syscall(*map(ctypes.c_long, arguments))
    if result < 0:
        raise OSError(number := ctypes.get_errno(), os.strerror(number))
    return result


def open_process(pid: int) -> int:
    return _syscall(_OPEN, pid, 0)


def send_signal(descriptor: int, number: int) -> None:
    _syscall(_SEND_SIGNAL, descriptor, number, 0, 0)
