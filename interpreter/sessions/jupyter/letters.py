"""Messages on their way to clients. All are encoded afresh, so no sandbox chooses the bytes of a frame."""

from dataclasses import dataclass
from typing import Self

from interpreter.common.limits import MAX_JUPYTER_ID_BYTES
from interpreter.sessions.messages import Json, Message, new_header

_OVERHEAD_BYTES = 1024


@dataclass(frozen=True)
class Letter:
    channel: str
    type: str
    id: str
    parts: list[bytes]
    """Header, parent header, metadata, content and buffers."""

    @classmethod
    def of(cls, kernel_id: str, channel: str, message: Message) -> Self:
        """JupyterLab drops what it has not yet handled when `session` changes, so that never does."""
        sound = {
            field: value
            for field in ("msg_id", "username", "date", "version")
            if isinstance(value := message.header.get(field), str) and len(value) <= MAX_JUPYTER_ID_BYTES
        }
        header = new_header(str(message.type), kernel_id) | sound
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
    return compose("stream", parent, {"name": "stderr", "text": f"[{text}]\n"})


def failure(code: str, explanation: str) -> Json:
    """An error's content, named as an exception would be. Many clients show only the traceback."""
    name = code.title().replace("_", "")
    return {"ename": name, "evalue": explanation, "traceback": [f"{name}: {explanation}"]}


def reply_to(request: Json, content: Json) -> Message:
    return compose(f"{request['msg_type'].removesuffix('_request')}_reply", request, content)
