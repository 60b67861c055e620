"""The calls that take a whole folder: reading it for an archive, and deleting it. Both reply many times."""

import asyncio
import errno
import os
import stat
import time
from collections.abc import Iterator
from contextlib import contextmanager

from ..files.entries import os_error
from ..files.reading import FolderReader, Limits
from ..files.removal import Removal
from ..link.channels import Channel
from .base import WORKSPACE
from .files import errors_as_refusals, open_path, user_access
from .slices import LONG_SLICE_S, run_in_slices

# The host waits only so long for each reply.
_MAX_SILENCE_S = 1.0


@contextmanager
def _opened_folder(path: str, flags: int) -> Iterator[int]:
    """Open a folder with the user's rights, for a block that may await."""
    with user_access():
        descriptor = open_path(path, flags | os.O_DIRECTORY)
    try:
        with errors_as_refusals():
            yield descriptor
    finally:
        os.close(descriptor)


class _Replies:
    """The replies to one call."""

    def __init__(self, channel: Channel) -> None:
        self._channel, self._sent_at = channel, time.monotonic()

    async def send(self, result: dict[str, object], *parts: bytes) -> None:
        self._channel.send_record({"result": result}, parts)
        await self._channel.write(b"")
        self._sent_at = time.monotonic()
        await asyncio.sleep(0)

    async def send_if_due(self, result: dict[str, object]) -> None:
        is_due = time.monotonic() - self._sent_at > _MAX_SILENCE_S
        await (self.send(result) if is_due else asyncio.sleep(0))


async def send_folder(channel: Channel, path: str, limits: dict[str, int], *, measure_only: bool) -> None:
    """Reply with a folder's totals, and then with batches of its entries and their contents."""
    replies = _Replies(channel)

    async def send_batch(*, is_last: bool = False) -> None:
        items, data = reader.take_batch()
        if items or is_last:
            await replies.send({"items": items, "is_last": is_last}, data)
        else:
            await replies.send_if_due({"items": [], "is_last": False})

    with _opened_folder(path, os.O_RDONLY) as folder:
        reader = FolderReader(folder, Limits._make(limits[name] for name in Limits._fields))
        totals = await run_in_slices(
            reader.measure(), lambda: replies.send_if_due({"totals": None}), LONG_SLICE_S
        )
        await replies.send({"totals": totals})
        if not measure_only:
            await run_in_slices(reader.read(), send_batch, LONG_SLICE_S)
            await send_batch(is_last=True)


async def delete_tree(channel: Channel, path: str) -> None:
    """Delete a path with all that is in it. The replies count what is gone, also before an error."""
    # Without its last slash, a link is not followed.
    parent, name = os.path.split(os.path.join(WORKSPACE, path).rstrip("/") or "/")
    replies, removal = _Replies(channel), Removal()

    def progress(*, is_last: bool = False) -> dict[str, object]:
        return {"deleted": removal.deleted, "is_last": is_last}

    with _opened_folder(parent, os.O_PATH) as folder:
        with user_access():
            _require_deletable(folder, name)
        try:
            await run_in_slices(
                removal.remove(folder, name), lambda: replies.send_if_due(progress()), LONG_SLICE_S
            )
        except OSError:
            await replies.send(progress())
            raise
        await replies.send(progress(is_last=True))


def _require_deletable(folder: int, name: str) -> None:
    """Refuse the workspace and the like before anything in them is deleted."""
    status = os.lstat(name or ".", dir_fd=folder)
    if os.path.samestat(status, os.stat(WORKSPACE)):
        raise os_error(errno.EINVAL, "The workspace itself cannot be deleted. Delete what is in it")
    if name in ("", ".", ".."):
        raise os_error(errno.EINVAL, "Name the folder to delete by its own name")
    if stat.S_ISDIR(status.st_mode) and status.st_dev != os.fstat(folder).st_dev:
        raise os_error(errno.EINVAL, "A mounted folder itself cannot be deleted. Delete what is in it")
