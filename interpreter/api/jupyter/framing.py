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


def _table(number: str, offsets: int, sizes: list[int]) -> bytes:
    """A count, then where each piece starts. `number` is struct's byte order and type."""
    starts = list(accumulate(sizes, initial=struct.calcsize(number) * (offsets + 1)))
    return struct.pack(f"{number[0]}{offsets + 1}{number[1]}", offsets, *starts[:offsets])


def encode_v1(outbound: OutboundMessage) -> bytes:
    pieces = [outbound.channel.encode(), *outbound.parts]
    return b"".join([_table("<Q", len(pieces) + 1, list(map(len, pieces))), *pieces])


def encode_legacy(outbound: OutboundMessage) -> tuple[bytes, bool]:
    """The frame, and whether it is binary, which only buffers make it."""
    buffers = outbound.parts[4:]
    envelope = {"channel": outbound.channel, "msg_type": outbound.type, "msg_id": outbound.id}
    fields = [b'"%b":%b' % (name.encode(), part) for name, part in zip(_PARTS, outbound.parts, strict=False)]
    document = b"{%b,%b" % (
        b",".join(fields),
        to_json(envelope if buffers else {**envelope, "buffers": []})[1:],
    )
    if not buffers:
        return document, False
    pieces = [document, *buffers]
    return b"".join([_table(">I", len(pieces), list(map(len, pieces))), *pieces]), True


def _pieces(frame: bytes, number: str, *, lists_its_end: bool) -> list[bytes]:
    width = struct.calcsize(number)
    count = struct.unpack_from(number, frame)[0] if len(frame) >= width else 0
    if not 0 < count <= MAX_JUPYTER_BUFFERS + 6 or len(frame) < width * (count + 1):
        raise _malformed(f"its count of parts is wrong, or it has over {MAX_JUPYTER_BUFFERS} buffers")
    offsets = [*struct.unpack_from(f"{number[0]}{count}{number[1]}", frame, width), len(frame)]
    if offsets != sorted(offsets) or offsets[0] < width * (count + 1):
        raise _malformed("its offsets are out of order")
    return [frame[start:end] for start, end in pairwise(offsets[:-1] if lists_its_end else offsets)]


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
    """The channel and the message."""
    if is_v1 and isinstance(frame, bytes):
        pieces = _pieces(frame, "<Q", lists_its_end=True)
        if len(pieces) < 5:
            raise _malformed("parts are missing")
        return pieces[0].decode(errors="replace")[:32], _message(list(map(_parse, pieces[1:5])), pieces[5:])
    # Some clients send plain JSON in a binary frame. No count of parts starts with a brace.
    if isinstance(frame, str) or frame.startswith(b"{"):
        text, buffers = frame, []
    else:
        text, *buffers = _pieces(frame, ">I", lists_its_end=False)
    document = _as_object(_parse(text), "body")
    return str(document.get("channel") or "shell")[:32], _message(list(map(document.get, _PARTS)), buffers)
