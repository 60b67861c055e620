"""Jupyter messages, and their translation into the events of a session's log."""

import secrets
from dataclasses import dataclass
from datetime import datetime
from typing import Any, Literal, Self

from pydantic import BaseModel, ValidationError, field_validator
from pydantic_core import from_json, to_json

from interpreter.common.clock import now
from interpreter.models import ExecutionError

Json = dict[str, Any]
NATIVE_HEADER_FIELD = "cellblock_native"
"""True in the header of a request that no Jupyter client sent. The Python kernel reads it too."""
_MAX_PROMPT_CHARS = 4096


def timestamp(time: datetime) -> str:
    """Format a time for a Jupyter header. Some clients parse this form and no other."""
    return time.strftime("%Y-%m-%dT%H:%M:%S.%fZ")


def new_header(message_type: str, session: str) -> Json:
    identity = {"msg_id": secrets.token_hex(16), "msg_type": message_type, "session": session, "username": ""}
    return {**identity, "date": timestamp(now()), "version": "5.3"}


@dataclass(frozen=True)
class Message:
    """A Jupyter message, parsed."""

    header: Json
    parent_header: Json
    metadata: Json
    content: Json
    buffers: tuple[bytes, ...] = ()

    @property
    def type(self) -> object:
        return self.header.get("msg_type")

    @property
    def parent_id(self) -> object:
        return self.parent_header.get("msg_id")

    @classmethod
    def decode(cls, parts: list[bytes]) -> Self:
        """Parse a message's parts. A malformed one is taken as empty, so the rest can still be attributed."""
        header, parent_header, metadata, content = map(parse_object, parts[:4])
        return cls(header, parent_header, metadata, content, tuple(parts[4:]))

    def encode(self) -> list[bytes]:
        return [*map(to_json, (self.header, self.parent_header, self.metadata, self.content)), *self.buffers]


def parse_object(part: bytes) -> Json:
    """Parse untrusted JSON. Anything but an object gives an empty one."""
    try:
        value = from_json(part.decode(errors="replace"), allow_inf_nan=False)
    except ValueError:
        return {}
    return value if isinstance(value, dict) else {}


class _Stream(BaseModel):
    name: Literal["stdout", "stderr"]
    text: str


class _Display(BaseModel):
    data: Json
    metadata: Json = {}

    @field_validator("data")
    @classmethod
    def _only_what_nbformat_allows(cls, data: Json) -> Json:
        def as_text(value: object) -> str:
            is_lines = isinstance(value, list) and all(isinstance(line, str) for line in value)
            return "".join(value) if isinstance(value, list) and is_lines else to_json(value).decode()

        return {
            kind: value if isinstance(value, str) or is_json_type(kind) else as_text(value)
            for kind, value in data.items()
        }


class _Result(_Display):
    execution_count: int | None = None


_OUTPUTS: dict[str, type[BaseModel]] = {
    "stream": _Stream,
    "display_data": _Display,
    "update_display_data": _Display,
    "execute_result": _Result,
    "error": ExecutionError,
}


def is_json_type(mime_type: str) -> bool:
    return mime_type == "application/json" or (
        mime_type.startswith("application/") and mime_type.endswith("+json")
    )


def page_event(reply: Message) -> tuple[str, Json] | None:
    """Turn the pager text that `name?` puts in a reply into an output event."""
    match reply.content.get("payload"):
        case [*_, {"source": "page", "data": data}]:
            return to_event(Message({"msg_type": "display_data"}, {}, {}, {"data": data}), 0)
    return None


def to_event(message: Message, dropped_bytes: int) -> tuple[str, Json] | None:
    """Translate a message into an event's type and fields. Return None if the log has no event for it."""
    content = message.content
    if message.type == "clear_output":
        return "clear_output", {"wait": bool(content.get("wait"))}
    if message.type == "input_request":
        prompt = str(content.get("prompt", ""))[:_MAX_PROMPT_CHARS]
        return "input_request", {"prompt": prompt, "password": bool(content.get("password"))}
    if not isinstance(message.type, str) or (model := _OUTPUTS.get(message.type)) is None:
        return None
    if dropped_bytes:
        return "dropped", {"reason": "too_large", "bytes": dropped_bytes}
    try:
        fields = dict(model.model_validate(content))
    except ValidationError:
        return "dropped", {"reason": "malformed", "bytes": 0}
    transient = content.get("transient")
    display_id = transient.get("display_id") if isinstance(transient, dict) else None
    display = {"display_id": display_id} if isinstance(display_id, str) else {}
    if message.type == "update_display_data":
        return "update_display", {"output": {"output_type": "display_data", **fields}, **display}
    return "output", {"output": {"output_type": message.type, **fields}, **display}
