"""A kernel's stdout, stderr and iopub, written in-band from the thread that produces the output."""

import io
import itertools
import os
import sys
from collections.abc import Mapping, Sequence
from contextvars import ContextVar, Token
from typing import TYPE_CHECKING, Any

from .. import inband
from ..link.records import pack_parts
from .fast_prints import FastPrints

if TYPE_CHECKING:
    from _typeshed import ReadableBuffer

_MAX_TAG = 255
_STANDARD_STREAMS = {"stdout": (inband.PacketKind.STDOUT, 1), "stderr": (inband.PacketKind.STDERR, 2)}


class InbandWriter:
    """A stand-in for the iopub socket, which writes in-band packets to the kernel's stdout pipe."""

    def __init__(self) -> None:
        self.marker = bytes.fromhex(os.environ.pop(inband.MARKER_VARIABLE))
        # A copy, so that user code may redirect descriptor 1 as it likes.
        self._descriptor = os.dup(1)
        self._serials = itertools.count()
        self._thread_owner: ContextVar[bytes] = ContextVar("owner")
        self._default_owner = b""
        self._is_forked = False
        self._pid = os.getpid()
        self._fast_prints = FastPrints(self._send)
        os.register_at_fork(after_in_child=self._on_fork)

    def _on_fork(self) -> None:
        # A pool's workers outlive the cell that made them, and work for whichever cell is running.
        self._is_forked = True
        self._pid = os.getpid()

    def _send(self, kind: inband.PacketKind, tag: bytes, data: bytes) -> None:
        for packet in inband.encode(self.marker, kind, tag, data):
            os.write(self._descriptor, packet)

    def send_text(self, kind: inband.PacketKind, data: bytes) -> None:
        """Send stdout or stderr text, tagged with the request that it belongs to."""
        if self._is_forked:
            self._send(kind, b"", data)
        else:
            self._fast_prints.write(kind, self._thread_owner.get(self._default_owner), data)

    def send_multipart(self, parts: Sequence["ReadableBuffer"], is_reply: bool = False, **_: object) -> None:
        """Send a Jupyter message, for iopub or, with `is_reply`, for the shell channel."""
        tag = b"%b%d.%d" % (inband.REPLY_TAG * is_reply, self._pid, next(self._serials))
        self._send(inband.PacketKind.MESSAGE_END, tag, pack_parts([bytes(part) for part in parts]))

    def set_owner(self, request: Mapping[str, Any], *, is_default: bool) -> Token[bytes]:
        """Attribute this thread's output to `request`. With `is_default`, other output goes there too."""
        owner = str(request.get("header", request).get("msg_id", "")).encode()
        if len(owner) > _MAX_TAG:
            owner = b""
        if is_default:
            self._default_owner = owner
        return self._thread_owner.set(owner)

    def reset_owner(self, token: Token[bytes]) -> None:
        """Undo a `set_owner` in this thread."""
        self._thread_owner.reset(token)


class _InbandBuffer(io.BufferedIOBase):
    """The binary buffer under an `InbandTextStream`."""

    def __init__(self, writer: InbandWriter, name: str) -> None:
        self._writer, (self._kind, self._descriptor) = writer, _STANDARD_STREAMS[name]
        self.name = f"<{name}>"

    def write(self, data: "ReadableBuffer") -> int:
        data = bytes(data)
        self._writer.send_text(self._kind, data)
        return len(data)

    def writable(self) -> bool:
        return True

    def fileno(self) -> int:
        return self._descriptor

    def close(self) -> None:
        """Stay open: code often wraps `sys.stdout.buffer` anew, and the old wrapper then closes it."""


class InbandTextStream(io.TextIOWrapper):
    """A replacement for `sys.stdout` or `sys.stderr`. ipykernel's shell calls the `*_parent` methods."""

    def __init__(self, writer: InbandWriter, name: str) -> None:
        buffer: Any = _InbandBuffer(writer, name)
        super().__init__(buffer, encoding="utf-8", errors="backslashreplace", write_through=True)
        self._writer = writer

    def set_thread_parent(self, request: Mapping[str, Any]) -> Token[bytes]:
        return self._writer.set_owner(request, is_default=False)

    def reset_thread_parent(self, token: Token[bytes]) -> None:
        self._writer.reset_owner(token)


def install(writer: InbandWriter) -> None:
    """Make `sys.stdout` and `sys.stderr` write in-band."""
    for name in _STANDARD_STREAMS:
        setattr(sys, name, InbandTextStream(writer, name))


def repair(writer: InbandWriter) -> None:
    """Flush `sys.stdout` and `sys.stderr`, and put ours back in place of one that cannot be flushed.

    ipykernel flushes them before it sends anything, and sends nothing if that fails.
    """
    for name in _STANDARD_STREAMS:
        try:
            getattr(sys, name).flush()
        except Exception as error:
            setattr(sys, name, InbandTextStream(writer, name))
            # The others say that it was closed or is no stream, and so held nothing.
            if isinstance(error, OSError):
                writer.send_text(inband.PacketKind.STDERR, f"Flushing sys.{name} failed: {error}\n".encode())
