"""What one client has yet to receive. It outlives a connection, and never holds up the kernel."""

import asyncio
from collections import deque

from interpreter.common import limits
from interpreter.sessions.jupyter.letters import Letter, notice
from interpreter.sessions.messages import Message

_DISPENSABLE = {
    "stream",
    "display_data",
    "update_display_data",
    "execute_result",
    "execute_input",
    "clear_output",
    "comm_msg",
}


class Mailbox:
    def __init__(self, kernel_id: str, capacity: int = limits.MAILBOX_BYTES) -> None:
        self._kernel_id, self._capacity = kernel_id, capacity
        self._letters: deque[Letter] = deque()
        self._size = 0
        self._gaps: dict[str, int] = {}
        """How many messages each waiting notice stands for, by the notice's id."""
        self._changed = asyncio.Event()
        self.reader: object | None = None
        self.is_closed = False
        self.has_overflowed = False

    def put(self, letter: Letter) -> None:
        if self.is_closed:
            return
        self._letters.append(letter)
        self._size += letter.size
        self._changed.set()
        if self._size > self._capacity:
            self._shed()

    def _shed(self) -> None:
        """The oldest output goes, and a count takes its place. Replies, errors and statuses stay."""
        kept: list[Letter | bytes] = []
        missed: dict[bytes, int] = {}
        while len(self._letters) > 1 and self._size > self._capacity // 2:
            letter = self._letters.popleft()
            if letter.type not in _DISPENSABLE:
                kept.append(letter)
                continue
            if (parent := letter.parts[1]) not in missed:
                kept.append(parent)
            missed[parent] = missed.get(parent, 0) + self._gaps.pop(letter.id, 1)
            self._size -= letter.size
        for item in reversed(kept):
            self._letters.appendleft(item if isinstance(item, Letter) else self._gap(item, missed[item]))
        # Without this margin, each further letter would cost another pass.
        if self._size > self._capacity * 0.9:
            self._letters.clear()
            self.has_overflowed = True
            self.close()

    def _gap(self, parent: bytes, count: int) -> Letter:
        text = f"{count:,} messages were left out, as this client fell behind. See the session's event log."
        parent_header = Message.decode([b"{}", parent, b"{}", b"{}"]).parent_header
        letter = Letter.of(self._kernel_id, "iopub", notice(text, parent_header))
        self._gaps[letter.id] = count
        self._size += letter.size
        return letter

    def hand_to(self, reader: object | None) -> None:
        self.reader = reader
        self._changed.set()

    async def take(self, reader: object) -> Letter | None:
        """None when this reader has been replaced, or the mailbox is closed and empty."""
        while self.reader is reader:
            if self._letters:
                letter = self._letters.popleft()
                self._size -= letter.size
                self._gaps.pop(letter.id, None)
                return letter
            if self.is_closed:
                break
            self._changed.clear()
            await self._changed.wait()
        return None

    def put_back(self, letter: Letter) -> None:
        """It could not be sent."""
        self._letters.appendleft(letter)
        self._size += letter.size
        self._changed.set()

    def close(self) -> None:
        self.is_closed = True
        self._changed.set()
