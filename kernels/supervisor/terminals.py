"""Pseudo-terminals: a process on a pty, its recent output, and the channels that watch it."""

import asyncio
import os
import signal
import subprocess
import termios
import time
from contextlib import suppress
from typing import Any

from ..link.channels import Channel
from ..link.pipe import ready
from .base import CallError, spawn, wait_for_event
from .idle_check import has_running_thread
from .jobs import Services
from .processes import Child, kill_process_tree, process_tree, read_process, send_signal
from .user import as_user

_SCROLLBACK = _MAX_WAITING_INPUT = 1 << 20
_CHUNK = 64 * 1024
_INPUT_WAIT_S = 2
_HANG_UP_GRACE_S = 1
_RESIZE_HOLD_S = 5
"""How long after a resize a program cannot put the earlier size back."""
_LAST_OUTPUT = 4 * _CHUNK
"""More than a pty can hold."""
_ENVIRONMENT = {
    "TERM": "xterm-256color",
    # Home is the workspace, where these would show up as the user's results.
    "HISTFILE": "/tmp/.config/bash_history",
    "PYTHON_HISTORY": "/tmp/.config/python_history",
    "LESSHISTFILE": "-",
}


def _default_shell() -> list[str]:
    return ["/bin/bash" if os.path.exists("/bin/bash") else "/bin/sh"]


class Terminal:
    """A process whose controlling terminal is a pty. A position counts the bytes that it has printed."""

    def __init__(self, services: Services, call: dict[str, Any]) -> None:
        self.id, self._journal = call["terminal"], services.journal
        self._output, self._start = bytearray(), 0
        self._input = bytearray()
        self._viewers: dict[Channel, int] = {}
        """The position up to which each has been sent the output."""
        self._replaced_sizes: dict[tuple[int, int], float] = {}
        """The rows and columns that recent resizes replaced, each with the time of its resize."""
        self._changed = asyncio.Event()
        self.has_ended = asyncio.Event()
        try:
            with as_user():
                self._master, slave = os.openpty()
        except OSError as error:
            raise CallError("start_failed", f"no pty could be made: {error.strerror}") from None
        try:
            os.set_blocking(self._master, False)
            self._set_size(call["rows"], call["cols"])
            self.leader = self._launch(services, call, slave)
        except BaseException:
            os.close(self._master)
            os.close(slave)
            raise
        spawn(self._run(slave))

    def _launch(self, services: Services, call: dict[str, Any], slave: int) -> Child:
        argv, cwd = call["argv"] or _default_shell(), services.launcher.folder(call["cwd"])
        stdio = (os.dup(slave), os.dup(slave), os.dup(slave))
        try:
            return services.launcher.start(argv, _ENVIRONMENT | call["env"], cwd, stdio, is_terminal=True)
        except subprocess.SubprocessError:
            raise CallError("start_failed", f"{cwd}: not a folder that can be entered") from None
        except OSError as error:
            raise CallError("start_failed", f"{argv[0][:200]}: {error.strerror}") from None

    @property
    def _end(self) -> int:
        return self._start + len(self._output)

    def _notify(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()

    async def _run(self, slave: int) -> None:
        """Serve the pty until the process exits. `slave` keeps it up if the process closes its own."""
        tasks = [spawn(self._read_loop()), spawn(self._write_loop())]
        await self.leader.exited.wait()
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
        self._read(_LAST_OUTPUT)
        os.close(self._master)
        os.close(slave)
        self.has_ended.set()
        self._notify()
        entry = {"type": "terminal_exited", "terminal": self.id, "exit_code": self.leader.exit_code}
        self._journal.append(entry, now=True)

    async def _read_loop(self) -> None:
        while True:
            await ready(self._master)
            # The fastest viewer sets the pace, so one that has stalled holds up no other.
            while self._viewers and self._end - max(self._viewers.values()) > _CHUNK:
                await self._changed.wait()
            self._read(_CHUNK)
            self._redo_lost_resize()

    def _read(self, most: int) -> None:
        limit = len(self._output) + most
        with suppress(OSError):
            while len(self._output) < limit and (data := os.read(self._master, _CHUNK)):
                self._output += data
        if (excess := len(self._output) - _SCROLLBACK) > 0:
            del self._output[:excess]
            self._start += excess
        self._notify()

    async def _write_loop(self) -> None:
        while True:
            while not self._input:
                await self._changed.wait()
            try:
                del self._input[: os.write(self._master, self._input[:_CHUNK])]
            except BlockingIOError:
                await ready(self._master, writing=True)
            except OSError:
                self._input.clear()
            self._notify()

    def _require_running(self) -> None:
        if self.leader.exited.is_set():
            raise CallError("terminal_ended", "its process has exited")

    async def write(self, data: bytes) -> None:
        """Queue input, or refuse all of it if the process has left too much unread."""
        try:
            async with asyncio.timeout(_INPUT_WAIT_S):
                while self._input and len(self._input) + len(data) > _MAX_WAITING_INPUT:
                    self._require_running()
                    await self._changed.wait()
        except TimeoutError:
            raise CallError("input_full", "its process is not reading") from None
        self._require_running()
        self._input += data
        self._notify()

    def _set_size(self, rows: int, cols: int) -> None:
        termios.tcsetwinsize(self._master, (rows, cols))
        self._size = {"rows": rows, "cols": cols}

    def resize(self, rows: int, cols: int) -> None:
        self._require_running()
        self._replaced_sizes[self._size["rows"], self._size["cols"]] = time.monotonic()
        self._replaced_sizes.pop((rows, cols), None)
        self._forget_old_sizes()
        self._set_size_and_signal(rows, cols)
        self._notify()

    def _set_size_and_signal(self, rows: int, cols: int) -> None:
        self._set_size(rows, cols)
        # Not every gVisor signals the foreground group, or says which that is.
        self._signal_all(signal.SIGWINCH)

    def _forget_old_sizes(self) -> None:
        since = time.monotonic() - _RESIZE_HOLD_S
        self._replaced_sizes = {size: when for size, when in self._replaced_sizes.items() if when > since}

    def _redo_lost_resize(self) -> None:
        """Resize again if a program has just put an earlier size back.

        Before each prompt, readline reads the size and writes it back, which undoes a resize in between.
        """
        self._forget_old_sizes()
        if self._replaced_sizes and termios.tcgetwinsize(self._master) in self._replaced_sizes:
            self._set_size_and_signal(**self._size)

    def _signal_all(self, number: int) -> None:
        for process in process_tree(self.leader.pid):
            if process.session == self.leader.pid:
                send_signal(process.pid, number)

    async def close(self) -> None:
        """Hang up, and kill what is left of the process tree when its leader has exited or had its time."""
        if not self.leader.exited.is_set():
            self._signal_all(signal.SIGHUP)
            await wait_for_event(self.leader.exited, _HANG_UP_GRACE_S)
            kill_process_tree(self.leader.pid)
        await self.has_ended.wait()

    @property
    def is_at_prompt(self) -> bool:
        """Whether its process is bash, waiting for a command. Only then does bash turn line mode off."""
        if self.leader.exited.is_set() or self._input or has_running_thread(self.leader.pid):
            return False
        process = read_process(self.leader.pid)
        local_flags = termios.tcgetattr(self._master)[3]
        return process is not None and process.name == "bash" and not local_flags & termios.ICANON

    async def stream(self, channel: Channel, position: int) -> None:
        """Send the output from a position, and each change of size, until the process has exited."""
        size, replay_end = None, self._end
        try:
            while True:
                if not self._start <= position <= self._end:
                    position = self._start
                is_replay, offset = position < replay_end, position - self._start
                count = min(_CHUNK, replay_end - position) if is_replay else _CHUNK
                data = bytes(self._output[offset : offset + count])
                is_last = self.has_ended.is_set() and position + len(data) == self._end
                if not (data or is_last) and size == self._size:
                    await self._changed.wait()
                    continue
                size, exit_code = self._size, self.leader.exit_code if is_last else None
                facts = {"position": position, "is_replay": is_replay, "exit_code": exit_code}
                channel.send_record(facts | size, [data])
                if is_last:
                    return
                position = self._viewers[channel] = position + len(data)
                self._notify()
                await channel.flush()
        finally:
            self._viewers.pop(channel, None)
            self._notify()
