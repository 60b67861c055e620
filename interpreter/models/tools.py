"""The tools that a language model can call, and their results."""

from datetime import datetime
from typing import Any, Literal

from pydantic import Field

from interpreter.models.base import (
    Result,
)
from interpreter.models.files import Link, PortLink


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
    execution_id: str | None = None
    """The id of the execution or command that the call started or was about."""
    is_running: bool = False
    """Whether the call stopped waiting for that job, which goes on. `text` says how to wait for more."""
    port_link: PortLink | None = None
    """The link that `preview_port` made."""


class ToolResultEvent(Result):
    """The last event of a streamed tool call. It is not in the session's log."""

    seq: int
    """That of the event before it, or the `Last-Event-ID`, or 0."""
    type: Literal["tool_result"] = "tool_result"
    kernel_id: None = None
    execution_id: str | None
    time: datetime
    result: ToolResult
