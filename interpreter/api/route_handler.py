"""The Tornado handler that authenticates a request, calls its route's endpoint and sends the reply."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Mapping
from contextlib import AsyncExitStack, ExitStack, aclosing
from typing import Any
from urllib.parse import quote

from pydantic import BaseModel
from tornado.http1connection import HTTP1Connection
from tornado.iostream import StreamClosedError
from tornado.web import stream_request_body

from interpreter.api.base_handlers import BaseHandler, as_request_error, base_url, error_body
from interpreter.api.connections import client_of
from interpreter.api.other_nodes import OtherNodes
from interpreter.api.request_body import ClientStalled, RequestBody, parse_json, parse_query
from interpreter.api.routing import (
    ZIP,
    ArchiveReply,
    BytesReply,
    DownloadReply,
    EmptyReply,
    EventStreamReply,
    GeneratedFileReply,
    JsonReply,
    Query,
    RedirectReply,
    Reply,
    RequestHeaders,
    Route,
    StreamReply,
)
from interpreter.api.signed_links import LinkSigner
from interpreter.common import limits
from interpreter.errors import RequestError
from interpreter.observability import telemetry
from interpreter.policy.roles import Principal
from interpreter.policy.tokens import token_invalid_error
from interpreter.sessions.state.log import LoggedEvent

_KEEPALIVE_S = 15
_CORS_HEADERS = (
    "Authorization, Content-Type, Idempotency-Age, Idempotency-Key, Last-Event-ID, "
    "Mcp-Method, Mcp-Name, Mcp-Protocol-Version, Mcp-Session-Id, traceparent, tracestate"
)


def query_arguments(handler: BaseHandler) -> dict[str, str]:
    """Return the last value of each query parameter, except the token."""
    names = (name for name in handler.request.query_arguments if name != "token")
    return {name: handler.decode_argument(handler.request.query_arguments[name][-1]) for name in names}


async def _as_server_sent_events(
    pages: AsyncGenerator[list[LoggedEvent], None],
) -> AsyncGenerator[bytes, None]:
    """Encode pages of the event log as server-sent events."""
    async with aclosing(pages):
        # An empty chunk sends the headers at once, as Location tells the client which job this is.
        yield b""
        try:
            async for page in pages:
                yield "".join(f"id: {event.seq}\ndata: {event.json}\n\n" for event in page).encode()
        except RequestError as error:
            yield f"event: error\ndata: {error_body(error).model_dump_json()}\n\n".encode()


@stream_request_body
class RouteHandler(BaseHandler):
    """The handler of all the routes of one path.

    A request is served by a task of its own, which starts when the headers arrive and reads the body as it
    needs it.
    """

    default_query_model: type[BaseModel] = Query
    """The model that validates the query string of a route that declares none."""

    def initialize(self, routes: Mapping[str, Route]) -> None:
        self._routes = routes
        self.route_name = next((route.path for route in routes.values()), self.route_name)
        self._token_watch = ExitStack()
        self._has_token_ended = False
        self._task: asyncio.Task[None] | None = None
        self._is_streaming = False
        length = self.request.headers.get("Content-Length", "")
        self._body = RequestBody(int(length) if length.isdecimal() and len(length) < 19 else None)

    @property
    def _connection(self) -> HTTP1Connection:
        assert isinstance(self.request.connection, HTTP1Connection)
        return self.request.connection

    async def prepare(self) -> None:
        # Each route enforces its own size limit, with an error message. Tornado would only hang up.
        self._connection.set_max_body_size(2**63)
        self._task = asyncio.create_task(self._serve())
        self._task.add_done_callback(lambda _: self._body.abandon())
        await self._body.is_wanted.wait()

    async def data_received(self, chunk: bytes) -> None:
        await self._body.put(chunk)

    async def _on_body_end(self, **_: str) -> None:
        await self._body.put(b"")
        assert self._task is not None
        await asyncio.wait([self._task])

    get = post = put = delete = patch = head = options = _on_body_end

    def on_connection_close(self) -> None:
        super().on_connection_close()
        if self._task:
            self._task.cancel()

    def cancel_when_token_ends(self, principal: Principal) -> None:
        """Cancel this request if the principal's token expires or is revoked."""

        def cancel() -> None:
            if self._task and not self._has_token_ended:
                self._has_token_ended = True
                self._task.cancel()

        self._token_watch.enter_context(self.services.access_control.tokens.watch(principal, cancel))

    def _verify_ticket(self, ticket: str, purpose: str, *claims: str) -> Principal:
        """Return the principal of a signed ticket, and tie this request to that principal's token."""
        self.cancel_when_token_ends(principal := self.verify_ticket(ticket, purpose, *claims))
        return principal

    async def respond(self) -> None:
        """Call the endpoint and send its reply."""
        await self._send(await self._call_endpoint())

    async def _respond_here(self) -> None:
        """Respond, or raise to have the request forwarded. The node that serves it then watches the token."""
        with self._token_watch:
            await self.respond()

    def note_streaming(self) -> None:
        self._is_streaming = True

    async def _serve(self) -> None:
        try:
            with self.span():
                await self._respond_or_send_error()
                telemetry.record_response_status(self.get_status())
        except Exception as error:
            # Not even an error reply could be sent. Tornado would finish the request with an empty 200.
            self.log_exception(type(error), error, error.__traceback__)
            self.set_status(500)
            self._connection.close()

    async def _respond_or_send_error(self) -> None:
        try:
            with self._token_watch:
                if forwarder := self.services.forwarder:
                    await forwarder.serve(self, self._respond_here, self._body)
                else:
                    await self.respond()
        except (StreamClosedError, asyncio.CancelledError):
            if self._has_token_ended and not self._is_streaming:
                self.send_request_error(token_invalid_error())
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
            self.send_request_error(as_request_error(error))

    async def _call_endpoint(self) -> Reply:
        """Check the route's permission, build the arguments that its endpoint declares, and call it."""
        if self.request.method == "OPTIONS":
            await self._preflight()
            return None
        route = self._routes.get(self.request.method or "")
        arguments: dict[str, Any] = {
            **self.path_kwargs,
            "manager": self.services.sessions,
            "upload": self._body,
        }
        if route is None:
            await self.authenticate()
            self.set_header("Allow", ", ".join(self._routes))
            raise as_request_error(None, 405)
        if route.permission != "public":
            principal = await self.authenticate()
            if not (route.is_for_users and principal.is_signed_in):
                principal.require(route.permission)
            arguments["principal"] = principal
            # A token may revoke itself, and should hear that it has.
            if route.method != "DELETE":
                self.cancel_when_token_ends(principal)
        parameters = route.needs
        if "upload" not in parameters:
            max_json_bytes = getattr(parameters.get("body"), "max_json_bytes", limits.MAX_JSON_BYTES)
            data = await self._body.read(
                limits.MAX_STDIN_BYTES if parameters.get("body") is bytes else max_json_bytes
            )
            if "body" in parameters:
                arguments["body"] = (
                    data
                    if parameters["body"] is bytes
                    else parse_json(parameters["body"].model_validate_json, data)
                )
        arguments["query"] = parse_query(
            parameters.get("query", self.default_query_model), query_arguments(self)
        )
        if "links" in parameters:
            arguments["links"] = LinkSigner(self.services, arguments["principal"], self.request)
        arguments |= {
            "services": self.services,
            "access_control": self.services.access_control,
            "verify_ticket": self._verify_ticket,
        }
        if "others" in parameters:
            arguments["others"] = OtherNodes(self, arguments["principal"], self._body)
        if "base_url" in parameters:
            arguments["base_url"] = base_url(self.services.settings, self.request)
        if "client" in parameters:
            arguments["client"] = client_of(self.request.remote_ip or "")
        arguments["base_path"] = self.services.settings.base_path
        arguments["headers"] = RequestHeaders(self.request.headers)
        await self.add_endpoint_arguments(arguments)
        return await route.endpoint(**{name: arguments[name] for name in parameters})

    async def add_endpoint_arguments(self, arguments: dict[str, Any]) -> None:
        """Resolve path parameters to the objects that they name, in place. Each protocol has its own."""
        if "session" in arguments:
            arguments["session"] = await self.services.sessions.directory.find(
                arguments["principal"], arguments["session"]
            )

    async def _preflight(self) -> None:
        """Set the headers that answer a CORS preflight."""
        self.require_known_origin()
        await self._body.drain()
        self.set_header("Access-Control-Allow-Methods", ", ".join(self._routes))
        self.set_header("Access-Control-Allow-Headers", _CORS_HEADERS)
        self.set_header("Access-Control-Max-Age", 600)

    async def _send(self, reply: Reply) -> None:
        if isinstance(reply, JsonReply | EventStreamReply) and reply.location:
            self.set_header("Location", self.services.settings.base_path + reply.location)
        match reply:
            case None | EmptyReply():
                self.set_status(reply.status if reply else 204)
                self.finish()
            case JsonReply(document, status):
                for name, value in reply.headers.items():
                    self.set_header(name, value)
                self.send_json(
                    status, document.model_dump_json() if isinstance(document, BaseModel) else document
                )
            case EventStreamReply(log, pages):
                await self._send_stream(
                    StreamReply(log, "text/event-stream", _as_server_sent_events(pages), b":\n\n")
                )
            case StreamReply():
                await self._send_stream(reply)
            case DownloadReply(open_file):
                async with open_file as (entry, chunks):
                    self.set_header("Content-Length", max(entry.size, 0))
                    await self._send_file(entry.name, "application/octet-stream", chunks)
                self.finish()
            case ArchiveReply(open_archive):
                async with open_archive as archive:
                    # A proxy that buffered it would spool gigabytes to its disk.
                    self.set_header("X-Accel-Buffering", "no")
                    await self._send_file(archive.name, ZIP, archive.chunks)
                self.finish()
            case GeneratedFileReply(name, content_type, chunks):
                await self._send_file(name, content_type, chunks)
                self.finish()
            case RedirectReply(url):
                self.set_header("Referrer-Policy", "no-referrer")
                self.redirect(url, status=303)
            case BytesReply(content_type, content):
                self.set_header("Content-Type", content_type)
                self.finish(content)

    async def _send_stream(self, stream: StreamReply) -> None:
        """Send a streaming reply. An error before the first chunk still gets an ordinary error reply."""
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

    async def _keep_alive(self, keepalive: bytes) -> None:
        """Send `keepalive` at intervals, as proxies drop a quiet connection.

        Tornado tracks one flush at a time, so nothing is sent during another.
        """
        try:
            while True:
                await asyncio.sleep(_KEEPALIVE_S)
                if not self._connection.stream.writing():
                    self.write(keepalive)
                    self.flush().add_done_callback(lambda flushed: flushed.exception())
        except Exception as error:
            # Hang up now, so that the client reconnects before a proxy silently drops the stream.
            self.log_exception(type(error), error, error.__traceback__)
            assert self._task is not None
            self._task.cancel()

    async def _send_file(self, name: str, content_type: str, chunks: AsyncIterator[bytes]) -> None:
        # With the headers that every reply has, a browser saves the file and never renders or runs it.
        self.set_header("Content-Type", content_type)
        self.set_header("Content-Disposition", f"attachment; filename*=UTF-8''{quote(name[:255], safe='')}")
        self._is_streaming = True
        async for chunk in chunks:
            self.write(chunk)
            try:
                await asyncio.wait_for(self.flush(), limits.CLIENT_IDLE_TIMEOUT_S)
            except TimeoutError:
                raise ClientStalled from None
