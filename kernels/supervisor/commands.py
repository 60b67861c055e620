"""The job that runs a command."""

import asyncio
import os
import signal
import subprocess
from contextlib import suppress
from typing import Any

from ..link.pipe import ready
from .base import CallError, spawn, wait_for_event
from .jobs import Job, Services
from .output import OutputPipe, TextMerger, user_pipe
from .processes import kill_process_tree, process_tree
from .user import Account, is_root

_NOT_FOUND, _NOT_RUNNABLE = 127, 126  # as a shell reports them
_STDIN_POLL_S = 0.25


def _look_up(name: str | None) -> Account | None:
    """Find the account that a command is to run as, or raise `LookupError`."""
    if name is None:
        return None
    if not is_root():
        raise LookupError("this sandbox has no root, and so no other user")
    from .root.accounts import look_up

    return look_up(name)


class Command(Job):
    """A plain process beside the kernels, whose output goes to the journal."""

    def __init__(self, services: Services, call: dict[str, Any], stdin: bytes) -> None:
        super().__init__(services, call["job"], call["timeout_s"])
        self._call = call
        self._first_input = stdin
        self._text = TextMerger(self._emit)
        self._stdin: int | None = None
        self._stdin_lock = asyncio.Lock()
        self._start_attempted = asyncio.Event()
        self._unix_sessions: set[int] = set()
        """Those of its descendants, noted before SIGTERM, as an orphan in its own can no longer be traced."""

    def _emit(self, stream: str, _owner: str, text: str) -> None:
        self.services.journal.append(
            {"type": "command_output", "job": self.id, "stream": stream, "text": text}
        )

    def _pipe(self, stream: str) -> OutputPipe:
        def on_data(data: bytes) -> None:
            # Processes left in the background are still drained, or they would die of a broken pipe.
            if not self.code_ended.is_set():
                self._text.add(stream, "", data)

        return OutputPipe(
            on_data, lambda: self.services.journal.wait_for_room(lambda: self.stop_reason is not None)
        )

    async def execute(self) -> dict[str, Any]:
        argv, cwd = self._call["argv"], self.services.launcher.folder(self._call["cwd"])
        try:
            account = _look_up(self._call.get("user"))
        except LookupError as error:
            self._start_attempted.set()
            return self._report_start_failure(_NOT_RUNNABLE, str(error))
        stdout, stderr = self._pipe("stdout"), self._pipe("stderr")
        reading, self._stdin = user_pipe()
        os.set_blocking(self._stdin, False)
        spawn(self._write_first_input())
        try:
            stdio = (reading, stdout.writing, stderr.writing)
            self.leader = self.services.launcher.start(argv, self._call["env"], cwd, stdio, account=account)
        except subprocess.SubprocessError:
            return self._report_start_failure(_NOT_RUNNABLE, f"{cwd}: not a folder that can be entered")
        except OSError as error:
            exit_code = _NOT_FOUND if isinstance(error, FileNotFoundError) else _NOT_RUNNABLE
            return self._report_start_failure(exit_code, f"{argv[0]}: {error.strerror}")
        finally:
            self._start_attempted.set()
            spawn(self._close_stdin_at_end())
        await self.leader.exited.wait()
        if self.stop_reason:
            for leader in {self.leader.pid, *self._unix_sessions}:
                kill_process_tree(leader)
        stdout.drain()
        stderr.drain()
        self._text.finish("")
        return {"exit_code": self.leader.exit_code, "cpu_ms": self.leader.cpu_ms}

    def _report_start_failure(self, exit_code: int, message: str) -> dict[str, Any]:
        self._emit("stderr", "", f"{message}\n")
        return {"exit_code": exit_code}

    async def force_stop(self) -> None:
        """Send SIGTERM to the process group, and kill the process tree after the grace period."""
        # A command that is stopped before it starts never starts, and calls may be waiting for that.
        self._start_attempted.set()
        if self.leader:
            self._unix_sessions = {process.session for process in process_tree(self.leader.pid)}
            self.leader.signal_group(signal.SIGTERM)
            if not await wait_for_event(self.leader.exited, self.services.grace_s):
                kill_process_tree(self.leader.pid)

    async def signal(self, name: str) -> None:
        """Send the named signal to the command's process group, if it still runs."""
        await self._start_attempted.wait()
        if self.leader and not self.leader.exited.is_set():
            self.leader.signal_group(signal.Signals[name])

    async def write_stdin(self, data: bytes, *, close: bool) -> None:
        """Write to the command's stdin and, with `close`, then close it."""
        await self._start_attempted.wait()
        await self._write(data, close=close)

    async def _write_first_input(self) -> None:
        with suppress(CallError):
            await self._write(self._first_input, close=not self._call["keep_stdin_open"])

    async def _write(self, data: bytes, *, close: bool) -> None:
        async with self._stdin_lock:
            view = memoryview(data)
            while view:
                if self._stdin is None or self.code_ended.is_set():
                    raise CallError("stdin_closed", "its input is closed")
                try:
                    view = view[os.write(self._stdin, view) :]
                except BrokenPipeError:
                    self._close_stdin()
                except BlockingIOError:
                    # A child may hold the pipe unread after the command has ended.
                    with suppress(TimeoutError):
                        await asyncio.wait_for(ready(self._stdin, writing=True), _STDIN_POLL_S)
            if close:
                self._close_stdin()

    async def _close_stdin_at_end(self) -> None:
        await self.code_ended.wait()
        await self._write(b"", close=True)

    def _close_stdin(self) -> None:
        if self._stdin is not None:
            os.close(self._stdin)
            self._stdin = None
