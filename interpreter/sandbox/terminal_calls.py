"""The host's end of the calls on a sandbox's terminals. Nothing that they return is trusted."""

from collections.abc import Collection, Mapping
from typing import NamedTuple

from pydantic import BaseModel, Field, ValidationError

from interpreter.common.limits import KIB
from interpreter.kernels.link.frames import ProtocolError
from interpreter.kernels.link.records import RecordDecoder
from interpreter.models.terminals import Side, TerminalRequest
from interpreter.sandbox.journal import Count, ExitCode
from interpreter.sandbox.supervisor import EmptyReply, Refused, Supervisor
from interpreter.sandbox.tunnel import Tunnel

_MAX_CHUNK = 64 * KIB


class _Opened(BaseModel):
    pid: int = Field(gt=0, lt=2**31)


class _Closed(BaseModel):
    exit_code: ExitCode


class _ChunkHead(BaseModel):
    position: Count
    is_replay: bool
    rows: Side
    cols: Side
    exit_code: ExitCode | None


class Chunk(NamedTuple):
    """A piece of a terminal's output, which may be empty, with the terminal's size."""

    position: int
    """The position of its first byte."""
    data: bytes
    size: tuple[int, int]
    exit_code: int | None
    """Set on the last one."""
    is_replay: bool = False
    """Whether it was printed before the stream began."""


async def open_terminal(
    supervisor: Supervisor,
    terminal_id: str,
    request: TerminalRequest,
    granted_env: Mapping[str, str],
    keep: Collection[str],
) -> int:
    """Start a terminal and return its process's id. The sandbox drops those that are not in `keep`."""
    arguments = {"terminal": terminal_id, "granted_env": granted_env, "keep": list(keep)}
    return (await supervisor.call("open_terminal", request.model_dump() | arguments, _Opened)).pid


async def write(supervisor: Supervisor, terminal_id: str, data: bytes) -> None:
    await supervisor.call("write_terminal", {"terminal": terminal_id}, EmptyReply, parts=[data])


async def resize(supervisor: Supervisor, terminal_id: str, rows: int, cols: int) -> None:
    arguments = {"terminal": terminal_id, "rows": rows, "cols": cols}
    await supervisor.call("resize_terminal", arguments, EmptyReply)


async def close(supervisor: Supervisor, terminal_id: str) -> int:
    """End a terminal's processes, and return the exit code of the first."""
    return (await supervisor.call("close_terminal", {"terminal": terminal_id}, _Closed)).exit_code


class OutputStream:
    """A terminal's output, from a position. A checkpoint cuts it, as does the loss of the sandbox."""

    def __init__(self, tunnel: Tunnel) -> None:
        self._tunnel, self._records = tunnel, RecordDecoder()

    @classmethod
    async def open(cls, supervisor: Supervisor, terminal_id: str, position: int) -> "OutputStream":
        return cls(await supervisor.tunnel("watch_terminal", {"terminal": terminal_id, "position": position}))

    async def read(self) -> Chunk | None:
        """Wait for the next chunk, however long that takes. Return None if the stream was cut."""
        try:
            while (record := self._records.next_record()) is None:
                if not (data := await self._tunnel.read()):
                    raise ProtocolError("a terminal's output ended with no exit code")
                self._records.feed(data)
            head, data = _ChunkHead.model_validate_json(record[0]), b"".join(record[1])
            if len(data) > _MAX_CHUNK:
                raise ProtocolError("too large a piece of a terminal's output")
        except ConnectionResetError:
            return None
        except (ProtocolError, ValidationError):
            raise Refused("malformed_reply", "its reply was malformed") from None
        return Chunk(head.position, data, (head.rows, head.cols), head.exit_code, head.is_replay)

    def close(self) -> None:
        self._tunnel.abort()
