"""Parts of ipykernel, redone with fewer system calls. Under gVisor, those are most of a short cell."""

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
from .streams import Wire

_READ_SIZE = 64 * 1024

# Apart from the user's, whose seed must neither choose our ids nor be moved on by them.
_ids = random.Random()
os.register_at_fork(after_in_child=_ids.seed)


class FrugalSession(Session):
    def renew(self, key: str) -> None:
        _ids.seed()
        self.key, self.session = key.encode(), self.msg_id

    @property
    def msg_id(self) -> str:
        return _ids.randbytes(16).hex()


class ShellStream(ZMQStream):
    """The kernel's end of the supervisor's shell line, which it was given as its stdin."""

    def __init__(self, unused: zmq.Socket[bytes], wire: Wire) -> None:
        super().__init__(unused)
        self._wire, self._requests = wire, RecordDecoder()
        self._line = socket.socket(fileno=os.dup(0))
        self._line.setblocking(False)
        with Path(os.devnull).open("rb") as nothing:
            os.dup2(nothing.fileno(), 0)
        self.getsockopt = lambda _: self._line.fileno()

    def on_recv(self, callback: Any, copy: bool = True) -> None:
        self._on_request = callback
        asyncio.get_event_loop().add_reader(self._line, self._read)

    def _read(self) -> int:
        try:
            data = self._line.recv(_READ_SIZE)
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
        self._wire.send_multipart(msg, is_reply=True)

    def flush(self, flag: int = zmq.POLLIN | zmq.POLLOUT, limit: int | None = None) -> int:
        """ipykernel flushes when a request is over."""
        with suppress(BlockingIOError):
            self._line.send(b".")
        return self._read() if flag & zmq.POLLIN else 0
