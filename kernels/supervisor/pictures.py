"""Scales a picture for a model in a process of the user's, so that the host never has to decode one."""

import asyncio
import base64
from typing import Any

from ..files.names import unescape
from . import scripts
from .base import CallError
from .jobs import Services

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
    if (memory := scripts.memory_allowance(services.memory)) is None:
        raise CallError("not_scaled", "the session has too little free memory")
    arguments = [scripts.path_of("scale_picture.py"), str(call["side"]), str(call["max_bytes"]), str(memory)]
    arguments += [unescape(call["path"])] if call["path"] else []
    exit_code, output = await scripts.run(services.launcher, arguments, call["max_bytes"], data)
    if exit_code != 0:
        reason = output[:200].decode(errors="replace").strip() if exit_code == 1 else ""
        raise CallError("not_scaled", reason or "the decoder failed")
    return output
