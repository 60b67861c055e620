"""Has a question about files or ports answered by a process of the user's, which `kernels/queries` runs."""

import asyncio
import json
import os
import sys
from typing import Any

from ..link.pipe import ready
from .base import WORKSPACE, CallError
from .files import errors_as_refusals
from .jobs import Services
from .output import user_pipe
from .processes import kill_process_tree

_LAUNCHER = os.path.join(os.path.dirname(os.path.dirname(__file__)), "launch.py")
# What is left to the session, so that the memory guard has no cause to kill.
_SPARE_BYTES = 32 << 20
_LEAST_BYTES = 64 << 20
_few_at_a_time = asyncio.Semaphore(2)


async def answer(services: Services, call: dict[str, Any]) -> dict[str, Any]:
    """Reply with the answer as JSON text, which only the host parses."""
    try:
        async with asyncio.timeout(call["timeout_s"]), _few_at_a_time:
            with errors_as_refusals():
                exit_code, output = await _run(services, call)
    except TimeoutError:
        raise CallError("ETIMEDOUT", f"This took over {call['timeout_s']} s") from None
    if exit_code == 0:
        return {"answer": output}
    code, _, message = output[:500].strip().partition(" ")
    raise CallError(code, message) if message else CallError("EIO", "The process that was to look has failed")


async def _run(services: Services, call: dict[str, Any]) -> tuple[int | None, str]:
    if (memory := services.memory.free_bytes() - _SPARE_BYTES) < _LEAST_BYTES:
        raise CallError("ENOMEM", "The session has too little free memory for this")
    # Isolated, or a file in the workspace could have code run that no guard has seen.
    argv = [sys.executable, "-I", "-S", _LAUNCHER, "queries.main"]
    argv += [call["name"], json.dumps(call["arguments"]), str(memory)]
    (reading, stdout), child, output = user_pipe(), None, bytearray()
    try:
        stdio = (os.open(os.devnull, os.O_RDONLY), stdout, os.open(os.devnull, os.O_WRONLY))
        child = services.launcher.start(argv, {}, WORKSPACE, stdio)
        while len(output) <= call["max_bytes"]:
            await ready(reading)
            if not (chunk := os.read(reading, 1 << 20)):
                await child.exited.wait()
                return child.exit_code, output.decode(errors="replace")
            output += chunk
        raise CallError("EFBIG", f"The answer would have over {call['max_bytes']:,} bytes")
    finally:
        os.close(reading)
        if child and not child.exited.is_set():
            kill_process_tree(child.pid)
