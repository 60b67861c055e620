"""A command: a real process beside the kernels."""

from typing import ClassVar

from interpreter import models
from interpreter.models import Cause, CommandRequest, Status
from interpreter.sandbox.journal import CommandOutput, JobEnded
from interpreter.sessions import notes
from interpreter.sessions.jobs.job import Job
from interpreter.sessions.jobs.metadata import JobMetadata
from interpreter.sessions.messages import Json
from interpreter.sessions.results import hints
from interpreter.sessions.results.outputs import Outputs
from interpreter.sessions.state.context import SessionContext
from interpreter.sessions.state.notices import COMMANDS_AUDIENCE


class Command(Job[models.Command]):
    """A process that the supervisor starts, with its streams and exit code."""

    kind = "command"
    event_prefix = "command_"
    model_class = models.Command
    bulk_fields: ClassVar[Json] = {"argv": [], "stdout": "", "stderr": "", "files": []}

    def __init__(self, context: SessionContext, model: models.Command, metadata: JobMetadata) -> None:
        super().__init__(context, model, metadata)
        self._streams = {"stdout": Outputs(), "stderr": Outputs()}
        # Nothing starts before a command does, so its time runs from its delivery.
        self.has_begun.set()

    @property
    def audience(self) -> str:
        return COMMANDS_AUDIENCE

    @property
    def event_fields(self) -> Json:
        return {"command_id": self.id}

    def start_event_fields(self) -> Json:
        return {"argv": self.model.argv}

    def supervisor_call(self) -> tuple[str, Json, list[bytes]]:
        request = CommandRequest(argv=self.model.argv, **self.metadata.launch_arguments)
        arguments = request.model_dump(include={"argv", "cwd", "user", "env", "keep_stdin_open"})
        arguments["granted_env"] = self.context.record.granted_env
        return "run_command", arguments, [(request.stdin or "").encode()]

    def receive(self, output: CommandOutput) -> None:
        """Take a piece of the command's output from the journal."""
        self.emit_output("command_output", {"stream": output.stream, "text": output.text}, len(output.text))

    def _apply_event(self, kind: str, fields: Json, size: int) -> None:
        if kind == "command_output":
            self._streams[fields["stream"]].add_text(fields["stream"], fields["text"])

    def _update_result(self) -> None:
        self.model.stdout, self.model.stderr = (stream.as_text() for stream in self._streams.values())
        if omitted := sum(stream.omitted_chars for stream in self._streams.values()):
            self.model.truncated = True
            self.note(notes.left_out(omitted, 0))
        self._note_hints(hints.for_command)

    def _outcome(self, ended: JobEnded) -> tuple[Status, Cause | None]:
        self.model.exit_code = ended.exit_code
        if ended.overrun:
            self.note(notes.out_of_memory(ended.overrun))
        status: Status = "ok" if ended.exit_code == 0 else "killed" if (ended.exit_code or 0) < 0 else "error"
        return status, "out_of_memory" if ended.overrun else None
