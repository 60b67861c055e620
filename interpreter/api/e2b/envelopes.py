"""The framing of Connect's streams: a flag byte, a 32-bit length, and JSON."""

import struct
from collections.abc import AsyncIterator

from pydantic_core import to_json

from interpreter.common import limits
from interpreter.errors import Invalid, TooLarge

CONTENT_TYPE = "application/connect+json"
_HEAD = struct.Struct(">BI")
_END_OF_STREAM = 2


def wrap(message: object, flags: int = 0) -> bytes:
    encoded = to_json(message)
    return _HEAD.pack(flags, len(encoded)) + encoded


def ending(code: str | None = None, message: str = "") -> bytes:
    return wrap({"error": {"code": code, "message": message}} if code else {}, _END_OF_STREAM)


async def unwrap(chunks: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
    pending = bytearray()
    async for chunk in chunks:
        pending += chunk
        while len(pending) >= _HEAD.size:
            flags, length = _HEAD.unpack_from(pending)
            if flags:
                raise Invalid("invalid_request", "Send Connect's envelopes of JSON, uncompressed.")
            if length > limits.MAX_JSON_BYTES:
                raise TooLarge("request_too_large", f"A message may have {limits.MAX_JSON_BYTES:,} bytes.")
            if len(pending) < (end := _HEAD.size + length):
                break
            yield bytes(pending[_HEAD.size : end])
            del pending[:end]
    if pending:
        raise Invalid("invalid_request", "The body ends in the middle of a message.")
