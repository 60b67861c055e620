"""What the core is given of a sandbox's trace. It comes from gVisor, which code may have taken over."""

from typing import Annotated, Literal, Protocol

from pydantic import BaseModel, Field

EventType = Literal["process_started", "file_opened", "connection_attempted"]
_Text = Annotated[str, Field(max_length=4096)]
_Count = Annotated[int, Field(ge=0, lt=2**53)]


class TraceEvent(BaseModel):
    """A process that started, a file that was opened, or a connection that was attempted."""

    type: EventType
    time: float = Field(ge=0, le=10**11)
    pid: int
    parent_pid: int | None = None
    path: _Text | None = None
    """None for a process that only forked, and where gVisor could not report the name."""
    argv: list[_Text] | None = Field(None, max_length=1000)
    access: Literal["read", "write", "list"] | None = None
    address: _Text | None = None
    port: int | None = Field(None, ge=0, le=65535)
    caveat: Literal["forked", "truncated", "unconfirmed", "unreadable", "changed"] | None = None


class TraceBatch(BaseModel):
    """The events since the batch before."""

    format: Literal[1] = 1
    cursor: str = Field(max_length=64)
    events: list[TraceEvent] = Field(max_length=10_000)
    dropped: dict[EventType | Literal["unknown"], _Count]
    """The events that did not fit. Those that gVisor itself could not send are `unknown`."""


class Tracing(Protocol):
    """A sandbox's trace. It outlasts the server, and a method that fails raises `SandboxError`."""

    @property
    def is_on(self) -> bool: ...

    @property
    def has_broken_off(self) -> bool:
        """Whether it is known to have ended by itself, which the next `read` will raise for."""

    async def start(self) -> None:
        """Trace all that happens from now on. The sandbox must not be frozen."""

    async def stop(self) -> None:
        """End the trace, and drop what has not been read."""

    async def read(self, stored: str | None, *, settle: bool) -> TraceBatch:
        """Return the batch after the one whose cursor is `stored`. Until then, that batch is given again.

        With `settle`, it also has the processes that have forked and may be about to run a program.
        """
