"""Searches files in a process of the user's, so that no pattern can hold up the supervisor or the host."""

import asyncio
import json
import os
import sys
from typing import Any

from ..files.names import escape, unescape
from ..link.pipe import ready
from .base import WORKSPACE, CallError
from .output import user_pipe
from .processes import Launcher, kill_process_tree

_SCRIPT = os.path.join(os.path.dirname(os.path.dirname(__file__)), "search_files.py")
_MAX_REPLY_BYTES = 8 << 20
# The search keeps its own time limit. This is for its turn, its start, and a process that was stopped.
_SPARE_S = 10
_turns = asyncio.Semaphore(4)


async def search(launcher: Launcher, call: dict[str, Any]) -> dict[str, Any]:
    """Reply with the lines that match. The process is the user's to tamper with, so its reply is checked."""
    try:
        async with asyncio.timeout(call["timeout_s"] + _SPARE_S), _turns:
            output = await _run(launcher, json.dumps(call | {"path": unescape(call["path"])}))
    except TimeoutError:
        raise CallError("search_failed", "The search did not end in time") from None
    except OSError as error:
        raise CallError("search_failed", f"No process could be started ({error.strerror})") from None
    try:
        if error_reply := (reply := json.loads(output)).get("error"):
            raise CallError(str(error_reply["code"])[:64], escape(error_reply["message"]))
        result: dict[str, Any] = reply["result"]
        result["last_path"] = escape(result["last_path"])
        for match in result["matches"]:
            match["path"] = escape(match["path"])
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        raise CallError("search_failed", "The search was killed, perhaps for lack of memory") from None
    return result


async def _run(launcher: Launcher, call: str) -> bytes:
    reading, stdout = user_pipe()
    child, output = None, bytearray()
    try:
        stdio = (os.open(os.devnull, os.O_RDONLY), stdout, os.open(os.devnull, os.O_WRONLY))
        # Isolated, or a file in the workspace could have code run that no guard has seen.
        child = launcher.start([sys.executable, "-I", "-S", _SCRIPT, call], {}, WORKSPACE, stdio)
        while len(output) <= _MAX_REPLY_BYTES:
            await ready(reading)
            if not (chunk := os.read(reading, 1 << 20)):
                await child.exited.wait()
                break
            output += chunk
    finally:
        os.close(reading)
        if child and not child.exited.is_set():
            kill_process_tree(child.pid)
    return bytes(output)
