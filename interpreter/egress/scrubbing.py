"""Takes secrets out of a reply. No I/O."""

import base64
import heapq
import html
import json
import re
import zlib
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from urllib.parse import quote, quote_plus

from interpreter.common import limits
from interpreter.egress.request_record import Refusal

_HELD_IN_STEPS_OF = 64
_INFLATED_AT_ONCE = 256 * limits.KIB
_SHORTEST_FRAGMENT = 8


@lru_cache(256)
def spellings(value: bytes) -> frozenset[bytes]:
    """As a server may repeat it: plain, in JSON, in HTML, in a URL, or anywhere inside base64."""
    text = value.decode()
    in_json, in_html = json.dumps(text)[1:-1], html.escape(text)
    in_urls = {quote(text, safe=""), quote(text), quote_plus(text)}
    found = {
        *(text, in_json, in_json.replace("/", "\\/")),
        re.sub(r"[<>&]", lambda match: f"\\u{ord(match[0]):04x}", in_json),
        *(in_html, in_html.replace("&#x27;", "&#39;"), html.escape(text, quote=False)),
        *in_urls,
        *(re.sub(r"%..", lambda match: match[0].lower(), spelling) for spelling in in_urls),
    }
    forms = {spelling.encode() for spelling in found}
    for shift in range(3):
        # The characters at either edge depend on the neighbours too.
        core = base64.b64encode(bytes(shift) + value)[(shift * 8 + 5) // 6 : (shift + len(value)) * 8 // 6]
        if len(core) >= _SHORTEST_FRAGMENT:
            forms |= {core, core.replace(b"+", b"-").replace(b"/", b"_")}
    return frozenset(forms)


class Scrubber:
    """It always holds back as many bytes. Holding only what looks like a secret would confirm a guess."""

    def __init__(self, stand_ins: Mapping[bytes, bytes]) -> None:
        self._stand_ins = stand_ins
        self._held = -(-max(map(len, stand_ins)) // _HELD_IN_STEPS_OF) * _HELD_IN_STEPS_OF
        self._pending = b""

    def _replace(self, data: bytes, before: int) -> tuple[bytes, bytes]:
        """Replaces those that start before this place, the longest first. Gives that, and the rest."""
        pieces, position = [], 0
        found = [(-1, -len(spelling), spelling) for spelling in self._stand_ins if spelling in data]
        heapq.heapify(found)
        while found and found[0][0] < before:
            start, order, spelling = heapq.heappop(found)
            if start >= position:
                pieces += [data[position:start], self._stand_ins[spelling]]
                position = start + len(spelling)
            if (start := data.find(spelling, position)) >= 0:
                heapq.heappush(found, (start, order, spelling))
        cut = max(position, before)
        return b"".join([*pieces, data[position:cut]]), data[cut:]

    def whole(self, data: bytes) -> bytes:
        return self._replace(data, len(data))[0]

    def feed(self, data: bytes) -> bytes:
        data = self._pending + data
        scrubbed, self._pending = self._replace(data, len(data) - self._held)
        return scrubbed

    def finish(self) -> bytes:
        rest, self._pending = self._pending, b""
        return self.whole(rest)


class Inflater:
    """Undoes a Content-Encoding, in pieces of bounded size."""

    def __init__(self, encodings: Sequence[bytes]) -> None:
        encodings = [encoding for encoding in encodings if encoding != b"identity"]
        if encodings not in ([], [b"gzip"], [b"x-gzip"], [b"deflate"]):
            raise Refusal("its reply was compressed in a way that cannot be searched for secrets", 502)
        self._is_plain = not encodings
        self._member: zlib._Decompress | None = None

    def feed(self, data: bytes) -> Iterator[bytes]:
        if self._is_plain:
            yield data
            return
        piece = b""
        while data or (self._member and len(piece) == _INFLATED_AT_ONCE):
            # 32 accepts a gzip or a zlib header.
            member = self._member = self._member or zlib.decompressobj(32 + zlib.MAX_WBITS)
            try:
                piece = member.decompress(data, _INFLATED_AT_ONCE)
            except zlib.error:
                raise Refusal("its compressed reply was damaged", 502) from None
            data, self._member = (
                (member.unused_data, None) if member.eof else (member.unconsumed_tail, member)
            )
            yield piece

    def finish(self) -> None:
        if self._member:
            raise Refusal("its compressed reply was cut short", 502)
