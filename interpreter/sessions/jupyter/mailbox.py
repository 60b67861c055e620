"""The queue of messages that one Jupyter client has yet to receive."""

import asyncio
from collections import deque

from interpreter.common import limits
from interpreter.sessions.jupyter.outbound_messages import OutboundMessage, notice
from interpreter.sessions.messages import Message

_DROPPABLE = {
    "stream",
    "display_data",
    "update_display_data",
    "execute_result",
    "execute_input",
    "clear_output",
    "comm_msg",
}


class Mailbox:
    """A bounded queue with one reader. It outlives a connection, and never holds up the kernel."""

    def __init__(self, kernel_id: str, capacity: int = limits.MAILBOX_BYTES) -> None:
        self._kernel_id, self._capacity = kernel_id, capacity
        self._messages: deque[OutboundMessage] = deque()
        self._size = 0
        self._gaps: dict[str, int] = {}
        """How many messages each waiting notice stands for, by the notice's id."""
        self._changed = asyncio.Event()
        self.reader: object | None = None
        self.is_closed = False
        self.has_overflowed = False

    @property
    def is_empty(self) -> bool:
        return not self._messages

    @property
    def unread(self) -> list[OutboundMessage]:
        return list(self._messages)

    def put(self, message: OutboundMessage) -> None:
        if self.is_closed:
            return
        self._messages.append(message)
        self._size += message.size
        self._changed.set()
        if self._size > self._capacity:
            self._drop_oldest_output()

    def _drop_oldest_output(self) -> None:
        """Replace the oldest output with a count of it. Replies, errors and statuses stay."""
        kept: list[OutboundMessage | bytes] = []
        missed: dict[bytes, int] = {}
        while len(self._messages) > 1 and self._size > self._capacity // 2:
            message = self._messages.popleft()
            if message.type not in _DROPPABLE:
                kept.append(message)
                continue
            if (parent := message.parts[1]) not in missed:
                kept.append(parent)
            missed[parent] = missed.get(parent, 0) + self._gaps.pop(message.id, 1)
            self._size -= message.size
        for item in reversed(kept):
            self._messages.appendleft(
                item if isinstance(item, OutboundMessage) else self._gap(item, missed[item])
            )
        # Without this margin, each further message would cost another pass.
        if self._size > self._capacity * 0.9:
            self._messages.clear()
            self.has_overflowed = True
            self.close()

    def _gap(self, parent: bytes, count: int) -> OutboundMessage:
        text = f"{count:,} messages were left out, as this client fell behind. See the session's event log."
        parent_header = Message.decode([b"{}", parent, b"{}", b"{}"]).parent_header
        message = OutboundMessage.of(self._kernel_id, "iopub", notice(text, parent_header))
        self._gaps[message.id] = count
        self._size += message.size
        return message

    def set_reader(self, reader: object | None) -> None:
        """Give the mailbox to a connection, which displaces any earlier one."""
        self.reader = reader
        self._changed.set()

    async def take(self, reader: object) -> OutboundMessage | None:
        """Wait for the next message. Return None once this reader is displaced, or all is read and closed."""
        while self.reader is reader:
            if self._messages:
                message = self._messages.popleft()
                self._size -= message.size
                self._gaps.pop(message.id, None)
                return message
            if self.is_closed:
                break
            self._changed.clear()
            await self._changed.wait()
        return None

    def put_back(self, message: OutboundMessage) -> None:
        """Return a message that could not be sent to the front of the queue."""
        self._messages.appendleft(message)
        self._size += message.size
        self._changed.set()

    def close(self) -> None:
        self.is_closed = True
        self._changed.set()
