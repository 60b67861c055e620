"""Reading of a kernel's stdout: the packets in its pipe, and the text in its print buffer, in order."""

import asyncio
import os
from collections.abc import Awaitable, Callable

from .. import print_buffer
from ..inband import Packet, PacketKind, Splitter
from .base import spawn
from .output import OutputPipe

_POLL_S = 0.01
_KINDS_OF_RUNS: dict[int, int] = {
    PacketKind.STDOUT_RUN: PacketKind.STDOUT,
    PacketKind.STDERR_RUN: PacketKind.STDERR,
}


class KernelStdout:
    """Calls `on_packet` with each packet. Text from the print buffer comes as packets too."""

    def __init__(
        self, marker: bytes, on_packet: Callable[[Packet], None], wait_for_room: Callable[[], Awaitable[None]]
    ) -> None:
        self._on_packet, self._wait_for_room = on_packet, wait_for_room
        self.splitter = Splitter(marker)
        self._pipe = OutputPipe(self._receive, wait_for_room)
        self.writing = self._pipe.writing
        self.buffer_descriptor = print_buffer.create()
        self._buffer: print_buffer.Reader | None = print_buffer.Reader(self.buffer_descriptor)
        self._run: tuple[int, bytes] | None = None
        """The kind and the tag of the buffer's current run."""
        self._polling: asyncio.Task[None] | None = None

    def drain(self) -> None:
        """Read what the pipe and the buffer hold now."""
        if not self._pipe.drain():
            self._receive(b"")

    def close_buffer(self) -> None:
        """Stop reading the buffer. The pipe is read for as long as any process holds it."""
        if self._buffer:
            self._buffer = None
            os.close(self.buffer_descriptor)

    def _receive(self, data: bytes) -> None:
        packets = self.splitter.split(data)
        if self._buffer and (self._run or any(packet.kind in _KINDS_OF_RUNS for packet in packets)):
            self._merge(packets, self._buffer)
            return
        for packet in packets:
            if packet.kind not in _KINDS_OF_RUNS:
                self._on_packet(packet)

    def _merge(self, packets: list[Packet], buffer: print_buffer.Reader) -> None:
        buffer.fetch()
        self._take_text(buffer)
        for packet in packets:
            if kind := _KINDS_OF_RUNS.get(packet.kind):
                buffer.start_run(packet.data)
                self._run = kind, packet.tag
                self._take_text(buffer)
                self._polling = self._polling or spawn(self._poll(buffer))
            else:
                self._on_packet(packet)
        buffer.release()

    def _take_text(self, buffer: print_buffer.Reader) -> None:
        if self._run and (text := buffer.take()):
            self._on_packet(Packet(*self._run, text))

    async def _poll(self, buffer: print_buffer.Reader) -> None:
        """Read the buffer until it stops growing. After any pause, a kernel announces a new run."""
        position = None
        while position != buffer.position:
            position = buffer.position
            await asyncio.sleep(_POLL_S)
            await self._wait_for_room()
            self.drain()
        self._polling = None
