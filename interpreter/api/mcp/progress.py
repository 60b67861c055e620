"""Progress for a tool call: a stream of notifications with the job's latest output, then the answer."""

import asyncio
from collections.abc import AsyncGenerator, Awaitable
from contextlib import aclosing, suppress

from pydantic_core import to_json

from interpreter.api.mcp import protocol
from interpreter.api.routing import EmptyReply, JsonReply, Reply, StreamReply
from interpreter.api.tools.context import WatchedJob
from interpreter.api.tools.job_events import JobEvents
from interpreter.api.tools.streaming import abandon
from interpreter.common.clock import now
from interpreter.common.tasks import first_of
from interpreter.errors import RequestError, TooMany
from interpreter.sessions.results.terminal import Terminal
from interpreter.sessions.results.text import FullText
from interpreter.sessions.state.log import SessionLog

_FIRST_AFTER_S, _EVERY_S = 0.25, 1
_MAX_MESSAGE_CHARS = 1000
# Of a flood, only the end is read.
_MAX_EVENTS = 100


async def reply_with_progress(
    answer: Awaitable[JsonReply | EmptyReply], watched: WatchedJob, request: protocol.Message
) -> Reply:
    """Stream progress while a call waits for a job. A quick call gets its plain reply.

    Nothing is sent until the job is known, so the request can still be forwarded to its session's node.
    """
    call, is_done = asyncio.ensure_future(answer), asyncio.Event()
    call.add_done_callback(lambda _: is_done.set())
    try:
        await first_of(watched.is_known, is_done)
        await first_of(is_done, within_s=_FIRST_AFTER_S)
        if (
            watched.events
            and not call.done()
            and _has_room_for_a_stream(log := watched.events.job.context.log)
        ):
            return StreamReply(log, "text/event-stream", _stream(call, watched.events, request))
        return await call
    except asyncio.CancelledError:
        await abandon(call)
        raise


def _has_room_for_a_stream(log: SessionLog) -> bool:
    """Check the limit on streams first, as a refusal would cost the call its answer."""
    with suppress(TooMany), log.subscription():
        return True
    return False


async def _stream(
    call: asyncio.Future[JsonReply | EmptyReply], events: JobEvents, request: protocol.Message
) -> AsyncGenerator[bytes, None]:
    seconds = 0.0
    try:
        yield b""
        while not call.done():
            model = events.job.model
            # It must rise each time. The job's age also does when the call is sent again after a restart.
            seconds = round(max(seconds + 0.001, (now() - model.created_at).total_seconds()), 3)
            status = "awaiting approval" if events.job.awaited_approval else model.status.replace("_", " ")
            message = await _latest_output(events) or f"[{status.capitalize()}]"
            # A client may take a notification that arrives with the answer for a stray one.
            if not events.job.has_ended.is_set():
                yield _event(to_json(request.progress_notification(seconds, message)))
            await asyncio.wait([call], timeout=_EVERY_S)
        reply = await call
        assert isinstance(reply, JsonReply) and isinstance(reply.document, bytes)
        yield _event(reply.document)
    except RequestError as error:
        refusal = protocol.JsonRpcError(protocol.REFUSED, error.message, {"code": error.code})
        yield _event(to_json(refusal.as_reply(request.id)))
    finally:
        await abandon(call)


def _event(message: bytes) -> bytes:
    return b"event: message\ndata: %s\n\n" % message


async def _latest_output(events: JobEvents) -> str:
    """Return the end of what the job has output since the last look, as a terminal would show it."""
    events.after = max(events.after, events.job.context.log.stored_seq - _MAX_EVENTS)
    full_text, terminal = FullText(), Terminal()
    async with aclosing(events.outputs()) as outputs:
        async for output in outputs:
            if output["output_type"] == "stream":
                output["text"] = output["text"][-2 * _MAX_MESSAGE_CHARS :]
            terminal.write("", full_text.add(output))
    terminal.write("", full_text.end())
    return terminal.text()[-_MAX_MESSAGE_CHARS:]
