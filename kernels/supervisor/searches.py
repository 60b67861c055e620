"""Searches files in a process of the user's, so that no pattern can hold up the supervisor or the host."""

import asyncio
import json
from typing import Any

from ..files.names import escape, unescape
from . import scripts
from .base import CallError
from .processes import Launcher

_MAX_REPLY_BYTES = 8 << 20
# The search keeps its own time limit. This is for its turn, its start, and a process that was stopped.
_SPARE_S = 10
_turns = asyncio.Semaphore(4)


async def search(launcher: Launcher, call: dict[str, Any]) -> dict[str, Any]:
    """Reply with the lines that match. The process is the user's to tamper with, so its reply is checked."""
    arguments = [
        "-S",
        scripts.path_of("search_files.py"),
        json.dumps(call | {"path": unescape(call["path"])}),
    ]
    try:
        async with asyncio.timeout(call["timeout_s"] + _SPARE_S), _turns:
            _, output = await scripts.run(launcher, arguments, _MAX_REPLY_BYTES)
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
