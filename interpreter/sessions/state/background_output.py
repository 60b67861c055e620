"""Output of threads, tasks and processes that have outlived their cell, kept for a kernel's next result."""

from pydantic import BaseModel, Field
from pydantic_core import to_json

from interpreter.common import limits
from interpreter.sessions.messages import Json


def _is_stream(output: Json) -> bool:
    return bool(output["output_type"] == "stream")


class BackgroundOutput(BaseModel):
    """The newest of a kernel's background output. It is small, as it is stored with the session's record."""

    outputs: list[Json] = Field(default_factory=list)
    omitted_chars: int = 0
    omitted_outputs: int = 0

    def add(self, output: Json) -> None:
        last = self.outputs[-1] if self.outputs else {}
        if not _is_stream(output):
            self._add_rich(output)
        elif last.get("name") == output["name"]:
            self.outputs[-1] = {**last, "text": last["text"] + output["text"]}
        else:
            self.outputs.append(output)
        if len(self.outputs) > limits.BACKGROUND_OUTPUTS:
            self._drop(0)
        self._trim_text()

    def _add_rich(self, output: Json) -> None:
        if (room := limits.BACKGROUND_RICH_BYTES - len(to_json(output))) < 0:
            self.omitted_outputs += 1
            return
        for index in reversed(range(len(self.outputs))):
            if not _is_stream(self.outputs[index]) and (room := room - len(to_json(self.outputs[index]))) < 0:
                self._drop(index)
        self.outputs.append(output)

    def _trim_text(self) -> None:
        room = limits.BACKGROUND_STREAM_CHARS
        for index in reversed(range(len(self.outputs))):
            if _is_stream(output := self.outputs[index]):
                excess = len(output["text"]) - room
                if not room:
                    self._drop(index)
                elif excess > 0:
                    self.outputs[index] = {**output, "text": output["text"][excess:]}
                    self.omitted_chars += excess
                room = max(0, -excess)

    def _drop(self, index: int) -> None:
        if _is_stream(output := self.outputs.pop(index)):
            self.omitted_chars += len(output["text"])
        else:
            self.omitted_outputs += 1
