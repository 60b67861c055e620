"""A model for each type of event in a session's log.

They describe events for the OpenAPI document, and the tests hold the server to them. The log does not build
them, for speed, and the Python SDK reads any event as the open `Event`.
"""

from typing import Annotated, Any, Literal

from pydantic import ConfigDict, Field, RootModel

from interpreter.models.functions import FunctionCall
from interpreter.models.jobs import Approval, Cause, FileChange, Prompt, Status, Usage
from interpreter.models.outputs import DisplayOutput, Output
from interpreter.models.sessions import CloseReason, Event, Limits, SessionState


class _TypedEvent(Event):
    # An event leaves out the fields that do not apply to it.
    model_config = ConfigDict(extra="ignore", json_schema_serialization_defaults_required=False)


class _CellEvent(_TypedEvent):
    kernel_id: str
    execution_id: str


class _CommandEvent(_TypedEvent):
    command_id: str


class _Ending(_TypedEvent):
    status: Status
    cause: Cause | None
    state_lost: bool
    truncated: bool
    notes: list[str]
    files: list[FileChange]
    usage: Usage


class _ApprovalEvent(_TypedEvent):
    approval: Approval
    command_id: str | None = None


class StartedEvent(_CellEvent):
    """A cell has started to run."""

    type: Literal["started"]
    code: str
    language: str
    dry_run: bool = False
    rollback_on_error: bool = False
    functions: list[str] | None = None
    """The names of the caller's functions that the code may call."""
    user_expressions: dict[str, Any] | None = None
    """The expressions that a Jupyter client sent with the cell."""


class OutputEvent(_TypedEvent):
    """A kernel has a new output. `execution_id` is null if it belongs to no running cell."""

    type: Literal["output"]
    output: Output
    display_id: str | None = None


class UpdateDisplayEvent(_TypedEvent):
    """The earlier outputs with this `display_id` are to be replaced."""

    type: Literal["update_display"]
    output: DisplayOutput
    display_id: str | None = None


class ClearOutputEvent(_TypedEvent):
    """The cell's outputs so far are to be removed."""

    type: Literal["clear_output"]
    wait: bool
    """Whether to keep them until the next output comes."""


class InputRequestEvent(_CellEvent, Prompt):
    """A cell waits in `input()` or `getpass()`."""

    type: Literal["input_request"]


class InputReplyEvent(_CellEvent):
    """A cell's prompt has been answered."""

    type: Literal["input_reply"]
    value: str | None
    """Null for a password."""


class FunctionCallEvent(_CellEvent, FunctionCall):
    """A cell has called one of its caller's functions."""

    type: Literal["function_call"]


class FunctionResultEvent(_CellEvent):
    """A function call is no longer pending. Its value is not logged."""

    type: Literal["function_result"]
    id: str
    name: str
    was_answered: bool
    """False if the code stopped waiting."""
    is_error: bool


class ApprovalRequestedEvent(_ApprovalEvent):
    """A cell, a command or an outbound request waits for an approver."""

    type: Literal["approval_requested"]


class ApprovalSettledEvent(_ApprovalEvent):
    """An approval is no longer pending."""

    type: Literal["approval_settled"]


class DroppedEvent(_TypedEvent):
    """Some output was not kept."""

    type: Literal["dropped"]
    reason: Literal["too_large", "malformed", "output_limit"]
    bytes: int
    command_id: str | None = None


class FinishedEvent(_CellEvent, _Ending):
    """A cell has ended. This is its last event."""

    type: Literal["finished"]
    rolled_back: bool
    fetched_files: dict[str, str] | None = None
    """A run's `fetch_files`, as base64 by path. Given only if any was fetched."""


class CommandStartedEvent(_CommandEvent):
    """A command has started to run."""

    type: Literal["command_started"]
    argv: list[str]


class CommandOutputEvent(_CommandEvent):
    """A command has printed text."""

    type: Literal["command_output"]
    stream: Literal["stdout", "stderr"]
    text: str


class CommandFinishedEvent(_CommandEvent, _Ending):
    """A command has ended. This is its last event."""

    type: Literal["command_finished"]
    exit_code: int | None


class SessionEvent(_TypedEvent):
    """Something has happened to the session, its sandbox or a kernel."""

    type: Literal["session"]
    state: SessionState
    change: Literal[
        "started",
        "kernel_restarted",
        "kernel_exited",
        "out_of_memory",
        "sandbox_lost",
        "hibernated",
        "resumed",
        "memory_lost",
        "updated",
        "volume_changed",
        "closed",
    ]
    note: str | None = None
    """For a loss and for `volume_changed`, what happened in words."""
    state_lost: bool = False
    """Whether variables were lost."""
    reason: Literal["request", "idle", "memory_pressure", "move", "shutdown"] | None = None
    """For `hibernated`, why."""
    saves_memory: bool | None = None
    """For `hibernated`, whether variables and processes were saved with the files."""
    limits: Limits | None = None
    """For `updated`, the new limits."""
    close_reason: CloseReason | None = None
    """For `closed`, why."""


class GapEvent(_TypedEvent):
    """The log no longer has some events, up to and including this `seq`."""

    type: Literal["gap"]
    missing: int


class KnownEvent(RootModel[Any]):
    """An entry of a session's log. Later releases may add types and fields: ignore those you do not know."""

    root: Annotated[
        StartedEvent
        | OutputEvent
        | UpdateDisplayEvent
        | ClearOutputEvent
        | InputRequestEvent
        | InputReplyEvent
        | FunctionCallEvent
        | FunctionResultEvent
        | ApprovalRequestedEvent
        | ApprovalSettledEvent
        | DroppedEvent
        | FinishedEvent
        | CommandStartedEvent
        | CommandOutputEvent
        | CommandFinishedEvent
        | SessionEvent
        | GapEvent,
        Field(discriminator="type"),
    ]
