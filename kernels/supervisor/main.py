"""The supervisor's entry point."""

import asyncio
import ctypes
import os
import selectors
import sys
import time
import traceback
from collections.abc import Callable
from typing import Any

from .. import heap
from ..link.endpoints import SandboxEndpoint
from ..link.pipe import BytePipe, DescriptorPipe
from . import forking, user
from .base import CallError, libc
from .service import Service

_PR_SET_DUMPABLE = 4
_SYSLOG_READ_ALL = 3
_MIN_POLL_INTERVAL_S = 0.002


class _ThrottledSelector(selectors.EpollSelector):
    """An epoll selector that skips a non-blocking poll if the last poll was very recent.

    asyncio polls between any two steps of a task, and under gVisor a poll costs more than most steps.
    """

    _polled_at = 0.0

    def select(self, timeout: float | None = None) -> list[tuple[selectors.SelectorKey, int]]:
        if timeout == 0 and time.monotonic() - self._polled_at < _MIN_POLL_INTERVAL_S:
            return []
        events = super().select(timeout)
        self._polled_at = time.monotonic()
        return events


def _exit_on_unhandled_error(_: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
    """Print an unhandled exception and exit.

    A supervisor in an unknown state might leave a job without an end. The host replaces a dead one.
    """
    error = context.get("exception")
    if isinstance(error, CallError):
        # The reply to a call whose host has gone.
        return
    print(
        context["message"], *traceback.format_exception(error) if error else (), file=sys.stderr, flush=True
    )
    os._exit(70)


async def _supervise(wrap_stdio: Callable[[BytePipe], BytePipe]) -> None:
    asyncio.get_running_loop().set_exception_handler(_exit_on_unhandled_error)
    link = os.dup(0), os.dup(1)
    pipe = wrap_stdio(DescriptorPipe(*link))
    # Nothing that is printed by mistake may reach the link.
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    if user.is_root():
        from .root.descriptors import PrivateDescriptors

        forking.withholding_descriptors = PrivateDescriptors([*link, 1, 2]).withheld
    await SandboxEndpoint(pipe, Service().on_open).closed.wait()


def _is_on_gvisor() -> bool:
    log = ctypes.create_string_buffer(4096)
    libc.klogctl(_SYSLOG_READ_ALL, log, len(log))
    return b"Starting gVisor" in log.value


def main(wrap_stdio: Callable[[BytePipe], BytePipe] = lambda stdio: stdio) -> None:
    """Serve the link on stdin and stdout until it closes."""
    if "CELLBLOCK_REQUIRE_GVISOR" in os.environ and not _is_on_gvisor():
        sys.exit("The container's runtime is not gVisor.")
    libc.prctl(_PR_SET_DUMPABLE, 0, 0, 0, 0)
    os.umask(0o022)
    # Or the buffer of each read would be mapped and unmapped.
    heap.reuse_blocks(largest_mb=4, keep_free_mb=8)
    if layer_mb := os.environ.get("CELLBLOCK_ROOT_LAYER_MB"):
        from .root.setup import set_up

        forking.init_pid = set_up(int(layer_mb))
    user.prepare_folders()
    with asyncio.Runner(loop_factory=lambda: asyncio.SelectorEventLoop(_ThrottledSelector())) as runner:
        runner.run(_supervise(wrap_stdio))
