"""Streams one sandbox's workspace into another's. Nothing of it touches the host's disk."""

import asyncio
import errno
import os
from collections.abc import AsyncIterator

from interpreter.errors import Conflict
from interpreter.models import Limits
from interpreter.sandbox.supervisor import Refused
from interpreter.sessions.provisioning.connected_sandbox import ConnectedSandbox
from interpreter.sessions.provisioning.save_writer import largest_archive

_CHUNKS_IN_FLIGHT = 4


async def copy_workspace(
    source: ConnectedSandbox, target: ConnectedSandbox, source_limits: Limits, target_limits: Limits
) -> int:
    """Fill an empty workspace with another's files. Return how many could not be read."""
    max_bytes, queue = largest_archive(source_limits), asyncio.Queue[bytes](_CHUNKS_IN_FLIGHT)

    async def pack() -> int:
        packed = await source.supervisor.pack_workspace(max_bytes, queue.put)
        await queue.put(b"")
        return packed.left_out

    async def chunks() -> AsyncIterator[bytes]:
        while chunk := await queue.get():
            yield chunk

    async def unpack() -> None:
        try:
            await target.supervisor.unpack_workspace(chunks(), is_first=True)
        except Refused as refusal:
            if os.strerror(errno.ENOSPC) not in refusal.message:
                raise
            message = f"Nothing was changed: the workspace's files do not fit in {target_limits.disk_mb} MB."
            raise Conflict("disk_in_use", f"{message} Delete some first.") from None

    try:
        async with asyncio.timeout(source.copy_timeout_s(max_bytes)), asyncio.TaskGroup() as tasks:
            packing = tasks.create_task(pack())
            tasks.create_task(unpack())
    except ExceptionGroup as failures:
        raise failures.exceptions[0] from None
    return packing.result()
