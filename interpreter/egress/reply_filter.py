"""What one request's reply must not show, and which of two ways hides it."""

from collections.abc import Collection, Iterable

from interpreter.egress import http1
from interpreter.egress.http1 import Headers
from interpreter.egress.ranges import ByteRange
from interpreter.egress.scrubbing import Scrubber

RANGE_HEADERS = (b"range", b"if-range", b"request-range")


class ReplyFilter:
    """The secrets to hide in one reply.

    A reply is scrubbed, which changes its length and rules out ranges. With `keeps_length`, a successful
    one is masked instead: each byte of a secret becomes a `*`.
    """

    def __init__(self) -> None:
        self._replacements: dict[bytes, bytes] = {}
        self._in_errors: dict[bytes, bytes] = {}
        self.keeps_length = False
        self.forbidden: Collection[bytes] = ()
        """Words at which the reply is cut off."""
        self.byte_range: ByteRange | None = None
        """The range that the client wants, if the host was asked for a wider one."""

    def __bool__(self) -> bool:
        return bool(self._replacements)

    def hide(self, forms: Iterable[bytes], replacement: bytes, *, only_in_errors: bool = False) -> None:
        (self._in_errors if only_in_errors else self._replacements).update(dict.fromkeys(forms, replacement))

    @property
    def margin(self) -> int:
        """How far outside a range a secret can reach that is partly inside."""
        return max(map(len, self._replacements))

    def masks(self, status: int, headers: Headers) -> bool:
        """Return whether a reply is masked, and not scrubbed.

        An object that was stored compressed has an ETag. Its bytes are its data, and go as they are.
        """
        is_compressed = set(http1.header_tokens(headers, b"content-encoding")) - {b"identity"}
        is_as_stored = not is_compressed or bool(http1.header_values(headers, b"etag"))
        return self.keeps_length and status in (200, 206) and is_as_stored

    def scrubber(self) -> Scrubber:
        return Scrubber(self._in_errors | self._replacements, self.forbidden)

    def masker(self) -> Scrubber:
        return Scrubber({form: b"*" * len(form) for form in self._replacements}, self.forbidden)
