"""Follows one terminal's output for one client, across checkpoints and hibernation."""

import asyncio
import codecs
from collections import deque
from collections.abc import Collection
from typing import NamedTuple

from interpreter.common.clock import now
from interpreter.errors import RequestError
from interpreter.models.policy import Mask
from interpreter.models.terminals import TerminalEnded, TerminalResized
from interpreter.sandbox.supervisor import Refused
from interpreter.sandbox.terminal_calls import Chunk, OutputStream
from interpreter.sessions.control.terminal_endings import end_terminal
from interpreter.sessions.enforcement.terminal_masking import TerminalMasker
from interpreter.sessions.state.context import SessionContext
from interpreter.sessions.state.terminals import StoredTerminal
from interpreter.sessions.terminals.access import TerminalAccess, as_error

# After these, the session's log soon says what became of the sandbox.
_SANDBOX_IS_AWAY = ("session_hibernated", "sandbox_lost")
_LONGEST_MATCH = 8192
"""The size of the longest private key that masks wait for."""


class Output(NamedTuple):
    """A piece of a terminal's output. It never ends in the middle of a UTF-8 character."""

    data: bytes
    position: int
    """Where to reattach, in order to get what follows."""
    follows_gap: bool
    """Whether output before this is missing, as it had left the scrollback."""
    is_replay: bool
    """Whether it was printed while this viewer was not attached."""

    @property
    def text(self) -> str:
        return self.data.decode(errors="replace")


TerminalEvent = Output | TerminalResized | TerminalEnded


def _encode(text: str) -> bytes:
    return text.encode(errors="surrogateescape")


class OutputFilter:
    """Turns the sandbox's chunks into whole characters, masked, from the position that a client asked for."""

    def __init__(self, after: int, *, is_masked: bool) -> None:
        self._hidden_until = after
        # A mask must see what came before, or a client could ask to start in the middle of a match.
        self.position = max(0, after - _LONGEST_MATCH) if is_masked else after
        """The position of the next byte that is due from the sandbox."""
        self._has_gap = False
        self._reset()

    def _reset(self) -> None:
        self._decoder = codecs.getincrementaldecoder("utf-8")("surrogateescape")
        self._masker = TerminalMasker()

    def feed(self, chunk: Chunk, kinds: Collection[Mask], typed: str) -> Output | None:
        """Return what can be shown of a chunk, if anything."""
        if chunk.position != self.position:
            self._reset()
            # What is left of a match that the scrollback has cut would not be recognized.
            start = chunk.position + (_LONGEST_MATCH if kinds and chunk.position else 0)
            if chunk.position < self.position or start > self._hidden_until:
                self._hidden_until, self._has_gap = start, True
        self.position, is_last = chunk.position + len(chunk.data), chunk.exit_code is not None
        hidden = max(0, self._hidden_until - chunk.position)
        if hidden:
            self._masker.feed(self._decoder.decode(chunk.data[:hidden]), kinds)
        if self.position < self._hidden_until:
            return None
        text = self._decoder.decode(chunk.data[hidden:], final=is_last)
        if not (data := _encode(self._masker.feed(text, kinds, typed, is_last=is_last))):
            return None
        waiting = len(self._decoder.getstate()[0]) + len(_encode(self._masker.held))
        has_gap, self._has_gap = self._has_gap, False
        return Output(data, self.position - waiting, has_gap, chunk.is_replay)


class Viewer:
    """An iterator of a terminal's events, whose last is `TerminalEnded`.

    It waits while the session is hibernated, and does not wake it. It raises `RequestError` if the session
    closes or moves, or the server stops.
    """

    def __init__(
        self, context: SessionContext, access: TerminalAccess, terminal: StoredTerminal, after: int
    ) -> None:
        self._context, self._access, self._terminal = context, access, terminal
        self._filter = OutputFilter(after, is_masked=bool(access.masks))
        self._stream: OutputStream | None = None
        self._events: deque[TerminalEvent] = deque()
        self._size: tuple[int, int] | None = None
        self._is_over = False

    def __aiter__(self) -> "Viewer":
        return self

    async def __anext__(self) -> TerminalEvent:
        while not self._events:
            if self._is_over:
                raise StopAsyncIteration
            await self._advance()
        return self._events.popleft()

    async def connect(self, *, wake: bool) -> None:
        """Start the stream, or note the terminal's end if its output is gone.

        Without `wake`, nothing happens while the session has no sandbox.
        """
        terminal = self._terminal
        if terminal.end_reason not in (None, "exited"):
            self._finish()
            return
        try:
            async with self._access.borrow(terminal, changes="nothing", wake=wake) as supervisor:
                self._stream = await OutputStream.open(supervisor, terminal.id, self._filter.position)
        except RequestError as error:
            if error.code == "terminal_ended":
                self._finish()
            elif wake or error.code not in _SANDBOX_IS_AWAY:
                raise

    def disconnect(self) -> None:
        if self._stream:
            self._stream.close()
            self._stream = None

    async def _advance(self) -> None:
        self._context.require_usable()
        if self._stream is None:
            await self._reconnect()
        elif chunk := await self._read(self._stream):
            self._take(chunk)
        else:
            self.disconnect()

    async def _reconnect(self) -> None:
        next_write = self._context.log.next_write
        await self.connect(wake=False)
        if not (self._stream or self._is_over):
            await next_write.wait()

    async def _read(self, stream: OutputStream) -> Chunk | None:
        """Read a chunk. Each write of the session's log may be the news that there will be no more."""
        reading = asyncio.ensure_future(stream.read())
        try:
            while not reading.done():
                self._context.require_usable()
                written = asyncio.ensure_future(self._context.log.next_write.wait())
                try:
                    await asyncio.wait([reading, written], return_when=asyncio.FIRST_COMPLETED)
                finally:
                    written.cancel()
            return reading.result()
        except Refused as refusal:
            raise as_error(refusal) from None
        finally:
            reading.cancel()

    def _take(self, chunk: Chunk) -> None:
        terminal, access = self._terminal, self._access
        if not access.is_allowed:
            self._events.append(TerminalEnded(end_reason="policy", exit_code=None))
            self._is_over = True
            return
        if chunk.size != self._size:
            self._size = rows, cols = chunk.size
            self._events.append(TerminalResized(rows=rows, cols=cols))
        if output := self._filter.feed(chunk, access.masks, access.typed.get(terminal.id, "")):
            self._events.append(output)
            if not output.is_replay:
                terminal.last_activity = now()
                self._context.record.touch()
        if chunk.exit_code is not None:
            end_terminal(self._context.log, terminal, "exited", chunk.exit_code)
            self._finish()

    def _finish(self) -> None:
        terminal = self._terminal
        assert terminal.end_reason is not None
        self._events.append(TerminalEnded(end_reason=terminal.end_reason, exit_code=terminal.exit_code))
        self._is_over = True
