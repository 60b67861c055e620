"""Applies a sandbox's journal to its session. Nothing here awaits."""

from collections.abc import Mapping
from typing import Any

from interpreter.common.limits import MIB
from interpreter.sandbox import journal
from interpreter.sessions import notes
from interpreter.sessions.jobs.commands import Command
from interpreter.sessions.jobs.executions import Execution
from interpreter.sessions.jobs.job import Job, Scope
from interpreter.sessions.jupyter.relay import Relays
from interpreter.sessions.messages import Message, to_event
from interpreter.sessions.record import Loss


def apply_to_dry_run(job: Job[Any], entry: journal.Entry) -> None:
    """Whatever else goes on in a throwaway copy concerns no one."""
    if not job.model.started_at or job.has_ended.is_set():
        return
    match entry:
        case journal.KernelMessage() if isinstance(job, Execution) and entry.kernel == job.model.kernel_id:
            if (message := Message.decode(entry.parts)).parent_id == job.header["msg_id"]:
                job.receive(message, len(entry.parts[3]), entry.dropped_bytes)
        case journal.InputAnswered() if isinstance(job, Execution) and entry.job == job.id:
            job.take_answer(entry.value)
        case journal.CommandOutput() if isinstance(job, Command) and entry.job == job.id:
            job.receive(entry)
        case journal.JobEnded() if entry.job == job.id:
            job.conclude(entry)


class Dispatcher:
    def __init__(self, scope: Scope, jobs: Mapping[str, Job[Any]], relays: Relays) -> None:
        self._relays = relays
        self._record, self._log, self._jobs = scope.record, scope.log, jobs
        self._late_allowance = self._full_allowance = scope.settings.max_output_mb * MIB
        self._late_discarded = 0

    def _running(self, job_id: object) -> Job[Any] | None:
        job = self._jobs.get(job_id) if isinstance(job_id, str) else None
        if job is None or (isinstance(job, Execution) and job.model.dry_run):
            return None
        return job if job.model.started_at and not job.has_stopped.is_set() else None

    def apply(self, entry: journal.Entry) -> None:
        match entry:
            case journal.KernelMessage() if entry.kernel in self._record.kernels:
                self._apply_message(entry)
            case journal.CommandOutput() if isinstance(job := self._running(entry.job), Command):
                job.receive(entry)
            case journal.InputAnswered() if isinstance(job := self._running(entry.job), Execution):
                job.take_answer(entry.value)
            case journal.JobEnded() if job := self._running(entry.job):
                self._renew_late_allowance()
                job.conclude(entry)
                has_lost_kernel = entry.exit_code is not None and entry.stopped != "restart"
                if isinstance(job, Execution) and has_lost_kernel and job.has_ended.is_set():
                    self._relays.of(job.model.kernel_id).announce("restarting")
            case journal.KernelExited() if entry.kernel in self._record.kernels:
                self._apply_exit(entry)
            case journal.ProcessKilled():
                self._tell("out_of_memory", Loss(note=notes.out_of_memory(entry.overrun), state_lost=False))

    def _apply_exit(self, entry: journal.KernelExited) -> None:
        relay, overrun = self._relays.of(entry.kernel), entry.overrun
        relay.lose_process()
        if entry.is_unexpected:
            relay.announce("restarting")
        if entry.is_unreported_loss:
            why = (
                notes.out_of_memory(overrun, "the kernel")
                if overrun
                else notes.kernel_exited(entry.exit_code)
            )
            loss = Loss(note=f"{why} {notes.KERNEL_RESTARTED}", state_lost=True)
            self._tell("out_of_memory" if overrun else "kernel_exited", loss, entry.kernel)

    def _parent(self, kernel_id: str, message: Message) -> Execution | None:
        for job in self._jobs.values():
            if isinstance(job, Execution) and job.model.kernel_id == kernel_id and self._running(job.id):
                return job if job.header["msg_id"] == message.parent_id else None
        return None

    def _apply_message(self, entry: journal.KernelMessage) -> None:
        message, size = Message.decode(entry.parts), len(entry.parts[3])
        job = self._parent(entry.kernel, message)
        self._relays.of(entry.kernel).pass_on(entry.channel, message, entry.dropped_bytes, job)
        if job:
            job.receive(message, size, entry.dropped_bytes)
        elif (event := to_event(message, entry.dropped_bytes)) is None or event[0] == "input_request":
            return
        elif self._late_allowance > 0:
            self._late_allowance -= self._log.append(event[0], kernel_id=entry.kernel, **event[1]).size
        else:
            self._late_discarded += size

    def _renew_late_allowance(self) -> None:
        """No cell can be stopped for output that none of them owns, so it has an allowance between jobs."""
        if self._late_discarded:
            self._log.append("dropped", reason="output_limit", bytes=self._late_discarded)
        self._late_allowance, self._late_discarded = self._full_allowance, 0

    def _tell(self, change: str, loss: Loss, kernel_id: str | None = None) -> None:
        for audience in self._record.audiences(kernel_id):
            self._record.remember(audience, loss)
        self._log.append(
            "session", kernel_id=kernel_id, state=self._record.state, change=change, **dict(loss)
        )

    def lose_sandbox(self, note: str, change: str = "sandbox_lost") -> None:
        for job in self._jobs.values():
            # A rollback will make it good.
            if job.books.undo and job.model.started_at and not job.has_ended.is_set():
                if not job.has_stopped.is_set():
                    job.lose_sandbox(note)
                return
        self._announce_loss(note, change)

    def complete_rollback(self, cell: Execution) -> None:
        assert cell.books.undo is not None
        self._record.untold = cell.books.undo.untold
        for relay in map(self._relays.of, self._record.kernels):
            relay.lose_process()
        cell.end_rollback()

    def fail_rollback(self, cell: Execution, why: str, *, has_sandbox: bool) -> None:
        if not has_sandbox:
            self._announce_loss(notes.sandbox_lost("it died during a cell that could not be rolled back"))
        cell.end_rollback(why)

    def _announce_loss(self, note: str, change: str = "sandbox_lost") -> None:
        self._record.untold = {audience: [] for audience in self._record.untold}
        self._tell(change, Loss(note=note, state_lost=True))
        for job in list(self._jobs.values()):
            if self._running(job.id):
                self._record.take_untold(job.audience)
                job.lose_sandbox(note)
        for relay in map(self._relays.of, self._record.kernels):
            relay.lose_process()
            relay.announce("restarting")
