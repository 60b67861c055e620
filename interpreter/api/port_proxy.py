"""The reverse proxy to a service inside a session, on an origin of its own: PORT-SESSION.ports_domain.

The service is untrusted. It never sees its ticket, and no route of the API answers on its origin.
"""

import asyncio
import re
from typing import Any
from urllib.parse import unquote

import h11
from tornado.httputil import HTTPInputError
from tornado.iostream import StreamClosedError

from interpreter.api import relaying
from interpreter.api.route_handler import RouteHandler
from interpreter.api.signed_links import PORT_PURPOSE, TICKET_PARAMETER, open_session_for_link, port_origin
from interpreter.common import limits
from interpreter.egress import http1
from interpreter.egress.http1 import HttpConnection
from interpreter.errors import BadGateway, Forbidden, Unauthorized

_TICKET_HEADER = "X-Cellblock-Ticket"
_TICKET_IN_URL = re.compile(rf"(?:^|(?<=[?&])){TICKET_PARAMETER}=([^&#]*)&?")
_COOKIE_DOMAIN = re.compile(rb";\s*domain\s*=[^;]*", re.IGNORECASE)
# A browser would apply these headers beyond the service's own pages.
_BLOCKED_RESPONSE_HEADERS = (
    b"clear-site-data",
    b"service-worker-allowed",
    b"strict-transport-security",
    b"alt-svc",
)


def host_pattern(domain: str) -> str:
    """Return the regex of a port's host name. Its groups are the port and the session's id."""
    return rf"([0-9]{{1,5}})-([0-9a-f-]{{36}})\.{re.escape(domain)}\.?"


def _without_ticket(url: str) -> str:
    return _TICKET_IN_URL.sub("", url).rstrip("?&") if _TICKET_IN_URL.search(url) else url


class PortHandler(RouteHandler):
    """The handler that checks a port's ticket, and proxies HTTP or a WebSocket to the service."""

    route_name = "(a session's port)"

    def initialize(self, **_: Any) -> None:  # type: ignore[override]
        super().initialize({})

    def _cookies(self) -> tuple[list[str], list[str]]:
        """Split the request's cookies into our tickets and the service's own cookies."""
        header = "; ".join(self.request.headers.get_list("Cookie"))
        pairs = [pair.strip() for pair in header.split(";") if pair.strip()]
        tickets = [pair.partition("=")[2] for pair in pairs if pair.startswith(f"{self._cookie_name}=")]
        return tickets, [pair for pair in pairs if TICKET_PARAMETER not in pair.partition("=")[0]]

    @property
    def _is_secure(self) -> bool:
        return self._origin.startswith("https:")

    @property
    def _cookie_name(self) -> str:
        """The name of the ticket's cookie. With `__Host-`, a browser lets no sibling origin set it."""
        return "__Host-" * self._is_secure + TICKET_PARAMETER

    def _ticket(self) -> str:
        """Return the request's ticket: from the URL, else the header, else the cookie."""
        request = self.request
        if in_url := _TICKET_IN_URL.search(request.query):
            return unquote(in_url[1])
        if _TICKET_HEADER in request.headers:
            return request.headers[_TICKET_HEADER]
        if not (cookies := self._cookies()[0]):
            raise Unauthorized("token_missing", "Open the URL that POST /v1/sessions/{s}/ports gave.")
        # A browser adds the cookie by itself, also when another session's page makes the request.
        is_cross_origin = request.headers.get("Sec-Fetch-Site", "none") not in ("same-origin", "none")
        is_navigation = request.method == "GET" and request.headers.get("Sec-Fetch-Mode") == "navigate"
        if request.headers.get("Origin", self._origin) != self._origin or (
            is_cross_origin and not is_navigation
        ):
            raise Forbidden("origin_not_allowed", "Other pages must put the ticket in the URL.")
        return cookies[-1]

    async def respond(self) -> None:
        services, request = self.services, self.request
        host_match = re.fullmatch(host_pattern(services.settings.ports_domain), request.host_name)
        assert host_match is not None
        port, session_id = int(host_match[1]), host_match[2]
        self._origin = port_origin(services.settings, request, session_id, port)
        ticket = self._ticket()
        session = await open_session_for_link(
            services, self._verify_ticket(ticket, PORT_PURPOSE, session_id, str(port)), session_id
        )
        if "Service-Worker" in request.headers:
            raise Forbidden("not_supported", "A service worker would see the tickets of later visits.")
        if (
            _TICKET_IN_URL.search(request.query)
            and request.method == "GET"
            and "text/html" in request.headers.get("Accept", "")
        ):
            await self._move_ticket_to_cookie(ticket)
            return
        async with session.ports.connect(port) as stream:
            await self._relay(HttpConnection(h11.CLIENT, stream))

    async def _move_ticket_to_cookie(self, ticket: str) -> None:
        """Set the ticket as a cookie and redirect, as the page could read it in its own URL."""
        await self._body.drain()
        same_site = "SameSite=None; Secure; Partitioned" if self._is_secure else "SameSite=Lax"
        self.set_header("Set-Cookie", f"{self._cookie_name}={ticket}; Path=/; HttpOnly; {same_site}")
        self.set_header("Referrer-Policy", "no-referrer")
        self.redirect(self._origin + _without_ticket(self._target), status=303)

    @property
    def _target(self) -> str:
        uri = self.request.uri or ""
        return uri if uri.startswith("/") else "/"

    def _upstream_request(self) -> h11.Request:
        """Build the request for the service, without the ticket, a node's proof or hop-by-hop headers."""
        request, raw = self.request, relaying.raw_headers(self.request)
        own = (_TICKET_HEADER.lower().encode(), b"cellblock-forwarded")
        headers = http1.without_headers(http1.end_to_end_headers(raw), b"cookie", b"referer", *own)
        rewritten = {
            "Host": request.host,
            "Cookie": "; ".join(self._cookies()[1]),
            "Referer": _without_ticket(request.headers.get("Referer", "")),
        }
        headers += [(name.encode(), value.encode("latin-1")) for name, value in rewritten.items() if value]
        headers += relaying.UPGRADE_HEADERS if relaying.is_upgrade(request) else [(b"Connection", b"close")]
        return relaying.build_request(
            request.method, _without_ticket(self._target), headers + http1.framing_headers(raw)
        )

    def _reply_headers(self, reply: h11.Response | h11.InformationalResponse) -> http1.Headers:
        """Return the service's response headers, without any that reach beyond its own origin."""
        headers = http1.without_headers(
            http1.end_to_end_headers(reply.headers.raw_items()), *_BLOCKED_RESPONSE_HEADERS
        )
        cookies = (
            value
            for value in http1.header_values(headers, b"set-cookie")
            if TICKET_PARAMETER.encode() not in value
        )
        rewritten = [(b"Set-Cookie", _COOKIE_DOMAIN.sub(b"", cookie)) for cookie in cookies]
        return [*http1.without_headers(headers, b"set-cookie"), *rewritten]

    async def _relay(self, service: HttpConnection) -> None:
        """Send the request to the service while relaying its reply to the client."""
        request = self._upstream_request()
        try:
            await http1.race(
                self._relay_reply(service), relaying.send_and_wait(service, request, self._body.chunks())
            )
        except StreamClosedError:
            raise
        except (OSError, h11.ProtocolError):
            raise BadGateway("port_failed", "The service broke off, or did not answer in HTTP.") from None

    async def _relay_reply(self, service: HttpConnection) -> None:
        async with asyncio.timeout(limits.EGRESS_IDLE_TIMEOUT_S):
            reply = await relaying.receive_reply(service)
        if isinstance(reply, h11.InformationalResponse):
            await self._body.drain()
            await relaying.switch_protocols(self, self._reply_headers(reply), service.raw_stream())
            return
        try:
            relaying.copy_head(self, reply, self._reply_headers(reply))
        except (ValueError, HTTPInputError):
            self.clear()
            raise BadGateway("port_failed", "The service sent a header that HTTP forbids.") from None
        await relaying.stream_body(self, service)
