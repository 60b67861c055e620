"""The ports on which a session's processes listen, and a proxy to them for Open WebUI's preview."""

from contextlib import AsyncExitStack
from weakref import WeakKeyDictionary

import h11

from interpreter.api import relaying
from interpreter.api.open_terminal.caller import Caller, acting_for
from interpreter.api.open_terminal.handlers import PAGE_POLICY, OpenTerminalHandler
from interpreter.api.port_proxy import PortHandler
from interpreter.api.routing import JsonReply, Routes, json_reply
from interpreter.egress import http1
from interpreter.egress.http1 import HttpConnection
from interpreter.errors import BadGateway, Conflict, Invalid, NotFound
from interpreter.sessions.session import Session

routes = Routes()
PROXY_PATH_REGEX = "/proxy/(?P<port>[0-9]{1,9})/.*"
_MAX_PORT = 65535
# No other header passes. A request's hold Open WebUI's token, and a reply's would apply to its origin.
_REQUEST_HEADERS = (b"accept", b"accept-language", b"content-type", b"range")
_REPLY_HEADERS = (
    b"accept-ranges",
    b"allow",
    b"content-disposition",
    b"content-encoding",
    b"content-language",
    b"content-range",
    b"content-type",
    b"location",
)
_OWN_HEADERS = [
    (b"Cache-Control", b"no-store"),
    (b"Content-Security-Policy", PAGE_POLICY.encode()),
    (b"X-Content-Type-Options", b"nosniff"),
]
_audited_ports: WeakKeyDictionary[Session, set[int]] = WeakKeyDictionary()


@routes.add("GET", "/ports", "read", {})
async def list_ports(caller: Caller) -> JsonReply:
    """List the ports. Open WebUI asks every few seconds, which must not keep a session awake."""
    # A session is frozen only if nothing in it runs, so no service could be answering.
    if (session := caller.session) is None or session.is_frozen:
        return json_reply({"ports": []})
    try:
        return json_reply(await session.files.query("listening_ports", wake=False))
    except Conflict as error:
        if error.code != "session_hibernated":
            raise
        return json_reply({"ports": []})


def _only(headers: http1.Headers, names: tuple[bytes, ...]) -> http1.Headers:
    return [(name, value) for name, value in headers if name.lower() in names]


class ProxyHandler(OpenTerminalHandler, PortHandler):
    """The handler that passes a request on to a port of the caller's session. The service is untrusted."""

    route_name = "/proxy/{port}"

    async def respond(self) -> None:
        (principal := await self.authenticate()).require("run")
        self.cancel_when_token_ends(principal)
        scope, port = self.path_kwargs["scope"], int(self.path_kwargs["port"])
        caller = Caller(self.services.sessions, acting_for(principal, self.request.headers, scope), scope)
        await caller.look_up()
        if not 0 < port <= _MAX_PORT:
            raise Invalid("invalid_request", f"A port is a number from 1 to {_MAX_PORT}.")
        closed = NotFound("port_closed", f"Nothing listens on port {port}. Start the service first.")
        if (session := caller.session) is None:
            raise closed
        session.ports.require_exposable(port)
        async with AsyncExitStack() as stack:
            try:
                stream = await stack.enter_async_context(session.ports.connect(port))
            except BadGateway:
                raise closed from None
            # One record stands for a page and all that it loads, as one does for a link.
            if port not in (audited := _audited_ports.setdefault(session, set())):
                await session.ports.record_link(caller.principal, port, None)
                audited.add(port)
            await self._relay(HttpConnection(h11.CLIENT, stream))

    def _upstream_request(self) -> h11.Request:
        request, port = self.request, self.path_kwargs["port"]
        prefix = f"/open-terminal/{self.path_kwargs['scope']}/proxy/{port}"
        raw = relaying.raw_headers(request)
        headers = [(b"Host", f"localhost:{port}".encode()), (b"Connection", b"close")]
        headers += _only(raw, _REQUEST_HEADERS) + http1.framing_headers(raw)
        return relaying.build_request(request.method, str(request.uri).partition(prefix)[2], headers)

    def _reply_headers(self, reply: h11.Response | h11.InformationalResponse) -> http1.Headers:
        return _only(list(reply.headers.raw_items()), _REPLY_HEADERS) + _OWN_HEADERS
