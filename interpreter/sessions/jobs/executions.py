"""An execution: one cell, in one kernel."""

from contextlib import suppress
from functools import cached_property
from typing import ClassVar

from pydantic import ValidationError

from interpreter import models
from interpreter.models import Cause, ExecutionError, Prompt, Status
from interpreter.sandbox.journal import FunctionCalled, FunctionReturned, JobEnded
from interpreter.sessions import notes
from interpreter.sessions.jobs.function_calls import FunctionCalls
from interpreter.sessions.jobs.job import Job
from interpreter.sessions.jobs.metadata import JobMetadata
from interpreter.sessions.jupyter.final_messages import EndedCell
from interpreter.sessions.jupyter.outbound_messages import notice
from interpreter.sessions.jupyter.relay import Relay
from interpreter.sessions.messages import NATIVE_HEADER_FIELD, Json, Message, new_header, page_event, to_event
from interpreter.sessions.request_checks import find_kernelspec
from interpreter.sessions.results import hints, text
from interpreter.sessions.results.folding import FoldedOutputs
from interpreter.sessions.results.outputs import Outputs
from interpreter.sessions.state.background_output import BackgroundOutput
from interpreter.sessions.state.context import SessionContext
from interpreter.sessions.state.notices import LossNotice, notebook_audience


class Execution(Job[models.Execution]):
    """A cell, with its outputs, its prompts for input, its function calls, and its dry run or rollback."""

    kind = "execution"
    event_prefix = ""
    model_class = models.Execution
    bulk_fields: ClassVar[Json] = {
        "code": "",
        "outputs": [],
        "background_outputs": [],
        "text": "",
        "error": None,
        "files": [],
        "fetched_files": {},
    }

    def __init__(self, context: SessionContext, model: models.Execution, metadata: JobMetadata) -> None:
        super().__init__(context, model, metadata)
        self._outputs, self._folded_outputs = Outputs(), FoldedOutputs()
        self._shown_error: ExecutionError | None = None
        self.relay: Relay | None = None
        """The relay of its kernel, if notebooks are to see it end."""
        self.next_from_client: Execution | None = None
        """The cell that the same Jupyter client sent next, if it came before this one ended."""
        self.function_calls = FunctionCalls(self, metadata.functions) if metadata.functions else None
        if metadata.functions and metadata.functions.calls_made:
            self.has_begun.set()

    @property
    def is_dry_run(self) -> bool:
        return self.model.dry_run

    @property
    def is_native(self) -> bool:
        """Whether it came from any client but a Jupyter one."""
        return self.metadata.jupyter_request is None

    @property
    def client(self) -> str | None:
        """The name of the Jupyter client that sent it, if one did."""
        return request.client if (request := self.metadata.jupyter_request) else None

    @property
    def stdin_client(self) -> str | None:
        """The name of the Jupyter client that may answer its prompts."""
        return self.client if self.model.allow_input else None

    @property
    def audience(self) -> str:
        return self.model.kernel_id if self.is_native else notebook_audience(self.model.kernel_id)

    @cached_property
    def header(self) -> Json:
        """The header of its request. A Jupyter client's own is kept, as widgets pass its id around."""
        if request := self.metadata.jupyter_request:
            return request.header
        header = new_header("execute_request", self.model.session_id)
        return header | {"msg_id": self.id, NATIVE_HEADER_FIELD: True}

    @property
    def event_fields(self) -> Json:
        return {"kernel_id": self.model.kernel_id, "execution_id": self.id}

    def start_event_fields(self) -> Json:
        fields: Json = {"code": self.model.code, "language": self.model.language}
        fields |= {name: True for name in ("dry_run", "rollback_on_error") if getattr(self.model, name)}
        if self.model.functions:
            fields["functions"] = self.model.functions
        if expressions := self.metadata.launch_arguments.get("options", {}).get("user_expressions"):
            fields["user_expressions"] = expressions
        return fields

    def supervisor_call(self) -> tuple[str, Json, list[bytes]]:
        model, record = self.model, self.context.record
        content = {
            "code": model.code.removeprefix("\ufeff"),
            "silent": model.silent,
            "store_history": True,
            "user_expressions": {},
            "allow_stdin": model.allow_input,
            # The queue is ours, so the kernel has nothing to abort.
            "stop_on_error": False,
            **self.metadata.launch_arguments.get("options", {}),
        }
        request_metadata = {
            **self.metadata.launch_arguments.get("metadata", {}),
            "cellblock_granted_env": record.granted_env,
            **(self.function_calls.kernel_metadata() if self.function_calls else {}),
        }
        request = Message(self.header, {}, request_metadata, content)
        # The kernel may have been deleted since the cell started. The cell is then sent, and stopped at once.
        kernelspec = record.kernels.get(model.kernel_id) or find_kernelspec(record.image, model.language)
        arguments = record.kernel_arguments(model.kernel_id, kernelspec)
        if self.function_calls and not model.dry_run:
            arguments = {**arguments, "has_functions": True}
        return "execute", arguments, request.encode()

    def notify_notebook(self, text: str) -> None:
        """Show a remark under the cell, if it came from a notebook."""
        if self.relay and self.client is not None:
            self.relay.clients.publish(notice(text, self.header))

    def receive(self, message: Message, size: int, dropped_bytes: int) -> None:
        """Take a message from the kernel whose parent is this execution's request."""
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
                self.update_status()
                self.save()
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
        # Magics such as %run show their errors and report success. After a failed repr, the reply names none.
        if (
            self.is_native
            and self._shown_error
            and (not self.model.error or self.model.error.ename == "NoneType")
        ):
            self.model.error = self._shown_error
        if isinstance(exit_code := reply.get("cellblock_failed_exit_code"), int) and 0 < abs(exit_code) < 256:
            self.note(notes.shell_command_failed(exit_code))
        self.save()

    def show_background(self, background: BackgroundOutput | None) -> None:
        """Add to the result what earlier cells' background work has output."""
        if background:
            self.model.background_outputs = background.outputs
            if background.omitted_chars or background.omitted_outputs:
                self.note(notes.background_left_out(background.omitted_chars, background.omitted_outputs))

    def confirm_input(self, value: str | None) -> None:
        """Note that the kernel has its answer. `value` is None for a password."""
        if self.model.status == "waiting_for_input":
            self.model.input_request = None
            self.update_status()
            self.emit("input_reply", {"value": value})

    def receive_call(self, entry: FunctionCalled) -> None:
        if self.function_calls:
            self.has_begun.set()
            self.function_calls.receive(entry)

    def confirm_return(self, entry: FunctionReturned) -> None:
        if self.function_calls:
            self.function_calls.confirm_return(entry)
            self.update_status()

    def update_status(self) -> None:
        """Show what the running cell waits for. If its threads wait for both, the prompt comes first."""
        calls = self.function_calls
        status: Status = "waiting_for_function" if calls and calls.pending else "running"
        if self.model.input_request:
            status = "waiting_for_input"
        if status != self.model.status:
            self._move_to(status)
            if calls:
                calls.changed.set()

    def _apply_event(self, kind: str, fields: Json, size: int) -> None:
        for outputs in (self._outputs, self._folded_outputs):
            if kind == "output":
                outputs.add(fields["output"], size, fields.get("display_id"))
            elif kind == "update_display" and "display_id" in fields:
                outputs.update(fields["output"], size, fields["display_id"])
            elif kind == "clear_output":
                outputs.clear(wait=fields["wait"])
        if kind == "output" and fields["output"]["output_type"] == "error":
            self._shown_error = ExecutionError.model_validate(fields["output"])
        elif kind == "dropped":
            self.model.truncated = True
            if fields["reason"] != "output_limit":
                self.note(notes.too_large(fields["bytes"]) if fields["bytes"] else notes.MALFORMED_OUTPUT)

    def _update_result(self) -> None:
        model, outputs = self.model, self._outputs
        if model.finished_at:
            model.input_request = None
        elif self.function_calls:
            model.function_calls = self.function_calls.pending
        if outputs.is_truncated:
            model.truncated = True
            self.note(notes.left_out(outputs.omitted_chars, outputs.omitted_outputs))
        model.outputs = outputs.as_list()
        self._note_hints(hints.for_execution)
        model.text = text.render(model, self._folded_outputs, self.context.settings.max_text_chars)

    def _outcome(self, ended: JobEnded) -> tuple[Status, Cause | None]:
        model = self.model
        if ended.start_error is not None:
            self.note(notes.kernel_start_failed(ended.start_error))
            return "killed", "kernel_exited"
        if ended.exit_code is not None:
            return self._outcome_of_kernel_death(ended, ended.exit_code)
        if ended.overrun:
            self.note(notes.out_of_memory(ended.overrun))
        if (
            (ended.overrun or ended.stopped)
            and ended.stopped != "restart"
            and not self._has_pending_state_loss()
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
        """End the cell, unless it failed and is to be rolled back first, or has files to fetch."""
        model, rollback_point, fetch = self.model, self.metadata.rollback_point, self.metadata.fetch
        if model.dry_run:
            self._forget_consequences(notes.DRY_RUN)
            self._note_if_it_can_write_volumes(notes.DRY_RUN_VOLUMES)
        elif rollback_point and (status != "ok" or cause):
            rollback_point.failure = status, cause
            self._put_off_end()
            return
        elif fetch and cause != "sandbox_lost":
            fetch.outcome, fetch.stopped_at = (status, cause), model.finished_at
            self._put_off_end()
            return
        self.end(status, cause)

    def _put_off_end(self) -> None:
        """Mark the code as over, while clients still see the cell as running."""
        self.model.finished_at = self.model.input_request = None
        self._close_calls()
        self.update_status()
        self.mark_delivered()
        self.save()
        self.has_stopped.set()

    def end_fetch(self, fetched: dict[str, str], note: str | None) -> None:
        """End a cell that was waiting for its files to be fetched, unless its session has closed since."""
        if (fetch := self.metadata.fetch) and fetch.outcome:
            self.model.fetched_files = fetched
            self.end(*fetch.outcome, note)

    def _end_event_content(self) -> Json:
        return {"fetched_files": self.model.fetched_files} if self.model.fetched_files else {}

    def end(self, status: Status, cause: Cause | None, note: str | None = None) -> None:
        self._close_calls()
        super().end(status, cause, note)

    def _close_calls(self) -> None:
        if self.function_calls:
            self.function_calls.close()

    def _forget_consequences(self, instead: str) -> None:
        """Replace the notes on what became of the sandbox, which is being thrown away."""
        self.model.notes = [*filter(None, map(notes.without_consequences, self.model.notes)), instead]
        self.model.state_lost = False

    def _note_if_it_can_write_volumes(self, note: str) -> None:
        if paths := [mount.path for mount in self.context.record.volumes if not mount.read_only]:
            self.note(note.format(", ".join(paths)))

    def end_rollback(self, why_not: str | None = None) -> None:
        """End a failed cell whose rollback is over. `why_not` is given if the rollback failed too."""
        assert self.metadata.rollback_point and self.metadata.rollback_point.failure
        (status, cause), self.metadata.rollback_point = self.metadata.rollback_point.failure, None
        if why_not is None:
            self._forget_consequences(notes.ROLLED_BACK)
            self._note_if_it_can_write_volumes(notes.VOLUMES_NOT_ROLLED_BACK)
            self.model.rolled_back, self.model.files = True, []
        else:
            self.model.notes.append(notes.not_rolled_back(why_not))
        self.end(status, cause)

    def _exchange_losses(self) -> None:
        """Report earlier losses in this result, and queue its own for the kernel's other clients."""
        model, record = self.model, self.context.record
        if model.dry_run:
            # They explain its result, and the next real cell must hear of them all the same.
            self._note_losses(record.pending_notices.peek(self.audience))
            return
        # Everyone has been told of a lost sandbox already.
        if model.state_lost and model.cause != "sandbox_lost":
            loss = LossNotice(note=notes.lost_by_another(model.cause), state_lost=True)
            for audience in record.audiences(model.kernel_id):
                if audience != self.audience or model.silent:
                    record.pending_notices.add(audience, loss)
        if not model.silent:
            super()._exchange_losses()

    def _has_pending_state_loss(self) -> bool:
        return any(loss.state_lost for loss in self.context.record.pending_notices.peek(self.audience))

    def _outcome_of_kernel_death(self, ended: JobEnded, exit_code: int) -> tuple[Status, Cause | None]:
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

    def _announce_end(self) -> None:
        """Send the cell's reply to its notebook, and abort that notebook's queued cells if it failed."""
        if self.relay is None:
            return
        model, request = self.model, self.metadata.jupyter_request
        has_news = bool(self.egress_notes) or self.tells_earlier_loss
        ended = EndedCell(model, self.header, self.client, self.explanation, has_news)
        had_reply = self.relay.finish_cell(ended)
        if request is None or model.status == "ok" or notes.ABORTED in model.notes:
            return
        if (request.stop_on_error and not model.silent) or (model.state_lost and not had_reply):
            # Only the same client's: a notebook's failure must not cost a model its tool calls.
            queued = self.next_from_client
            while queued:
                if not queued.has_ended.is_set():
                    queued.end("cancelled", None, notes.ABORTED)
                queued = queued.next_from_client
