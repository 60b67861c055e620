"""E2B's `watch_dir`: as a stream, and as a watcher that the client polls."""

from collections.abc import AsyncGenerator
from contextlib import aclosing

from pydantic import ConfigDict, Field
from pydantic.alias_generators import to_camel

from interpreter.api.e2b import connect_framing
from interpreter.api.e2b.files import SERVICE, PathRequest, absolute_path, entry_info
from interpreter.api.e2b.handlers import encode_stream_error, not_found
from interpreter.api.request_body import RequestBody
from interpreter.api.routing import JsonReply, LenientModel, Routes, StreamReply, json_reply
from interpreter.errors import RequestError
from interpreter.sessions import messages
from interpreter.sessions.session import Session
from interpreter.sessions.watchers import Change, Watch

routes = Routes()


class WatchRequest(PathRequest):
    """The message of WatchDir, and the body of CreateWatcher."""

    model_config = ConfigDict(alias_generator=to_camel, populate_by_name=True)
    recursive: bool = False
    include_entry: bool = False

    def to_watch(self) -> Watch:
        return Watch(absolute_path(self.path), self.recursive, self.include_entry)


class WatcherRequest(LenientModel):
    """A body that names one watcher."""

    model_config = ConfigDict(alias_generator=to_camel, populate_by_name=True)
    watcher_id: str = Field(max_length=64)


def _event(change: Change) -> messages.Json:
    event: messages.Json = {"name": change.name, "type": f"EVENT_TYPE_{change.kind.upper()}"}
    if change.entry:
        event["entry"] = entry_info(change.entry.path, change.entry)
    return event


@routes.add("POST", SERVICE + "/WatchDir", "run", {})
async def watch(session: Session, upload: RequestBody) -> StreamReply:
    """Stream a folder's changes until the client leaves."""
    request = await connect_framing.read_single_message(upload, WatchRequest)
    keepalive = connect_framing.encode_message({"keepalive": {}})
    return StreamReply(session.log, connect_framing.CONTENT_TYPE, _events(session, request), keepalive)


async def _events(session: Session, request: WatchRequest) -> AsyncGenerator[bytes, None]:
    try:
        async with aclosing(session.watchers.follow(request.to_watch())) as pages:
            await anext(pages)
            yield connect_framing.encode_message({"start": {}})
            async for page in pages:
                yield b"".join(connect_framing.encode_message({"filesystem": _event(c)}) for c in page)
    except RequestError as error:
        yield encode_stream_error(not_found(session.id) if session.record.state == "closed" else error)


@routes.add("POST", SERVICE + "/CreateWatcher", "run", {})
async def create_watcher(session: Session, body: WatchRequest) -> JsonReply:
    return json_reply({"watcherId": await session.watchers.create(body.to_watch())})


@routes.add("POST", SERVICE + "/GetWatcherEvents", "run", {})
async def get_watcher_events(session: Session, body: WatcherRequest) -> JsonReply:
    return json_reply({"events": list(map(_event, await session.watchers.take(body.watcher_id)))})


@routes.add("POST", SERVICE + "/RemoveWatcher", "run", {})
async def remove_watcher(session: Session, body: WatcherRequest) -> JsonReply:
    await session.watchers.remove(body.watcher_id)
    return json_reply({})
