"""The host's end of the calls that take a whole folder. Each has many replies, and none is trusted."""

from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

from pydantic import BaseModel

from interpreter.common.archives.items import Batch, Items, Totals, reading_limits
from interpreter.sandbox.journal import Count
from interpreter.sandbox.supervisor import Replies, Supervisor


class _Measuring(BaseModel):
    """One of the first replies to `read_folder`. The last of them has the totals."""

    totals: Totals | None


class _Reading(BaseModel):
    """One of the later replies to `read_folder`."""

    items: Items
    is_last: bool


class _Deleting(BaseModel):
    """A reply to `delete_tree`."""

    deleted: Count
    is_last: bool


@asynccontextmanager
async def read_folder(
    supervisor: Supervisor, path: str, *, measure_only: bool = False
) -> AsyncIterator[tuple[Totals, AsyncIterator[Batch]]]:
    """Yield a folder's totals and, unless `measure_only`, an iterator of its batches."""
    arguments = {"path": path, "limits": reading_limits(), "measure_only": measure_only}
    async with supervisor.stream("read_folder", arguments) as replies:
        while (totals := (await replies.next(_Measuring))[0].totals) is None:
            replies.count_wait()
        yield totals, _batches(replies)


async def _batches(replies: Replies) -> AsyncIterator[Batch]:
    while True:
        reply, data = await replies.next(_Reading)
        if reply.items:
            yield Batch(reply.items, data)
        else:
            replies.count_wait()
        if reply.is_last:
            return


async def delete_tree(supervisor: Supervisor, path: str, on_progress: Callable[[int], None]) -> None:
    """Delete a path with all that is in it, with no time limit. `on_progress` is told how much is gone."""
    async with supervisor.stream("delete_tree", {"path": path}) as replies:
        while True:
            reply, _ = await replies.next(_Deleting)
            on_progress(reply.deleted)
            if reply.is_last:
                return
