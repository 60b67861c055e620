"""Takes secrets out of a reply. No I/O."""

import base64
import html
import json
import re
import zlib
from collections.abc import Iterator, Mapping, Sequence
from urllib.parse import quote, quote_plus

from interpreter import limits
from interpreter.egress.trips import Refusal

_HELD_IN_STEPS_OF = 64
_INFLATED_AT_ONCE = 256 * limits.KIB
_SHORTEST_FRAGMENT = 8


def spellings(value: bytes) -> set[bytes]:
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
    return forms


class Scrubber:
    """It always holds back as many bytes. Holding only what looks like a secret would confirm a guess."""

    def __init__(self, stand_ins: Mapping[bytes, bytes]) -> None:
        self._stand_ins = stand_ins
        longest_first = sorted(stand_ins, key=len, reverse=True)
        self._pattern = re.compile(b"|".join(map(re.escape, longest_first)))
        self._held = -(-len(longest_first[0]) // _HELD_IN_STEPS_OF) * _HELD_IN_STEPS_OF
        self._pending = b""

    def whole(self, data: bytes) -> bytes:
        return self._pattern.sub(lambda match: self._stand_ins[match[0]], data)

    def feed(self, data: bytes) -> bytes:
        data = self._pending + data
        pieces, position, safe = [], 0, len(data) - self._held
        # The plain search is many times faster, and nearly always finds nothing.
        if any(spelling in data for spelling in self._stand_ins):
            for match in self._pattern.finditer(data):
                if match.start() >= safe:
                    break
                pieces += [data[position : match.start()], self._stand_ins[match[0]]]
                position = match.end()
        cut = max(position, safe)
        self._pending = data[cut:]
        return b"".join([*pieces, data[position:cut]])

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
