"""Reads the events that a job has so far, without waiting for its end."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any

from pydantic_core import from_json

from interpreter.sessions.jobs.job import Job
from interpreter.sessions.messages import Json
from interpreter.sessions.results.outputs import stream_output
from interpreter.sessions.state.log import LoggedEvent


class JobEvents:
    """A reader of one job's events. Each reading goes on where the last one ended."""

    def __init__(self, job: Job[Any], after: int = 0) -> None:
        self.job, self._log = job, job.context.log
        self.after = after
        """The seq up to which the session's log has been read."""

    async def pages(self) -> AsyncGenerator[list[LoggedEvent], None]:
        """Yield the job's events that are stored by now."""
        metadata = self.job.metadata
        end = min(self._log.stored_seq, metadata.last_seq or self._log.stored_seq)
        self.after = max(self.after, min(end, metadata.first_seq - 1) if metadata.first_seq else end)
        while self.after < end and (page := await self._log.read(self.after)):
            self.after = page[-1].seq
            if own := [event for event in page if event.job_id == self.job.id or event.is_gap]:
                yield own

    async def outputs(self) -> AsyncGenerator[Json, None]:
        """Yield the outputs among those events, in nbformat's form."""
        async with aclosing(self.pages()) as pages:
            async for page in pages:
                for event in page:
                    if output := _as_output(from_json(event.json)):
                        yield output
                        await asyncio.sleep(0)


def _as_output(event: Json) -> Json | None:
    match event["type"]:
        case "output":
            return dict(event["output"])
        case "command_output":
            return stream_output(event["stream"], event["text"])
        case "gap" | "dropped":
            return stream_output("stdout", "\n[Some output was not kept]\n")
    return None
