"""What a Jupyter client may send. A kernel answers a malformed request with silence, so none reaches it."""

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError
from pydantic_core import to_json

from interpreter.common import limits
from interpreter.errors import Invalid, TooLarge
from interpreter.sessions.messages import Json, Message


class Content(BaseModel):
    """The content of a client's message."""

    model_config = ConfigDict(extra="allow")


class Cell(Content):
    """An `execute_request`."""

    code: str = Field(max_length=limits.MAX_CODE_CHARS)
    silent: bool = False
    store_history: bool = True
    user_expressions: dict[str, str] | None = None
    allow_stdin: bool = False
    stop_on_error: bool = True

    @property
    def options(self) -> Json:
        """The fields that are passed on to the kernel as the client chose them."""
        is_stored = self.store_history and not self.silent
        return {"store_history": is_stored, "user_expressions": self.user_expressions or {}}


class Answer(Content):
    """An `input_reply`."""

    value: str = Field(max_length=limits.MAX_INPUT_CHARS)


class Interrupt(Content):
    """An `interrupt_request`."""


class Shutdown(Content):
    """A `shutdown_request`."""

    restart: bool = False


class Comm(Content):
    """A widget's message. It gets no reply."""

    comm_id: str


class _CommOpen(Comm):
    target_name: str


class _Code(Content):
    code: str


class _CodeAtCursor(_Code):
    cursor_pos: int | None


class _History(Content):
    hist_access_type: Literal["range", "tail", "search"]
    output: bool
    raw: bool


_ON_EITHER: dict[str, type[Content]] = {"kernel_info_request": Content, "shutdown_request": Shutdown}
ALLOWED: dict[str, dict[str, type[Content]]] = {
    "shell": {
        **_ON_EITHER,
        "execute_request": Cell,
        "complete_request": _CodeAtCursor,
        "inspect_request": _CodeAtCursor,
        "is_complete_request": _Code,
        "history_request": _History,
        "comm_info_request": Content,
        "comm_open": _CommOpen,
        "comm_msg": Comm,
        "comm_close": Comm,
    },
    "control": {**_ON_EITHER, "interrupt_request": Interrupt},
    "stdin": {"input_reply": Answer},
}


def with_valid_header(message: Message) -> Message:
    """Return the message with a header that ipykernel accepts. Raise if no reply could refer to it."""
    header: dict[str, Any] = {**message.header}
    for field in ("msg_id", "msg_type"):
        value = header.get(field)
        if not (isinstance(value, str) and 0 < len(value.encode()) <= limits.MAX_JUPYTER_ID_BYTES):
            raise Invalid("malformed_message", f"{field} must have 1 to {limits.MAX_JUPYTER_ID_BYTES} bytes.")
    if len(to_json(header)) > limits.MAX_JUPYTER_HEADER_BYTES:
        raise Invalid("malformed_message", f"A header may have {limits.MAX_JUPYTER_HEADER_BYTES} bytes.")
    # ipykernel drops a message that names a subshell, or a version that it cannot read.
    header.pop("subshell_id", None)
    if header.get("version") not in [f"5.{minor}" for minor in range(10)]:
        header["version"] = "5.3"
    return Message(header, message.parent_header, message.metadata, message.content, message.buffers)


def check(channel: str, message: Message) -> Content:
    """Parse a message's content, and refuse a message that is unsupported, malformed or too large."""
    if (model := ALLOWED.get(channel, {}).get(str(message.type))) is None:
        raise Invalid("unsupported_message", f"This server takes no {message.type} on the {channel} channel.")
    try:
        content = model.model_validate(message.content)
    except ValidationError as error:
        problem = error.errors()[0]
        raise Invalid("invalid_request", f"{message.type}: {problem['loc'][0]}: {problem['msg']}.") from None
    if isinstance(content, Cell):
        _check_size(
            [content.options, message.metadata],
            limits.MAX_CELL_EXTRAS_BYTES,
            "A cell's metadata and user_expressions",
        )
    else:
        # The frame was within this, but its numbers may grow when they are written out again.
        room = limits.MAX_JUPYTER_MESSAGE_BYTES - sum(map(len, message.buffers))
        _check_size([message.parent_header, message.metadata, message.content], room, "Its JSON")
    return content


def _check_size(value: object, limit: int, what: str) -> None:
    if len(to_json(value)) > limit:
        raise TooLarge("request_too_large", f"{what} may have {limit:,} bytes.")
