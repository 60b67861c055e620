"""Removal of secrets from a response. It does no I/O."""

import base64
import heapq
import html
import json
import re
import zlib
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import lru_cache
from urllib.parse import quote, quote_plus

from interpreter.common import limits
from interpreter.egress.request_record import EgressError

HIDDEN = b"cellblock_hidden"
"""What stands for a secret that has no placeholder."""
_HOLDBACK_STEP_BYTES = 64
_MAX_PIECE_BYTES = 256 * limits.KIB
_SHORTEST_FRAGMENT = 8


@lru_cache(256)
def encoded_forms(value: bytes) -> frozenset[bytes]:
    """Return the forms in which a server may echo a secret: plain, JSON, HTML, URL, or anywhere in base64."""
    text = value.decode()
    in_json, in_html = json.dumps(text)[1:-1], html.escape(text)
    in_urls = {quote(text, safe=""), quote(text), quote_plus(text)}
    found = {
        *(text, in_json, in_json.replace("/", "\\/")),
        re.sub(r"[<>&]", lambda match: f"\\u{ord(match[0]):04x}", in_json),
        *(in_html, in_html.replace("&#x27;", "&#39;"), html.escape(text, quote=False)),
        *in_urls,
        *(re.sub(r"%..", lambda match: match[0].lower(), form) for form in in_urls),
    }
    forms = {form.encode() for form in found}
    for shift in range(3):
        # The characters at either edge depend on the neighbours too.
        core = base64.b64encode(bytes(shift) + value)[(shift * 8 + 5) // 6 : (shift + len(value)) * 8 // 6]
        if len(core) >= _SHORTEST_FRAGMENT:
            forms |= {core, core.replace(b"+", b"-").replace(b"/", b"_")}
    return frozenset(forms)


class Scrubber:
    """A streaming filter that replaces secrets in a response.

    It always holds back the same number of bytes. Holding only what looks like a secret would confirm a
    guess.
    """

    def __init__(self, replacements: Mapping[bytes, bytes], forbidden: Collection[bytes] = ()) -> None:
        """A body that has one of the `forbidden` words, of up to 64 bytes, is refused before that passes."""
        self._replacements, self._forbidden = replacements, forbidden
        self.has_replaced = False
        self._holdback_bytes = -(-max(map(len, replacements)) // _HOLDBACK_STEP_BYTES) * _HOLDBACK_STEP_BYTES
        self._pending = b""

    def _replace(self, data: bytes, before: int) -> tuple[bytes, bytes]:
        """Replace the secrets that start before the offset `before`, the longest first.

        Return the scrubbed part, and the rest of the data.
        """
        pieces, position = [], 0
        found = [(-1, -len(form), form) for form in self._replacements if form in data]
        heapq.heapify(found)
        while found and found[0][0] < before:
            start, order, form = heapq.heappop(found)
            if start >= position:
                pieces += [data[position:start], self._replacements[form]]
                position, self.has_replaced = start + len(form), True
            if (start := data.find(form, position)) >= 0:
                heapq.heappush(found, (start, order, form))
        cut = max(position, before)
        return b"".join([*pieces, data[position:cut]]), data[cut:]

    def whole(self, data: bytes) -> bytes:
        """Scrub a complete value, such as a header."""
        return self._replace(data, len(data))[0]

    def feed(self, data: bytes) -> bytes:
        """Take a chunk of the body, and return the scrubbed bytes that can be released."""
        data = self._pending + data
        if any(word in data for word in self._forbidden):
            raise EgressError("its reply holds a credential, and was cut off before it")
        scrubbed, self._pending = self._replace(data, len(data) - self._holdback_bytes)
        return scrubbed

    def finish(self) -> bytes:
        """Return the bytes that were held back, scrubbed, at the body's end."""
        rest, self._pending = self._pending, b""
        return self.whole(rest)


class Decompressor:
    """A decoder of a response's Content-Encoding, whose output comes in pieces of bounded size."""

    def __init__(self, encodings: Sequence[bytes]) -> None:
        encodings = [encoding for encoding in encodings if encoding != b"identity"]
        if encodings not in ([], [b"gzip"], [b"x-gzip"], [b"deflate"]):
            raise EgressError("its reply was compressed in a way that cannot be searched for secrets", 502)
        self._is_plain = not encodings
        self._member: zlib._Decompress | None = None

    def feed(self, data: bytes) -> Iterator[bytes]:
        """Yield the decompressed pieces of a chunk, or raise `EgressError` if it is damaged."""
        if self._is_plain:
            yield data
            return
        piece = b""
        while data or (self._member and len(piece) == _MAX_PIECE_BYTES):
            # 32 accepts a gzip or a zlib header.
            member = self._member = self._member or zlib.decompressobj(32 + zlib.MAX_WBITS)
            try:
                piece = member.decompress(data, _MAX_PIECE_BYTES)
            except zlib.error:
                raise EgressError("its compressed reply was damaged", 502) from None
            data, self._member = (
                (member.unused_data, None) if member.eof else (member.unconsumed_tail, member)
            )
            yield piece

    def finish(self) -> None:
        """Raise `EgressError` if the compressed body was cut short."""
        if self._member:
            raise EgressError("its compressed reply was cut short", 502)
