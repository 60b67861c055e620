"""A tool call as a stream: the events of the job that it waits for, and then its result."""

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing
from typing import Any

from interpreter.api.tools.context import WatchedJob
from interpreter.common.clock import now
from interpreter.common.tasks import first_of
from interpreter.models import ToolResult
from interpreter.models.tools import ToolResultEvent
from interpreter.sessions.state.log import LoggedEvent


async def events_then_result(
    run: Callable[[], Awaitable[ToolResult]], watched: WatchedJob, after: int
) -> AsyncGenerator[list[LoggedEvent], None]:
    """Run a call, and yield its events after a seq. Closing the stream early cancels the call."""
    call, is_done = asyncio.ensure_future(run()), asyncio.Event()
    call.add_done_callback(lambda _: is_done.set())
    try:
        await first_of(watched.is_known, is_done)
        if events := watched.events:
            events.after, is_last = max(events.after, after), False
            while not is_last:
                is_last, is_written = is_done.is_set(), events.job.context.log.next_write
                async with aclosing(events.pages()) as pages:
                    async for page in pages:
                        after = page[-1].seq
                        yield page
                await first_of(is_written, is_done)
        result = await call
        last = ToolResultEvent(seq=after, execution_id=result.execution_id, time=now(), result=result)
        yield [LoggedEvent(after, result.execution_id, last.model_dump_json())]
    finally:
        await abandon(call)


async def abandon(call: asyncio.Future[Any]) -> None:
    """Cancel a call that nobody waits for any more, and drop its outcome."""
    call.cancel()
    await asyncio.gather(call, return_exceptions=True)
