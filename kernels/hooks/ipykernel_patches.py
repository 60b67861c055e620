"""Every patch to ipykernel and IPython, and each stand-in for one of their parts. Import this before them.

Other modules only subclass them. Much here saves system calls, which under gVisor take most of a short
cell's time.
"""

import asyncio
import functools
import json
import os
import random
import socket
import sys
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import zmq
from jupyter_client.jsonutil import json_clean, json_default
from jupyter_client.session import Session
from zmq.eventloop.zmqstream import ZMQStream

from ..link.records import RecordDecoder
from .streams import InbandWriter

# ipykernel imports its debugger if it can, which slows every start for a feature that is not offered.
sys.modules["debugpy"] = None  # type: ignore[assignment]
import ipykernel.debugger  # noqa: E402, F401

del sys.modules["debugpy"]

_READ_SIZE = 64 * 1024

# Not the global generator: the user's seed must neither choose our ids nor be advanced by them.
_id_generator = random.Random()
os.register_at_fork(after_in_child=_id_generator.seed)


_strict_json = json.JSONEncoder(default=json_default, ensure_ascii=False, allow_nan=False).encode
_lenient_json = json.JSONEncoder(default=json_default, ensure_ascii=False).encode


def pack_json(part: object) -> bytes:
    """Encode a part of a message, with null for NaN and infinity. Jupyter's own encoder warns of those."""
    try:
        text = _strict_json(part)
    except ValueError:
        text = _lenient_json(json.loads(_lenient_json(part), parse_constant=lambda _: None))
    except TypeError:
        text = _lenient_json(json_clean(part))
    try:
        return text.encode(errors="surrogateescape")
    except UnicodeEncodeError:
        return text.encode(errors="replace")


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


class NoShellThread:
    """A stand-in for ipykernel's thread that routes requests to subshells.

    Without that thread, a cell is two thread switches shorter. ipykernel supports its absence, except for one
    read of `parent_thread`.
    """

    parent_thread = threading.main_thread()

    def __bool__(self) -> bool:
        return False


def cache_signature_checks() -> None:
    """Cache ipykernel's signature check, which inspects the same method anew for every cell."""
    from ipykernel import ipkernel

    if inspect_parameters := getattr(ipkernel, "_accepts_parameters", None):
        cached = functools.lru_cache(16)(inspect_parameters)
        vars(ipkernel)["_accepts_parameters"] = lambda method, names: cached(method, tuple(names))


def drop_exit_advice(when: Callable[[], bool]) -> None:
    """Drop the warning about Ctrl-D that IPython gives after a SystemExit."""
    from IPython.core import interactiveshell

    warn = vars(interactiveshell)["warn"]

    def warn_unless_advice(message: object, *args: Any, stacklevel: int = 1, **kwargs: Any) -> None:
        if not (str(message).startswith("To exit:") and when()):
            warn(message, *args, stacklevel=stacklevel + 1, **kwargs)

    vars(interactiveshell)["warn"] = warn_unless_advice


def for_this_cell(shell: Any, work: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap work for another thread, so that its output belongs to the request that is running now.

    ipykernel has a method for this only since 7.4. All of version 7 keeps it in these variables.
    """
    kernel = shell.kernel
    # Not `get_parent`: in ipykernel 7.0 it raises in a thread that was not started here.
    request = shell._parent_header.get(getattr(shell, "_parent_header_global", {}))
    sender = kernel._shell_parent_ident.get(b"")

    def work_for_cell(*args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        shell._parent_header.set(request)
        for publisher in (shell.displayhook, shell.display_pub):
            if variable := getattr(publisher, "_parent_header", None):
                variable.set(request.get("header", {}))
        # ipykernel 7.0 has no default for a thread, so a widget or `input()` would fail in one.
        if not hasattr(kernel, "_shell_context"):
            kernel._shell_parent.set(request)
            kernel._shell_parent_ident.set(sender)
        # Not through sys.stdout, which user code may have replaced.
        kernel.iopub_socket.set_owner(request, is_default=False)
        return work(*args, **kwargs)

    return work_for_cell
