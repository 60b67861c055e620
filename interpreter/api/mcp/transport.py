"""One POST, one JSON reply."""

import asyncio
import codecs
import secrets
from dataclasses import dataclass

from pydantic_core import from_json, to_json

from interpreter.api.base import Services
from interpreter.api.bodies import Body
from interpreter.api.handler import RouteHandler
from interpreter.api.links import Links
from interpreter.api.mcp import protocol
from interpreter.api.mcp.protocol import Fault, Message
from interpreter.api.mcp.tools import Toolbox
from interpreter.api.routing import Empty, Json, Query, Reply, RequestHeaders, Routes, reply
from interpreter.common import limits
from interpreter.errors import RequestError
from interpreter.models import Identifier
from interpreter.policy.roles import Principal
from interpreter.sessions import messages

routes = Routes()
_HTTP_STATUS = {protocol.METHOD_NOT_FOUND: 404, protocol.CANCELLED: 200}


class McpHandler(RouteHandler):
    def describe(self, error: RequestError) -> bytes:
        message = "This server takes MCP by POST only." if error.status == 405 else error.message
        return to_json(Fault(protocol.REFUSED, message, {"code": error.code}).as_reply(None))


class McpQuery(Query):
    default_session: Identifier | None = None
    image: Identifier | None = None


@routes.add("POST", "/mcp", "run", {})
async def post_message(
    services: Services,
    principal: Principal,
    links: Links,
    pinned: str | None,
    query: McpQuery,
    headers: RequestHeaders,
    upload: Body,
) -> Reply:
    default = query.default_session or principal.session_id
    toolbox = Toolbox(services, principal, links, pinned, default, query.image)
    exchange = _Exchange(toolbox, headers)
    try:
        document = from_json((await upload.read(limits.MAX_JSON_BYTES)).removeprefix(codecs.BOM_UTF8))
    except ValueError as error:
        return reply(Fault(protocol.PARSE_ERROR, f"The body is not JSON: {error}.").as_reply(None), 400)
    if not isinstance(document, list):
        return await exchange.reply_to(document)
    if not 0 < len(document) <= limits.MAX_MCP_BATCH or headers.idempotency_key:
        why = f"A batch has 1 to {limits.MAX_MCP_BATCH} messages, and no Idempotency-Key."
        return reply(Fault(protocol.INVALID_REQUEST, why).as_reply(None), 400)
    replies = [await exchange.reply_to(item) for item in document]
    answers = [answer.document for answer in replies if isinstance(answer, Json)]
    return Json(b"[%s]" % b",".join(a for a in answers if isinstance(a, bytes))) if answers else Empty(202)


@dataclass(frozen=True)
class _Exchange:
    toolbox: Toolbox
    headers: RequestHeaders

    async def reply_to(self, document: object) -> Json | Empty:
        request_id, version = None, protocol.STATELESS[0]
        try:
            message = Message.parse(document)
            request_id = message.id
            version = message.version(self.headers.get("MCP-Protocol-Version"))
            self._require_true_headers(message)
            if message.method == "notifications/cancelled":
                self._cancel(message.param("requestId"))
            if message.id is None or message.method is None:
                return Empty(202)
            answer = to_json(message.answer(await self._result(message, version), version))
        except Fault as fault:
            # To earlier clients, a 404 means that their connection has expired.
            status = _HTTP_STATUS.get(fault.code, 400) if version in protocol.STATELESS else 200
            return reply(fault.as_reply(request_id), status)
        # It only tells one client's request ids from another's, for cancelling.
        connection = {"Mcp-Session-Id": secrets.token_hex(16)} if message.method == "initialize" else {}
        return Json(answer, headers=connection)

    def _require_true_headers(self, message: Message) -> None:
        """A gateway may have routed or allowed it by these."""
        name = message.param("name") if message.method == "tools/call" else None
        for header, actual in (("Mcp-Method", message.method), ("Mcp-Name", name)):
            if actual and self.headers.get(header, actual) != actual:
                raise Fault(protocol.HEADER_MISMATCH, f"The {header} header differs from the body.")

    async def _result(self, message: Message, version: str) -> messages.Json:
        match message.method:
            case "initialize":
                return protocol.greeting(message.param("protocolVersion"))
            case "server/discover":
                return protocol.discovery()
            case "ping":
                return {}
            case "tools/list":
                freshness = protocol.FRESH_FOR_A_MINUTE if version in protocol.STATELESS else {}
                return {"tools": await self.toolbox.list_all(), **freshness}
            case "tools/call":
                return await self._call(message, version)
        raise Fault(
            protocol.METHOD_NOT_FOUND, f"This server has tools only, and no {str(message.method)[:80]}."
        )

    def _place(self, request_id: object) -> tuple[str, str, str | int] | None:
        connection = self.headers.get("Mcp-Session-Id")
        if connection and isinstance(request_id, str | int):
            return self.toolbox.principal.token_id, connection, request_id
        return None

    def _cancel(self, request_id: object) -> None:
        if (place := self._place(request_id)) and (task := self.toolbox.services.mcp_calls.get(place)):
            task.cancel()

    async def _call(self, message: Message, version: str) -> messages.Json:
        name, arguments = message.param("name"), message.param("arguments")
        call = self.toolbox.call(name, arguments, self.headers.idempotency_key, version)
        if (place := self._place(message.id)) is None:
            return await call
        under_way = self.toolbox.services.mcp_calls
        task = under_way[place] = asyncio.create_task(call)
        try:
            return await task
        except asyncio.CancelledError:
            if (own := asyncio.current_task()) and own.cancelling():
                raise
            raise Fault(protocol.CANCELLED, "The request was cancelled.") from None
        finally:
            under_way.pop(place, None)
