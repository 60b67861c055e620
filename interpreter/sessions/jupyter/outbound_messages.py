"""Messages on their way to Jupyter clients, and builders for those that the server makes up itself."""

from dataclasses import dataclass
from typing import Self

from interpreter.common.limits import MAX_JUPYTER_ID_BYTES
from interpreter.sessions.messages import Json, Message, new_header

_OVERHEAD_BYTES = 1024


@dataclass(frozen=True)
class OutboundMessage:
    """An encoded message. Each is encoded afresh, so that no sandbox chooses the bytes of a frame."""

    channel: str
    type: str
    id: str
    parts: list[bytes]
    """Header, parent header, metadata, content and buffers."""

    @classmethod
    def of(cls, kernel_id: str, channel: str, message: Message) -> Self:
        """Encode a message with a clean header.

        Its `session` is always the kernel's id: JupyterLab drops unhandled messages when that changes.
        """
        valid = {
            field: value
            for field in ("msg_id", "username", "date", "version")
            if isinstance(value := message.header.get(field), str) and len(value) <= MAX_JUPYTER_ID_BYTES
        }
        header = new_header(str(message.type), kernel_id) | valid
        whole = Message(header, message.parent_header, message.metadata, message.content, message.buffers)
        return cls(channel, header["msg_type"], header["msg_id"], whole.encode())

    @property
    def size(self) -> int:
        return sum(map(len, self.parts), _OVERHEAD_BYTES)


def compose(message_type: str, parent: Json, content: Json) -> Message:
    return Message({"msg_type": message_type}, parent, {}, content)


def status(state: str, parent: Json) -> Message:
    return compose("status", parent, {"execution_state": state})


def notice(text: str, parent: Json) -> Message:
    """Build a remark from the server, which a notebook shows as bracketed stderr."""
    return compose("stream", parent, {"name": "stderr", "text": f"[{text}]\n"})


def error_content(code: str, explanation: str) -> Json:
    """Build an error's content, named as an exception would be. Many clients show only the traceback."""
    name = code.title().replace("_", "")
    return {"ename": name, "evalue": explanation, "traceback": [f"{name}: {explanation}"]}


def reply_to(request: Json, content: Json) -> Message:
    return compose(f"{request['msg_type'].removesuffix('_request')}_reply", request, content)
