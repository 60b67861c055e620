"""Has a question about files or ports answered by a process of the user's, which `kernels/queries` runs."""

import asyncio
import json
from typing import Any

from . import scripts
from .base import CallError
from .files import errors_as_refusals
from .jobs import Services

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


async def _run(services: Services, call: dict[str, Any]) -> tuple[int, str]:
    if (memory := scripts.memory_allowance(services.memory)) is None:
        raise CallError("ENOMEM", "The session has too little free memory for this")
    arguments = ["-S", scripts.path_of("launch.py"), "queries.main"]
    arguments += [call["name"], json.dumps(call["arguments"]), str(memory)]
    exit_code, output = await scripts.run(services.launcher, arguments, call["max_bytes"])
    if exit_code is None:
        raise CallError("EFBIG", f"The answer would have over {call['max_bytes']:,} bytes")
    return exit_code, output.decode(errors="replace")
