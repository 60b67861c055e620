"""Tool calls: running one in a session, and writing its result for a model to read."""

import asyncio
import codecs
import re
from collections.abc import AsyncGenerator, Awaitable, Sequence
from contextlib import aclosing, suppress
from dataclasses import dataclass
from typing import Any, TypeVar

from interpreter import models
from interpreter.api.signed_links import LinkSigner
from interpreter.api.tools import catalog, figure_pages, image_headers, images
from interpreter.common import limits
from interpreter.errors import ClusterUnavailable, NotFound, RequestError
from interpreter.models import CommandRequest, ExecutionRequest, FileEntry, Link, ToolResult
from interpreter.policy.roles import Principal
from interpreter.sessions.jobs.commands import Command
from interpreter.sessions.jobs.executions import Execution
from interpreter.sessions.jobs.job import Job
from interpreter.sessions.messages import Json
from interpreter.sessions.results import changed_files, text
from interpreter.sessions.results.clipping import clip
from interpreter.sessions.results.folding import FoldedOutputs
from interpreter.sessions.results.outputs import stream_output
from interpreter.sessions.session import Session
from interpreter.sessions.state.coordinator import SessionMoving

Model = TypeVar("Model", bound=models.Job)
_OMISSION = re.compile(r"\n\[\.\.\. [\d,]+ characters left out \.\.\.\]\n")
_MAX_LISTED_ENTRIES = 200


async def errors_as_results(call: Awaitable[ToolResult]) -> ToolResult:
    """Await a tool call, and turn a request error into an error result for the model to read.

    A shutdown, a move or a cluster's outage is raised instead, as the client's retry will get past it.
    """
    try:
        return await call
    except RequestError as error:
        if error.code == "shutting_down" or isinstance(error, SessionMoving | ClusterUnavailable):
            raise
        return ToolResult(text=error.message, is_error=True)


def _with_notices(body: str, *notices: str) -> str:
    """Append each notice that is not empty to a text, in brackets on a line of its own."""
    lines = [f"[{notice}]" for notice in notices if notice]
    return "\n".join([body.removesuffix("\n"), *lines]) if lines else body


def _printable(name: str) -> str:
    return name if name.isprintable() else repr(name)


@dataclass(frozen=True)
class ToolCall:
    """One tool call in one session. The tool `name` is run by the method `_name`."""

    principal: Principal
    session: Session
    links: LinkSigner
    max_chars: int
    """The most characters of output in a result."""
    idempotency_key: str | None

    async def run(self, arguments: catalog.Arguments) -> ToolResult:
        result: ToolResult = await getattr(self, f"_{arguments.name}")(arguments)
        return result

    async def _wait_for_job(self, job: Job[Model]) -> Model:
        try:
            return await job.wait_for_result()
        except asyncio.CancelledError:
            # Without an idempotency key, a client that left can never fetch the result.
            if self.idempotency_key is None and not self.session.log.blocked_by:
                job.stop("cancel")
            raise

    def _job_result(
        self, job: models.Job, message: str, *notices: str, pages: Sequence[tuple[str, int]] = ()
    ) -> ToolResult:
        """Build a job's tool result, with links to changed files and how to read truncated output."""
        own, _ = changed_files.sort_out(job.files)
        wanted = [(file.path, file.size) for file in own if file.change != "deleted"]
        linked = [*wanted[: limits.MAX_TOOL_LINKS - len(pages)], *pages]
        links = [self.links.to_file(self.session, path, size) for path, size in linked]
        unlinked = len(wanted) + len(pages) - len(links)
        no_link = f"Files with no link here: {unlinked:,}. Zip them for one link" if unlinked else ""
        cut = _OMISSION.search(text.without_background(message))
        more = f'For the rest, call read_output with id "{job.id}" and offset {cut.start()}' if cut else ""
        message = _with_notices(message, *notices, more, *map(_download_notice, links), no_link)
        return ToolResult(text=message, is_error=job.status != "ok", links=links)

    async def _run_code(self, arguments: catalog.RunCode) -> ToolResult:
        request = ExecutionRequest(**dict(arguments))
        execution = await self._wait_for_job(
            await self.session.submitter.execute(self.principal, request, self.idempotency_key)
        )
        gallery = images.Gallery(self.session.files)
        await gallery.add_outputs([*execution.outputs, *execution.background_outputs])
        pages = await figure_pages.save(self.principal, execution, self.session.files)
        result = self._job_result(execution, execution.text, *gallery.notices, pages=pages)
        return result.model_copy(update={"images": gallery.shown})

    async def _run_command(self, arguments: catalog.RunCommand) -> ToolResult:
        argv = ["/bin/bash", "-c", f"exec 2>&1; {arguments.command}"]
        request = CommandRequest(argv=argv, timeout_s=arguments.timeout_s)
        job = await self.session.submitter.run_command(self.principal, request, self.idempotency_key)
        command = await self._wait_for_job(job)
        outputs = await self._outputs_from_log(job) if command.truncated else None
        return self._job_result(command, text.render_command(command, self.max_chars, outputs))

    async def _outputs_from_log(self, job: Command) -> FoldedOutputs | None:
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

    async def _read_file(self, arguments: catalog.ReadFile) -> ToolResult:
        entry, data = await self._read(arguments.path, arguments.offset)
        link = self.links.to_file(self.session, arguments.path, entry.size)
        if not arguments.offset and image_headers.mime_type_of(data):
            gallery = images.Gallery(self.session.files)
            await gallery.add(data, arguments.path, entry.size)
            message = "[Image]" if gallery.shown else "[The image cannot be shown]"
            message = _with_notices(message, *gallery.notices, _download_notice(link))
            return ToolResult(text=message, images=gallery.shown, links=[link])
        if b"\0" in (data := data[: self.max_chars]):
            message = f"[A binary or UTF-16 file of {entry.size:,} bytes. Open it with run_code]"
            return ToolResult(text=_with_notices(message, _download_notice(link)), links=[link])
        decoder = codecs.getincrementaldecoder("utf-8")("replace")
        content = decoder.decode(data, final=arguments.offset + len(data) >= entry.size).removeprefix(
            "\ufeff"
        )
        end = arguments.offset + len(data) - len(decoder.getstate()[0])
        if end < entry.size:
            content += f"\n[The file has {entry.size:,} bytes. To go on, use offset {end}]"
        return ToolResult(text=content or f"[Nothing to read: the file has {entry.size:,} bytes]")

    async def _read(self, path: str, offset: int) -> tuple[FileEntry, bytes]:
        """Read a file from `offset`: at least `max_chars` bytes if it has them, or all of an image."""
        data, to_skip = bytearray(), offset
        async with self.session.files.read(self.principal, path) as (entry, chunks):
            async for chunk in chunks:
                data += chunk[to_skip:]
                to_skip = max(0, to_skip - len(chunk))
                if len(data) >= (
                    images.MAX_BYTES if image_headers.mime_type_of(bytes(data[:32])) else self.max_chars
                ):
                    break
        return entry, bytes(data)

    async def _write_file(self, arguments: catalog.WriteFile) -> ToolResult:
        entry = await self.session.files.write_bytes(
            self.principal, arguments.path, arguments.content.encode()
        )
        link = self.links.to_file(self.session, arguments.path, entry.size)
        return ToolResult(
            text=_with_notices(f"Wrote {entry.size:,} bytes.", _download_notice(link)), links=[link]
        )

    async def _list_files(self, arguments: catalog.ListFiles) -> ToolResult:
        def line(entry: FileEntry) -> str:
            rest = {"directory": "/", "symlink": f" -> {_printable(entry.link_target or '?')}"}
            return _printable(entry.name) + rest.get(entry.type, f" ({entry.size:,} bytes)")

        page = await self.session.files.list(arguments.path, arguments.after, _MAX_LISTED_ENTRIES)
        listing = clip("\n".join(map(line, page.items)), self.max_chars) or "[The folder is empty]"
        more = f'There is more. To go on, use after "{page.next[:1024]}"' if page.next else ""
        return ToolResult(text=_with_notices(listing, more))

    async def _read_output(self, arguments: catalog.ReadOutput) -> ToolResult:
        start, end = arguments.offset, arguments.offset + self.max_chars
        pieces, position = [], 0
        async with aclosing(self._full_text(await self._ended_job(arguments.id))) as whole:
            async for piece in whole:
                pieces.append(piece[max(0, start - position) : max(0, end - position)])
                position += len(piece)
                if position > end:
                    return ToolResult(text=f"{''.join(pieces)}\n[To go on, use offset {end}]")
        return ToolResult(text=f"{''.join(pieces)}\n[The output ends here, at {position:,} characters]")

    async def _full_text(self, job: Job[Any]) -> AsyncGenerator[str, None]:
        """Yield a job's output from the event log, a piece at a time."""
        full_text = text.FullText()
        async with aclosing(self.session.history.events_of(job)) as pages:
            async for page in pages:
                for output in filter(None, map(_as_output, page)):
                    yield full_text.add(output)
                    await asyncio.sleep(0)
        yield full_text.end()

    async def _ended_job(self, job_id: str) -> Job[Any]:
        kinds: list[type[Job[Any]]] = [Execution, Command]
        for kind in kinds:
            with suppress(NotFound):
                if (job := await self.session.history.find(kind, job_id)).has_ended.is_set():
                    return job
        message = f"This session has no finished output {job_id!r}. Copy the id from the result that was cut."
        raise NotFound("execution_not_found", message)

    async def _reset(self, arguments: catalog.Reset) -> ToolResult:
        session = self.session
        for kernel_id in list(session.record.kernels):
            await session.kernels.restart(kernel_id)
        if not arguments.delete_files:
            return ToolResult(text="All variables are gone. The files are as they were.")
        request = CommandRequest(argv=["find", "/workspace", "-mindepth", "1", "-delete"])
        removal = await (await session.submitter.run_command(self.principal, request)).wait_for_result()
        if removal.status != "ok":
            message = (
                f"All variables are gone, but not all files:\n{text.render_command(removal, self.max_chars)}"
            )
            return ToolResult(text=message, is_error=True)
        return ToolResult(text="All variables are gone, and /workspace is empty.")


def _download_notice(link: Link) -> str:
    """Describe a download link. A space follows it, so that no bracket is taken for part of the URL."""
    return f"Download {_printable(link.path)[:200]} at {link.url} "


def _as_output(event: Json) -> Json | None:
    match event["type"]:
        case "output":
            return dict(event["output"])
        case "command_output":
            return stream_output(event["stream"], event["text"])
        case "gap" | "dropped":
            return stream_output("stdout", "\n[Some output was not kept]\n")
    return None
