"""An asyncio interface to the multiplexer's channels."""

import asyncio
from collections.abc import Callable, Mapping, Sequence
from typing import Self

from .byte_queue import ByteQueue
from .frames import MAX_BULK_PAYLOAD, MAX_PAYLOAD, Frame, FrameKind, ProtocolError
from .multiplexer import OPENING, WINDOW, Multiplexer
from .records import RecordDecoder, encode_record


class ChannelClosed(Exception):
    """The peer abandoned the channel, or its epoch ended."""


class Channel:
    """One two-way, flow-controlled stream of bytes and records. Leaving its `with` block closes it."""

    def __init__(self, channels: "Channels", number: int) -> None:
        self._channels = channels
        self._multiplexer = channels.multiplexer
        self.number = number
        self._receive_buffer = ByteQueue()
        self._ended = False
        self._changed = asyncio.Event()
        self.records = RecordDecoder()
        self.is_closed = False
        self.on_close: Callable[[], object] = lambda: None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._channels.close(self)

    def send(self, data: bytes) -> None:
        """Queue bytes without waiting. For bulk data, `write` bounds the queue."""
        if self.is_closed:
            raise ChannelClosed
        self._multiplexer.send(self.number, data)
        self._channels.on_output()

    def send_record(self, fields: Mapping[str, object], parts: Sequence[bytes] = ()) -> None:
        """Queue a record without waiting."""
        self.send(encode_record(fields, parts))

    async def write(self, data: bytes) -> None:
        """Queue bytes, then wait until the queue holds no more than one window."""
        self.send(data)
        while not self.is_closed and self._multiplexer.backlog(self.number) > WINDOW:
            await self._wait_for_change()

    async def flush(self) -> None:
        """Wait until the peer has had room for all that was sent."""
        while not self.is_closed and self._multiplexer.backlog(self.number):
            await self._wait_for_change()

    def end(self) -> None:
        """Half-close the channel: nothing more will be sent, but reading goes on."""
        self._multiplexer.end(self.number)
        self._channels.on_output()

    async def read(self) -> bytes:
        """Return the next bytes after the last record that was read, or `b""` at the channel's end."""
        return self.records.take_rest() or await self._receive()

    async def read_record(self) -> tuple[bytes, list[bytes]]:
        """Return the next record's JSON, not yet parsed, and its binary parts."""
        while (record := self.records.next_record()) is None:
            if not (data := await self._receive()):
                raise ProtocolError("a channel ended where a record was due")
            self.records.feed(data)
        return record

    async def _receive(self) -> bytes:
        while not self._receive_buffer.size and not self._ended:
            if self.is_closed:
                raise ChannelClosed
            await self._wait_for_change()
        data = self._receive_buffer.take(min(self._receive_buffer.size, MAX_BULK_PAYLOAD))
        self._multiplexer.consume(self.number, len(data))
        self._channels.on_output()
        return data

    async def _wait_for_change(self) -> None:
        self._changed.clear()
        await self._changed.wait()

    def deliver(self, frame: Frame) -> None:
        """Take a DATA or END frame from the peer."""
        if frame.kind is FrameKind.DATA:
            self._receive_buffer.put(frame.payload)
        self._ended |= frame.kind is FrameKind.END
        self._changed.set()

    def wake(self) -> None:
        """Wake the tasks that wait on this channel, so that they check its state again."""
        self._changed.set()

    def mark_closed(self) -> None:
        """Record that the peer or the epoch's end closed the channel, and call `on_close`."""
        self.is_closed = True
        self._changed.set()
        self.on_close()


class Channels:
    """The open channels of one epoch. `on_output` is called whenever `output` may have something."""

    def __init__(
        self,
        multiplexer: Multiplexer,
        on_output: Callable[[], None],
        on_open: Callable[[Channel, bytes], None],
    ) -> None:
        self.multiplexer = multiplexer
        self.on_output = on_output
        self._on_open = on_open
        self._open: dict[int, Channel] = {}
        self._is_epoch_over = False

    def open(self, purpose: bytes, *, is_bulk: bool = False) -> Channel:
        if self._is_epoch_over:
            raise ChannelClosed
        return self._add(self.multiplexer.open(purpose, is_bulk=is_bulk))

    def _add(self, number: int) -> Channel:
        channel = self._open[number] = Channel(self, number)
        self.on_output()
        return channel

    def close(self, channel: Channel) -> None:
        self._open.pop(channel.number, None)
        channel.is_closed = True
        self.multiplexer.close(channel.number)
        self.on_output()

    def close_all(self) -> None:
        """Close every channel and refuse new ones, as the epoch has ended."""
        self._is_epoch_over = True
        while self._open:
            self._open.popitem()[1].mark_closed()

    def receive(self, frame: Frame) -> None:
        """Apply a frame from the peer to its channel."""
        if not self.multiplexer.receive(frame):
            return
        if frame.kind in (FrameKind.CREDIT, FrameKind.QUIESCE):
            self.on_output()
        elif frame.kind in OPENING:
            self._on_open(self._add(frame.channel), frame.payload)
        elif (channel := self._open.get(frame.channel)) and frame.kind is FrameKind.RESET:
            self._open.pop(frame.channel).mark_closed()
        elif channel:
            channel.deliver(frame)

    def output(self) -> bytes:
        """Return the next bytes to send: about a frame's worth, so no control frame waits behind much."""
        encoded: list[bytes] = []
        size = 0
        while size < MAX_PAYLOAD and (frame := self.multiplexer.next_frame()):
            encoded.append(frame.encode())
            size += len(encoded[-1])
            if frame.kind is FrameKind.DATA and (channel := self._open.get(frame.channel)):
                channel.wake()
        return b"".join(encoded)
