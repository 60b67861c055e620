"""The files of a one-shot run: those that are put in place before its cell, and those fetched after it."""

import base64
import posixpath
import secrets
from dataclasses import dataclass, field

from interpreter.common.limits import MAX_FETCHED_BYTES
from interpreter.models import RunRequest
from interpreter.policy.roles import Principal
from interpreter.sandbox.contract import Image
from interpreter.sandbox.supervisor import LinkLost, Refused, Supervisor
from interpreter.sessions.files import Files
from interpreter.sessions.jobs.executions import Execution

_MOST_PATHS_NAMED = 5
_SHOWN_PATH_CHARS = 200


@dataclass(frozen=True)
class RunFiles:
    """A run's `files`, `stdin` and `fetch_files`, with the session's files and image that they are for."""

    files: Files
    image: Image
    given: dict[str, str]
    stdin: str | None
    to_fetch: list[str]
    stdin_path: str = field(default_factory=lambda: f"/tmp/.stdin-{secrets.token_hex(8)}")
    """Where stdin waits for the kernel, which removes it. As a file, it need not be stored with the job."""

    @classmethod
    def of(cls, request: RunRequest, files: Files, image: Image) -> "RunFiles":
        return cls(files, image, request.files, request.stdin, list(dict.fromkeys(request.fetch_files)))

    async def upload(self, principal: Principal) -> None:
        for path, encoded in self.given.items():
            await self.files.write_bytes(principal, _resolve(self.image, path), base64.b64decode(encoded))
        if self.stdin is not None:
            await self.files.write_bytes(principal, self.stdin_path, self.stdin.encode())


def _resolve(image: Image, path: str) -> str:
    """Return a run's path as the files API takes it, which is relative to the workspace."""
    return posixpath.join(image.workdir, path) if image.workdir else path


async def fetch_files(cell: Execution, supervisor: Supervisor) -> None:
    """Read the files that a cell's request asked for into its result, with a note on those left out."""
    fetch, loss = cell.metadata.fetch, cell.context.record.last_loss
    assert fetch is not None and fetch.stopped_at is not None
    fetched, left_out, bytes_left = {}, [], MAX_FETCHED_BYTES
    try:
        if loss and loss.time >= fetch.stopped_at:
            raise LinkLost(loss.cause)
        for path in fetch.paths:
            try:
                content = await _read(cell, supervisor, path, bytes_left)
            except Refused as refusal:
                left_out.append(f"{path[:_SHOWN_PATH_CHARS]!r} ({refusal.message[:_SHOWN_PATH_CHARS]})")
            else:
                fetched[path], bytes_left = base64.b64encode(content).decode(), bytes_left - len(content)
    except (LinkLost, TimeoutError):
        left_out.insert(0, "all that were left when the sandbox was lost")
    named, more = ", ".join(left_out[:_MOST_PATHS_NAMED]), len(left_out) - _MOST_PATHS_NAMED
    note = f"These of fetch_files were not fetched: {named}{f', and {more} more' * (more > 0)}."
    cell.end_fetch(fetched, note if left_out else None)


async def _read(cell: Execution, supervisor: Supervisor, path: str, max_bytes: int) -> bytes:
    """Read a file, and audit that as a download. The record is stored with the result."""
    record = cell.context.record
    path = _resolve(record.image, path)
    async with supervisor.read_file(path) as (entry, chunks):
        if entry.size > max_bytes:
            raise Refused("EFBIG", f"a run may fetch {MAX_FETCHED_BYTES:,} bytes in all")
        content = b"".join([chunk async for chunk in chunks])
    facts = {"size": len(content), "by_link": False} | ({} if record.is_ephemeral else {"path": path})
    cell.context.log.audit("file_downloaded", execution_id=cell.id, actor=cell.metadata.actor, **facts)
    return content
