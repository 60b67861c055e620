"""A container's stdio, over the engine's attach route.

The SDK's own socket comes with a buffer, which may have swallowed the first bytes of a running container.
"""

import asyncio
import os
import socket
import struct
from collections.abc import Callable, Coroutine
from typing import Any

from interpreter.common.tasks import Background
from interpreter.kernels.link.pipe import DescriptorPipe
from interpreter.sandbox.contract import SandboxError
from interpreter.sandbox.docker.engine import Engine, EngineUnreachable

_HEADER = struct.Struct(">B3xI")  # stream, length
_STDOUT = 1
_STDERR_TAIL = 4096
_MAX_REPLY_HEAD = 8192


class StdioDemultiplexer:
    """A parser that splits the engine's multiplexed stream into stdout and the tail of stderr.

    It holds back only part of a header.
    """

    def __init__(self) -> None:
        self.stderr = b""
        self._header = b""
        self._stream = self._payload_left = 0

    def extract_stdout(self, data: bytes) -> bytes:
        """Take more of the stream, and return the stdout in it."""
        stdout, at = [], 0
        while at < len(data):
            piece = data[at : at + (self._payload_left or _HEADER.size - len(self._header))]
            at += len(piece)
            if self._payload_left:
                self._payload_left -= len(piece)
                if self._stream == _STDOUT:
                    stdout.append(piece)
                else:
                    self.stderr = (self.stderr + piece)[-_STDERR_TAIL:]
            else:
                self._header += piece
                if len(self._header) == _HEADER.size:
                    (self._stream, self._payload_left), self._header = _HEADER.unpack(self._header), b""
        return b"".join(stdout)


class AttachedPipe(DescriptorPipe):
    """A container's stdin and stdout, as a `BytePipe`."""

    def __init__(self, descriptor: int, before_end: Callable[[], Coroutine[Any, Any, None]]) -> None:
        """Wrap a descriptor. The listener hears of the end only once `before_end` has found its cause."""
        super().__init__(descriptor, os.dup(descriptor))
        self.streams = StdioDemultiplexer()
        self._before_end = before_end
        self._background = Background()
        self._ending: asyncio.Task[None] | None = None

    def listen(self, on_data: Callable[[bytes], None]) -> None:
        def receive(data: bytes) -> None:
            if not data:
                self._ending = self._ending or self._background.spawn(self._before_end())
                self._ending.add_done_callback(lambda _: on_data(b""))
            elif stdout := self.streams.extract_stdout(data):
                on_data(stdout)

        super().listen(receive)


async def attach(engine: Engine, container: str, timeout_s: float) -> int:
    """Attach to a container, and return a descriptor at the first byte after the engine's reply."""
    loop = asyncio.get_running_loop()
    request = (
        f"POST /v{engine.api.api_version}/containers/{container}/attach?stream=1&stdin=1&stdout=1&stderr=1 "
        "HTTP/1.1\r\nHost: docker\r\nConnection: Upgrade\r\nUpgrade: tcp\r\nContent-Length: 0\r\n\r\n"
    )
    with socket.socket(socket.AF_UNIX) as connection:
        connection.setblocking(False)
        head = b""
        try:
            async with asyncio.timeout(timeout_s):
                await loop.sock_connect(connection, engine.socket_path)
                await loop.sock_sendall(connection, request.encode())
                while not head.endswith(b"\r\n\r\n"):
                    if not (byte := await loop.sock_recv(connection, 1)) or len(head) > _MAX_REPLY_HEAD:
                        raise EngineUnreachable
                    head += byte
        except OSError as error:
            raise EngineUnreachable from error
        if not (status := head.splitlines()[0].decode(errors="replace")).startswith("HTTP/1.1 101"):
            raise SandboxError(f"Docker would not attach to it: {status}")
        return connection.detach()
