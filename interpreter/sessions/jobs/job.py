"""What executions and commands share: their states, their storage, and how their ends are explained."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, Literal, Self, TypeVar

from opentelemetry import trace
from pydantic_core import from_json, to_json

from interpreter import models
from interpreter.common.limits import MIB
from interpreter.errors import RequestError
from interpreter.models import UNFINISHED, Approval, Cause, Status
from interpreter.sandbox.journal import JobEnded, StopReason
from interpreter.sandbox.supervisor import Supervisor
from interpreter.sessions import notes
from interpreter.sessions.jobs.books import Bookkeeping
from interpreter.sessions.log import SessionLog
from interpreter.sessions.messages import Json
from interpreter.sessions.record import SessionRecord, now
from interpreter.settings import Settings
from interpreter.store.rows import JobRow

Model = TypeVar("Model", bound=models.Job)

_ENDINGS: frozenset[Status] = frozenset({"ok", "error", "timeout", "interrupted", "killed", "cancelled"})
# `awaiting_approval` is how a queued or a running job is shown while it waits for one.
TRANSITIONS: dict[Status, frozenset[Status]] = {
    "queued": frozenset({"running", "cancelled", "killed", "rejected"}),
    "running": _ENDINGS | {"waiting_for_input"},
    "waiting_for_input": _ENDINGS | {"running", "waiting_for_input"},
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


@dataclass(frozen=True)
class Scope:
    """The parts of a session that its jobs use."""

    record: SessionRecord
    log: SessionLog
    settings: Settings


class Job(ABC, Generic[Model]):
    kind: ClassVar[Literal["execution", "command"]]
    event_prefix: ClassVar[str]
    model_class: type[Model]
    bulk_fields: ClassVar[Json]
    """The fields that the log's quota may drop, and what stands in for them then."""

    def __init__(self, scope: Scope, model: Model, books: Bookkeeping) -> None:
        self.scope, self.model, self.books = scope, model, books
        self.id = model.id
        self.has_ended = asyncio.Event()
        self.has_stopped = asyncio.Event()
        """Its code is over. Only a rollback comes between this and its end."""
        self.supervisor: Supervisor | None = None
        """Of the sandbox that it runs in."""
        self.has_begun = asyncio.Event()
        """The sandbox has shown that the code is running."""
        self._is_past_delivery = asyncio.Event()
        self.should_stop = asyncio.Event()
        self.on_end: Callable[[], None] | None = None
        self.span: trace.Span = trace.INVALID_SPAN
        self.stands_aside = False
        """It is in no queue, as it or an earlier cell of its notebook waits for an approver."""
        self.held_requests: list[Approval] = []
        self.has_dropped_a_request = False
        self.egress_notes: list[str] = []
        self.explanation = ""
        """The notes on how it ended, without those on what its result leaves out."""
        self._logged_bytes = 0
        self._final_row: JobRow | None = None
        if model.status not in UNFINISHED:
            self.has_ended.set()
        if model.status not in UNFINISHED or (books.undo and books.undo.failure):
            self.has_stopped.set()
            self._is_past_delivery.set()
        if books.stop_reason:
            self.should_stop.set()

    @classmethod
    def from_row(cls, scope: Scope, row: JobRow) -> Self:
        document = from_json(row.document)
        model = cls.model_class.model_validate(
            document["model"] | (from_json(row.bulk or "0") or cls.bulk_fields)
        )
        job = cls(scope, model, Bookkeeping.model_validate(document["books"]))
        if row.bulk is None:
            model.truncated = True
            job.note(notes.EXPIRED)
            job._summarise()
        return job

    def to_row(self) -> JobRow:
        books, finished_at = self.books, self.model.finished_at
        if self._final_row:
            return self._final_row
        return JobRow(
            id=self.id,
            session_id=self.model.session_id,
            kind=self.kind,
            number=books.number,
            idempotency_key=books.idempotency_key,
            fingerprint=books.fingerprint,
            first_seq=books.first_seq,
            last_seq=books.last_seq,
            finished_at=finished_at.timestamp() if finished_at else None,
            document=to_json(
                {"books": books, "model": self.model.model_dump(exclude={*self.bulk_fields})}
            ).decode(),
            bulk=to_json(self._bulk()).decode(),
        )

    def _bulk(self) -> Json:
        return {name: getattr(self.model, name) for name in self.bulk_fields}

    def save(self) -> None:
        self.scope.log.save_job(self.id, self.to_row)

    @property
    @abstractmethod
    def audience(self) -> str:
        """Whose untold losses this job reports."""

    @property
    @abstractmethod
    def identity(self) -> Json:
        """The fields that mark an event as this job's."""

    @abstractmethod
    def describe_start(self) -> Json: ...

    @abstractmethod
    def call(self) -> tuple[str, Json, list[bytes]]:
        """The supervisor's call that runs it: name, arguments and parts."""

    @abstractmethod
    def _fold(self, kind: str, fields: Json, size: int) -> None:
        """Apply one of its own events to the result that is being built."""

    @abstractmethod
    def _summarise(self) -> None:
        """Put the result so far into the model."""

    @abstractmethod
    def _judge(self, ended: JobEnded) -> tuple[Status, Cause | None]:
        """How it ended, with the notes for that. A stop on request overrides the answer."""

    @property
    def is_held(self) -> bool:
        return self.model.approval is not None and self.model.approval.status == "pending"

    @property
    def awaited_approval(self) -> Approval | None:
        return self.model.approval if self.is_held else next(iter(self.held_requests), None)

    def view(self) -> Model:
        if self.has_ended.is_set():
            return self.model
        # The stored model of a running job holds no output: that is in the log.
        stored, self.model = self.model, self.model.model_copy(update={"notes": self.model.notes.copy()})
        if approval := self.awaited_approval:
            self.model.status, self.model.approval = "awaiting_approval", approval.model_copy()
        try:
            self._summarise()
            return self.model
        finally:
            self.model = stored

    def note(self, text: str) -> None:
        if text not in self.model.notes and (len(self.model.notes) < _MAX_NOTES or self.model.finished_at):
            self.model.notes.append(text)

    def note_egress(self, text: str) -> None:
        if not self.has_ended.is_set() and text not in self.egress_notes:
            text = text if len(self.egress_notes) < _MAX_EGRESS_NOTES else notes.MORE_EGRESS
            self.egress_notes += [text] * (text not in self.egress_notes)
            self.note(text)
            self.save()

    def _move_to(self, status: Status) -> None:
        if status not in TRANSITIONS.get(self.model.status, ()):
            raise RuntimeError(f"{self.kind} {self.id} cannot go from {self.model.status} to {status}")
        self.model.status = status
        self.save()

    def emit(self, kind: str, fields: Json) -> None:
        row = self.scope.log.append(kind, **self.identity, **fields)
        self.books.first_seq = self.books.first_seq or row.seq
        self.replay(kind, fields, row.size)

    def replay(self, kind: str, fields: Json, size: int) -> None:
        self._logged_bytes += size
        self._fold(kind, fields, size)

    def emit_output(self, kind: str, fields: Json, size: int) -> None:
        """Past the limit on output, the job is stopped and the rest is only counted."""
        if self._logged_bytes <= self.scope.settings.max_output_mb * MIB:
            self.emit(kind, fields)
        else:
            self.books.discarded_bytes += size
            self.save()
            self.stop("output_limit")

    def start(self) -> None:
        self._move_to("running")
        self.model.started_at = now()
        self.emit(f"{self.event_prefix}started", self.describe_start())

    def mark_delivered(self) -> None:
        self.books.launch = {}
        self._is_past_delivery.set()

    async def delivery(self) -> None:
        """Wait until the sandbox has it, or it has ended."""
        await self._is_past_delivery.wait()

    async def settled(self, *, until_end: bool = False, or_held: bool = False) -> Model:
        """The result once it has ended; or asks for input, unless `until_end`; or, if so asked, is held."""
        log = self.scope.log
        while self.model.status in UNFINISHED and (until_end or self.model.status != "waiting_for_input"):
            if log.obstacle or (or_held and self.awaited_approval):
                break
            await log.next_progress.wait()
        return await self.stored_view()

    async def stored_view(self) -> Model:
        """The result so far. No crash can take back what a client has been shown."""
        view = self.view()
        try:
            await self.scope.log.commit()
            if (obstacle := self.scope.log.obstacle) and view.status in UNFINISHED:
                raise obstacle
        except RequestError as error:
            advice = f"{error.message} Then fetch the {self.kind} {self.id} for its result."
            raise type(error)(error.code, advice, retry_after_s=error.retry_after_s) from None
        return view

    def stop(self, reason: StopReason) -> None:
        if self.model.status == "queued":
            self.end("cancelled", None, notes.CANCELLED)
        elif not self.has_stopped.is_set() and self.books.stop_reason is None:
            self.books.stop_reason = reason
            self.should_stop.set()
            self.save()

    def _note_stop(self, reason: StopReason) -> tuple[Status, Cause | None]:
        self.note(notes.stopped(reason, self.model.timeout_s, self.scope.settings.max_output_mb))
        return _STOPS[reason]

    def conclude(self, ended: JobEnded) -> None:
        self.model.usage, self.model.files = ended.usage, ended.files
        self.model.finished_at = now()
        stop = ended.stopped and self._note_stop(ended.stopped)
        status, cause = self._judge(ended)
        if stop:
            status, cause = stop[0], stop[1] or cause
        if not ended.files_complete:
            self.note(notes.FILES_INCOMPLETE)
        self._finish(status, cause)

    def lose_sandbox(self, note: str) -> None:
        self.model.state_lost = True
        self.model.finished_at = now()
        status = self._note_stop(self.books.stop_reason)[0] if self.books.stop_reason else "killed"
        self.note(note)
        self._finish(status, "sandbox_lost")

    def _finish(self, status: Status, cause: Cause | None) -> None:
        """Its code has come to an end."""
        self.end(status, cause)

    def end(self, status: Status, cause: Cause | None, note: str | None = None) -> None:
        model, log = self.model, self.scope.log
        self._move_to(status)
        self.mark_delivered()
        model.cause, model.finished_at = cause, now()
        if self.is_held and model.approval:
            model.approval.status = "withdrawn"
            self.books.screened_text = self.books.preview = None
        if note:
            self.note(note)
        if model.started_at:
            self._exchange_losses()
        if self.books.discarded_bytes:
            model.truncated = True
            self.emit("dropped", {"reason": "output_limit", "bytes": self.books.discarded_bytes})
            self.note(notes.discarded(self.books.discarded_bytes))
        self.explanation = " ".join(model.notes)
        self._summarise()
        self.books.last_seq = log.last_seq + 1
        self.books.first_seq = self.books.first_seq or self.books.last_seq
        self._final_row = self.to_row()
        # The stored result counts towards the quota, and goes when this event does.
        result_size = len(self._final_row.bulk or "")
        ending = model.model_dump(include=_ENDING_FIELDS)
        log.append(f"{self.event_prefix}finished", **self.identity, **ending, extra_size=result_size)
        self._audit_end(ending)
        self.scope.record.last_activity = model.finished_at
        self.supervisor = None
        self.has_stopped.set()
        self.has_ended.set()
        if self.on_end:
            self.on_end()

    def _audit_end(self, ending: Json) -> None:
        facts = {name: value for name, value in ending.items() if name not in ("notes", "truncated", "files")}
        facts["files_changed"] = len(self.model.files)
        if not self.scope.record.is_ephemeral:
            facts["files"] = ending["files"]
        self.scope.log.audit("execution_finished", execution_id=self.id, actor=self.books.actor, **facts)

    def _exchange_losses(self) -> None:
        for loss in self.scope.record.take_untold(self.audience):
            self.model.state_lost |= loss.state_lost
            self.note(notes.between_runs(loss.note))


def unfinished(jobs: Mapping[str, Job[Any]]) -> list[Job[Any]]:
    return [job for job in jobs.values() if not job.has_ended.is_set()]
