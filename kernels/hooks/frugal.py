"""Parts of ipykernel, redone with fewer system calls. Under gVisor, those are most of a short cell."""

import os
import random
from collections.abc import Sequence
from typing import Any

import zmq
from jupyter_client.session import Session
from zmq.eventloop.zmqstream import ZMQStream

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


class ReplyStream(ZMQStream):
    """Holds a reply until the flush that follows `idle`, and then sends it without polling first."""

    def __init__(self, socket: zmq.Socket[bytes]) -> None:
        super().__init__(socket)
        self._held: list[Sequence[Any]] = []

    def send_multipart(self, msg: Sequence[Any], *_: Any, **__: Any) -> None:
        self._held.append(msg)

    def flush(self, flag: int = zmq.POLLIN | zmq.POLLOUT, limit: int | None = None) -> int:
        while self._held:
            self.socket.send_multipart(self._held.pop(0))
        return super().flush(flag, limit) if flag & zmq.POLLIN else self._look_for_requests()

    def _look_for_requests(self) -> int:
        """Sending may have used up the wake-up for a request that arrived meanwhile."""
        self._rebuild_io_state()
        return 0
