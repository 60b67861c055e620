"""An execution: one cell, in one kernel."""

from contextlib import suppress
from functools import cached_property
from typing import ClassVar

from pydantic import ValidationError

from interpreter import models
from interpreter.models import Cause, ExecutionError, Prompt, Status
from interpreter.sandbox.journal import JobEnded
from interpreter.sessions import notes
from interpreter.sessions.jobs.books import Bookkeeping
from interpreter.sessions.jobs.job import Job, Scope
from interpreter.sessions.messages import Json, Message, new_header, page_event, to_event
from interpreter.sessions.record import Loss, notebook_audience
from interpreter.sessions.results import text
from interpreter.sessions.results.outputs import Outputs


class Execution(Job[models.Execution]):
    kind = "execution"
    event_prefix = ""
    model_class = models.Execution
    bulk_fields: ClassVar[Json] = {"code": "", "outputs": [], "text": "", "error": None, "files": []}

    def __init__(self, scope: Scope, model: models.Execution, books: Bookkeeping) -> None:
        super().__init__(scope, model, books)
        self._outputs = Outputs()

    @property
    def audience(self) -> str:
        return notebook_audience(self.model.kernel_id) if self.books.origin else self.model.kernel_id

    @cached_property
    def header(self) -> Json:
        """A Jupyter client's own is kept, as widgets pass its id around inside their messages."""
        if origin := self.books.origin:
            return origin.header
        return new_header("execute_request", self.model.session_id) | {"msg_id": self.id}

    @property
    def identity(self) -> Json:
        return {"kernel_id": self.model.kernel_id, "execution_id": self.id}

    def describe_start(self) -> Json:
        fields: Json = {"code": self.model.code, "language": self.model.language}
        fields |= {name: True for name in ("dry_run", "rollback_on_error") if getattr(self.model, name)}
        if expressions := self.books.launch.get("options", {}).get("user_expressions"):
            fields["user_expressions"] = expressions
        return fields

    def call(self) -> tuple[str, Json, list[bytes]]:
        model, record = self.model, self.scope.record
        content = {
            "code": model.code.removeprefix("\ufeff"),
            "silent": model.silent,
            "store_history": True,
            "user_expressions": {},
            "allow_stdin": model.allow_input,
            # The queue is ours, so the kernel has nothing to abort.
            "stop_on_error": False,
            **self.books.launch.get("options", {}),
        }
        metadata = {**self.books.launch.get("metadata", {}), "cellblock_granted_env": record.granted_env}
        request = Message(self.header, {}, metadata, content)
        return "execute", record.kernel_arguments(model.kernel_id), request.encode()

    def receive(self, message: Message, size: int, dropped_bytes: int) -> None:
        """A message from the kernel whose parent is this execution's request."""
        self.has_begun.set()
        if message.type == "execute_reply":
            self._take_reply(message.content, dropped_bytes)
            if page := page_event(message):
                self.emit_output(*page, size)
        elif (event := to_event(message, dropped_bytes)) is None:
            return
        elif event[0] == "input_request":
            if self.model.allow_input:
                self.model.input_request = Prompt(**event[1])
                self._move_to("waiting_for_input")
                self.emit_output(*event, size)
        else:
            self.emit_output(*event, size)

    def _take_reply(self, reply: Json, dropped_bytes: int) -> None:
        count = reply.get("execution_count")
        self.model.execution_count = count if isinstance(count, int) and 0 <= count < 2**53 else None
        if reply.get("status") != "ok":
            why = notes.too_large(dropped_bytes) if dropped_bytes else "The kernel gave no details."
            self.model.error = ExecutionError(ename="Error", evalue=why, traceback=[])
            with suppress(ValidationError):
                self.model.error = ExecutionError.model_validate(reply)
        self.save()

    def take_answer(self, value: str | None) -> None:
        if self.model.status == "waiting_for_input":
            self.model.input_request = None
            self._move_to("running")
            self.emit("input_reply", {"value": value})

    def _fold(self, kind: str, fields: Json, size: int) -> None:
        if kind == "output":
            self._outputs.add(fields["output"], size, fields.get("display_id"))
        elif kind == "update_display" and "display_id" in fields:
            self._outputs.update(fields["output"], size, fields["display_id"])
        elif kind == "clear_output":
            self._outputs.clear(wait=fields["wait"])
        elif kind == "dropped":
            self.model.truncated = True
            if fields["reason"] != "output_limit":
                self.note(notes.too_large(fields["bytes"]) if fields["bytes"] else notes.MALFORMED_OUTPUT)

    def _summarise(self) -> None:
        model, outputs = self.model, self._outputs
        if model.finished_at:
            model.input_request = None
        if outputs.is_truncated:
            model.truncated = True
            self.note(notes.left_out(outputs.omitted_chars, outputs.omitted_outputs))
        model.outputs = outputs.as_list()
        model.text = text.render(model, outputs, self.scope.settings.max_text_chars)

    def _judge(self, ended: JobEnded) -> tuple[Status, Cause | None]:
        model = self.model
        if ended.start_error is not None:
            self.note(notes.kernel_start_failed(ended.start_error))
            return "killed", "kernel_exited"
        if ended.exit_code is not None:
            return self._judge_kernel_death(ended, ended.exit_code)
        if ended.overrun:
            self.note(notes.out_of_memory(ended.overrun))
        if (
            (ended.overrun or ended.stopped)
            and ended.stopped != "restart"
            and not self._has_untold_state_loss()
        ):
            self.note(notes.STATE_KEPT)
        if ended.stopped == "restart":
            model.state_lost = True
            self.note(notes.KERNEL_RESTARTED)
        if model.error and model.error.ename == "StdinNotImplementedError":
            self.note(notes.NO_INPUT)
        if not ended.was_answered and not ended.stopped and model.error is None:
            model.error = ExecutionError(ename="Error", evalue="The kernel gave no reply.", traceback=[])
        return "error" if model.error else "ok", "out_of_memory" if ended.overrun else None

    def _finish(self, status: Status, cause: Cause | None) -> None:
        model, undo = self.model, self.books.undo
        if model.dry_run:
            self._forget_consequences(notes.DRY_RUN)
        elif undo and (status != "ok" or cause):
            undo.failure, model.finished_at, model.input_request = (status, cause), None, None
            if model.status == "waiting_for_input":
                self._move_to("running")
            self.mark_delivered()
            self.save()
            self.has_stopped.set()
            return
        self.end(status, cause)

    def _forget_consequences(self, instead: str) -> None:
        self.model.notes = [*filter(None, map(notes.without_consequences, self.model.notes)), instead]
        self.model.state_lost = False

    def end_rollback(self, why_not: str | None = None) -> None:
        assert self.books.undo and self.books.undo.failure
        (status, cause), self.books.undo = self.books.undo.failure, None
        if why_not is None:
            self._forget_consequences(notes.ROLLED_BACK)
            self.model.rolled_back, self.model.files = True, []
        else:
            self.model.notes.append(notes.not_rolled_back(why_not))
        self.end(status, cause)

    def _exchange_losses(self) -> None:
        model, record = self.model, self.scope.record
        if model.dry_run:
            # They explain its result, and the next real cell must hear of them all the same.
            untold = record.untold.get(self.audience, [])
            super()._exchange_losses()
            record.untold[self.audience] = untold
            return
        # Everyone has been told of a lost sandbox already.
        if model.state_lost and model.cause != "sandbox_lost":
            loss = Loss(note=notes.lost_by_another(model.cause), state_lost=True)
            for audience in record.audiences(model.kernel_id):
                if audience != self.audience or model.silent:
                    record.remember(audience, loss)
        if not model.silent:
            super()._exchange_losses()

    def _has_untold_state_loss(self) -> bool:
        return any(loss.state_lost for loss in self.scope.record.untold.get(self.audience, []))

    def _judge_kernel_death(self, ended: JobEnded, exit_code: int) -> tuple[Status, Cause | None]:
        self.model.state_lost = True
        cause: Cause | None = None
        if ended.was_forced:
            self.note(notes.FORCED)
        elif ended.overrun:
            cause = "out_of_memory"
            self.note(notes.out_of_memory(ended.overrun, "the kernel"))
        elif ended.stopped != "restart":
            cause = "kernel_exited"
            self.note(notes.kernel_exited(exit_code))
        self.note(notes.KERNEL_RESTARTED)
        return "killed", cause
