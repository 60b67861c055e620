"""A kernel as the host knows it: one id, and a new process whenever the last has died."""

import asyncio
from collections.abc import Callable, Mapping
from typing import Any

from .base import Refusal, spawn
from .jobs import Services
from .kernel_process import KernelProcess
from .memory import Overrun
from .messages import Message


class Kernel:
    def __init__(self, services: Services, kernel_id: str, spec: Mapping[str, Any]) -> None:
        self.id = kernel_id
        self._services, self._spec = services, spec
        self._launch: asyncio.Task[KernelProcess | Refusal] | None = None
        self._is_retired = False
        self._dismissed: KernelProcess | None = None
        self.process: KernelProcess | None = None
        self.has_state = False
        self.memory_baseline = 0
        self.overrun: Overrun | None = None
        self.on_message: Callable[[str, Message], None] | None = None
        self.on_exit: Callable[[], None] | None = None
        """Set while a cell runs. That cell's result then reports the kernel's death."""

    def rename(self, kernel_id: str) -> None:
        self.id = kernel_id
        if self.process:
            self.process.kernel_id = kernel_id

    async def ready(self) -> KernelProcess:
        while True:
            if self._is_retired:
                raise Refusal("kernel_start_failed", "It was removed.")
            if self._launch is None:
                self._launch = spawn(self._start())
            launch = self._launch
            if isinstance(result := await asyncio.shield(launch), Refusal):
                if self._launch is launch:
                    self._launch = None
                raise result
            if not result.child.exited.is_set():
                return result
            self._bury(result)

    async def _start(self) -> KernelProcess | Refusal:
        """A process that is ready, or why there is none."""
        self.overrun, self.memory_baseline = None, 0
        try:
            process = self.process = KernelProcess(self._services, self.id, self._spec, self._deliver)
        except Refusal as refusal:
            return refusal
        except OSError as error:
            return Refusal("kernel_start_failed", str(error))
        connected, exited = spawn(process.connect()), spawn(process.child.exited.wait())
        limit_s = self._services.start_timeout_s
        await asyncio.wait([connected, exited], timeout=limit_s, return_when=asyncio.FIRST_COMPLETED)
        if connected.done() and connected.exception() is None:
            exited.add_done_callback(lambda _: self._bury(process))
            return process
        if connected.done():
            await asyncio.wait([exited], timeout=1)
        connected.cancel()
        why = f"It exited with code {process.child.exit_code}." if exited.done() else "It did not answer."
        if self.overrun:
            why = f"It was killed when the session passed its {self.overrun.limit_mb} MB of memory."
        process.clean_up()
        self.process = None
        return Refusal("kernel_start_failed", f"{why}\n{process.start_up_output}".strip())

    def _deliver(self, channel: str, message: Message) -> None:
        if self.on_message:
            self.on_message(channel, message)

    def _bury(self, process: KernelProcess) -> None:
        if self.process is not process:
            return
        process.clean_up()
        had_state = self.has_state
        self.process, self._launch, self.has_state = None, None, False
        self._services.journal.append(
            {
                "type": "kernel_exited",
                "kernel": self.id,
                "exit_code": process.child.exit_code,
                "overrun": self.overrun and self.overrun._asdict(),
                "is_unreported_loss": had_state and self.on_exit is None,
                "is_unexpected": self.on_exit is None and process is not self._dismissed,
            }
        )
        if self.on_exit:
            self.on_exit()
        # One that died unused waits for the next cell, so that nothing can make it restart for ever.
        if had_state and not self._is_retired:
            self._launch = spawn(self._start())

    async def restart(self) -> None:
        await self._end_process()
        await self.ready()

    async def retire(self) -> None:
        self._is_retired = True
        await self._end_process()

    async def _end_process(self) -> None:
        if self._launch:
            await asyncio.shield(self._launch)
        if process := self.process:
            self.has_state, self._dismissed = False, process
            process.kill()
            await process.child.exited.wait()
            self._bury(process)
