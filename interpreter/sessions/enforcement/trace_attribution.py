"""Works out which cell or command each event of a sandbox's trace belongs to."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from interpreter.sandbox.trace import TraceEvent
from interpreter.sessions.jobs.job import Job

_SUPERVISOR_PID = 1
_KEPT_JOBS, _KEPT_PROCESSES = 64, 4096


class _Span(NamedTuple):
    """A job that has started. It holds none of the job's output."""

    id: str
    actor: object
    is_command: bool
    start: float
    end: float


class Attribution:
    """Follows processes back to the job that started them. A kernel's own doings go by the time alone."""

    def __init__(self) -> None:
        self._spans: dict[str, _Span] = {}
        self._starters: dict[int, _Span] = {}
        self._commands_with_process: set[str] = set()

    def note(self, jobs: Iterable[Job[Any]]) -> None:
        """Remember these jobs, as their last events may come after they have gone."""
        present = {job.id: job for job in jobs}
        for job in present.values():
            if started_at := job.model.started_at:
                end = job.model.finished_at.timestamp() if job.model.finished_at else float("inf")
                self._spans[job.id] = _Span(
                    job.id, job.metadata.actor, job.kind == "command", started_at.timestamp(), end
                )
        for job_id in [key for key in self._spans if key not in present][:-_KEPT_JOBS]:
            del self._spans[job_id]
            self._commands_with_process.discard(job_id)

    def note_end(self, job_id: str, time: float) -> None:
        if span := self._spans.get(job_id):
            self._spans[job_id] = span._replace(end=time)

    def fields(self, event: TraceEvent) -> dict[str, object]:
        """Return the audit fields that name an event's job, and the others that ran meanwhile."""
        running = [span for span in self._spans.values() if span.start <= event.time <= span.end]
        # A command's processes are known, so any other's are more likely a cell's.
        running.sort(key=lambda span: (span.is_command, -span.start))
        if event.parent_pid is not None:
            self._note_process(event.pid, event.parent_pid, running)
        owner = self._starters.get(event.pid) or next(iter(running), None)
        others = [span.id for span in running if owner and span.id != owner.id]
        fields = {"execution_id": owner.id, "actor": owner.actor} if owner else {}
        return fields | ({"also_running": others} if others else {})

    def _note_process(self, pid: int, parent_pid: int, running: list[_Span]) -> None:
        self._starters.pop(pid, None)
        if parent_pid == _SUPERVISOR_PID:
            # It starts one process for each command. Its others are kernels, terminals and helpers.
            waiting = [s for s in running if s.is_command and s.id not in self._commands_with_process]
            if starter := waiting[-1] if waiting else None:
                self._commands_with_process.add(starter.id)
        else:
            starter = self._starters.get(parent_pid) or next((s for s in running if not s.is_command), None)
        if starter:
            self._starters[pid] = starter
            if len(self._starters) > _KEPT_PROCESSES:
                del self._starters[next(iter(self._starters))]
