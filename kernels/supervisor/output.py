"""Reading of output pipes, and merging of their bytes into chunks of valid text."""

import asyncio
import codecs
import fcntl
import os
from collections import defaultdict
from collections.abc import Awaitable, Callable
from contextlib import suppress

from ..link.pipe import ready
from .base import spawn
from .user import as_user

_PIPE_SIZE = 256 * 1024
_CHUNK_CHARS = 32 * 1024
_BATCH_DELAY_S = 0.015
_MERGE_WINDOW_S = 0.01


def user_pipe() -> tuple[int, int]:
    """Create a pipe that the user owns, which opening /dev/stdout needs."""
    with as_user():
        return os.pipe()


class OutputPipe:
    """A pipe for a process's output, read in the background.

    It is read until its last writer is gone, which may be long after the process that it was made for.
    """

    def __init__(
        self, on_data: Callable[[bytes], None], wait_for_room: Callable[[], Awaitable[None]]
    ) -> None:
        self._reading, self.writing = user_pipe()
        fcntl.fcntl(self._reading, fcntl.F_SETPIPE_SZ, _PIPE_SIZE)
        os.set_blocking(self._reading, False)
        self.on_data = on_data
        self._at_end = False
        self._last_read = 0
        spawn(self._read_loop(wait_for_room))

    async def _read_loop(self, wait_for_room: Callable[[], Awaitable[None]]) -> None:
        while not self._at_end:
            await ready(self._reading)
            # Each wake-up is costly under gVisor, so small writes are batched. A cell's end does not wait.
            if self._last_read < _PIPE_SIZE // 8:
                await asyncio.sleep(_BATCH_DELAY_S)
            await wait_for_room()
            self.drain()
        os.close(self._reading)

    def drain(self) -> bool:
        """Read what the pipe holds now, and no more: a writer may never stop. Return whether it held any."""
        if self._at_end:
            return False
        self._last_read = 0
        with suppress(BlockingIOError):
            if data := os.read(self._reading, _PIPE_SIZE):
                self._last_read = len(data)
                self.on_data(data)
            else:
                self._at_end = True
        return self._last_read > 0


class TextMerger:
    """A buffer that merges small writes and calls `emit(stream, owner, text)`, keeping their order."""

    def __init__(self, emit: Callable[[str, str, str], None]) -> None:
        self._emit = emit
        self._decoders: defaultdict[str, codecs.IncrementalDecoder] = defaultdict(
            lambda: codecs.getincrementaldecoder("utf-8")("replace")
        )
        self._key = ("", "")
        self._pending = bytearray()
        self._timer: asyncio.TimerHandle | None = None

    def add(self, stream: str, owner: str, data: bytes) -> None:
        if (stream, owner) != self._key:
            self.flush()
            self._key = (stream, owner)
        self._pending += data
        if len(self._pending) >= _CHUNK_CHARS:
            self.flush()
        elif self._timer is None:
            self._timer = asyncio.get_running_loop().call_later(_MERGE_WINDOW_S, self.flush)

    def flush(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None
        if self._pending:
            text = self._decoders[self._key[0]].decode(self._pending)
            self._pending.clear()
            for start in range(0, len(text), _CHUNK_CHARS):
                self._emit(*self._key, text[start : start + _CHUNK_CHARS])

    def finish(self, owner: str) -> None:
        """Flush, and emit replacement characters for UTF-8 sequences that were never completed."""
        self.flush()
        for stream, decoder in self._decoders.items():
            if text := decoder.decode(b"", final=True):
                self._emit(stream, owner, text)
