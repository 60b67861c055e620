"""What executions and commands share: their states, their storage, and how their ends are explained."""

import asyncio
import copy
import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from typing import ClassVar, Generic, Literal, Self, TypeVar

from opentelemetry import trace
from pydantic_core import from_json, to_json

from interpreter import models
from interpreter.common.clock import now
from interpreter.common.limits import MIB
from interpreter.errors import RequestError
from interpreter.models import UNFINISHED, WAITING, Approval, Cause, Status
from interpreter.sandbox.journal import JobEnded, StopReason
from interpreter.sandbox.supervisor import Supervisor
from interpreter.sessions import notes
from interpreter.sessions.jobs.metadata import JobMetadata
from interpreter.sessions.messages import Json
from interpreter.sessions.results import hints
from interpreter.sessions.results.volume_hints import VolumeHints
from interpreter.sessions.state.context import SessionContext
from interpreter.sessions.state.notices import LossNotice
from interpreter.store.rows import JobRow

logger = logging.getLogger(__name__)
Model = TypeVar("Model", bound=models.Job)

_ENDINGS: frozenset[Status] = frozenset({"ok", "error", "timeout", "interrupted", "killed", "cancelled"})
# `awaiting_approval` is how a queued or a running job is shown while it waits for one.
TRANSITIONS: dict[Status, frozenset[Status]] = {
    "queued": frozenset({"running", "cancelled", "killed", "rejected"}),
    "running": _ENDINGS | WAITING,
    "waiting_for_input": _ENDINGS | WAITING | {"running"},
    "waiting_for_function": _ENDINGS | WAITING | {"running"},
}
_STOPS: dict[StopReason, tuple[Status, Cause | None]] = {
    "timeout": ("timeout", "timeout"),
    "interrupt": ("interrupted", None),
    "restart": ("interrupted", None),
    "cancel": ("cancelled", None),
    "output_limit": ("killed", "output_limit"),
}
_MAX_NOTES = 12
_MAX_EGRESS_NOTES = 3
_ENDING_FIELDS = {
    "status",
    "cause",
    "state_lost",
    "truncated",
    "notes",
    "files",
    "usage",
    "exit_code",
    "rolled_back",
}


class Job(ABC, Generic[Model]):
    """Something that runs in a sandbox. `model` is what clients see of it."""

    kind: ClassVar[Literal["execution", "command"]]
    event_prefix: ClassVar[str]
    model_class: type[Model]
    bulk_fields: ClassVar[Json]
    """The fields that the log's quota may drop, and what stands in for them then."""

    def __init__(self, context: SessionContext, model: Model, metadata: JobMetadata) -> None:
        self.context, self.model, self.metadata = context, model, metadata
        self.id = model.id
        self.has_ended = asyncio.Event()
        self.has_stopped = asyncio.Event()
        """Set when its code is over. Only a rollback or a fetch of files comes between this and its end."""
        self.supervisor: Supervisor | None = None
        """The supervisor that it was sent to."""
        self.has_begun = asyncio.Event()
        """Set when the sandbox has shown that the code is running."""
        self._is_past_delivery = asyncio.Event()
        self.should_stop = asyncio.Event()
        self._has_server_fault = False
        self.span: trace.Span = trace.INVALID_SPAN
        self.is_deferred = False
        """Whether it is kept out of the queue, as it or an earlier cell of its notebook awaits approval."""
        self.is_parked = asyncio.Event()
        """Set while it only waits for the answer to a function call, and lets its session hibernate."""
        self.held_requests: list[Approval] = []
        """The approvals that its outbound requests wait for."""
        self.has_dropped_a_request = False
        """Whether such an approval has ended without an approver's decision."""
        self.egress_notes: list[str] = []
        self.tcp_advice = hints.TcpAdvice()
        self.tells_earlier_loss = False
        self.explanation = ""
        """The notes on how it ended, without those on what its result leaves out."""
        self._logged_bytes = 0
        self._final_row: JobRow | None = None
        if model.status not in UNFINISHED:
            self.has_ended.set()
        awaits_rollback = metadata.rollback_point and metadata.rollback_point.failure
        if model.status not in UNFINISHED or awaits_rollback or self.awaits_fetch:
            self.has_stopped.set()
            self._is_past_delivery.set()
        if metadata.stop_reason:
            self.should_stop.set()

    @classmethod
    def from_row(cls, context: SessionContext, row: JobRow) -> Self:
        document = from_json(row.document)
        model = cls.model_class.model_validate(
            document["model"] | (from_json(row.bulk or "0") or cls.bulk_fields)
        )
        job = cls(context, model, JobMetadata.model_validate(document["books"]))
        if row.bulk is None:
            model.truncated = True
            job.note(notes.EXPIRED)
            job._update_result()
        return job

    def to_row(self) -> JobRow:
        metadata, finished_at = self.metadata, self.model.finished_at
        if self._final_row:
            return self._final_row
        return JobRow(
            id=self.id,
            session_id=self.model.session_id,
            kind=self.kind,
            number=metadata.number,
            idempotency_key=metadata.idempotency_key,
            fingerprint=metadata.fingerprint,
            first_seq=metadata.first_seq,
            last_seq=metadata.last_seq,
            finished_at=finished_at.timestamp() if finished_at else None,
            document=to_json(
                {"books": metadata, "model": self.model.model_dump(exclude={*self.bulk_fields})}
            ).decode(),
            bulk=to_json(self._bulk()).decode(),
        )

    def _bulk(self) -> Json:
        return {name: getattr(self.model, name) for name in self.bulk_fields}

    def save(self) -> None:
        """Store the job soon."""
        self.context.log.save_job(self.id, self.to_row)

    @property
    @abstractmethod
    def audience(self) -> str:
        """The audience whose pending loss notices this job reports."""

    @property
    @abstractmethod
    def event_fields(self) -> Json:
        """The fields that mark an event as this job's."""

    @abstractmethod
    def start_event_fields(self) -> Json:
        """Return the fields of its `started` event."""

    @abstractmethod
    def supervisor_call(self) -> tuple[str, Json, list[bytes]]:
        """Return the supervisor's call that runs it: name, arguments and parts."""

    @abstractmethod
    def _apply_event(self, kind: str, fields: Json, size: int) -> None:
        """Apply one of its own events to the result that is being built."""

    @abstractmethod
    def _update_result(self) -> None:
        """Put the result so far into the model."""

    @abstractmethod
    def _outcome(self, ended: JobEnded) -> tuple[Status, Cause | None]:
        """Decide its status and cause, and add the notes for them. A stop on request overrides the status."""

    @property
    def is_dry_run(self) -> bool:
        return False

    @property
    def is_running(self) -> bool:
        """Whether it has started, and its code is not over."""
        return self.model.started_at is not None and not self.has_stopped.is_set()

    @property
    def awaits_fetch(self) -> bool:
        """Whether its code is over, and it will end once files have been read for its result."""
        return bool(self.metadata.fetch and self.metadata.fetch.outcome)

    @property
    def needs_sandbox(self) -> bool:
        """Whether it keeps its session awake. One that waits for an approver, or is parked, does not."""
        return not (self.is_deferred or self.is_parked.is_set())

    @property
    def is_held(self) -> bool:
        """Whether it must be approved before it starts."""
        return self.model.approval is not None and self.model.approval.status == "pending"

    @property
    def has_all_file_changes(self) -> bool:
        """Whether the result lists every file of the workspace that changed while the job ran."""
        model = self.model
        is_unknown = model.cause == "sandbox_lost" or notes.SERVER_FAULT in model.notes
        return not (model.started_at and (is_unknown or notes.FILES_INCOMPLETE in model.notes))

    @property
    def awaited_approval(self) -> Approval | None:
        return self.model.approval if self.is_held else next(iter(self.held_requests), None)

    def view(self) -> Model:
        """Return the result so far, which may not be stored yet."""
        if self.has_ended.is_set():
            return self.model
        # The stored model of a running job holds no output: that is in the log.
        stored, self.model = self.model, self.model.model_copy(update={"notes": self.model.notes.copy()})
        if approval := self.awaited_approval:
            self.model.status, self.model.approval = "awaiting_approval", approval.model_copy()
        try:
            self._update_result()
            return self.model
        finally:
            self.model = stored

    def note(self, text: str) -> None:
        """Add a note to the result. Past a limit, only those about its end are taken."""
        if text not in self.model.notes and (len(self.model.notes) < _MAX_NOTES or self.model.finished_at):
            self.model.notes.append(text)

    def note_egress(self, text: str) -> None:
        """Add a note about an outbound request. After a few, one note stands for the rest."""
        if not self.has_ended.is_set() and text not in self.egress_notes:
            text = text if len(self.egress_notes) < _MAX_EGRESS_NOTES else notes.MORE_EGRESS
            self.egress_notes += [text] * (text not in self.egress_notes)
            self.note(text)
            self.save()

    def _note_hints(self, find: Callable[[Model, hints.Sandbox], list[str]]) -> None:
        """Add a note for each failure that the sandbox caused, once the job has ended."""
        if not self.model.finished_at:
            return
        context, record = self.context, self.context.record
        sandbox = hints.Sandbox(
            image=record.image.name,
            packages=lambda: context.packages(record.image),
            limits=record.limits,
            can_install=record.has_egress and context.settings.allow_package_index,
            has_egress_note=bool(self.egress_notes),
            volumes=VolumeHints(record.volumes, lambda: context.full_volumes(record.project_id)),
            tcp=self.tcp_advice,
            has_root=record.image.has_root,
        )
        for hint in find(self.model, sandbox):
            self.note(hint)

    def _move_to(self, status: Status) -> None:
        if status not in TRANSITIONS.get(self.model.status, ()):
            raise RuntimeError(f"{self.kind} {self.id} cannot go from {self.model.status} to {status}")
        self.model.status = status
        self.save()

    def emit(self, kind: str, fields: Json) -> None:
        """Log an event of this job's, and apply it to the result."""
        row = self.context.log.append(kind, **self.event_fields, **fields)
        self.metadata.first_seq = self.metadata.first_seq or row.seq
        self.replay(kind, fields, row.size)

    def replay(self, kind: str, fields: Json, size: int) -> None:
        """Apply an event that is already in the log to the result."""
        self._logged_bytes += size
        self._apply_event(kind, fields, size)

    def emit_output(self, kind: str, fields: Json, size: int) -> None:
        """Log an output event. Past the limit on output, stop the job and only count the rest."""
        if self._logged_bytes <= self.context.settings.max_output_mb * MIB:
            self.emit(kind, fields)
        else:
            self.metadata.discarded_bytes += size
            self.save()
            self.stop("output_limit")

    def start(self) -> None:
        self._move_to("running")
        self.model.started_at = now()
        self.context.count_usage(self.context.record, executions=1)
        self._advance_revision()
        self.emit(f"{self.event_prefix}started", self.start_event_fields())

    def _advance_revision(self) -> None:
        if self.model.started_at and not self.is_dry_run:
            self.context.record.advance_revision()

    def mark_delivered(self) -> None:
        """Note that the sandbox has the job, or never will."""
        self.metadata.launch_arguments = {}
        self._is_past_delivery.set()

    async def wait_until_delivered(self) -> None:
        """Wait until the sandbox has the job, or the job has ended."""
        await self._is_past_delivery.wait()

    async def wait_for_result(self, *, until_end: bool = False, or_held: bool = False) -> Model:
        """Wait until the job ends or needs an answer from its caller, and return its stored result.

        With `until_end`, wait through those. With `or_held`, also return when it needs an approval.
        """
        log = self.context.log
        while self.model.status in UNFINISHED and (until_end or self.model.status not in WAITING):
            if log.blocked_by or (or_held and self.awaited_approval):
                break
            await log.next_write.wait()
        return await self.stored_view()

    async def stored_view(self) -> Model:
        """Return the result so far, once it is stored, so that no crash can take it back."""
        view = self.view()
        try:
            await self.context.log.commit()
            if (blocker := self.context.log.blocked_by) and view.status in UNFINISHED:
                raise blocker
        except RequestError as error:
            refusal = copy.copy(error)
            refusal.message = f"{error.message} Then fetch the {self.kind} {self.id} for its result."
            raise refusal from None
        return view

    def stop(self, reason: StopReason) -> None:
        """Cancel a queued job, or ask for a running one to be stopped."""
        if self.model.status == "queued":
            self.end("cancelled", None, notes.CANCELLED)
        elif not self.has_stopped.is_set() and self.metadata.stop_reason is None:
            self.metadata.stop_reason = reason
            self.should_stop.set()
            self.save()

    def stop_after_fault(self) -> None:
        """Ask for a running job to be stopped because the server failed. It will end as `killed`."""
        self._has_server_fault = True
        self.stop("cancel")

    def end_after_fault(self) -> None:
        """End a job that the server failed to see through, and that is not running in any sandbox."""
        if not self.has_ended.is_set():
            self.end("killed" if self.model.started_at else "cancelled", None, notes.SERVER_FAULT)

    def _note_stop(self, reason: StopReason) -> tuple[Status, Cause | None]:
        """Explain a stop in the notes, and return the status and cause that it gives."""
        if self._has_server_fault:
            self.note(notes.SERVER_FAULT)
            return "killed", None
        usual = notes.stopped(reason, self.model.timeout_s, self.context.settings.max_output_mb)
        self.note(self.metadata.stop_note or usual)
        return _STOPS[reason]

    def conclude(self, ended: JobEnded) -> None:
        """Finish the job as the supervisor reports that it ended."""
        self.model.usage, self.model.files = ended.usage, ended.files
        self.model.finished_at = now()
        stop = ended.stopped and self._note_stop(ended.stopped)
        status, cause = self._outcome(ended)
        if stop:
            status, cause = stop[0], stop[1] or cause
        if not ended.files_complete:
            self.note(notes.FILES_INCOMPLETE)
        self._finish(status, cause)

    def lose_sandbox(self, note: str) -> None:
        """Finish a job whose sandbox is gone."""
        self.model.state_lost = True
        self.model.finished_at = now()
        status = self._note_stop(self.metadata.stop_reason)[0] if self.metadata.stop_reason else "killed"
        self.note(note)
        self._finish(status, "sandbox_lost")

    def _finish(self, status: Status, cause: Cause | None) -> None:
        """End a job whose code is over. A subclass may have more to do first."""
        self.end(status, cause)

    def end(self, status: Status, cause: Cause | None, note: str | None = None) -> None:
        """Give the job its final status, log its end, and wake all who wait for it.

        A fault on the way may cost the job its output, but never its end.
        """
        model = self.model
        self._move_to(status)
        self.mark_delivered()
        model.cause, model.finished_at = cause, now()
        self.metadata.fetch = None
        if self.is_held and model.approval:
            model.approval.status = "withdrawn"
            self.metadata.screened_text = self.metadata.preview = None
        if note:
            self.note(note)
        try:
            self._complete_result()
            ending = self._log_end()
        except Exception:
            logger.exception("a job's result could not be made", extra={"job": self.id})
            self._drop_result()
            ending = self._log_end()
        finally:
            self.supervisor = None
            self.has_stopped.set()
            self.has_ended.set()
        self.context.record.touch()
        self._advance_revision()
        self._audit_end(ending)
        self._announce_end()

    def _complete_result(self) -> None:
        if self.model.started_at:
            self._exchange_losses()
        if self.metadata.discarded_bytes:
            self.model.truncated = True
            self.emit("dropped", {"reason": "output_limit", "bytes": self.metadata.discarded_bytes})
            self.note(notes.discarded(self.metadata.discarded_bytes))
        self.explanation = " ".join(self.model.notes)
        self._update_result()

    def _drop_result(self) -> None:
        """Replace the result with a note, so that the job's end can still be stored."""
        replacements = {**self.bulk_fields, "text": notes.SERVER_FAULT}
        for name in self.bulk_fields.keys() - {"code", "argv"}:
            setattr(self.model, name, replacements[name])
        self.model.truncated, self.model.notes = True, [notes.SERVER_FAULT]
        self.explanation, self._final_row = notes.SERVER_FAULT, None

    def _log_end(self) -> Json:
        """Fix the job's stored form and log its `finished` event. Return that event's fields."""
        log = self.context.log
        self.metadata.last_seq = log.last_seq + 1
        self.metadata.first_seq = self.metadata.first_seq or self.metadata.last_seq
        self._final_row = self.to_row()
        # The stored result counts towards the quota, and goes when this event does.
        result_size = len(self._final_row.bulk or "")
        ending = self.model.model_dump(include=_ENDING_FIELDS)
        fields = {**self.event_fields, **ending, **self._end_event_content()}
        log.append(f"{self.event_prefix}finished", **fields, extra_size=result_size)
        return ending

    def _end_event_content(self) -> Json:
        """Return what its `finished` event has of the user's data, which the audit log must not get."""
        return {}

    def _announce_end(self) -> None:
        """Tell those who do not read the event log. Only a cell has any."""

    def _audit_end(self, ending: Json) -> None:
        facts = {name: value for name, value in ending.items() if name not in ("notes", "truncated", "files")}
        facts["started_at"] = self.model.started_at
        facts["files_changed"] = len(self.model.files)
        if not self.has_all_file_changes:
            facts["files_complete"] = False
        if not self.context.record.is_ephemeral:
            facts["files"] = ending["files"]
        self.context.log.audit("execution_finished", execution_id=self.id, actor=self.metadata.actor, **facts)

    def _exchange_losses(self) -> None:
        """Report in this result the losses that its audience has not yet heard of."""
        self._note_losses(self.context.record.pending_notices.take(self.audience))

    def _note_losses(self, losses: Iterable[LossNotice]) -> None:
        for loss in losses:
            self.tells_earlier_loss = True
            self.model.state_lost |= loss.state_lost
            self.note(notes.between_runs(loss.note))
