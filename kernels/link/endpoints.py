"""The host's and the sandbox's endpoints of a link: a byte pipe, a handshake, and channels on top."""

import asyncio
import os
from collections.abc import Callable

from . import handshake
from .channels import Channel, ChannelClosed, Channels
from .frames import Decoder, Frame, FrameKind, ProtocolError
from .multiplexer import Multiplexer
from .pipe import BytePipe

PROXY_PORT = 3128
"""The loopback port on which code inside a sandbox reaches the host's proxy."""


class _Endpoint:
    """What both endpoints share: the pipe's listener, the writer task and closing."""

    def __init__(self, pipe: BytePipe) -> None:
        self._pipe = pipe
        self._decoder = Decoder()
        self._channels: Channels | None = None
        self._handshake_bytes = b""
        self._has_output = asyncio.Event()
        self.closed = asyncio.Event()
        self.failure: ProtocolError | None = None
        self._writer = asyncio.create_task(self._write_loop())
        pipe.listen(self._on_data)

    def _on_data(self, data: bytes) -> None:
        if not data:
            self.close()
        elif not self.closed.is_set():
            self._receive(data)

    def _receive(self, data: bytes) -> None:
        raise NotImplementedError

    async def _write_loop(self) -> None:
        try:
            while await self._has_output.wait():
                self._has_output.clear()
                while data := self._handshake_bytes or (self._channels and self._channels.output()):
                    self._handshake_bytes = b""
                    await self._pipe.write(data)
        except OSError:
            self.close()
        except Exception as error:
            # Left open with no writer, the link would hang every call.
            self.close()
            context = {"message": "the link's writer failed", "exception": error}
            asyncio.get_running_loop().call_exception_handler(context)

    def _send_handshake(self, data: bytes) -> None:
        self._handshake_bytes = data
        self._has_output.set()

    def close(self, failure: ProtocolError | None = None) -> None:
        """Stop writing and close every channel. The pipe stays open."""
        if not self.closed.is_set():
            self.failure = failure
            self.closed.set()
            self._writer.cancel()
            if self._channels:
                self._channels.close_all()

    async def aclose(self) -> None:
        """Close, and wait until the pipe is no longer in use."""
        self.close()
        await asyncio.wait([self._writer])


class HostEndpoint(_Endpoint):
    """The host's endpoint, for one epoch. It is strict: the first protocol error closes it for good."""

    def __init__(self, pipe: BytePipe, *, resuming: bool) -> None:
        super().__init__(pipe)
        self._epoch = int.from_bytes(os.urandom(8))
        self._stale_filter = handshake.StaleBytes(self._epoch)
        self._handshake_over = asyncio.Event()
        self._has_bulk = False
        self._send_handshake(handshake.hello(self._epoch, resuming=resuming))

    async def connect(self) -> None:
        """Wait for the handshake to finish. Raise if the link closes first."""
        await self._handshake_over.wait()
        if self.closed.is_set():
            raise self.failure or ChannelClosed()

    def open(self, purpose: bytes, *, is_bulk: bool = False) -> Channel:
        """Open a channel. One for bulk data is an ordinary one if the sandbox's version has no other."""
        if self._channels is None:
            raise ChannelClosed
        return self._channels.open(purpose, is_bulk=is_bulk and self._has_bulk)

    async def quiesce(self) -> None:
        """End the epoch with both pipes empty, as saving a sandbox needs. A new `HostEndpoint` resumes."""
        if self._channels:
            self._channels.multiplexer.quiesce()
            self._has_output.set()
        await self.closed.wait()
        if not (self._channels and self._channels.multiplexer.peer_has_quiesced):
            raise self.failure or ChannelClosed()

    def close(self, failure: ProtocolError | None = None) -> None:
        super().close(failure)
        self._handshake_over.set()

    def _receive(self, data: bytes) -> None:
        try:
            self._decoder.feed(self._stale_filter.skip(data))
            while frame := self._decoder.next_frame():
                self._handle(frame)
        except ProtocolError as error:
            self.close(error)

    def _handle(self, frame: Frame) -> None:
        if self._channels is None:
            self._has_bulk = handshake.check_version(frame) >= handshake.BULK_SINCE
            self._channels = Channels(
                Multiplexer(self._epoch, is_host=True), self._has_output.set, _reject_channel
            )
            self._handshake_over.set()
            return
        self._channels.receive(frame)
        if frame.kind is FrameKind.QUIESCE:
            self.close()


def _reject_channel(_channel: Channel, _purpose: bytes) -> None:
    raise ProtocolError("the sandbox opened a channel")


class SandboxEndpoint(_Endpoint):
    """The sandbox's endpoint, for all epochs.

    A broken frame means that the host died, and another will connect.
    """

    def __init__(self, pipe: BytePipe, on_open: Callable[[Channel, bytes], None]) -> None:
        super().__init__(pipe)
        self._on_open = on_open

    def _receive(self, data: bytes) -> None:
        self._decoder.feed(data)
        while True:
            try:
                if (frame := self._decoder.next_frame()) is None:
                    return
                self._handle(frame)
            except ProtocolError:
                self._end_epoch()

    def _handle(self, frame: Frame) -> None:
        if frame.kind is FrameKind.HELLO:
            self._end_epoch()
            multiplexer = Multiplexer(frame.epoch, is_host=False)
            self._channels = Channels(multiplexer, self._has_output.set, self._on_open)
            self._send_handshake(handshake.welcome(frame).encode())
        elif self._channels:
            self._channels.receive(frame)

    def _end_epoch(self) -> None:
        if self._channels:
            self._channels.close_all()
        self._channels = None
