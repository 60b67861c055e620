"""The job that runs a cell, and the escalating steps that stop it."""

import asyncio
from collections.abc import Sequence
from typing import Any

from . import messages
from .base import CallError, spawn, wait_for_event
from .function_calls import FunctionCalls
from .jobs import Job, Services
from .kernel import Kernel
from .kernel_process import KernelProcess
from .messages import Message
from .processes import kill_process_tree, process_tree

# An interrupt that lands in the kernel's own code makes it go idle without a reply.
_REPLY_WAIT_S = 1.0
# An earlier cell's pool is interrupted too, and its workers print a traceback each.
_LAST_OUTPUT_WAIT_S = 0.2


class Cell(Job):
    """One execute request to a kernel, from starting the kernel to its reply."""

    def __init__(
        self, services: Services, kernel: Kernel, call: dict[str, Any], request: Sequence[bytes]
    ) -> None:
        super().__init__(services, call["job"], call["timeout_s"])
        self.kernel = kernel
        self._request = request
        self._request_id = messages.request_id(request[0])
        self._has_functions: bool = call.get("has_functions", False)
        self.function_calls: FunctionCalls | None = None
        self._process: KernelProcess | None = None
        self._starting: asyncio.Task[None] | None = None
        self._start_error: str | None = None
        self._preexisting_pids: set[int] = set()
        self._open_prompt: Message | None = None
        self.was_sent = asyncio.Event()
        """Set once the request has gone to the kernel, or is known never to go."""
        self._kernel_began = asyncio.Event()
        self._finished = asyncio.Event()
        self.reply: Message | None = None
        self._idle = self._kernel_died = self._was_forced = False

    async def prepare(self) -> None:
        if self.stop_reason is None:
            self._starting = spawn(self._start_kernel())
            await asyncio.wait([self._starting])

    async def _start_kernel(self) -> None:
        try:
            await self.kernel.ready()
        except CallError as error:
            self._start_error = str(error)

    async def execute(self) -> dict[str, Any]:
        kernel = self.kernel
        if self._start_error is None and not (kernel.process and kernel.process.is_ready):
            # The kernel died while the workspace was scanned.
            await self.prepare()
        self.was_sent.set()
        if (process := kernel.process) is None or self._start_error is not None or self.stop_reason:
            return {"start_error": self._start_error}
        before = process_tree(process.child.pid)
        self._preexisting_pids = {member.pid for member in before} | {process.child.pid}
        kernel_only = [member for member in before if member.pid == process.child.pid]
        kernel.memory_baseline = sum(member.resident_bytes for member in kernel_only)
        process.drain()
        self._process, self.leader, process.running_cell = process, process.child, self._request_id
        kernel.on_message, kernel.on_exit, kernel.has_state = self._on_message, self._on_kernel_exit, True
        if self._has_functions:
            self.function_calls = FunctionCalls(self.id, self.services.journal, self.deadline, process.drain)
        process.send("shell", self._request)
        await self._finished.wait()
        kernel.on_message = kernel.on_exit = None
        if self.function_calls:
            await self.function_calls.close()
        process.is_stopping = False
        if self._kernel_died:
            cpu_ms = process.child.cpu_ms - sum(member.cpu_ms for member in kernel_only)
            return {"cpu_ms": cpu_ms, "exit_code": process.child.exit_code, "was_forced": self._was_forced}
        after = process_tree(process.child.pid)
        kernel.memory_baseline = sum(
            member.resident_bytes for member in after if member.pid == process.child.pid
        )
        if self.stop_reason:
            await self._end_processes(process, has_others=len(after) > 1)
        cpu_ms = sum(member.cpu_ms for member in after) - sum(member.cpu_ms for member in before)
        return {"cpu_ms": cpu_ms, "was_answered": self.reply is not None}

    async def _end_processes(self, process: KernelProcess, *, has_others: bool) -> None:
        """Kill what a stopped cell started. What the stop makes processes print is still that cell's."""
        process.running_cell = self._request_id
        kill_process_tree(process.child.pid, spare=self._preexisting_pids)
        if has_others:
            await asyncio.sleep(_LAST_OUTPUT_WAIT_S)
        process.drain()
        process.end_cell_output()

    def _on_message(self, channel: str, message: Message) -> None:
        """Track the cell's progress from one of the kernel's messages."""
        if message.parent_id != self._request_id or self._process is None:
            return
        self._kernel_began.set()
        if message.type == "input_request":
            self._open_prompt = message
        elif channel == "shell":
            self.reply = message
        elif message.type == "status" and message.content.get("execution_state") == "idle" and not self._idle:
            self._idle = True
            if not self.stop_reason:
                self._process.end_cell_output()
            if not self.reply:
                asyncio.get_running_loop().call_later(_REPLY_WAIT_S, self._finish_without_reply)
        if self._idle and self.reply and not self._was_forced:
            self._finished.set()

    def _finish_without_reply(self) -> None:
        if not self._was_forced:
            self._finished.set()

    def _on_kernel_exit(self) -> None:
        self._kernel_died = True
        self._finished.set()

    def answer(self, value: str) -> None:
        """Send the reply to the cell's pending `input()` prompt."""
        if self._open_prompt is None or self._process is None or self._finished.is_set():
            raise CallError("not_waiting_for_input", "it is not waiting for input")
        prompt, self._open_prompt = self._open_prompt, None
        shown = None if prompt.content.get("password") else value
        self.services.journal.append({"type": "input_answered", "job": self.id, "value": shown})
        self._process.send("stdin", messages.compose("input_reply", {"value": value}, prompt.parts[0]))

    async def force_stop(self) -> None:
        """Interrupt the kernel; then kill the cell's processes and interrupt again; then kill the kernel."""
        self.was_sent.set()
        if self._starting:
            self._starting.cancel()
        if (process := self._process) is None or self._finished.is_set():
            return
        process.is_stopping = True
        half_grace_s = self.services.grace_s / 2
        # An idle kernel ignores interrupts.
        await wait_for_event(self._kernel_began, half_grace_s)
        if self._finished.is_set():
            return
        process.interrupt()
        if await wait_for_event(self._finished, half_grace_s):
            return
        kill_process_tree(process.child.pid, spare=self._preexisting_pids)
        process.interrupt()
        if not await wait_for_event(self._finished, half_grace_s):
            self._was_forced = True
            process.kill()
