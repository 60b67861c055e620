"""The calls that the host can make. Each has a channel of its own, and starts with one record."""

import asyncio
import json
import sys
from collections import deque
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import TypeVar

from ..link.channels import Channel, ChannelClosed
from . import cloning, idle_check, paths_in_use, syscalls, tunnels, user, working_folder
from .base import WORKSPACE, CallError, spawn, wait_for_event
from .budget import Budget
from .cells import Cell
from .commands import Command
from .content_digests import ContentDigests
from .file_calls import Arguments, FileCalls
from .jobs import Job, Services
from .journal import Journal
from .kernel import Kernel
from .labels import Labels
from .mappable_files import MappableFiles
from .memory_guard import MemoryGuard, Overrun
from .processes import Launcher, Process, process_tree
from .reuse import Baseline
from .terminal_calls import TerminalCalls
from .user_helpers import UserHelpers
from .watch_calls import WatchCalls
from .workspace_index import WorkspaceIndex

Handler = Callable[[Channel, Arguments, list[bytes]], Awaitable[Arguments | None]]
SomeJob = TypeVar("SomeJob", bound=Job)

_REMEMBERED_JOBS = 1024
_VARIABLES_TIMEOUT_S = 5
_SHORT_CELL_S = 0.01


class Service(FileCalls, TerminalCalls, WatchCalls):
    """The handlers of the host's calls, and the kernels and jobs that they act on.

    `call_<name>` answers the call `<name>`, so these methods' names are part of the protocol. Each returns
    the reply, or None if it has sent its own.
    """

    def __init__(self) -> None:
        self._session_id: str | None = None
        self._certificate = ""
        self._journal = Journal()
        self._kernels: dict[str, Kernel] = {}
        self._jobs: dict[str, Job] = {}
        self._terminals = {}
        self._ended_jobs: deque[str] = deque(maxlen=_REMEMBERED_JOBS)

    def on_open(self, channel: Channel, purpose: bytes) -> None:
        """Serve the call on a new channel, until it ends or the host closes the channel."""
        channel.on_close = spawn(self._serve(channel, purpose.decode())).cancel

    async def _serve(self, channel: Channel, name: str) -> None:
        with channel, suppress(ChannelClosed):
            head, parts = await channel.read_record()
            handler: Handler | None = getattr(self, f"call_{name}", None)
            try:
                if handler is None or (self._session_id is None and name != "bind"):
                    raise CallError("unknown_call", f"no call {name!r} in this state")
                if granted := (call := json.loads(head)).get("granted_env"):
                    self._services.launcher.environment.update(granted)
                if (result := await handler(channel, call, parts)) is not None:
                    channel.send_record({"result": result})
            except CallError as error:
                channel.send_record({"error": {"code": error.code, "message": str(error)}})
            channel.end()

    async def call_bind(self, _: Channel, call: Arguments, __: list[bytes]) -> Arguments:
        """Give the sandbox its identity, environment and budget. A new server repeats this call."""
        if self._session_id is None:
            working_folder.prepare(folder := call.get("workdir") or WORKSPACE)
            if call["syscall_allowlist"]:
                syscalls.install_filter(for_root=user.is_root())
            self._session_id, self._listeners = call["session"], tunnels.Listeners()
            self._labels = Labels(WorkspaceIndex(WORKSPACE))
            self._budget = Budget(call["memory_mb"], call["cpus"])
            environment = user.environment(call["memory_mb"], self._budget.cpu_count, call["env"])
            self._services = Services(
                journal=self._journal,
                launcher=Launcher(environment, call["pids"], folder, call.get("python") or sys.executable),
                index=self._labels.index,
                digests=ContentDigests(self._labels.index),
                memory=MemoryGuard(call["memory_mb"], call["cpus"], self._memory_baselines, self._on_overrun),
                grace_s=call["grace_s"],
                start_timeout_s=call["start_timeout_s"],
            )
            self._helpers = UserHelpers()
            self._mappable_files = MappableFiles(self._labels.index, self._helpers)
        position = self._journal.end if call["position"] is None else call["position"]
        if call["session"] != self._session_id or not self._journal.holds(position):
            raise CallError("not_resumable", "it belongs to another session, or its journal has moved on")
        self._services.grace_s, self._services.start_timeout_s = call["grace_s"], call["start_timeout_s"]
        if call["certificate"] != self._certificate:
            self._certificate = call["certificate"]
            tunnels.write_ca_bundle(self._certificate)
        budget = {"memory_mb": self._budget.memory_mb, "cpus": self._budget.cpus}
        return {"journal_end": self._journal.end, "budget": budget, "has_functions": True}

    async def call_resize(self, _: Channel, call: Arguments, __: list[bytes]) -> Arguments:
        await self._budget.change(self._services, list(self._kernels.values()), **call)
        return {}

    async def call_rebind(self, _: Channel, call: Arguments, __: list[bytes]) -> Arguments:
        """Give a clone an identity of its own. `kernels` maps each kernel's id to its new one."""
        self._session_id = call["session"]
        self._services.launcher.environment.update(call["env"])
        for kernel in self._kernels.values():
            kernel.rename(call["kernels"].get(kernel.id, kernel.id))
        self._kernels = {kernel.id: kernel for kernel in self._kernels.values()}
        if call["renew"] or call["env"]:
            for kernel in list(self._kernels.values()):
                await cloning.reinitialize(
                    self._services, kernel, call["env"], reseed=call["reseed"], is_unused=call["is_unused"]
                )
        return {"journal_end": self._journal.end}

    async def call_warm_up(self, _: Channel, call: Arguments, __: list[bytes]) -> Arguments:
        await cloning.warm_up(
            self._services, self._kernel(call), preload=call["preload"], memory_mb=self._budget.memory_mb
        )
        return {}

    async def call_note_baseline(self, _: Channel, call: Arguments, __: list[bytes]) -> Arguments:
        """Note how the sandbox is now, for `reset`."""
        self._baseline = Baseline(self._kernel(call))
        return {}

    async def call_reset(self, _: Channel, call: Arguments, __: list[bytes]) -> Arguments:
        """Put the sandbox back to its baseline, for a batch's next run, or refuse."""
        self._baseline.restore(self._journal, call["position"], self._helpers.pids)
        return {}

    async def call_before_save(self, _: Channel, call: Arguments, __: list[bytes]) -> Arguments:
        """Check that a checkpoint taken now could be restored, and say what that needs of the volumes."""
        await cloning.require_restorable()
        most = call.get("max_paths")
        return {"paths_in_use": await paths_in_use.find(self._helpers, most) if most else []}

    async def call_is_quiet(self, _: Channel, __: Arguments, ___: list[bytes]) -> Arguments:
        """Report whether no job or other user code is running, and where the journal ends."""
        kernels = list(self._kernels.values())
        shells = [terminal.leader.pid for terminal in self._terminals.values() if terminal.is_at_prompt]
        is_idle = not self._jobs and await idle_check.is_idle(kernels, [*self._helpers.pids, *shells])
        return {"is_quiet": is_idle, "journal_end": self._journal.end}

    async def call_journal(self, channel: Channel, call: Arguments, _: list[bytes]) -> None:
        """Stream the journal from a position. The host sends back each position that it has stored."""
        streaming = spawn(self._journal.stream(channel, call["position"]))
        try:
            while True:
                self._journal.acknowledge(call["position"])
                call = json.loads((await channel.read_record())[0])
        finally:
            streaming.cancel()

    async def call_accept(self, channel: Channel, _: Arguments, __: list[bytes]) -> None:
        """Reply when code has connected to a port of the host's. The channel is then that connection."""
        await tunnels.splice(channel, *await self._listeners.waiting.get())

    async def call_listen(self, _: Channel, call: Arguments, __: list[bytes]) -> Arguments:
        """Open a port for each TCP rule, and report those that user code has taken."""
        return {"taken": self._listeners.listen(call["ports"])}

    async def call_scale_picture(self, _: Channel, call: Arguments, parts: list[bytes]) -> Arguments:
        # Imported late, since most sandboxes never need it.
        from . import pictures

        return await pictures.scale(self._services, call, parts[0])

    async def call_connect(self, channel: Channel, call: Arguments, _: list[bytes]) -> None:
        """Connect to a port inside the sandbox. The channel is then that connection."""
        await tunnels.splice(channel, await tunnels.connect(call["port"]))

    def _kernel(self, call: Arguments) -> Kernel:
        """Return the kernel that a call names, creating it from the call's kernelspec if it is new."""
        if call["kernel"] not in self._kernels:
            self._kernels[call["kernel"]] = Kernel(self._services, call["kernel"], call["spec"])
        return self._kernels[call["kernel"]]

    async def call_start_kernel(self, _: Channel, call: Arguments, __: list[bytes]) -> Arguments:
        await self._kernel(call).ready()
        return {}

    async def call_restart_kernel(self, _: Channel, call: Arguments, __: list[bytes]) -> Arguments:
        await asyncio.shield(spawn(self._kernel(call).restart()))
        return {}

    async def call_remove_kernel(self, _: Channel, call: Arguments, __: list[bytes]) -> Arguments:
        if kernel := self._kernels.pop(call["kernel"], None):
            await asyncio.shield(spawn(kernel.shut_down()))
        return {}

    async def call_variables(self, _: Channel, call: Arguments, __: list[bytes]) -> Arguments:
        process = await self._kernel(call).ready()
        try:
            async with asyncio.timeout(_VARIABLES_TIMEOUT_S):
                return (await process.send_request("control", "variables_request", {})).content
        except TimeoutError:
            raise CallError("kernel_busy", f"it did not answer in {_VARIABLES_TIMEOUT_S} s") from None

    async def call_forward(self, _: Channel, call: Arguments, message: list[bytes]) -> Arguments:
        """Pass a kernel a message that is not a cell. It must not overtake a cell that is on its way."""
        kernel = self._kernel(call)
        for cell in [job for job in self._jobs.values() if isinstance(job, Cell) and job.kernel is kernel]:
            await cell.was_sent.wait()
        (await kernel.ready()).forward(call["channel"], message)
        return {}

    async def call_interrupt_kernel(self, _: Channel, call: Arguments, __: list[bytes]) -> Arguments:
        """Interrupt code that runs outside any cell, such as a widget's callback."""
        if (process := self._kernel(call).process) and process.is_ready:
            process.interrupt()
        return {}

    async def call_execute(self, _: Channel, call: Arguments, request: list[bytes]) -> Arguments:
        """Start a cell. The reply waits a moment, so that a short cell wakes the host only once."""
        self._start_job(cell := Cell(self._services, self._kernel(call), call, request))
        if not call.get("has_functions"):
            await wait_for_event(cell.reported, _SHORT_CELL_S)
        return {}

    async def call_run_command(self, _: Channel, call: Arguments, parts: list[bytes]) -> Arguments:
        self._start_job(Command(self._services, call, parts[0]))
        return {}

    def _start_job(self, job: Job) -> None:
        """Start a job, unless its id is known.

        A server that died cannot know whether its call arrived, so the next one repeats it.
        """
        if job.id not in self._jobs and job.id not in self._ended_jobs:
            self._jobs[job.id] = job
            spawn(self._run(job))

    async def _run(self, job: Job) -> None:
        await job.run()
        del self._jobs[job.id]
        self._ended_jobs.append(job.id)

    def _running_job(self, call: Arguments, kind: type[SomeJob]) -> SomeJob:
        if not isinstance(job := self._jobs.get(call["job"]), kind):
            raise CallError("already_finished", "it has finished")
        return job

    async def call_stop(self, _: Channel, call: Arguments, __: list[bytes]) -> Arguments:
        """Stop a job, and reply when its `job_ended` entry is in the journal."""
        if job := self._jobs.get(call["job"]):
            job.stop(call["reason"])
            await job.reported.wait()
        return {}

    async def call_answer(self, _: Channel, call: Arguments, __: list[bytes]) -> Arguments:
        """Answer a cell's `input()` prompt."""
        self._running_job(call, Cell).answer(call["value"])
        return {}

    async def call_answer_function(self, _: Channel, call: Arguments, parts: list[bytes]) -> Arguments:
        """Give one of a cell's function calls its reply."""
        if calls := self._running_job(call, Cell).function_calls:
            calls.reply(call["number"], parts[0])
        return {}

    async def call_feed(self, _: Channel, call: Arguments, parts: list[bytes]) -> Arguments:
        """Write to a command's stdin."""
        await self._running_job(call, Command).write_stdin(parts[0], close=call["close"])
        return {}

    async def call_signal(self, _: Channel, call: Arguments, __: list[bytes]) -> Arguments:
        await self._running_job(call, Command).signal(call["signal"])
        return {}

    def _memory_baselines(self) -> dict[int, int]:
        return {k.process.child.pid: k.memory_baseline for k in self._kernels.values() if k.process}

    def _on_overrun(self, victim: Process, processes: list[Process], overrun: Overrun) -> None:
        """Attribute a kill for memory to the victim's job or kernel, or else write it to the journal."""
        is_attributed = False
        for kernel in self._kernels.values():
            if kernel.process and kernel.process.child.pid == victim.pid:
                kernel.overrun, is_attributed = overrun, True
        for job in self._jobs.values():
            if job.leader and victim in process_tree(job.leader.pid, processes):
                job.overrun, is_attributed = overrun, True
        if not is_attributed:
            self._journal.append({"type": "process_killed", "overrun": overrun._asdict()})
