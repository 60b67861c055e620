"""The API's results, with conveniences for a program or a notebook."""

import base64
from contextlib import suppress
from typing import Any, Self, cast

from pydantic import model_validator

from interpreter import models
from interpreter.client import display


class RunFailed(Exception):
    """The error that `check` raises for an execution or a command that did not succeed."""

    def __init__(self, result: "Execution | Command") -> None:
        super().__init__(result)
        self.result = result

    def __str__(self) -> str:
        return f"It ended with the status {self.result.status}:\n{self.result}"


class _Checkable(models.Job):
    """The success checks that executions and commands share."""

    @property
    def ok(self) -> bool:
        """Whether the job has ended successfully."""
        return self.status == "ok"

    def check(self) -> Self:
        """Return this result, or raise `RunFailed` unless it succeeded: for a command, with exit code 0."""
        if not self.ok:
            raise RunFailed(cast("Execution | Command", self))
        return self


class Execution(models.Execution, _Checkable):
    """The result of a cell. A notebook shows it as the cell's outputs."""

    def _stream_text(self, stream: str) -> str:
        return "".join(output["text"] for output in self.outputs if output.get("name") == stream)

    @property
    def stdout(self) -> str:
        """The text that the cell printed to stdout."""
        return self._stream_text("stdout")

    @property
    def stderr(self) -> str:
        """The text that the cell printed to stderr."""
        return self._stream_text("stderr")

    @property
    def value(self) -> str | None:
        """The last line's value, as text."""
        results = (output for output in reversed(self.outputs) if output["output_type"] == "execute_result")
        return next((result["data"].get("text/plain") for result in results), None)

    @property
    def images(self) -> list[bytes]:
        """The PNG and JPEG outputs, decoded. Any that is not valid base64 is left out."""
        images = []
        for data in (output.get("data", {}) for output in self.outputs):
            if encoded := data.get("image/png") or data.get("image/jpeg"):
                with suppress(ValueError):
                    images.append(base64.b64decode(encoded))
        return images

    @property
    def fetched(self) -> dict[str, bytes]:
        """The contents of a run's `fetch_files`, decoded, by path."""
        return {path: base64.b64decode(encoded) for path, encoded in self.fetched_files.items()}

    def __str__(self) -> str:
        return self.text

    def __repr__(self) -> str:
        return f"<Execution {self.status}: {self.text[:200]!r}>"

    def _repr_html_(self) -> str:
        return display.as_html(self)

    def _repr_pretty_(self, printer: Any, _: bool) -> None:
        printer.text(self.text)


class BatchResult(Execution, models.BatchResult):
    """The result of one run of a batch."""


class Command(models.Command, _Checkable):
    """The result of a command."""

    def __str__(self) -> str:
        return self.stdout + self.stderr + "".join(f"[{note}]\n" for note in self.notes)

    def _repr_pretty_(self, printer: Any, _: bool) -> None:
        printer.text(f"{self}[Exit code {self.exit_code}]" if self.exit_code else str(self))


class Event(models.Event):
    """An entry of a session's log. Its type's own fields, such as `status` and `prompt`, are attributes."""

    output: dict[str, Any] | None = None
    text: str = ""
    """The text that a terminal would show for this event."""

    @model_validator(mode="after")
    def _set_text_from_output(self) -> Self:
        if (output := self.output) and self.type == "output":
            if output["output_type"] == "stream":
                self.text = output["text"]
            elif output["output_type"] == "error":
                self.text = "\n".join(output["traceback"]) + "\n"
            else:
                self.text = output["data"].get("text/plain", f"[{', '.join(output['data'])}]") + "\n"
        return self
