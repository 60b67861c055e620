"""A TCP connection inside a sandbox, as the host sees it."""

import asyncio
from contextlib import suppress
from typing import Self

from interpreter.common.limits import CLIENT_IDLE_TIMEOUT_S
from interpreter.kernels.link.channels import Channel, ChannelClosed


class Tunnel:
    """A byte stream over a channel. It breaks as a socket does, with `OSError`, also when the epoch ends."""

    def __init__(self, channel: Channel) -> None:
        self._channel = channel

    async def read(self) -> bytes:
        try:
            return await self._channel.read()
        except ChannelClosed:
            raise ConnectionResetError from None

    async def write(self, data: bytes) -> None:
        try:
            await self._channel.write(data)
        except ChannelClosed:
            raise ConnectionResetError from None

    def write_eof(self) -> None:
        """Send nothing more. Only the connection to a TCP rule's port can still be read after this."""
        self._channel.end()

    def abort(self) -> None:
        """Close the tunnel at once, abandoning what is on its way."""
        with self._channel:
            pass

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, kind: type[BaseException] | None, *_: object) -> None:
        """Close the tunnel. After an orderly end, what was written is delivered, unless no one reads it."""
        with self._channel, suppress(TimeoutError):
            if kind is None:
                await asyncio.wait_for(self._channel.flush(), CLIENT_IDLE_TIMEOUT_S)
                self._channel.end()
