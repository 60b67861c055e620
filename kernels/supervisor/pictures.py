"""Scales a picture for a model in a process of the user's, so that the host never has to decode one."""

import asyncio
import base64
import os
import sys
from contextlib import suppress
from typing import Any

from ..files.names import unescape
from ..link.pipe import ready
from .base import WORKSPACE, CallError
from .jobs import Services
from .output import user_pipe
from .processes import kill_process_tree

_SCRIPT = os.path.join(os.path.dirname(os.path.dirname(__file__)), "scale_picture.py")
# What is left to the session, so that the memory guard has no cause to kill.
_SPARE_BYTES = 32 << 20
_LEAST_BYTES = 64 << 20
_one_at_a_time = asyncio.Lock()


async def scale(services: Services, call: dict[str, Any], data: bytes) -> dict[str, Any]:
    """Scale the file at `path`, or else `data`. Reply with the new picture as base64."""
    try:
        async with asyncio.timeout(call["timeout_s"]), _one_at_a_time:
            return {"data": base64.b64encode(await _run(services, call, data)).decode()}
    except TimeoutError:
        raise CallError("not_scaled", f"it took over {call['timeout_s']} s") from None
    except OSError as error:
        raise CallError("not_scaled", f"no process could be started ({error.strerror})") from None


async def _run(services: Services, call: dict[str, Any], data: bytes) -> bytes:
    if (memory := services.memory.free_bytes() - _SPARE_BYTES) < _LEAST_BYTES:
        raise CallError("not_scaled", "the session has too little free memory")
    # Isolated, or a file in the workspace could have code run that no guard has seen.
    argv = [sys.executable, "-I", _SCRIPT, str(call["side"]), str(call["max_bytes"]), str(memory)]
    argv += [unescape(call["path"])] if call["path"] else []
    (stdin, writing), (reading, stdout) = user_pipe(), user_pipe()
    child, output = None, bytearray()
    try:
        stdio = (stdin, stdout, os.open(os.devnull, os.O_WRONLY))
        try:
            child = services.launcher.start(argv, {}, WORKSPACE, stdio)
            await _write(writing, data)
        finally:
            os.close(writing)
        while len(output) <= call["max_bytes"]:
            await ready(reading)
            if not (chunk := os.read(reading, 1 << 20)):
                await child.exited.wait()
                break
            output += chunk
    finally:
        os.close(reading)
        if child and not child.exited.is_set():
            kill_process_tree(child.pid)
    if child.exit_code != 0:
        reason = output[:200].decode(errors="replace").strip() if child.exit_code == 1 else ""
        raise CallError("not_scaled", reason or "the decoder failed")
    return bytes(output)


async def _write(descriptor: int, data: bytes) -> None:
    os.set_blocking(descriptor, False)
    view = memoryview(data)
    with suppress(BrokenPipeError):
        while view:
            await ready(descriptor, writing=True)
            with suppress(BlockingIOError):
                view = view[os.write(descriptor, view) :]
