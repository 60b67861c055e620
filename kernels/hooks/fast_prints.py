"""Sends each piece of text by the pipe or by the print buffer, so that a flood is cheap and in order.

A write that follows its thread's last in less time than a write to the pipe takes can join that one's run:
nothing that the thread did in between, such as a child's output or C's `printf`, can have reached the pipe.
"""

import os
import socket
from collections.abc import Callable
from threading import Lock, get_ident
from time import perf_counter_ns

from .. import print_buffer
from ..inband import PacketKind

_RUN_KINDS = {PacketKind.STDOUT: PacketKind.STDOUT_RUN, PacketKind.STDERR: PacketKind.STDERR_RUN}
# So many writes are timed before the buffer is used. Most kernels thus never touch it.
_TIMED_WRITES = 200
_LONGEST_GAP_NS = 10_000
# The supervisor stops polling after a pause ten times as long.
_STALL_NS = 1_000_000


def _receive_buffer() -> print_buffer.Writer:
    """Map the buffer, whose descriptor the supervisor has sent on stdin."""
    with socket.socket(fileno=os.dup(0)) as stdin:
        [descriptor] = socket.recv_fds(stdin, 1, 1)[1]
    try:
        return print_buffer.Writer(descriptor)
    finally:
        os.close(descriptor)


class FastPrints:
    """Writes a kernel's stdout and stderr, using the print buffer in a flood. A forked child must not."""

    def __init__(self, send_packet: Callable[[PacketKind, bytes, bytes], None]) -> None:
        self._send_packet, self._buffer = send_packet, _receive_buffer()
        self._lock = Lock()
        self._writes_to_time = _TIMED_WRITES
        self._gap_ns = _LONGEST_GAP_NS
        """Half of the time that the quickest write to the pipe took."""
        self._run: tuple[PacketKind, bytes, int] | None = None
        self._last_write_ns = 0

    def write(self, kind: PacketKind, owner: bytes, text: bytes) -> None:
        # Without waiting, as a signal's handler may print while its own thread has the lock.
        if not self._writes_to_time and print_buffer.SEPARATOR not in text and self._lock.acquire(False):
            try:
                run, now = (kind, owner, get_ident()), perf_counter_ns()
                if (
                    run == self._run
                    and now - self._last_write_ns < self._gap_ns
                    and self._buffer.append(text)
                ):
                    self._last_write_ns = now
                    if perf_counter_ns() - now > _STALL_NS:
                        self._start_run(run, b"")
                    return
                if self._start_run(run, text):
                    return
            finally:
                self._lock.release()
        if text:
            self._send_timed(kind, owner, text)

    def _start_run(self, run: tuple[PacketKind, bytes, int], text: bytes) -> bool:
        """Start a run and announce it. Return False if the buffer has no room."""
        self._run = None
        if (position := self._buffer.start_run(text)) is None:
            return False
        self._send_timed(_RUN_KINDS[run[0]], run[1], position)
        self._run, self._last_write_ns = run, perf_counter_ns()
        return True

    def _send_timed(self, kind: PacketKind, owner: bytes, data: bytes) -> None:
        started = perf_counter_ns()
        self._send_packet(kind, owner, data)
        self._gap_ns = min(self._gap_ns, (perf_counter_ns() - started) // 2)
        self._writes_to_time = max(0, self._writes_to_time - 1)
