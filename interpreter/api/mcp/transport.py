"""MCP's HTTP endpoint: each POST gets one JSON reply, or a stream if it asks for progress."""

import asyncio
import codecs
import re
import secrets
from contextlib import suppress
from dataclasses import dataclass

from pydantic import Field
from pydantic_core import from_json, to_json

from interpreter.api.base_handlers import Services
from interpreter.api.mcp import progress, protocol
from interpreter.api.mcp.protocol import JsonRpcError, Message
from interpreter.api.mcp.tools import McpTools
from interpreter.api.other_nodes import OtherNodes
from interpreter.api.request_body import RequestBody
from interpreter.api.route_handler import RouteHandler
from interpreter.api.routing import EmptyReply, JsonReply, Query, Reply, RequestHeaders, Routes, json_reply
from interpreter.api.signed_links import LinkSigner
from interpreter.api.tools import catalog
from interpreter.common import limits
from interpreter.errors import RequestError
from interpreter.models import Identifier
from interpreter.policy.roles import Principal
from interpreter.sessions import messages
from interpreter.sessions.idempotency import SentKey

routes = Routes()
_CANCEL_S = 5
_HTTP_STATUS = {protocol.METHOD_NOT_FOUND: 404, protocol.CANCELLED: 200}
# What HTTP libraries that scripts use send as their User-Agent. None of them gives up after a minute.
_SCRIPT_AGENT = re.compile(r"$|python|tornado|curl|wget|go-http-client", re.IGNORECASE)


class McpHandler(RouteHandler):
    """The handler of /mcp, which sends HTTP-level errors as JSON-RPC errors."""

    def format_error(self, error: RequestError) -> bytes:
        message = "This server takes MCP by POST only." if error.status == 405 else error.message
        return to_json(JsonRpcError(protocol.REFUSED, message, {"code": error.code}).as_reply(None))


class McpQuery(Query):
    """The query of /mcp: the default session, the image of new sessions, and how long a call may take."""

    default_session: Identifier | None = None
    image: Identifier | None = None
    wait_s: float | None = Field(None, gt=0, le=limits.MAX_TOOL_WAIT_S)
    org: Identifier | None = None
    """The organisation whose issuer a host with no token is sent to."""


@routes.add("POST", "/mcp", "run", {})
async def post_message(
    services: Services,
    principal: Principal,
    links: LinkSigner,
    pinned: str | None,
    query: McpQuery,
    headers: RequestHeaders,
    upload: RequestBody,
    others: OtherNodes,
) -> Reply:
    """Answer one JSON-RPC message, or a batch of them."""
    default_session = query.default_session or principal.session_id
    tools = McpTools(
        services, principal, links, pinned, default_session, query.image, _deadline(query, headers)
    )
    dispatcher = _Dispatcher(tools, headers, others)
    try:
        document = from_json((await upload.read(limits.MAX_JSON_BYTES)).removeprefix(codecs.BOM_UTF8))
    except ValueError as error:
        return json_reply(
            JsonRpcError(protocol.PARSE_ERROR, f"The body is not JSON: {error}.").as_reply(None), 400
        )
    if not isinstance(document, list):
        if headers.wants_events and (request := _request_with_progress(document)):
            return await progress.reply_with_progress(dispatcher.reply_to(document), tools.watched, request)
        return await dispatcher.reply_to(document)
    if not 0 < len(document) <= limits.MAX_MCP_BATCH or headers.idempotency_key:
        why = f"A batch has 1 to {limits.MAX_MCP_BATCH} messages, and no Idempotency-Key."
        return json_reply(JsonRpcError(protocol.INVALID_REQUEST, why).as_reply(None), 400)
    answers = [answer for item in document if (answer := await dispatcher.answer_in_batch(item))]
    return JsonReply(b"[%s]" % b",".join(answers)) if answers else EmptyReply(202)


def _deadline(query: McpQuery, headers: RequestHeaders) -> float | None:
    """Return when to answer with the output so far, or None to wait for the job's end.

    A model can ask for the rest, but a script would take that output for the result.
    """
    if query.wait_s is None and _SCRIPT_AGENT.match(headers.user_agent):
        return None
    # The client of a repeated request has been waiting since the first.
    key = headers.idempotency_key
    waited_s = (key.age_s or 0) if isinstance(key, SentKey) else 0
    return asyncio.get_running_loop().time() + (query.wait_s or catalog.DEFAULT_WAIT_S) - waited_s


def _request_with_progress(document: object) -> Message | None:
    with suppress(JsonRpcError):
        if (message := Message.parse(document)).progress_token is not None:
            return message
    return None


@dataclass(frozen=True)
class _Dispatcher:
    """The dispatcher of one HTTP request's JSON-RPC messages to MCP's methods."""

    tools: McpTools
    headers: RequestHeaders
    others: OtherNodes

    async def answer_in_batch(self, document: object) -> bytes:
        """Return the answer to one message of a batch, which is empty for a notification."""
        # Forwarding the whole batch would run its earlier calls again.
        if (
            self.others.exist
            and isinstance(document, dict)
            and document.get("method") != "notifications/cancelled"
        ):
            return await self.others.send_alone(to_json(document))
        reply = await self.reply_to(document)
        return reply.document if isinstance(reply, JsonReply) and isinstance(reply.document, bytes) else b""

    async def reply_to(self, document: object) -> JsonReply | EmptyReply:
        request_id, version = None, protocol.STATELESS_VERSIONS[0]
        try:
            message = Message.parse(document)
            request_id = message.id
            version = message.version(self.headers.get("MCP-Protocol-Version"))
            self._require_matching_headers(message)
            if message.method == "notifications/cancelled":
                await self._cancel(message)
            if message.id is None or message.method is None:
                return EmptyReply(202)
            answer = to_json(message.result_reply(await self._result(message, version), version))
        except JsonRpcError as error:
            # To clients of earlier revisions, a 404 means that their connection has expired.
            status = _HTTP_STATUS.get(error.code, 400) if version in protocol.STATELESS_VERSIONS else 200
            return json_reply(error.as_reply(request_id), status)
        # This id only tells one client's request ids from another's, for cancellation.
        connection = {"Mcp-Session-Id": secrets.token_hex(16)} if message.method == "initialize" else {}
        return JsonReply(answer, headers=connection)

    def _require_matching_headers(self, message: Message) -> None:
        """Refuse Mcp-Method or Mcp-Name if it differs from the body.

        A gateway may have routed or allowed the request by these headers.
        """
        name = message.param("name") if message.method == "tools/call" else None
        for header, actual in (("Mcp-Method", message.method), ("Mcp-Name", name)):
            if actual and self.headers.get(header, actual) != actual:
                raise JsonRpcError(protocol.HEADER_MISMATCH, f"The {header} header differs from the body.")

    async def _result(self, message: Message, version: str) -> messages.Json:
        match message.method:
            case "initialize":
                return protocol.initialize_result(message.param("protocolVersion"))
            case "server/discover":
                return protocol.discover_result()
            case "ping":
                return {}
            case "tools/list":
                cache_hints = protocol.CACHE_HINTS if version in protocol.STATELESS_VERSIONS else {}
                return {"tools": await self.tools.list_all(), **cache_hints}
            case "tools/call":
                return await self._call(message, version)
        raise JsonRpcError(
            protocol.METHOD_NOT_FOUND, f"This server has tools only, and no {str(message.method)[:80]}."
        )

    def _call_key(self, request_id: object) -> tuple[str, str, str | int] | None:
        """Return a call's key in `Services.mcp_calls`, or None if it cannot be cancelled by id."""
        connection = self.headers.get("Mcp-Session-Id")
        if connection and isinstance(request_id, str | int):
            return self.tools.principal.token_id, connection, request_id
        return None

    async def _cancel(self, notification: Message) -> None:
        if (key := self._call_key(notification.param("requestId"))) is None:
            return
        if task := self.tools.services.mcp_calls.get(key):
            task.cancel()
        else:
            await self.others.repeat(_CANCEL_S, body=to_json(notification))

    async def _call(self, message: Message, version: str) -> messages.Json:
        """Run a tool call, in a task that `notifications/cancelled` can cancel if the call has a key."""
        name, arguments = message.param("name"), message.param("arguments")
        call = self.tools.call(name, arguments, self.headers.idempotency_key, version)
        if (key := self._call_key(message.id)) is None:
            return await call
        running_calls = self.tools.services.mcp_calls
        task = running_calls[key] = asyncio.create_task(call)
        try:
            return await task
        except asyncio.CancelledError:
            if (current := asyncio.current_task()) and current.cancelling():
                raise
            raise JsonRpcError(protocol.CANCELLED, "The request was cancelled.") from None
        finally:
            running_calls.pop(key, None)
