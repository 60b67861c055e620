"""The three ways in which a Jupyter message is put into a WebSocket frame. No I/O."""

import struct
from itertools import accumulate, pairwise

from pydantic_core import from_json, to_json

from interpreter.common.limits import MAX_JUPYTER_BUFFERS
from interpreter.errors import Invalid
from interpreter.sessions.jupyter.outbound_messages import OutboundMessage
from interpreter.sessions.messages import Json, Message

V1 = "v1.kernel.websocket.jupyter.org"
_PARTS = ("header", "parent_header", "metadata", "content")


def _malformed(why: str) -> Invalid:
    return Invalid("malformed_message", f"Not a Jupyter message: {why}.")


def _offset_table(int_format: str, count: int, sizes: list[int]) -> bytes:
    """Pack `count`, then that many offsets of pieces. `int_format` is struct's byte order and type."""
    starts = list(accumulate(sizes, initial=struct.calcsize(int_format) * (count + 1)))
    return struct.pack(f"{int_format[0]}{count + 1}{int_format[1]}", count, *starts[:count])


def encode_v1(message: OutboundMessage) -> bytes:
    """Encode a message as a binary frame of the v1 subprotocol."""
    pieces = [message.channel.encode(), *message.parts]
    return b"".join([_offset_table("<Q", len(pieces) + 1, list(map(len, pieces))), *pieces])


def encode_legacy(message: OutboundMessage) -> tuple[bytes, bool]:
    """Encode a message in the legacy format. Return the frame, and whether buffers made it binary."""
    buffers = message.parts[4:]
    routing_fields = {"channel": message.channel, "msg_type": message.type, "msg_id": message.id}
    fields = [b'"%b":%b' % (name.encode(), part) for name, part in zip(_PARTS, message.parts, strict=False)]
    document = b"{%b,%b" % (
        b",".join(fields),
        to_json(routing_fields if buffers else {**routing_fields, "buffers": []})[1:],
    )
    if not buffers:
        return document, False
    pieces = [document, *buffers]
    return b"".join([_offset_table(">I", len(pieces), list(map(len, pieces))), *pieces]), True


def _split_frame(frame: bytes, int_format: str, *, has_end_offset: bool) -> list[bytes]:
    """Split a binary frame into its pieces, by its table of offsets."""
    width = struct.calcsize(int_format)
    count = struct.unpack_from(int_format, frame)[0] if len(frame) >= width else 0
    if not 0 < count <= MAX_JUPYTER_BUFFERS + 6 or len(frame) < width * (count + 1):
        raise _malformed(f"its count of parts is wrong, or it has over {MAX_JUPYTER_BUFFERS} buffers")
    offsets = [*struct.unpack_from(f"{int_format[0]}{count}{int_format[1]}", frame, width), len(frame)]
    if offsets != sorted(offsets) or offsets[0] < width * (count + 1):
        raise _malformed("its offsets are out of order")
    return [frame[start:end] for start, end in pairwise(offsets[:-1] if has_end_offset else offsets)]


def _parse(data: bytes | str) -> object:
    try:
        return from_json(data, allow_inf_nan=False)
    except ValueError as error:
        raise _malformed(f"invalid JSON, {error}") from None


def _as_object(value: object, name: str) -> Json:
    if not isinstance(value, dict):
        raise _malformed(f"its {name} is no object")
    return value


def _message(parts: list[object], buffers: list[bytes]) -> Message:
    header, parent, metadata, content = (
        _as_object(part or {}, name) for name, part in zip(_PARTS, parts, strict=True)
    )
    return Message(header, parent, metadata, content, tuple(buffers))


def decode(frame: bytes | str, *, is_v1: bool) -> tuple[str, Message]:
    """Decode a frame in any of the three formats, and return its channel and its message."""
    if is_v1 and isinstance(frame, bytes):
        pieces = _split_frame(frame, "<Q", has_end_offset=True)
        if len(pieces) < 5:
            raise _malformed("parts are missing")
        return pieces[0].decode(errors="replace")[:32], _message(list(map(_parse, pieces[1:5])), pieces[5:])
    # Some clients send plain JSON in a binary frame. No count of parts starts with a brace.
    if isinstance(frame, str) or frame.startswith(b"{"):
        text, buffers = frame, []
    else:
        text, *buffers = _split_frame(frame, ">I", has_end_offset=False)
    document = _as_object(_parse(text), "body")
    return str(document.get("channel") or "shell")[:32], _message(list(map(document.get, _PARTS)), buffers)
