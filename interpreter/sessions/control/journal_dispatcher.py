"""Applies what happens in a sandbox to its session: journal entries, and the loss of the sandbox itself."""

import asyncio
import logging
from typing import Any

from interpreter.common.limits import MIB
from interpreter.policy.projects import Projects
from interpreter.sandbox import journal
from interpreter.sandbox.supervisor import LinkLost
from interpreter.sessions import notes
from interpreter.sessions.control.terminal_endings import end_terminal
from interpreter.sessions.enforcement.masking import Masker
from interpreter.sessions.enforcement.tracer import Tracer
from interpreter.sessions.jobs.active import ActiveJobs, DryRunJobs
from interpreter.sessions.jobs.commands import Command
from interpreter.sessions.jobs.executions import Execution
from interpreter.sessions.jobs.job import Job
from interpreter.sessions.messages import NATIVE_HEADER_FIELD, Json, Message, to_event
from interpreter.sessions.provisioning.connected_sandbox import ConnectedSandbox
from interpreter.sessions.state.background_output import BackgroundOutput
from interpreter.sessions.state.context import SessionContext
from interpreter.sessions.state.log import SessionLog
from interpreter.sessions.state.losses import Loss
from interpreter.sessions.state.notices import COPIES_AUDIENCE, FILES_AUDIENCE, LossNotice

logger = logging.getLogger(__name__)
_ENTRIES_PER_TURN = 32


class JournalDispatcher:
    """Hands each journal entry to its job, its kernel's relay or the log. Only `follow` awaits."""

    def __init__(self, context: SessionContext, jobs: ActiveJobs, projects: Projects, tracer: Tracer) -> None:
        self.tracer = tracer
        self._context, self._record, self._log = context, context.record, context.log
        self._jobs, self._relays, self._projects = jobs, jobs.relays, projects
        self._stray_allowance = self._full_allowance = context.settings.max_output_mb * MIB
        self._stray_discarded = 0

    def for_dry_run(self, job: Job[Any]) -> "JournalDispatcher":
        """Return a dispatcher for a job's throwaway copy. Only what belongs to that job has any effect."""
        return JournalDispatcher(
            self._context.scratch_copy(), DryRunJobs(job), self._projects, self.tracer.for_dry_run(job)
        )

    def note_position(self, sandbox: ConnectedSandbox) -> None:
        """Put in the record how far a sandbox's journal has been applied."""
        self._record.journal_position = position = sandbox.supervisor.journal.position
        if position >= sandbox.journal_end:
            sandbox.has_caught_up.set()

    async def follow(self, sandbox: ConnectedSandbox, log: SessionLog) -> str:
        """Apply a sandbox's journal until the sandbox is of no more use, and return why.

        `log` is where the jobs' output goes. Reading pauses while that is behind.
        """
        supervisor, reader = sandbox.supervisor, sandbox.supervisor.journal
        try:
            while True:
                for _ in range(_ENTRIES_PER_TURN):
                    entry = await supervisor.next_entry()
                    if (
                        isinstance(entry, journal.JobEnded)
                        and self.tracer.is_on(sandbox)
                        and self._running(entry.job)
                    ):
                        # Whoever has a job's result thus finds its trace in the audit log.
                        await self.tracer.read(sandbox, settle=True, ended_job=entry.job)
                    self.apply(entry)
                    self.note_position(sandbox)
                    if reader.needs_acknowledgement:
                        # Reading no further until this is stored is what bounds the server's memory.
                        log.save()
                        await log.commit(retry_forever=True)
                        reader.acknowledge()
                # A flood must not keep other sessions from their turn.
                await asyncio.sleep(0)
        except LinkLost as error:
            return str(error)
        except Exception:
            logger.exception("a journal entry could not be applied")
            return "the server could not make sense of what it sent"

    def apply(self, entry: journal.Entry) -> None:
        """Mask an entry as the project's policy asks, and apply it."""
        masks = self._projects.get(self._record.project_id).policy.mask
        for masked in Masker(self._record.held_output, masks).apply(entry):
            self._dispatch(masked)

    def _running(self, job_id: str) -> Job[Any] | None:
        job = self._jobs.get(job_id)
        return job if job and self._jobs.is_running(job) else None

    def _alert_if_out_of_memory(self, entry: journal.Entry) -> None:
        if (
            isinstance(entry, journal.JobEnded | journal.KernelExited | journal.ProcessKilled)
            and entry.overrun
        ):
            named = entry.job if isinstance(entry, journal.JobEnded) else None
            suspects = [job.id for job in self._jobs.running() if named in (None, job.id)]
            job_id, memory_mb = suspects[0] if len(suspects) == 1 else None, self._record.limits.memory_mb
            self._context.alert("out_of_memory", "", execution_id=job_id, memory_mb=memory_mb)

    def _dispatch(self, entry: journal.Entry) -> None:
        self._alert_if_out_of_memory(entry)
        match entry:
            case journal.KernelMessage() if entry.kernel in self._record.kernels:
                self._on_message(entry)
            case journal.CommandOutput() if isinstance(job := self._running(entry.job), Command):
                job.receive(entry)
            case journal.InputAnswered() if isinstance(job := self._running(entry.job), Execution):
                job.confirm_input(entry.value)
            case journal.FunctionCalled() if isinstance(job := self._running(entry.job), Execution):
                job.receive_call(entry)
            case journal.FunctionReturned() if isinstance(job := self._running(entry.job), Execution):
                job.confirm_return(entry)
            case journal.JobEnded() if job := self._running(entry.job):
                self._on_job_ended(job, entry)
            case journal.KernelExited() if entry.kernel in self._record.kernels:
                self._on_kernel_exited(entry)
            case journal.TerminalExited() if terminal := self._record.terminals.get(entry.terminal):
                end_terminal(self._log, terminal, "exited", entry.exit_code)
            case journal.ProcessKilled():
                notice = LossNotice(note=notes.out_of_memory(entry.overrun), state_lost=False)
                self._report("out_of_memory", notice)

    def _on_job_ended(self, job: Job[Any], entry: journal.JobEnded) -> None:
        self._renew_stray_allowance()
        if isinstance(job, Execution) and job.is_native:
            job.show_background(self._record.background_output.pop(job.model.kernel_id, None))
        job.conclude(entry)
        has_lost_kernel = entry.exit_code is not None and entry.stopped != "restart"
        if isinstance(job, Execution) and has_lost_kernel and job.has_ended.is_set():
            self._relays.of(job.model.kernel_id).announce("restarting")

    def _on_kernel_exited(self, entry: journal.KernelExited) -> None:
        relay, overrun = self._relays.of(entry.kernel), entry.overrun
        relay.drop_requests()
        if entry.is_unexpected:
            relay.announce("restarting")
        if entry.is_unreported_loss:
            why = (
                notes.out_of_memory(overrun, "the kernel")
                if overrun
                else notes.kernel_exited(entry.exit_code)
            )
            notice = LossNotice(note=f"{why} {notes.KERNEL_RESTARTED}", state_lost=True)
            self._report("out_of_memory" if overrun else "kernel_exited", notice, entry.kernel)

    def _parent_cell(self, kernel_id: str, message: Message) -> Execution | None:
        """Return the kernel's running cell, if the message answers that cell's request."""
        for job in self._jobs:
            if isinstance(job, Execution) and job.model.kernel_id == kernel_id and self._jobs.is_running(job):
                return job if job.header["msg_id"] == message.parent_id else None
        return None

    def _on_message(self, entry: journal.KernelMessage) -> None:
        message, size, relay = Message.decode(entry.parts), len(entry.parts[3]), self._relays.of(entry.kernel)
        if cell := self._parent_cell(entry.kernel, message):
            relay.forward_from_cell(entry.channel, message, entry.dropped_bytes, cell.stdin_client)
            cell.receive(message, size, entry.dropped_bytes)
            return
        relay.forward(entry.channel, message, entry.dropped_bytes)
        if (event := to_event(message, entry.dropped_bytes)) is None or event[0] == "input_request":
            return
        # What has no parent came from a process, or from a cell long ago.
        if message.parent_header.get(NATIVE_HEADER_FIELD) or (
            message.parent_id is None and self._record.pending_notices.knows(entry.kernel)
        ):
            self._keep_for_next_result(entry.kernel, *event)
        if self._stray_allowance > 0:
            self._stray_allowance -= self._log.append(event[0], kernel_id=entry.kernel, **event[1]).size
        else:
            self._stray_discarded += size

    def _keep_for_next_result(self, kernel_id: str, kind: str, fields: Json) -> None:
        if kind == "output":
            self._record.background_output.setdefault(kernel_id, BackgroundOutput()).add(fields["output"])
        elif kind == "clear_output":
            self._record.background_output.pop(kernel_id, None)

    def _renew_stray_allowance(self) -> None:
        """Reset the limit on output that no job owns. No job can be stopped for it, so more is dropped."""
        if self._stray_discarded:
            self._log.append("dropped", reason="output_limit", bytes=self._stray_discarded)
        self._stray_allowance, self._stray_discarded = self._full_allowance, 0

    def _report(self, change: str, notice: LossNotice, kernel_id: str | None = None) -> None:
        """Log a loss, and queue it for the next result of everyone whom it concerns."""
        self._record.advance_revision()
        for audience in self._record.audiences(kernel_id):
            self._record.pending_notices.add(audience, notice)
        self._log.append_change(change, kernel_id=kernel_id, note=notice.note, state_lost=notice.state_lost)

    def report_volume_change(self, note: str) -> None:
        """Tell everyone that a new sandbox lacks something of its volumes that the last one had."""
        self._report("volume_changed", LossNotice(note=note, state_lost=False))

    def report_sandbox_loss(self, loss: Loss, change: str = "sandbox_lost") -> None:
        """Tell everyone that the sandbox's state is gone, unless a rollback is about to bring it back."""
        self._record.held_output.clear()
        for job in self._jobs.unfinished():
            if job.metadata.rollback_point and job.model.started_at:
                if job.is_running:
                    job.lose_sandbox(loss.notice.note)
                return
        self.announce_sandbox_loss(loss, change)

    def announce_sandbox_loss(self, loss: Loss, change: str = "sandbox_lost") -> None:
        """Record a loss, end the running jobs with its note, and queue that note for everyone else."""
        record, notice, running = self._record, loss.notice, self._jobs.running()
        record.last_loss, keeps_variables = loss.view, loss.view.restored == "memory"
        record.advance_revision()
        audiences = record.audiences(None)
        if not keeps_variables:
            record.pending_notices.drop_outdated(*audiences, COPIES_AUDIENCE)
            for terminal in record.terminals.values():
                end_terminal(self._log, terminal, "sandbox_lost")
        # No one may be waiting for a command's result, so only a cell's counts as telling the client.
        if not any(isinstance(job, Execution) for job in running):
            audiences += [COPIES_AUDIENCE] * notice.state_lost + [FILES_AUDIENCE] * notice.files_lost
        for audience in {*audiences} - {job.audience for job in running}:
            record.pending_notices.add(audience, notice)
        self._log.append_change(change, kernel_id=None, note=notice.note, state_lost=notice.state_lost)
        for job in running:
            job.lose_sandbox(notice.note)
        for relay in map(self._relays.of, record.kernels):
            relay.drop_requests()
            if not keeps_variables:
                relay.announce("restarting")

    def report_rollback(self, cell: Execution) -> None:
        """Forget all that happened to the sandbox since the start of a cell that has been rolled back."""
        assert cell.metadata.rollback_point is not None
        self._record.pending_notices.reset_to(cell.metadata.rollback_point.pending_notices)
        for relay in map(self._relays.of, self._record.kernels):
            relay.drop_requests()
