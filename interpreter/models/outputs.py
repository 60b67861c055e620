"""The outputs of a cell, in nbformat v4."""

from typing import Annotated, Any, Literal

from pydantic import Field

from interpreter.models.base import Result
from interpreter.models.jobs import ExecutionError


class StreamOutput(Result):
    """Text that code printed."""

    output_type: Literal["stream"]
    name: Literal["stdout", "stderr"]
    text: str


class _RichOutput(Result):
    data: dict[str, Any]
    """Its forms, by media type. A JSON type has any value. All others have a string, which may be base64."""
    metadata: dict[str, Any]


class DisplayOutput(_RichOutput):
    """Something that code displayed, such as a plot or a table."""

    output_type: Literal["display_data"]


class ValueOutput(_RichOutput):
    """The value of a cell's last line."""

    output_type: Literal["execute_result"]
    execution_count: int | None


class ErrorOutput(ExecutionError):
    """An exception that code raised."""

    output_type: Literal["error"]


Output = Annotated[
    StreamOutput | DisplayOutput | ValueOutput | ErrorOutput, Field(discriminator="output_type")
]
