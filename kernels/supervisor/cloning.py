"""Preparing a sandbox for a checkpoint or as a template, and making a clone differ from its original."""

import asyncio
import json
import time
from collections.abc import Mapping

from . import messages, procfs
from .base import CallError
from .cells import Cell
from .jobs import Services
from .kernel import Kernel

_SYN_SENT_OR_RECEIVED = ("02", "03")
_HANDSHAKE_WAIT_S = 1.5
_PRELOAD = "__import__('_cellblock.hooks.preload', fromlist=['run']).run({})"
# After a restore, each page costs a fault on its first use. This takes a short cell's faults early.
_TOUCH_PAGES = "get_ipython().display_formatter.format(1 + 1) and None"


def _has_tcp_handshake() -> bool:
    for name in ("tcp", "tcp6"):
        with open(procfs.path(f"self/net/{name}")) as table:
            if any(line.split()[3] in _SYN_SENT_OR_RECEIVED for line in table):
                return True
    return False


async def require_restorable() -> None:
    """Wait for TCP handshakes to finish, and raise `CallError` if one does not.

    gVisor saves a connection that is being made, and then waits for ever when it restores it.
    """
    deadline = time.monotonic() + _HANDSHAKE_WAIT_S
    while _has_tcp_handshake():
        if time.monotonic() > deadline:
            raise CallError("not_restorable", "it has a TCP connection that is waiting for a full listener")
        await asyncio.sleep(0.1)


async def warm_up(services: Services, kernel: Kernel, *, preload: bool, memory_mb: int) -> None:
    """Run a warm-up cell that leaves no variable, history or execution count."""
    python = _PRELOAD.format(memory_mb) if preload else _TOUCH_PAGES
    content = {
        "code": python if kernel.language == "python" else ":",
        "silent": preload,
        "store_history": False,
        "allow_stdin": False,
        "stop_on_error": False,
    }
    call = {"job": "warm-up", "timeout_s": services.start_timeout_s}
    cell = Cell(services, kernel, call, messages.compose("execute_request", content))
    await cell.run()
    kernel.has_state = False
    if (reply := cell.reply.content if cell.reply else {}).get("status") != "ok":
        why = json.dumps([reply.get("ename"), reply.get("evalue")])[:500] if reply else "the kernel ended"
        raise CallError("warm_up_failed", f"its libraries could not be preloaded: {why}")


async def reinitialize(
    services: Services, kernel: Kernel, env: Mapping[str, str], *, reseed: bool, is_unused: bool
) -> None:
    """Give a cloned built-in kernel its own keys, environment and, if asked, random state."""
    process = kernel.process
    if process is None or not process.is_ready or not process.is_builtin:
        return
    try:
        async with asyncio.timeout(services.start_timeout_s):
            await process.reinitialize(env, reseed=reseed, is_unused=is_unused)
    except TimeoutError:
        raise CallError("kernel_busy", "a kernel did not answer") from None
