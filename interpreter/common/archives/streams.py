"""Sends archives as streams, compressed in threads, and only a few at a time."""

import posixpath
from collections.abc import AsyncGenerator, AsyncIterator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from typing import NamedTuple

from interpreter.common.archives import items
from interpreter.common.archives.writer import ZipWriter
from interpreter.common.limits import MIB
from interpreter.common.tasks import in_thread
from interpreter.errors import TooMany

# Threads of their own, so that archives hold up no other blocking work.
_THREADS = ThreadPoolExecutor(4, "archive")
_MAX_STEM_CHARS = 200


class Archive(NamedTuple):
    """A zip that is about to be sent."""

    name: str
    """A name for its file."""
    totals: items.Totals
    chunks: AsyncIterator[bytes]
    """Its bytes. If this raises, those that came before are no whole zip."""


def file_name(path: str, top: str) -> str:
    """Return the name for the zip of the folder at `path`. `top` is that of the folder it starts from."""
    name = posixpath.basename(posixpath.normpath(path))
    return f"{(name if name.strip('.') else top)[:_MAX_STEM_CHARS]}.zip"


async def zipped(batches: AsyncIterator[items.Batch]) -> AsyncGenerator[bytes, None]:
    """Yield the zip of a folder's batches. It is finished only if they end without an error."""
    with closing(ZipWriter()) as writer:
        async for batch in batches:
            if chunk := await in_thread(writer.add, batch, threads=_THREADS):
                yield bytes(chunk)
        end = await in_thread(writer.finish, threads=_THREADS)
    del writer
    for start in range(0, len(end), MIB):
        yield bytes(end[start : start + MIB])


class ArchiveSlots:
    """Counts the archives of one session or volume, as each holds its list of entries in memory."""

    def __init__(self) -> None:
        self._taken = 0

    @contextmanager
    def take(self) -> Iterator[None]:
        if self._taken >= items.MAX_AT_ONCE:
            message = f"{items.MAX_AT_ONCE} of its folders are being downloaded. Wait for one to end."
            raise TooMany("too_many_requests", message, retry_after_s=1)
        self._taken += 1
        try:
            yield
        finally:
            self._taken -= 1
