"""Byte ranges from a host that has a secret. It does no I/O.

Small ranges could give a secret away a byte at a time. So the host is asked for a margin on either side,
in which a secret shows whole and is masked, and the margins are then cut off.
"""

import re
from dataclasses import dataclass
from typing import Self

from interpreter.egress import http1
from interpreter.egress.http1 import Headers
from interpreter.egress.request_record import EgressError

_RANGE = re.compile(rb"bytes *= *([0-9]{0,19}) *- *([0-9]{0,19})", re.IGNORECASE)
_CONTENT_RANGE = re.compile(rb"bytes ([0-9]{1,19})-([0-9]{1,19})/([0-9]{1,19}|\*)", re.IGNORECASE)
# These would describe the range with its margins.
_OF_THE_WIDER_RANGE = (b"content-range", b"content-length", b"content-md5", b"content-digest")


@dataclass
class Cut:
    """The part of a partial reply that the client asked for."""

    first: int
    last: int
    total: bytes
    position: int
    """The offset, in the whole resource, of the reply's next byte."""

    @property
    def is_empty(self) -> bool:
        """Whether the range starts past the resource's end, so that only its margin came."""
        return self.first > self.last

    def headers(self, headers: Headers) -> Headers:
        """Return the reply's headers, as they are for this part."""
        kept = http1.without_headers(headers, *_OF_THE_WIDER_RANGE, b"transfer-encoding")
        return [
            *(header for header in kept if not header[0].lower().startswith(b"x-amz-checksum-")),
            (b"Content-Range", b"bytes %d-%d/%b" % (self.first, self.last, self.total)),
            (b"Content-Length", b"%d" % (self.last - self.first + 1)),
        ]

    def take(self, data: bytes) -> bytes:
        """Return as much of the reply's next bytes as is inside the range."""
        start, self.position = self.position, self.position + len(data)
        return data[max(self.first - start, 0) : max(self.last + 1 - start, 0)]


@dataclass(frozen=True)
class ByteRange:
    """One range of a Range header. With no `first`, `last` counts bytes from the end."""

    first: int | None
    last: int | None

    @classmethod
    def parse(cls, headers: Headers) -> Self | None:
        """Return a request's range, or None unless it has just one. S3 ignores all other Range headers."""
        if not (found := _RANGE.fullmatch(b",".join(http1.header_values(headers, b"range")))):
            return None
        first, last = (int(number) if number else None for number in found.groups())
        if last is None:
            return None if first is None else cls(first, last)
        return cls(first, last) if (first or 0) <= last else None

    def widened(self, margin: int) -> bytes:
        """Return the value of a Range header that has `margin` more bytes on either side."""
        first = b"" if self.first is None else b"%d" % max(self.first - margin, 0)
        last = b"" if self.last is None else b"%d" % min(self.last + margin, 2**63 - 1)
        return b"bytes=%b-%b" % (first, last)

    def cut(self, reply_headers: Headers) -> Cut:
        """Return where this range lies in a partial reply, or raise `EgressError`."""
        if found := _CONTENT_RANGE.fullmatch(b",".join(http1.header_values(reply_headers, b"content-range"))):
            start, end = int(found[1]), int(found[2])
            if self.first is None:
                first, last = max(end + 1 - (self.last or 0), 0), end
            else:
                first, last = self.first, end if self.last is None else min(self.last, end)
            if start <= first:
                return Cut(first, last, found[3], start)
        raise EgressError("its host answered with another range than was asked for", 502)
