"""One tool call over HTTP: for its result, or as a stream of events that ends with its result."""

import asyncio
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from typing import TYPE_CHECKING
from urllib.parse import quote

import aiohttp

from interpreter.client.responses import error_from_response, parse, parse_sse
from interpreter.client.results import Event
from interpreter.models import ToolResult

if TYPE_CHECKING:
    from interpreter.client.connection import Connection

_BUFFERED_EVENTS = 16


class ToolEvent(Event):
    """An event of a streamed tool call. The last one has the type `tool_result`."""

    result: ToolResult | None = None
    """The call's result, in the last event only."""


OnEvent = Callable[[ToolEvent], object]


def _path(session_path: str, name: str) -> str:
    return f"{session_path}/tools/{quote(name or '?', safe='', errors='replace')}"


async def call(
    connection: "Connection", session_path: str, name: str, arguments: object, on_event: OnEvent | None = None
) -> ToolResult:
    """Call a tool, and return its result. With `on_event`, stream the call and pass that each event."""
    if on_event is None:
        body = {} if arguments is None else arguments
        return parse(ToolResult, await connection.post_idempotent(_path(session_path, name), body))
    async with aclosing(stream(connection, session_path, name, arguments)) as events:
        async for event in events:
            on_event(event)
    assert event.result is not None
    return event.result


async def stream(
    connection: "Connection", session_path: str, name: str, arguments: object
) -> AsyncGenerator[ToolEvent, None]:
    """Call a tool, and yield each of its events once, through any break. Leaving early cancels the call."""
    # The queue itself has no bound, so that its closing None never has to wait.
    events, has_room = asyncio.Queue[ToolEvent | None](), asyncio.Semaphore(_BUFFERED_EVENTS)
    after = 0

    async def read(response: aiohttp.ClientResponse) -> bytes:
        nonlocal after
        async for fields in parse_sse(response.content.iter_any()):
            if b"id" not in fields:
                raise error_from_response(fields[b"data"], 503, "0")
            if (event := parse(ToolEvent, fields[b"data"])).result:
                return fields[b"data"]
            if event.seq > after:
                after = event.seq
                await has_room.acquire()
                events.put_nowait(event)
        raise aiohttp.ClientPayloadError("the stream ended before its result")

    async def post() -> ToolEvent:
        body, headers = {} if arguments is None else arguments, {"Accept": "text/event-stream"}
        try:
            return parse(
                ToolEvent,
                await connection.post_idempotent(_path(session_path, name), body, headers, read=read),
            )
        finally:
            events.put_nowait(None)

    posting = asyncio.create_task(post())
    try:
        while event := await events.get():
            has_room.release()
            yield event
        yield await posting
    finally:
        posting.cancel()
        await asyncio.gather(posting, return_exceptions=True)
