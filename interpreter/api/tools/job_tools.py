"""The tools that start cells and commands, wait for them, read their output and stop them."""

import asyncio
import re
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing, suppress
from typing import Any, TypeVar

from interpreter import models
from interpreter.api.tools import catalog, figure_pages, images
from interpreter.api.tools.context import CallContext, download_notice, with_notices
from interpreter.api.tools.job_events import JobEvents
from interpreter.common import limits
from interpreter.errors import NotFound
from interpreter.models import UNFINISHED, CommandRequest, ExecutionRequest, ToolResult
from interpreter.sessions import notes
from interpreter.sessions.jobs.commands import Command
from interpreter.sessions.jobs.executions import Execution
from interpreter.sessions.jobs.job import Job
from interpreter.sessions.results import changed_files, text
from interpreter.sessions.results.folding import FoldedOutputs

Model = TypeVar("Model", bound=models.Job)
_OMISSION = re.compile(r"\n\[\.\.\. [\d,]+ characters left out \.\.\.\]\n")
# Long enough to show a command that fails as it starts.
_BACKGROUND_WAIT_S = 1


class JobTools(CallContext):
    """The part of `ToolCall` that runs the tools for cells and commands."""

    async def _run_code(self, arguments: catalog.RunCode) -> ToolResult:
        request = ExecutionRequest(**dict(arguments))
        job = await self.session.submitter.execute(self.principal, request, self.idempotency_key)
        return await self._result(job, await self._wait_for_own_job(job))

    async def _run_command(self, arguments: catalog.RunCommand) -> ToolResult:
        prelude, timeout_s = "exec 2>&1", arguments.timeout_s
        if arguments.background:
            # Without the trap, what is started with `&` would outlive the command, unread and unstoppable.
            prelude += "; trap wait EXIT"
            timeout_s = timeout_s or self.session.context.settings.max_execution_timeout_s
        request = CommandRequest(
            argv=["/bin/bash", "-c", f"{prelude}; {arguments.command}"], timeout_s=timeout_s
        )
        job = await self.session.submitter.run_command(self.principal, request, self.idempotency_key)
        if not arguments.background:
            return await self._result(job, await self._wait_for_own_job(job))
        command = await self._wait_for_own_job(job, _BACKGROUND_WAIT_S)
        notice = f'The command "{job.id}" has ended already'
        if command.status in UNFINISHED:
            notice = f"In the background. It will be stopped after {command.timeout_s:g} s, its time limit"
        return await self._result(job, command, notice)

    async def _wait_for_output(self, arguments: catalog.WaitForOutput) -> ToolResult:
        job = await self._find_job(arguments.id)
        self.session.log.check_cursor(arguments.after)
        self.watched.set(job, arguments.after)
        view = await self._wait(job, arguments.wait_s)
        notice = "" if view.status in UNFINISHED else _state_notice(view)
        return await self._result(job, view, notice, after=arguments.after)

    async def _stop_command(self, arguments: catalog.StopCommand) -> ToolResult:
        job = await self._find_job(arguments.id)
        had_ended = job.has_ended.is_set()
        job.stop("cancel")
        view = await self._wait(job, until_end=True)
        if view.status in UNFINISHED:
            message = with_notices(
                "It is being stopped.", f'To see it end, call wait_for_output with id "{job.id}"'
            )
        else:
            outcome = "It had ended already." if had_ended else "It was stopped."
            more = f'For its output, call read_output with id "{job.id}"'
            message = with_notices(outcome, *_ending_notices(view), more)
        return ToolResult(text=message, execution_id=job.id)

    async def _read_output(self, arguments: catalog.ReadOutput) -> ToolResult:
        job = await self._find_job(arguments.id)
        view, events = await job.stored_view(), JobEvents(job)
        start, end = arguments.offset, arguments.offset + self.max_chars
        pieces, position = [], 0
        async with aclosing(_full_text(events)) as whole:
            async for piece in whole:
                pieces.append(piece[max(0, start - position) : max(0, end - position)])
                position += len(piece)
                if position > end:
                    break
        if position > end:
            notice = f"To go on, use offset {end}"
        elif view.status in UNFINISHED:
            notice = f"{_state_notice(view)}. {_how_to_wait(events)}"
        else:
            sentences = [f"The output ends here, at {position:,} characters", _state_notice(view)]
            notice = ". ".join(part.removesuffix(".") for part in sentences + _ending_notices(view))
        return ToolResult(text=f"{''.join(pieces)}\n[{notice}]", execution_id=job.id)

    async def _reset(self, arguments: catalog.Reset) -> ToolResult:
        session = self.session
        for kernel_id in list(session.record.kernels):
            await session.kernels.restart(kernel_id)
        if not arguments.delete_files:
            return ToolResult(text="All variables are gone. The files are as they were.")
        request = CommandRequest(argv=["find", "/workspace", "-mindepth", "1", "-delete"])
        job = await session.submitter.run_command(self.principal, request)
        removal = await self._wait(job)
        if removal.status != "ok":
            result = await self._result(job, removal)
            message = f"All variables are gone, but not all files:\n{result.text}"
            return ToolResult(text=message, is_error=True, execution_id=job.id)
        return ToolResult(text="All variables are gone, and /workspace is empty.", execution_id=job.id)

    async def _find_job(self, job_id: str) -> Job[Any]:
        kinds: list[type[Job[Any]]] = [Execution, Command]
        for kind in kinds:
            with suppress(NotFound):
                return await self.session.history.find(kind, job_id)
        message = f"This session has no cell or command {job_id!r}. Copy the id from the result that gave it."
        raise NotFound("execution_not_found", message)

    async def _wait(
        self, job: Job[Model], within_s: float | None = None, *, until_end: bool = False
    ) -> Model:
        """Return a job's result, or else its view after `within_s` or at the call's deadline."""
        with suppress(TimeoutError):
            async with asyncio.timeout_at(self.deadline), asyncio.timeout(within_s):
                return await job.wait_for_result(until_end=until_end)
        return await job.stored_view()

    async def _wait_for_own_job(self, job: Job[Any], within_s: float | None = None) -> models.Job:
        """Wait for the job that this call started, and cancel it if the call is cancelled."""
        self.watched.set(job)
        try:
            return await self._wait(job, within_s)
        except asyncio.CancelledError:
            # Without an idempotency key, a client that left can never fetch the result.
            if self.idempotency_key is None and not self.session.log.blocked_by:
                job.stop("cancel")
            raise

    async def _result(
        self, job: Job[Any], view: models.Job, notice: str = "", *, after: int = 0
    ) -> ToolResult:
        """Build the whole result of a job that has ended, or else give its output after a seq."""
        if view.status in UNFINISHED:
            return await self._output_so_far(JobEvents(job, after), view, notice)
        if isinstance(view, models.Command):
            outputs = await self._outputs_from_log(job) if view.truncated else None
            return self._with_links(view, text.render_command(view, self.max_chars, outputs), notice)
        assert isinstance(view, models.Execution)
        gallery = images.Gallery(self.session.files)
        await gallery.add_outputs([*view.outputs, *view.background_outputs])
        pages = await figure_pages.save(self.principal, view, self.session.files)
        result = self._with_links(view, view.text, notice, *gallery.notices, pages=pages)
        return result.model_copy(update={"images": gallery.shown})

    async def _output_so_far(self, events: JobEvents, view: models.Job, notice: str) -> ToolResult:
        outputs = FoldedOutputs()
        async with aclosing(events.outputs()) as stored:
            async for output in stored:
                outputs.add(output, 0 if "text" in output else len(str(output)))
        if isinstance(view, models.Execution):
            message = text.render(view, outputs, self.max_chars)
        else:
            assert isinstance(view, models.Command)
            remarks = [*view.notes, _state_notice(view)]
            message = text.render_command(view.model_copy(update={"notes": remarks}), self.max_chars, outputs)
        more = "For what is left out, call read_output with that id" * bool(_OMISSION.search(message))
        message = with_notices(message, notice, _how_to_wait(events), more)
        return ToolResult(text=message, execution_id=view.id, is_running=True)

    def _with_links(
        self, job: models.Job, message: str, *notices: str, pages: Sequence[tuple[str, int]] = ()
    ) -> ToolResult:
        """Build an ended job's result, with links to changed files and how to read truncated output."""
        own, _ = changed_files.sort_out(job.files)
        wanted = [(file.path, file.size) for file in own if file.change != "deleted"]
        linked = [*wanted[: limits.MAX_TOOL_LINKS - len(pages)], *pages]
        links = [self.links.to_file(self.session, path, size) for path, size in linked]
        unlinked = len(wanted) + len(pages) - len(links)
        no_link = f"Files with no link here: {unlinked:,}. Zip them for one link" if unlinked else ""
        cut = _OMISSION.search(text.without_background(message))
        more = f'For the rest, call read_output with id "{job.id}" and offset {cut.start()}' if cut else ""
        message = with_notices(message, *notices, more, *map(download_notice, links), no_link)
        return ToolResult(text=message, is_error=job.status != "ok", links=links, execution_id=job.id)

    async def _outputs_from_log(self, job: Job[Any]) -> FoldedOutputs | None:
        """Read all that a command wrote, as an answer may lie amid a flood. Return None if some is gone."""
        outputs = FoldedOutputs()
        async with aclosing(self.session.history.events_of(job)) as pages:
            async for page in pages:
                for event in page:
                    if event["type"] == "gap":
                        return None
                    if event["type"] == "command_output":
                        outputs.add_text(event["stream"], event["text"])
                        await asyncio.sleep(0)
        return outputs


async def _full_text(events: JobEvents) -> AsyncGenerator[str, None]:
    """Yield a job's output from the event log, a piece at a time."""
    full_text = text.FullText()
    async with aclosing(events.outputs()) as outputs:
        async for output in outputs:
            yield full_text.add(output)
    yield full_text.end()


def _how_to_wait(events: JobEvents) -> str:
    """Say how to go on. The cursor is a seq, as repeats that are still to come would move an offset."""
    return (
        f'For more, call wait_for_output with id "{events.job.id}" and after {events.after}. '
        "To end it, call stop_command"
    )


def _state_notice(job: models.Job) -> str:
    if job.approval and job.status == "awaiting_approval":
        return notes.awaiting_approval(job.approval).removesuffix(".")
    return f"Still {job.status.replace('_', ' ')}" if job.status in UNFINISHED else "It has ended"


def _ending_notices(job: models.Job) -> list[str]:
    """Say how a job ended: its exit code, and what stopped it or was lost."""
    exit_code = job.exit_code if isinstance(job, models.Command) else None
    told = [note for note in job.notes if not note.startswith(notes.LEAVES_OUT)]
    return [f"Exit code {exit_code}"] * (exit_code is not None) + told
