"""The API's results, with what makes them pleasant in a program or a notebook."""

import base64
from contextlib import suppress
from typing import Any, Self, cast

from pydantic import model_validator

from interpreter import models
from interpreter.client import display


class RunFailed(Exception):
    """From `check`: an execution or a command did not end well."""

    def __init__(self, result: "Execution | Command") -> None:
        super().__init__(result)
        self.result = result

    def __str__(self) -> str:
        return f"It ended with the status {self.result.status}:\n{self.result}"


class _Checkable(models.Job):
    @property
    def ok(self) -> bool:
        return self.status == "ok"

    def check(self) -> Self:
        """Raise `RunFailed` unless it ended well: for a command, with the exit code 0."""
        if not self.ok:
            raise RunFailed(cast("Execution | Command", self))
        return self


class Execution(models.Execution, _Checkable):
    def _printed(self, stream: str) -> str:
        return "".join(output["text"] for output in self.outputs if output.get("name") == stream)

    @property
    def stdout(self) -> str:
        return self._printed("stdout")

    @property
    def stderr(self) -> str:
        return self._printed("stderr")

    @property
    def value(self) -> str | None:
        """The last line's value, as text."""
        results = (output for output in reversed(self.outputs) if output["output_type"] == "execute_result")
        return next((result["data"].get("text/plain") for result in results), None)

    @property
    def images(self) -> list[bytes]:
        """The PNG and JPEG pictures, but for any that are not base64."""
        pictures = []
        for data in (output.get("data", {}) for output in self.outputs):
            if encoded := data.get("image/png") or data.get("image/jpeg"):
                with suppress(ValueError):
                    pictures.append(base64.b64decode(encoded))
        return pictures

    def __str__(self) -> str:
        return self.text

    def __repr__(self) -> str:
        return f"<Execution {self.status}: {self.text[:200]!r}>"

    def _repr_html_(self) -> str:
        return display.as_html(self)

    def _repr_pretty_(self, printer: Any, _: bool) -> None:
        printer.text(self.text)


class Command(models.Command, _Checkable):
    def __str__(self) -> str:
        return self.stdout + self.stderr + "".join(f"[{note}]\n" for note in self.notes)

    def _repr_pretty_(self, printer: Any, _: bool) -> None:
        printer.text(f"{self}[Exit code {self.exit_code}]" if self.exit_code else str(self))


class Event(models.Event):
    """Fields that only some types have, such as `status` and `prompt`, are attributes too."""

    output: dict[str, Any] | None = None
    text: str = ""
    """What a terminal would show for it."""

    @model_validator(mode="after")
    def _put_output_in_words(self) -> Self:
        if (output := self.output) and self.type == "output":
            if output["output_type"] == "stream":
                self.text = output["text"]
            elif output["output_type"] == "error":
                self.text = "\n".join(output["traceback"]) + "\n"
            else:
                self.text = output["data"].get("text/plain", f"[{', '.join(output['data'])}]") + "\n"
        return self
