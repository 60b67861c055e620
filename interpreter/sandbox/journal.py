"""The entries of a sandbox's journal, as the host accepts them. Anything else breaks the protocol."""

from typing import Annotated, Literal

from pydantic import BaseModel, Field, TypeAdapter, ValidationError

from interpreter.common.limits import KIB
from interpreter.kernels.function_wire import MAX_CALL_BYTES
from interpreter.kernels.link.channels import Channel
from interpreter.kernels.link.frames import ProtocolError
from interpreter.models import FileChange, Usage

_ACKNOWLEDGE_EVERY = 256 * KIB

Id = Annotated[str, Field(max_length=64)]
Count = Annotated[int, Field(ge=0, lt=2**53)]
ExitCode = Annotated[int, Field(ge=-255, le=255)]
StopReason = Literal["timeout", "interrupt", "cancel", "restart", "output_limit"]


class Overrun(BaseModel):
    """The report of a kill for memory: the process's name, the memory in use, and the limit."""

    process: str = Field(max_length=256)
    used_mb: Count
    limit_mb: Count


class KernelMessage(BaseModel):
    """A Jupyter message from a kernel."""

    type: Literal["message"]
    kernel: Id
    channel: Literal["shell", "iopub", "stdin", "control"]
    dropped_bytes: Count
    parts: list[bytes] = Field(default_factory=list)
    """Header, parent header, metadata, content and buffers. User code can forge them all."""


class CommandOutput(BaseModel):
    """A chunk of a command's stdout or stderr."""

    type: Literal["command_output"]
    job: Id
    stream: Literal["stdout", "stderr"]
    text: str = Field(max_length=64 * KIB)


class InputAnswered(BaseModel):
    """The answer that a cell's `input()` prompt was given."""

    type: Literal["input_answered"]
    job: Id
    value: str | None
    """The answer, or None for a password."""


class FunctionCalled(BaseModel):
    """A cell's call of one of its caller's functions."""

    type: Literal["function_called"]
    job: Id
    number: Count
    call: bytes = b""
    """The JSON that the code sent, which nothing has checked."""


class FunctionReturned(BaseModel):
    """The end of a function call: the code has its reply, or has stopped waiting for one."""

    type: Literal["function_returned"]
    job: Id
    number: Count
    was_answered: bool


class JobEnded(BaseModel):
    """The last entry of a cell or a command: its outcome, usage and file changes."""

    type: Literal["job_ended"]
    job: Id
    stopped: StopReason | None
    overrun: Overrun | None
    usage: Usage
    files: list[FileChange] = Field(max_length=1000)
    files_complete: bool
    exit_code: ExitCode | None = None
    """The command's exit code; or the kernel's, if it died during the cell."""
    was_forced: bool = False
    was_answered: bool = False
    start_error: str | None = Field(None, max_length=8 * KIB)


class KernelExited(BaseModel):
    """The exit of a kernel's process."""

    type: Literal["kernel_exited"]
    kernel: Id
    exit_code: ExitCode
    overrun: Overrun | None
    is_unreported_loss: bool
    """Whether the kernel had variables, and no cell was running whose result could report their loss."""
    is_unexpected: bool = False
    """Whether the kernel exited while no cell was running, without being asked to."""


class ProcessKilled(BaseModel):
    """A kill for memory of a process that is no kernel and belongs to no running job."""

    type: Literal["process_killed"]
    overrun: Overrun


Entry = (
    KernelMessage
    | CommandOutput
    | InputAnswered
    | FunctionCalled
    | FunctionReturned
    | JobEnded
    | KernelExited
    | ProcessKilled
)
_ENTRY: TypeAdapter[Entry] = TypeAdapter(Annotated[Entry, Field(discriminator="type")])


def _parse(head: bytes, parts: list[bytes]) -> Entry:
    try:
        entry = _ENTRY.validate_json(head)
    except ValidationError as error:
        raise ProtocolError(f"a malformed journal entry: {error.errors()[0]['type']}") from None
    if isinstance(entry, KernelMessage):
        if len(parts) < 4:
            raise ProtocolError("a kernel message with parts missing")
        entry.parts = parts
    elif isinstance(entry, FunctionCalled):
        if len(parts) != 1 or len(parts[0]) > MAX_CALL_BYTES:
            raise ProtocolError("a function call that is missing or too large")
        entry.call = parts[0]
    return entry


class JournalReader:
    """A reader of validated entries from a journal's channel."""

    def __init__(self, channel: Channel, position: int) -> None:
        self._channel = channel
        self._start = self._acknowledged = position
        channel.send_record({"position": position})

    @property
    def position(self) -> int:
        """The offset just past the last entry that was read."""
        return self._start + self._channel.records.position

    async def read(self) -> Entry:
        return _parse(*await self._channel.read_record())

    @property
    def needs_acknowledgement(self) -> bool:
        """Whether enough has been read since the last acknowledgement to send another."""
        return self.position - self._acknowledged >= _ACKNOWLEDGE_EVERY

    def acknowledge(self) -> None:
        """Let the sandbox forget all that was read. Call it only when that has been stored."""
        self._acknowledged = self.position
        if not self._channel.is_closed:
            self._channel.send_record({"position": self.position})
