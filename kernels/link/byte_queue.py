"""A queue of bytes that copies each at most once."""

import re
from collections import deque

# Smaller pieces are joined as they come, or a peer could make each byte cost a whole object.
_SMALL = 4096
_ZEROS = re.compile(b"\0+")


class ByteQueue:
    """Bytes in, and the same bytes out in pieces of any size. A `bytearray` would copy them three times."""

    def __init__(self) -> None:
        self._pieces: deque[bytes] = deque()
        self._start = 0
        """How much of the first piece has been taken."""
        self.size = 0

    def put(self, data: bytes) -> None:
        if self._pieces and len(self._pieces[-1]) + len(data) <= _SMALL:
            self._pieces[-1] += data
        elif data:
            self._pieces.append(bytes(data))
        self.size += len(data)

    def take(self, size: int) -> bytes:
        """Remove and return the first `size` bytes, which must be there."""
        parts: list[bytes | memoryview] = []
        self.size -= size
        while size:
            piece, start = self._pieces[0], self._start
            end = min(start + size, len(piece))
            parts.append(piece if end - start == len(piece) else memoryview(piece)[start:end])
            size, self._start = size - (end - start), end
            if end == len(piece):
                self._pieces.popleft()
                self._start = 0
        return b"".join(parts)

    def skip_zeros(self) -> None:
        """Remove the zero bytes at the front, without copying what follows them."""
        while self._pieces and (zeros := _ZEROS.match(self._pieces[0], self._start)):
            self.take(zeros.end() - self._start)
