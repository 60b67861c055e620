"""What cells and commands share: a deadline, a way to be stopped, and one `job_ended` entry."""

import asyncio
import time
from dataclasses import dataclass
from typing import Any

from .base import spawn
from .content_digests import ContentDigests
from .deadline import Deadline
from .file_changes import ChangeRecorder
from .journal import Journal
from .memory_guard import MemoryGuard, Overrun
from .processes import Child, Launcher
from .workspace_index import WorkspaceIndex


@dataclass
class Services:
    """The parts and settings of the supervisor that jobs and kernels share."""

    journal: Journal
    launcher: Launcher
    index: WorkspaceIndex
    digests: ContentDigests
    memory: MemoryGuard
    grace_s: float
    start_timeout_s: float


class Job:
    """The base of `Cell` and `Command`."""

    def __init__(self, services: Services, job_id: str, timeout_s: float) -> None:
        self.id = job_id
        self.services = services
        self.deadline = Deadline(timeout_s, lambda: self.stop("timeout"))
        self.stop_reason: str | None = None
        self.overrun: Overrun | None = None
        self.leader: Child | None = None
        """The root of the process tree that does the job's work, once it has begun."""
        self.code_ended = asyncio.Event()
        self.reported = asyncio.Event()

    async def prepare(self) -> None:
        """Do whatever must come first and is not charged to the job's time."""

    async def execute(self) -> dict[str, Any]:
        """Run the code to its end, and return this kind of job's own fields of the `job_ended` entry."""
        raise NotImplementedError

    async def force_stop(self) -> None:
        """Make `execute` return within the grace period, by force if need be."""
        raise NotImplementedError

    async def run(self) -> None:
        """Run the job under its deadline, then write its outcome, usage and file changes to the journal."""
        services = self.services
        await self.prepare()
        changes = await ChangeRecorder.start(services.index, services.digests)
        peak, started = services.memory.begin_peak(), time.monotonic()
        self.deadline.start()
        outcome = await self.execute() if self.stop_reason is None else {}
        self.code_ended.set()
        self.deadline.stop()
        usage = {
            "wall_ms": round((time.monotonic() - started) * 1000),
            "cpu_ms": max(0, outcome.pop("cpu_ms", 0)),
            "peak_memory_mb": services.memory.end_peak(peak),
        }
        files, files_complete = await changes.finish()
        services.journal.append(
            {
                "type": "job_ended",
                "job": self.id,
                "stopped": self.stop_reason,
                "overrun": self.overrun and self.overrun._asdict(),
                "usage": usage,
                "files": files,
                "files_complete": files_complete,
                **outcome,
            },
            now=True,
        )
        self.reported.set()

    def stop(self, reason: str) -> None:
        """Begin to stop the job, unless it is already stopping or has ended."""
        if self.stop_reason is None and not self.code_ended.is_set():
            self.stop_reason = reason
            self.services.journal.wake_producers()
            spawn(self.force_stop())
