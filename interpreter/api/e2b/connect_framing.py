"""The framing of Connect RPC streams. Each envelope is a flag byte, a 32-bit length, and JSON."""

import struct
from collections.abc import AsyncIterator
from typing import TypeVar

from pydantic import BaseModel
from pydantic_core import to_json

from interpreter.api.request_body import RequestBody, parse_json
from interpreter.common import limits
from interpreter.errors import Invalid, TooLarge

Model = TypeVar("Model", bound=BaseModel)
CONTENT_TYPE = "application/connect+json"
_HEADER = struct.Struct(">BI")
_END_OF_STREAM = 2


def encode_message(message: object, flags: int = 0) -> bytes:
    encoded = to_json(message)
    return _HEADER.pack(flags, len(encoded)) + encoded


def encode_end_of_stream(code: str | None = None, message: str = "") -> bytes:
    """Encode a stream's last envelope, which carries an error if `code` is given."""
    return encode_message({"error": {"code": code, "message": message}} if code else {}, _END_OF_STREAM)


async def decode_messages(chunks: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
    """Yield the JSON of each envelope in a byte stream. Refuse a compressed, huge or partial one."""
    pending = bytearray()
    async for chunk in chunks:
        pending += chunk
        while len(pending) >= _HEADER.size:
            flags, length = _HEADER.unpack_from(pending)
            if flags:
                raise Invalid("invalid_request", "Send Connect's envelopes of JSON, uncompressed.")
            if length > limits.MAX_JSON_BYTES:
                raise TooLarge("request_too_large", f"A message may have {limits.MAX_JSON_BYTES:,} bytes.")
            if len(pending) < (end := _HEADER.size + length):
                break
            yield bytes(pending[_HEADER.size : end])
            del pending[:end]
    if pending:
        raise Invalid("invalid_request", "The body ends in the middle of a message.")


async def read_single_message(upload: RequestBody, model: type[Model]) -> Model:
    """Read the request of a call that takes one message and answers with a stream."""
    found = None
    async for message in decode_messages(upload.chunks()):
        if found is not None:
            raise Invalid("invalid_request", "This call takes one message.")
        found = message
    return parse_json(model.model_validate_json, found or b"")
