"""The multiplexer's channels, for asyncio code."""

import asyncio
from collections.abc import Callable, Mapping, Sequence
from typing import Self

from .frames import MAX_PAYLOAD, Frame, Kind, ProtocolError
from .multiplexer import WINDOW, Multiplexer
from .records import RecordDecoder, encode_record


class ChannelClosed(Exception):
    """The peer abandoned the channel, or its epoch ended."""


class Channel:
    def __init__(self, channels: "Channels", number: int) -> None:
        self._channels = channels
        self._multiplexer = channels.multiplexer
        self.number = number
        self._inbox = bytearray()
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
        self.send(encode_record(fields, parts))

    async def write(self, data: bytes) -> None:
        self.send(data)
        while not self.is_closed and self._multiplexer.backlog(self.number) > WINDOW:
            await self._change()

    async def flush(self) -> None:
        """Wait until the peer has had room for all that was sent."""
        while not self.is_closed and self._multiplexer.backlog(self.number):
            await self._change()

    def end(self) -> None:
        self._multiplexer.end(self.number)
        self._channels.on_output()

    async def read(self) -> bytes:
        """The next bytes after the last record that was read, or `b""` at the channel's end."""
        return self.records.take_rest() or await self._receive()

    async def read_record(self) -> tuple[bytes, list[bytes]]:
        while (record := self.records.next_record()) is None:
            if not (data := await self._receive()):
                raise ProtocolError("a channel ended where a record was due")
            self.records.feed(data)
        return record

    async def _receive(self) -> bytes:
        while not self._inbox and not self._ended:
            if self.is_closed:
                raise ChannelClosed
            await self._change()
        data, self._inbox = bytes(self._inbox), bytearray()
        self._multiplexer.consume(self.number, len(data))
        self._channels.on_output()
        return data

    async def _change(self) -> None:
        self._changed.clear()
        await self._changed.wait()

    def deliver(self, frame: Frame) -> None:
        if frame.kind is Kind.DATA:
            self._inbox += frame.payload
        self._ended |= frame.kind is Kind.END
        self._changed.set()

    def wake(self) -> None:
        self._changed.set()

    def mark_closed(self) -> None:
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
        self._over = False

    def open(self, purpose: bytes) -> Channel:
        if self._over:
            raise ChannelClosed
        return self._add(self.multiplexer.open(purpose))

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
        self._over = True
        while self._open:
            self._open.popitem()[1].mark_closed()

    def receive(self, frame: Frame) -> None:
        if not self.multiplexer.receive(frame):
            return
        if frame.kind in (Kind.CREDIT, Kind.QUIESCE):
            self.on_output()
        elif frame.kind is Kind.OPEN:
            self._on_open(self._add(frame.channel), frame.payload)
        elif (channel := self._open.get(frame.channel)) and frame.kind is Kind.RESET:
            self._open.pop(frame.channel).mark_closed()
        elif channel:
            channel.deliver(frame)

    def output(self) -> bytes:
        """About a frame's worth of bytes, so that a control frame never waits behind much."""
        encoded = bytearray()
        while len(encoded) < MAX_PAYLOAD and (frame := self.multiplexer.next_frame()):
            encoded += frame.encode()
            if frame.kind is Kind.DATA and (channel := self._open.get(frame.channel)):
                channel.wake()
        return bytes(encoded)
