"""Records: a JSON object and some binary parts, as calls, replies and the journal carry them."""

import json
import struct
from collections.abc import Mapping, Sequence

from .frames import ProtocolError

MAX_MESSAGE = 16 << 20
"""The largest Jupyter message that leaves a sandbox."""
MAX_RECORD = MAX_MESSAGE + (1 << 20)
MAX_PARTS = 1024
_LENGTH = struct.Struct(">I")


def pack_parts(parts: Sequence[bytes]) -> bytes:
    """Join byte strings, each prefixed with its length."""
    return b"".join(piece for part in parts for piece in (_LENGTH.pack(len(part)), part))


def unpack_parts(data: bytes | bytearray, *, whole: bool = True) -> list[bytes]:
    """Split what `pack_parts` joined.

    With `whole` false, `data` may be cut short, and the parts that are complete are returned.
    """
    parts: list[bytes] = []
    start = 0
    with memoryview(data) as view:
        while start + _LENGTH.size <= len(view) and len(parts) < MAX_PARTS:
            end = start + _LENGTH.size + _LENGTH.unpack_from(view, start)[0]
            if end > len(view):
                break
            parts.append(bytes(view[start + _LENGTH.size : end]))
            start = end
    if whole and start != len(data):
        raise ProtocolError(f"parts that are cut short, or more than {MAX_PARTS}")
    return parts


def encode_record(fields: Mapping[str, object], parts: Sequence[bytes] = ()) -> bytes:
    # File names need not be valid text, and must not make the record invalid.
    head = json.dumps(fields, ensure_ascii=False, separators=(",", ":")).encode(errors="replace")
    return pack_parts([pack_parts([head, *parts])])


class RecordDecoder:
    """An incremental parser of records."""

    def __init__(self) -> None:
        self._buffer = bytearray()
        self.position = 0
        """The total size in bytes of the records returned so far."""

    def feed(self, data: bytes) -> None:
        self._buffer += data

    def next_record(self) -> tuple[bytes, list[bytes]] | None:
        """Return the next whole record's JSON, not yet parsed, and its parts; or None."""
        if len(self._buffer) < _LENGTH.size:
            return None
        (length,) = _LENGTH.unpack_from(self._buffer)
        if not 0 < length <= MAX_RECORD:
            raise ProtocolError(f"a record of {length} bytes, where the limit is {MAX_RECORD}")
        end = _LENGTH.size + length
        if len(self._buffer) < end:
            return None
        head, *parts = unpack_parts(self._buffer[_LENGTH.size : end])
        del self._buffer[:end]
        self.position += end
        return head, parts

    def take_rest(self) -> bytes:
        """Take the bytes after the last record, for a channel that goes on with raw data."""
        rest, self._buffer = bytes(self._buffer), bytearray()
        return rest
