"""The handshake that starts an epoch, on a pipe that a dead host may have left in the middle of a frame.

The host sends a frame's worth of zeros, which completes and spoils any partial frame, then HELLO with a new
random epoch. It then skips stale bytes up to the WELCOME that repeats the epoch. Neither end ever looks for
frames inside a payload by anything that user code could know, so a file cannot forge one.
"""

from .frames import MAX_FRAME, Frame, FrameKind, ProtocolError, frame_prefix

VERSIONS = (1, 2)
BULK_SINCE = 2
"""The first version with bulk channels."""
MAX_STALE_BYTES = 4 << 20


def hello(epoch: int, *, resuming: bool) -> bytes:
    """Return the host's opening bytes: padding if it is resuming, then HELLO."""
    padding = bytes(MAX_FRAME) if resuming else b""
    return padding + Frame(FrameKind.HELLO, epoch, payload=bytes(VERSIONS)).encode()


def welcome(hello_frame: Frame) -> Frame:
    """Return the WELCOME for a HELLO, naming the newest version in common.

    If there is none, it names our own newest, for the host's error message.
    """
    version = max(set(hello_frame.payload) & set(VERSIONS), default=max(VERSIONS))
    return Frame(FrameKind.WELCOME, hello_frame.epoch, payload=bytes([version]))


def check_version(welcome_frame: Frame) -> int:
    """Return the version that a WELCOME names. Raise `ProtocolError` unless the host speaks it."""
    if len(welcome_frame.payload) != 1 or welcome_frame.payload[0] not in VERSIONS:
        theirs = list(welcome_frame.payload[:8])
        raise ProtocolError(f"the sandbox speaks link version {theirs}, and this server {list(VERSIONS)}")
    return welcome_frame.payload[0]


class StaleBytes:
    """A filter that drops all the bytes before an epoch's WELCOME."""

    def __init__(self, epoch: int) -> None:
        self._prefix = frame_prefix(FrameKind.WELCOME, epoch)
        self._tail = b""
        self._dropped = 0
        self._found = False

    def skip(self, data: bytes) -> bytes:
        """Return the part of `data` that is not stale."""
        if self._found:
            return data
        window = self._tail + data
        if (start := window.find(self._prefix)) >= 0:
            self._found = True
            return window[start:]
        self._tail = window[-len(self._prefix) :]
        self._dropped += len(data)
        if self._dropped > MAX_STALE_BYTES:
            raise ProtocolError(f"no answer to the handshake in {MAX_STALE_BYTES} bytes")
        return b""
