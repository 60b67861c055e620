"""The tools that a language model can call, and their results."""

from typing import Any

from pydantic import Field

from interpreter.models.base import (
    Result,
)
from interpreter.models.files import Link


class Tool(Result):
    name: str
    description: str
    input_schema: dict[str, Any]
    is_read_only: bool


class ToolImage(Result):
    mime_type: str
    data: str
    """Base64."""


class ToolResult(Result):
    text: str
    is_error: bool = False
    images: list[ToolImage] = Field(default_factory=list)
    links: list[Link] = Field(default_factory=list)
    """To the files that it changed. `text` has them too."""
