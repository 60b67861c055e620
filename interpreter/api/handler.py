"""Serves the routes of one path."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Mapping
from contextlib import AsyncExitStack, ExitStack, aclosing
from typing import Any
from urllib.parse import quote

from pydantic import BaseModel
from tornado.http1connection import HTTP1Connection
from tornado.iostream import StreamClosedError
from tornado.web import stream_request_body

from interpreter.api.base import BaseHandler, as_refusal, error_body
from interpreter.api.bodies import Body, ClientStalled, parse_json, parse_query
from interpreter.api.links import Links
from interpreter.api.routing import (
    Attachment,
    Document,
    Download,
    Empty,
    EventStream,
    Json,
    Query,
    Reply,
    RequestHeaders,
    Route,
    Stream,
)
from interpreter.common import limits
from interpreter.errors import RequestError
from interpreter.observability import telemetry
from interpreter.policy.roles import Principal
from interpreter.policy.tokens import no_longer_valid
from interpreter.sessions.state.log import LoggedEvent

_KEEPALIVE_S = 15
_CORS_HEADERS = (
    "Authorization, Content-Type, Idempotency-Key, Last-Event-ID, "
    "Mcp-Method, Mcp-Name, Mcp-Protocol-Version, Mcp-Session-Id, traceparent, tracestate"
)


def query_arguments(handler: BaseHandler) -> dict[str, str]:
    names = (name for name in handler.request.query_arguments if name != "token")
    return {name: handler.decode_argument(handler.request.query_arguments[name][-1]) for name in names}


async def _server_sent(pages: AsyncGenerator[list[LoggedEvent], None]) -> AsyncGenerator[bytes, None]:
    async with aclosing(pages):
        # The headers go at once, as they tell where the job is.
        yield b""
        try:
            async for page in pages:
                yield "".join(f"id: {event.seq}\ndata: {event.json}\n\n" for event in page).encode()
        except RequestError as error:
            yield f"event: error\ndata: {error_body(error).model_dump_json()}\n\n".encode()


@stream_request_body
class RouteHandler(BaseHandler):
    """The work starts as a task of its own when the headers arrive, and pulls the body as it needs."""

    plain_query: type[BaseModel] = Query
    """For routes that declare none."""

    def initialize(self, routes: Mapping[str, Route]) -> None:
        self._routes = routes
        self.route_name = next((route.path for route in routes.values()), self.route_name)
        self._watch = ExitStack()
        self._is_cut_off = False
        self._work: asyncio.Task[None] | None = None
        self._is_streaming = False
        length = self.request.headers.get("Content-Length", "")
        self._body = Body(int(length) if length.isdecimal() and len(length) < 19 else None)

    @property
    def _connection(self) -> HTTP1Connection:
        assert isinstance(self.request.connection, HTTP1Connection)
        return self.request.connection

    async def prepare(self) -> None:
        # Each route enforces its own limit, with a reason. Tornado would only hang up.
        self._connection.set_max_body_size(2**63)
        self._work = asyncio.create_task(self._serve())
        self._work.add_done_callback(lambda _: self._body.abandon())
        await self._body.is_wanted.wait()

    async def data_received(self, chunk: bytes) -> None:
        await self._body.put(chunk)

    async def _on_body_end(self, **_: str) -> None:
        await self._body.put(b"")
        assert self._work is not None
        await asyncio.wait([self._work])

    get = post = put = delete = patch = head = options = _on_body_end

    def on_connection_close(self) -> None:
        super().on_connection_close()
        if self._work:
            self._work.cancel()

    def cut_off_with(self, principal: Principal) -> None:
        """This request ends if the token expires or is revoked."""

        def cut_off() -> None:
            if self._work and not self._is_cut_off:
                self._is_cut_off = True
                self._work.cancel()

        self._watch.enter_context(self.services.authority.tokens.watching(principal, cut_off))

    def _redeem(self, ticket: str, purpose: str, *claims: str) -> Principal:
        self.cut_off_with(principal := self.services.authority.bearer(ticket, purpose, *claims))
        return principal

    async def answer(self) -> None:
        await self._send(await self._call())

    async def _serve(self) -> None:
        with self.span():
            await self._answer_or_refuse()
            telemetry.answered(self.get_status())

    async def _answer_or_refuse(self) -> None:
        try:
            with self._watch:
                await self.answer()
        except (StreamClosedError, asyncio.CancelledError):
            if self._is_cut_off and not self._is_streaming:
                self.refuse(no_longer_valid())
                return
            # 499 is nginx's mark for a client that left. Only the log sees it.
            self.set_status(499, "Client Closed Request")
            self._connection.close()
        except Exception as error:
            self.log_exception(type(error), error, error.__traceback__)
            if self._is_streaming:
                # Hanging up is the only way left to show that the reply is incomplete.
                self._connection.close()
                return
            if self._body.is_wanted.is_set() or "Expect" not in self.request.headers:
                await self._body.drain()
            self.refuse(as_refusal(error))

    async def _call(self) -> Reply:
        if self.request.method == "OPTIONS":
            await self._preflight()
            return None
        route = self._routes.get(self.request.method or "")
        given: dict[str, Any] = {**self.path_kwargs, "manager": self.services.sessions, "upload": self._body}
        if route is None:
            self.authenticate()
            self.set_header("Allow", ", ".join(self._routes))
            raise as_refusal(None, 405)
        if route.permission != "public":
            (principal := self.authenticate()).require(route.permission)
            given["principal"] = principal
            # A token may revoke itself, and should hear that it has.
            if route.method != "DELETE":
                self.cut_off_with(principal)
        needs = route.needs
        if "upload" not in needs:
            data = await self._body.read(
                limits.MAX_STDIN_BYTES if needs.get("body") is bytes else limits.MAX_JSON_BYTES
            )
            if "body" in needs:
                given["body"] = (
                    data if needs["body"] is bytes else parse_json(needs["body"].model_validate_json, data)
                )
        given["query"] = parse_query(needs.get("query", self.plain_query), query_arguments(self))
        if "links" in needs:
            given["links"] = Links(self.services, given["principal"], self.request)
        given |= {"services": self.services, "authority": self.services.authority, "redeem": self._redeem}
        given["base_path"] = self.services.settings.base_path
        given["headers"] = RequestHeaders(self.request.headers)
        await self.supply(given)
        return await route.endpoint(**{name: given[name] for name in needs})

    async def supply(self, given: dict[str, Any]) -> None:
        """Turn the parts of the path into what they name."""
        if "session" in given:
            given["session"] = await self.services.sessions.directory.find(
                given["principal"], given["session"]
            )

    async def _preflight(self) -> None:
        self.require_known_origin()
        await self._body.drain()
        self.set_header("Access-Control-Allow-Methods", ", ".join(self._routes))
        self.set_header("Access-Control-Allow-Headers", _CORS_HEADERS)
        self.set_header("Access-Control-Max-Age", 600)

    async def _send(self, reply: Reply) -> None:
        if isinstance(reply, Json | EventStream) and reply.location:
            self.set_header("Location", self.services.settings.base_path + reply.location)
        match reply:
            case None | Empty():
                self.set_status(reply.status if reply else 204)
                self.finish()
            case Json(document, status):
                for name, value in reply.headers.items():
                    self.set_header(name, value)
                self.send_json(
                    status, document.model_dump_json() if isinstance(document, BaseModel) else document
                )
            case EventStream(log, pages):
                await self._send_stream(Stream(log, "text/event-stream", _server_sent(pages), b":\n\n"))
            case Stream():
                await self._send_stream(reply)
            case Download(opening):
                async with opening as (entry, chunks):
                    self.set_header("Content-Length", max(entry.size, 0))
                    await self._send_file(entry.name, "application/octet-stream", chunks)
                self.finish()
            case Attachment(name, content_type, chunks):
                await self._send_file(name, content_type, chunks)
                self.finish()
            case Document(content_type, content):
                self.set_header("Content-Type", content_type)
                self.finish(content)

    async def _send_stream(self, stream: Stream) -> None:
        """Until its first chunk, it can still be refused."""
        async with AsyncExitStack() as stack:
            stack.enter_context(stream.log.subscription())
            async for chunk in await stack.enter_async_context(aclosing(stream.chunks)):
                if not self._is_streaming:
                    self.set_header("Content-Type", stream.content_type)
                    self.set_header("X-Accel-Buffering", "no")
                    self._connection.stream.set_nodelay(True)
                    self._is_streaming = True
                    if stream.keepalive:
                        stack.callback(asyncio.create_task(self._keep_alive(stream.keepalive)).cancel)
                self.write(chunk)
                await self.flush()
        self.finish()

    async def _keep_alive(self, signal: bytes) -> None:
        """Proxies drop a quiet connection. Tornado tracks one flush at a time, so never during another."""
        while True:
            await asyncio.sleep(_KEEPALIVE_S)
            if not self._connection.stream.writing():
                self.write(signal)
                self.flush().add_done_callback(lambda flushed: flushed.exception())

    async def _send_file(self, name: str, content_type: str, chunks: AsyncIterator[bytes]) -> None:
        # With the headers that every reply has, a browser saves the file and never renders or runs it.
        self.set_header("Content-Type", content_type)
        self.set_header("Content-Disposition", f"attachment; filename*=UTF-8''{quote(name[:255], safe='')}")
        self._is_streaming = True
        async for chunk in chunks:
            self.write(chunk)
            try:
                await asyncio.wait_for(self.flush(), limits.CLIENT_SILENCE_S)
            except TimeoutError:
                raise ClientStalled from None
