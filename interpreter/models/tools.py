"""The tools that a language model can call, and their results."""

from typing import Any

from pydantic import Field

from interpreter.models.base import (
    Result,
)
from interpreter.models.files import Link


class Tool(Result):
    """The definition of a tool that a language model can call."""

    name: str
    description: str
    input_schema: dict[str, Any]
    is_read_only: bool


class ToolImage(Result):
    """An image in a tool's result."""

    mime_type: str
    data: str
    """The image, as base64."""


class ToolResult(Result):
    """The result of a tool call."""

    text: str
    is_error: bool = False
    images: list[ToolImage] = Field(default_factory=list)
    links: list[Link] = Field(default_factory=list)
    """Links to the files that the call changed. `text` has them too."""
