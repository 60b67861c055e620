"""Sends a kernel's output in-band, from the thread that produces it."""

import io
import itertools
import os
from collections.abc import Mapping, Sequence
from contextvars import ContextVar, Token
from typing import TYPE_CHECKING, Any

from .. import inband
from ..link.records import pack_parts

if TYPE_CHECKING:
    from _typeshed import ReadableBuffer

_MAX_TAG = 255


class Wire:
    """Stands in for the iopub socket."""

    def __init__(self) -> None:
        self.marker = bytes.fromhex(os.environ.pop(inband.MARKER_VARIABLE))
        # A copy, so that user code may redirect descriptor 1 as it likes.
        self._descriptor = os.dup(1)
        self._serials = itertools.count()
        self._thread_owner: ContextVar[bytes] = ContextVar("owner")
        self._latest_owner = b""
        self._is_forked = False
        self._pid = os.getpid()
        os.register_at_fork(after_in_child=self._on_fork)

    def _on_fork(self) -> None:
        # A pool's workers outlive the cell that made them, and work for whichever cell is running.
        self._is_forked = True
        self._pid = os.getpid()

    def _send(self, kind: inband.Kind, tag: bytes, data: bytes) -> None:
        for packet in inband.encode(self.marker, kind, tag, data):
            os.write(self._descriptor, packet)

    def send_text(self, kind: inband.Kind, data: bytes) -> None:
        self._send(kind, b"" if self._is_forked else self._thread_owner.get(self._latest_owner), data)

    def send_multipart(self, parts: Sequence["ReadableBuffer"], is_reply: bool = False, **_: object) -> None:
        tag = b"%b%d.%d" % (inband.REPLY_TAG * is_reply, self._pid, next(self._serials))
        self._send(inband.Kind.MESSAGE_END, tag, pack_parts([bytes(part) for part in parts]))

    def own(self, request: Mapping[str, Any], *, everywhere: bool) -> Token[bytes]:
        owner = str(request.get("header", request).get("msg_id", "")).encode()
        if len(owner) > _MAX_TAG:
            owner = b""
        if everywhere:
            self._latest_owner = owner
        return self._thread_owner.set(owner)

    def disown(self, token: Token[bytes]) -> None:
        self._thread_owner.reset(token)


class _Bytes(io.BufferedIOBase):
    def __init__(self, wire: Wire, kind: inband.Kind, descriptor: int, name: str) -> None:
        self._wire, self._kind, self._descriptor = wire, kind, descriptor
        self.name = name

    def write(self, data: "ReadableBuffer") -> int:
        data = bytes(data)
        self._wire.send_text(self._kind, data)
        return len(data)

    def writable(self) -> bool:
        return True

    def fileno(self) -> int:
        return self._descriptor

    def close(self) -> None:
        """Stays open: code often wraps `sys.stdout.buffer` anew, and the old wrapper then closes it."""


class Stream(io.TextIOWrapper):
    """`sys.stdout` or `sys.stderr`. The methods about parents are those that ipykernel's shell calls."""

    def __init__(self, wire: Wire, kind: inband.Kind, descriptor: int, name: str) -> None:
        buffer: Any = _Bytes(wire, kind, descriptor, name)
        super().__init__(buffer, encoding="utf-8", errors="backslashreplace", write_through=True)
        self._wire = wire

    def set_thread_parent(self, request: Mapping[str, Any]) -> Token[bytes]:
        return self._wire.own(request, everywhere=False)

    def reset_thread_parent(self, token: Token[bytes]) -> None:
        self._wire.disown(token)
