"""Replacements for parts of ipykernel that make fewer system calls.

Under gVisor, system calls take most of a short cell's time.
"""

import asyncio
import os
import random
import socket
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import zmq
from jupyter_client.session import Session
from zmq.eventloop.zmqstream import ZMQStream

from ..link.records import RecordDecoder
from .streams import InbandWriter

_READ_SIZE = 64 * 1024

# Not the global generator: the user's seed must neither choose our ids nor be advanced by them.
_id_generator = random.Random()
os.register_at_fork(after_in_child=_id_generator.seed)


class FastSession(Session):
    """A Jupyter session that makes message ids without a system call."""

    def rekey(self, key: str) -> None:
        """Take a new signing key and session id, and reseed the message ids."""
        _id_generator.seed()
        self.key, self.session = key.encode(), self.msg_id

    @property
    def msg_id(self) -> str:
        return _id_generator.randbytes(16).hex()


class ShellStream(ZMQStream):
    """The kernel's end of the supervisor's shell socket, which the kernel was given as its stdin."""

    def __init__(self, unused: zmq.Socket[bytes], writer: InbandWriter) -> None:
        super().__init__(unused)
        self._writer, self._requests = writer, RecordDecoder()
        self._shell_socket = socket.socket(fileno=os.dup(0))
        self._shell_socket.setblocking(False)
        with Path(os.devnull).open("rb") as devnull:
            os.dup2(devnull.fileno(), 0)
        self.getsockopt = lambda _: self._shell_socket.fileno()

    def on_recv(self, callback: Any, copy: bool = True) -> None:
        self._on_request = callback
        asyncio.get_event_loop().add_reader(self._shell_socket, self._read)

    def _read(self) -> int:
        """Dispatch the requests that have arrived, and return their count."""
        try:
            data = self._shell_socket.recv(_READ_SIZE)
        except BlockingIOError:
            return 0
        if not data:
            os._exit(1)
        self._requests.feed(data)
        count = 0
        while record := self._requests.next_record():
            self._run_callback(self._on_request, [zmq.Frame(part, copy=True) for part in record[1]])
            count += 1
        return count

    def send_multipart(self, msg: Sequence[Any], *_: Any, **__: Any) -> None:
        self._writer.send_multipart(msg, is_reply=True)

    def flush(self, flag: int = zmq.POLLIN | zmq.POLLOUT, limit: int | None = None) -> int:
        """Tell the supervisor to read the output now. ipykernel calls this when a request is over."""
        with suppress(BlockingIOError):
            self._shell_socket.send(b".")
        return self._read() if flag & zmq.POLLIN else 0
