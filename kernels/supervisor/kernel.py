"""A kernel's life cycle: starting, restarting after a death, and removal."""

import asyncio
import subprocess
from collections.abc import Callable, Mapping
from typing import Any

from .base import CallError, spawn
from .jobs import Services
from .kernel_process import KernelProcess
from .memory_guard import Overrun
from .messages import Message


class Kernel:
    """A kernel as the host knows it: one id, and a new process whenever the last has died."""

    def __init__(self, services: Services, kernel_id: str, spec: Mapping[str, Any]) -> None:
        self.id, self.language = kernel_id, spec["language"]
        self._services, self._spec = services, spec
        self._start_task: asyncio.Task[KernelProcess | CallError] | None = None
        self._is_shut_down = False
        self._killed_on_request: KernelProcess | None = None
        self.process: KernelProcess | None = None
        self.has_state = False
        self.memory_baseline = 0
        self.overrun: Overrun | None = None
        self.on_message: Callable[[str, Message], None] | None = None
        self.on_exit: Callable[[], None] | None = None
        """The running cell's callback, if any. That cell's result then reports the kernel's death."""

    def rename(self, kernel_id: str) -> None:
        self.id = kernel_id
        if self.process:
            self.process.kernel_id = kernel_id

    async def ready(self) -> KernelProcess:
        """Return the kernel's process once it is ready, starting one if need be. Raise `CallError` if not."""
        while True:
            if self._is_shut_down:
                raise CallError("kernel_start_failed", "It was removed.")
            if self._start_task is None:
                self._start_task = spawn(self._start())
            start_task = self._start_task
            if isinstance(result := await asyncio.shield(start_task), CallError):
                if self._start_task is start_task:
                    self._start_task = None
                raise result
            if not result.child.exited.is_set():
                return result
            self._handle_exit(result)

    async def _start(self) -> KernelProcess | CallError:
        """Start a process and return it once it is ready, or return the error that says why there is none."""
        self.overrun, self.memory_baseline = None, 0
        try:
            process = self.process = KernelProcess(self._services, self.id, self._spec, self._deliver)
        except CallError as error:
            return error
        except (OSError, ValueError, subprocess.SubprocessError) as error:
            return CallError("kernel_start_failed", str(error))
        # Not `spawn`: a failure to connect is the kernel's fault, and is handled below.
        connected = asyncio.create_task(process.connect())
        exited = spawn(process.child.exited.wait())
        timeout_s = self._services.start_timeout_s
        await asyncio.wait([connected, exited], timeout=timeout_s, return_when=asyncio.FIRST_COMPLETED)
        if connected.done() and connected.exception() is None:
            exited.add_done_callback(lambda _: self._handle_exit(process))
            return process
        if connected.done():
            await asyncio.wait([exited], timeout=1)
        connected.cancel()
        why = f"It exited with code {process.child.exit_code}." if exited.done() else "It did not answer."
        if self.overrun:
            why = f"It was killed when the session passed its {self.overrun.limit_mb} MB of memory."
        process.clean_up()
        self.process = None
        return CallError("kernel_start_failed", f"{why}\n{process.start_up_output}".strip())

    def _deliver(self, channel: str, message: Message) -> None:
        if self.on_message:
            self.on_message(channel, message)

    def _handle_exit(self, process: KernelProcess) -> None:
        """Clean up after a dead process, report it in the journal, and restart a kernel that was in use."""
        if self.process is not process:
            return
        process.clean_up()
        had_state = self.has_state
        self.process, self._start_task, self.has_state = None, None, False
        self._services.journal.append(
            {
                "type": "kernel_exited",
                "kernel": self.id,
                "exit_code": process.child.exit_code,
                "overrun": self.overrun and self.overrun._asdict(),
                "is_unreported_loss": had_state and self.on_exit is None,
                "is_unexpected": self.on_exit is None and process is not self._killed_on_request,
            }
        )
        if self.on_exit:
            self.on_exit()
        # A kernel that died unused waits for the next cell, so that it cannot restart in a loop.
        if had_state and not self._is_shut_down:
            self._start_task = spawn(self._start())

    async def restart(self) -> None:
        await self._end_process()
        await self.ready()

    async def shut_down(self) -> None:
        """Kill the kernel for good."""
        self._is_shut_down = True
        await self._end_process()

    async def _end_process(self) -> None:
        if self._start_task:
            await asyncio.shield(self._start_task)
        if process := self.process:
            self.has_state, self._killed_on_request = False, process
            process.kill()
            await process.child.exited.wait()
            self._handle_exit(process)
