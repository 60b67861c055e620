"""Terminals: the requests that open and resize one, and the messages of its WebSocket."""

from datetime import datetime
from typing import Annotated, Literal

from pydantic import Field

from interpreter.common import limits
from interpreter.models.base import NO_NUL, OPEN_ENUM, Environment, Request, Result, SandboxPath, SessionName

EndReason = Literal["exited", "deleted", "policy", "sandbox_lost", "start_failed"]
Side = Annotated[int, Field(ge=1, le=limits.MAX_TERMINAL_SIDE)]


class TerminalRequest(Request):
    """A request to open a terminal in a session."""

    name: SessionName | None = None
    """It works in place of the id. If a running terminal has this name, that one is returned."""
    argv: list[Annotated[str, Field(max_length=limits.MAX_TERMINAL_ARGUMENT_CHARS), NO_NUL]] | None = Field(
        None, min_length=1, max_length=limits.MAX_TERMINAL_ARGUMENTS
    )
    """The program to run. By default, an interactive shell."""
    cwd: SandboxPath | None = None
    env: Environment = Field({})
    rows: Side = 24
    cols: Side = 80


class TerminalInput(Request):
    """Text to type into a terminal."""

    data: str


class TerminalSize(Request):
    """A terminal's new size, in characters."""

    rows: Side
    cols: Side


class Terminal(Result):
    """A process on a pseudo-terminal, in a session."""

    id: str
    session_id: str
    name: str | None
    argv: list[str] | None
    """Null for the default shell."""
    pid: int | None = None
    """The process's id inside the session."""
    rows: int
    cols: int
    status: Annotated[Literal["running", "ended"], OPEN_ENUM] = "running"
    end_reason: Annotated[EndReason, OPEN_ENUM] | None = None
    exit_code: int | None = None
    """The process's exit code, which is negative if a signal ended it."""
    created_at: datetime
    last_activity: datetime
    """The time of the last input, or of the last output that a client was sent."""


class TerminalOutput(Result):
    """A message of a terminal's WebSocket: what the terminal has printed."""

    type: Literal["output"] = "output"
    data: str
    position: int
    """Pass it as `after` to reattach with nothing repeated."""
    follows_gap: bool = False
    """Whether output before this is missing, as it had left the scrollback."""
    is_replay: bool = False
    """Whether it was printed while this client was not attached. Do not answer its control sequences."""


class TerminalResized(Result):
    """A message of a terminal's WebSocket: its size, at first and after each change."""

    type: Literal["size"] = "size"
    rows: int
    cols: int


class TerminalEnded(Result):
    """The last message of a terminal's WebSocket."""

    type: Literal["ended"] = "ended"
    end_reason: Annotated[EndReason, OPEN_ENUM]
    exit_code: int | None
