"""The jobs that a session holds in memory: those that have not ended, or whose end is not yet stored."""

from collections.abc import Iterator
from typing import Any

from interpreter.common import limits
from interpreter.errors import TooMany
from interpreter.sessions.jobs.commands import Command
from interpreter.sessions.jobs.executions import Execution
from interpreter.sessions.jobs.job import Job
from interpreter.sessions.jupyter.relay import Relays


class ActiveJobs:
    """A session's jobs in order of arrival, and the relays through which its cells reach notebooks."""

    def __init__(self, relays: Relays) -> None:
        self.relays = relays
        self._jobs: dict[str, Job[Any]] = {}

    def __iter__(self) -> Iterator[Job[Any]]:
        return iter(self._jobs.values())

    def __len__(self) -> int:
        return len(self._jobs)

    @property
    def has_work(self) -> bool:
        """Whether any job is queued or running. One that is held for an approver or parked does not count."""
        return any(job.needs_sandbox for job in self.unfinished())

    def get(self, job_id: str) -> Job[Any] | None:
        return self._jobs.get(job_id)

    def require_room_for(self, job: Job[Any]) -> None:
        """Refuse a new job if its kernel's queue is full, or too many commands are running."""
        if isinstance(job, Execution):
            sizes = [len(cell.model.code) for cell in (job, *self.in_kernel(job.model.kernel_id))]
            if len(sizes) > limits.MAX_QUEUED_EXECUTIONS or sum(sizes) > limits.MAX_QUEUED_CODE_CHARS:
                message = (
                    f"The kernel's queue is full: it takes {limits.MAX_QUEUED_EXECUTIONS} executions, with "
                    f"{limits.MAX_QUEUED_CODE_CHARS:,} characters of code. Wait, or cancel some."
                )
                raise TooMany("queue_full", message, retry_after_s=1)
        elif sum(isinstance(other, Command) for other in self.unfinished()) >= limits.MAX_RUNNING_COMMANDS:
            message = f"The session has {limits.MAX_RUNNING_COMMANDS} commands running. Wait, or end some."
            raise TooMany("too_many_commands", message, retry_after_s=1)

    def add(self, job: Job[Any]) -> None:
        """Add a job. Notebooks on its kernel will see a cell end, unless it is a dry run."""
        if isinstance(job, Execution) and not job.is_dry_run:
            job.relay = self.relays.of(job.model.kernel_id)
            if job.client is not None and (earlier := self.sent_by(job.client, job.model.kernel_id)):
                earlier[-1].next_from_client = job
        self._jobs[job.id] = job

    def remove(self, job: Job[Any]) -> None:
        del self._jobs[job.id]

    def unfinished(self) -> list[Job[Any]]:
        return [job for job in self if not job.has_ended.is_set()]

    def unfinished_cells(self) -> list[Execution]:
        return [job for job in self.unfinished() if isinstance(job, Execution)]

    def is_running(self, job: Job[Any]) -> bool:
        """Whether a job's code is running in the session's sandbox. A dry run's runs in a copy."""
        return job.is_running and not job.is_dry_run

    def running(self) -> list[Job[Any]]:
        return list(filter(self.is_running, self))

    def in_kernel(self, kernel_id: str) -> list[Execution]:
        """List a kernel's unfinished cells: the running one, then the queued, then the deferred."""
        own = (cell for cell in self.unfinished_cells() if cell.model.kernel_id == kernel_id)
        return sorted(own, key=lambda cell: (cell.model.started_at is None, cell.is_deferred))

    def sent_by(self, client: str, kernel_id: str) -> list[Execution]:
        """List the unfinished cells that one Jupyter client sent to a kernel, oldest first."""
        cells = self.unfinished_cells()
        return [cell for cell in cells if cell.client == client and cell.model.kernel_id == kernel_id]

    def rollback_checkpoints(self) -> list[str]:
        """List the ids of the checkpoints that started cells may yet be rolled back to."""
        points = (job.metadata.rollback_point for job in self.unfinished() if job.model.started_at)
        return [point.checkpoint for point in points if point]


class DryRunJobs(ActiveJobs):
    """The jobs of a throwaway copy: the one that it was made for. No notebook hears from it."""

    def __init__(self, job: Job[Any]) -> None:
        super().__init__(Relays(job.context.background))
        self._jobs[job.id] = job

    def is_running(self, job: Job[Any]) -> bool:
        return job.is_running
