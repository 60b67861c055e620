"""Jupyter messages as the supervisor handles them: it reads the two headers and leaves the rest as bytes."""

import hmac
import json
import os
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from typing import Any, NamedTuple

from ..link.records import MAX_MESSAGE, MAX_PARTS, unpack_parts

_DELIMITER = b"<IDS|MSG>"
_MAX_HEADER = 64 * 1024
_MAX_UNFINISHED = 8


class Message(NamedTuple):
    """A Jupyter message, with its type and its parent's id parsed out."""

    type: str
    parent_id: str
    parts: list[bytes]
    """Header, parent header, metadata, content and buffers."""
    dropped_bytes: int = 0
    """The original size of a message that was too large and has lost all but its headers; else 0."""

    @property
    def content(self) -> dict[str, Any]:
        return _parse(self.parts[3])


def _parse(data: bytes) -> dict[str, Any]:
    try:
        value = json.loads(data.decode(errors="replace"))
    except (ValueError, RecursionError):
        return {}
    return value if isinstance(value, dict) else {}


def request_id(header: bytes) -> str:
    """Return the `msg_id` of an encoded header, or "" if it has none."""
    return str(_parse(header).get("msg_id", ""))


def from_wire(frames: Sequence[bytes], size: int) -> Message | None:
    """Parse ZeroMQ frames into a message, or return None. An oversized one keeps only its headers."""
    if _DELIMITER not in frames:
        return None
    parts = list(frames[frames.index(_DELIMITER) + 2 :])
    too_large = size > MAX_MESSAGE
    if too_large:
        parts = [*parts[:2], b"{}", b"{}"]
    if len(parts) < 4 or max(len(parts[0]), len(parts[1])) > _MAX_HEADER:
        return None
    return Message(str(_parse(parts[0]).get("msg_type")), request_id(parts[1]), parts, size * too_large)


def to_wire(parts: Sequence[bytes], key: bytes) -> list[bytes]:
    """Return a message's ZeroMQ frames, signed with `key`."""
    return [_DELIMITER, hmac.digest(key, b"".join(parts[:4]), "sha256").hex().encode(), *parts]


def compose(message_type: str, content: Mapping[str, object], parent: bytes = b"{}") -> list[bytes]:
    """Return the parts of a new message from the supervisor."""
    header = {
        "msg_id": os.urandom(16).hex(),
        "msg_type": message_type,
        "session": "supervisor",
        "username": "",
        "date": datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ"),
        "version": "5.3",
    }
    return [json.dumps(header).encode(), parent, b"{}", json.dumps(content, ensure_ascii=False).encode()]


class Assembler:
    """A buffer that joins the pieces of in-band messages. An interrupt may leave one unfinished for ever."""

    def __init__(self) -> None:
        self._unfinished: dict[bytes, tuple[bytearray, int]] = {}

    def add(self, tag: bytes, data: bytes) -> None:
        kept, size = self._unfinished.pop(tag, (bytearray(), 0))
        size += len(data)
        if size <= MAX_MESSAGE:
            kept += data
        else:
            del kept[3 * _MAX_HEADER :]
        self._unfinished[tag] = (kept, size)
        if len(self._unfinished) > _MAX_UNFINISHED:
            del self._unfinished[next(iter(self._unfinished))]

    def finish(self, tag: bytes, data: bytes) -> Message | None:
        """Add a message's last piece, and return the message if it is well formed."""
        self.add(tag, data)
        kept, size = self._unfinished.pop(tag)
        frames = unpack_parts(kept, whole=False)
        return from_wire(frames, size if len(frames) < MAX_PARTS else max(size, MAX_MESSAGE + 1))
