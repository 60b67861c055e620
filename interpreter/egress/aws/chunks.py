"""New signatures for an aws-chunked body whose every chunk is signed. It does no I/O."""

import re
from collections.abc import Callable
from hashlib import sha256

from interpreter.common import limits
from interpreter.egress.request_record import EgressError

MAX_CHUNK_BYTES = 1 * limits.MIB
"""A chunk is held whole, as its signature comes before it. AWS's libraries send 64 to 128 KiB."""
_MAX_LINE_BYTES = 128
_MAX_TRAILER_BYTES = 4 * limits.KIB
_CHUNK_HEAD = re.compile(rb"([0-9a-fA-F]{1,16});chunk-signature=[0-9a-f]{64}\r\n")
_TRAILER = re.compile(rb"(.*)x-amz-trailer-signature:[0-9a-f]{64}([\r\n]*)", re.DOTALL)
_EMPTY = sha256().hexdigest()


def _malformed() -> EgressError:
    return EgressError("its aws-chunked body is malformed", 400)


class ChunkResigner:
    """A streaming filter that replaces each signature with another, so the body keeps its length."""

    def __init__(self, sign_next: Callable[..., str]) -> None:
        self._sign_next, self._pending, self._has_ended = sign_next, bytearray(), False

    def feed(self, data: bytes) -> bytes:
        """Take the body's next bytes, and return the chunks that they complete."""
        self._pending += data
        signed = []
        while not self._has_ended and (chunk := self._next_chunk()):
            signed.append(chunk)
        if self._has_ended and len(self._pending) > _MAX_TRAILER_BYTES:
            raise _malformed()
        return b"".join(signed)

    def _next_chunk(self) -> bytes | None:
        start = bytes(self._pending[:_MAX_LINE_BYTES])
        if not (head := _CHUNK_HEAD.match(start)):
            if b"\n" in start or len(start) == _MAX_LINE_BYTES:
                raise _malformed()
            return None
        if (size := int(head[1], 16)) > MAX_CHUNK_BYTES:
            raise EgressError(f"a signed chunk of its body has over {MAX_CHUNK_BYTES:,} bytes", 413)
        # What follows the last, empty chunk is left to `finish`.
        end = head.end() + (size + 2 if size else 0)
        if len(self._pending) < end:
            return None
        data = bytes(self._pending[head.end() : end])
        if size and not data.endswith(b"\r\n"):
            raise _malformed()
        del self._pending[:end]
        self._has_ended = not size
        signature = self._sign_next("PAYLOAD", _EMPTY, sha256(data[:size]).hexdigest())
        return b"%b;chunk-signature=%b\r\n%b" % (head[1], signature.encode(), data)

    def finish(self) -> bytes:
        """Return the body's last bytes, with any trailer signed."""
        rest = bytes(self._pending)
        if self._has_ended and rest == b"\r\n":
            return rest
        if not (self._has_ended and (trailer := _TRAILER.fullmatch(rest))):
            raise _malformed()
        fields = b"".join(line + b"\n" for line in trailer[1].splitlines() if line)
        signature = self._sign_next("TRAILER", sha256(fields).hexdigest())
        return b"%bx-amz-trailer-signature:%b%b" % (trailer[1], signature.encode(), trailer[2])
