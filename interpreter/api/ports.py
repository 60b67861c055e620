"""A service inside a session, on an origin of its own: PORT-SESSION.ports_domain.

The service is untrusted. It never sees its ticket, and no route of the API answers on its origin.
"""

import asyncio
import re
from contextlib import closing, suppress
from http.client import responses
from typing import Any
from urllib.parse import unquote

import h11
from tornado.httputil import HTTPInputError
from tornado.iostream import IOStream, StreamClosedError

from interpreter.api.handler import RouteHandler
from interpreter.api.links import PORT, TICKET_PARAMETER, port_origin, session_of
from interpreter.common import limits
from interpreter.egress import wire
from interpreter.egress.wire import Peer, Stream
from interpreter.errors import BadGateway, Forbidden, Invalid, Unauthorized

_TICKET_HEADER = "X-Cellblock-Ticket"
_IN_URL = re.compile(rf"(?:^|(?<=[?&])){TICKET_PARAMETER}=([^&#]*)&?")
_FOR_SIBLINGS = re.compile(rb";\s*domain\s*=[^;]*", re.IGNORECASE)
# A browser would apply these beyond the service's own pages.
_NOT_FROM_A_SERVICE = (
    b"clear-site-data",
    b"service-worker-allowed",
    b"strict-transport-security",
    b"alt-svc",
)
_CHUNK_BYTES = 256 * limits.KIB


def host_pattern(domain: str) -> str:
    return rf"([0-9]{{1,5}})-([0-9a-f-]{{36}})\.{re.escape(domain)}\.?"


def _without_ticket(url: str) -> str:
    return _IN_URL.sub("", url).rstrip("?&") if _IN_URL.search(url) else url


class PortHandler(RouteHandler):
    route_name = "(a session's port)"

    def initialize(self, **_: Any) -> None:  # type: ignore[override]
        super().initialize({})

    def _cookies(self) -> tuple[list[str], list[str]]:
        """The tickets, and all that are the service's own."""
        header = "; ".join(self.request.headers.get_list("Cookie"))
        pairs = [pair.strip() for pair in header.split(";") if pair.strip()]
        tickets = [pair.partition("=")[2] for pair in pairs if pair.startswith(f"{self._cookie_name}=")]
        return tickets, [pair for pair in pairs if TICKET_PARAMETER not in pair.partition("=")[0]]

    @property
    def _is_secure(self) -> bool:
        return self._origin.startswith("https:")

    @property
    def _cookie_name(self) -> str:
        """With the prefix, a browser lets no sibling origin set it."""
        return "__Host-" * self._is_secure + TICKET_PARAMETER

    def _ticket(self) -> str:
        request = self.request
        if in_url := _IN_URL.search(request.query):
            return unquote(in_url[1])
        if _TICKET_HEADER in request.headers:
            return request.headers[_TICKET_HEADER]
        if not (cookies := self._cookies()[0]):
            raise Unauthorized("token_missing", "Open the URL that POST /v1/sessions/{s}/ports gave.")
        # A browser adds the cookie by itself, also when another session's page makes the request.
        is_foreign = request.headers.get("Sec-Fetch-Site", "none") not in ("same-origin", "none")
        is_visit = request.method == "GET" and request.headers.get("Sec-Fetch-Mode") == "navigate"
        if request.headers.get("Origin", self._origin) != self._origin or (is_foreign and not is_visit):
            raise Forbidden("origin_not_allowed", "Other pages must put the ticket in the URL.")
        return cookies[-1]

    async def answer(self) -> None:
        services, request = self.services, self.request
        named = re.fullmatch(host_pattern(services.settings.ports_domain), request.host_name)
        assert named is not None
        port, session_id = int(named[1]), named[2]
        self._origin = port_origin(services.settings, request, session_id, port)
        ticket = self._ticket()
        session = session_of(services, self._redeem(ticket, PORT, session_id, str(port)), session_id)
        if "Service-Worker" in request.headers:
            raise Forbidden("not_supported", "A service worker would see the tickets of later visits.")
        if (
            _IN_URL.search(request.query)
            and request.method == "GET"
            and "text/html" in request.headers.get("Accept", "")
        ):
            await self._move_into_cookie(ticket)
            return
        async with session.ports.connect(port) as stream:
            await self._relay(Peer(h11.CLIENT, stream))

    async def _move_into_cookie(self, ticket: str) -> None:
        """The page could read it in its own address."""
        await self._body.drain()
        framed = "SameSite=None; Secure; Partitioned" if self._is_secure else "SameSite=Lax"
        self.set_header("Set-Cookie", f"{self._cookie_name}={ticket}; Path=/; HttpOnly; {framed}")
        self.set_header("Referrer-Policy", "no-referrer")
        self.redirect(self._origin + _without_ticket(self._target), status=303)

    @property
    def _target(self) -> str:
        uri = self.request.uri or ""
        return uri if uri.startswith("/") else "/"

    @property
    def _is_upgrade(self) -> bool:
        return self.request.headers.get("Upgrade", "").lower() == "websocket"

    def _request(self) -> h11.Request:
        given = self.request.headers
        raw = [(name.encode("latin-1"), value.encode("latin-1")) for name, value in given.get_all()]
        headers = wire.without(wire.end_to_end(raw), b"cookie", b"referer", _TICKET_HEADER.lower().encode())
        own = {
            "Host": self.request.host,
            "Cookie": "; ".join(self._cookies()[1]),
            "Referer": _without_ticket(given.get("Referer", "")),
            **(
                {"Connection": "Upgrade", "Upgrade": "websocket"}
                if self._is_upgrade
                else {"Connection": "close"}
            ),
        }
        headers += [(name.encode(), value.encode("latin-1")) for name, value in own.items() if value]
        target = _without_ticket(self._target).encode("latin-1")
        try:
            return h11.Request(
                method=str(self.request.method), target=target, headers=[*headers, *wire.framing(raw)]
            )
        except h11.LocalProtocolError:
            raise Invalid(
                "invalid_request", "The URL or a header has characters that HTTP forbids."
            ) from None

    def _reply_headers(self, reply: h11.Response | h11.InformationalResponse) -> wire.Headers:
        headers = wire.without(wire.end_to_end(reply.headers.raw_items()), *_NOT_FROM_A_SERVICE)
        cookies = (
            value for value in wire.values(headers, b"set-cookie") if TICKET_PARAMETER.encode() not in value
        )
        own = [(b"Set-Cookie", _FOR_SIBLINGS.sub(b"", cookie)) for cookie in cookies]
        return [*wire.without(headers, b"set-cookie"), *own]

    async def _relay(self, service: Peer) -> None:
        request = self._request()

        async def send() -> None:
            # If the service has hung up, its reply or the lack of one will say so.
            with suppress(OSError):
                await service.send(request)
                async for chunk in self._body.chunks():
                    await service.send(h11.Data(chunk))
                await service.send(h11.EndOfMessage())
            await asyncio.Event().wait()

        try:
            await wire.race(self._pass_reply(service), send())
        except StreamClosedError:
            raise
        except (OSError, h11.ProtocolError):
            raise BadGateway("port_failed", "The service broke off, or did not answer in HTTP.") from None

    async def _pass_reply(self, service: Peer) -> None:
        async with asyncio.timeout(limits.EGRESS_SILENCE_S):
            while (
                isinstance(reply := await service.receive(), h11.InformationalResponse)
                and reply.status_code != 101
            ):
                pass
        if isinstance(reply, h11.InformationalResponse):
            await self._switch(reply, service.rest())
            return
        if not isinstance(reply, h11.Response):
            raise ConnectionResetError
        self._take_head(reply)
        self._is_streaming = True
        self._connection.stream.set_nodelay(True)
        await self.flush()
        while chunk := await service.body_chunk():
            self.write(chunk)
            await asyncio.wait_for(self.flush(), limits.CLIENT_SILENCE_S)
        self.finish()

    def _take_head(self, reply: h11.Response) -> None:
        for name in list(self._headers):
            self.clear_header(name)
        self.set_status(reply.status_code, responses.get(reply.status_code, "Unknown"))
        length = wire.declared_length(reply.headers.raw_items())
        if length is not None and reply.status_code not in (204, 304):
            self.set_header("Content-Length", length)
        try:
            for raw_name, value in self._reply_headers(reply):
                self.add_header(raw_name.decode(), value)
        except (ValueError, HTTPInputError):
            self.clear()
            raise BadGateway("port_failed", "The service sent a header that HTTP forbids.") from None

    async def _switch(self, reply: h11.InformationalResponse, service: Stream) -> None:
        await self._body.drain()
        headers = [(b"Connection", b"Upgrade"), (b"Upgrade", b"websocket"), *self._reply_headers(reply)]
        self._is_streaming = True
        with closing(self.detach()) as client, suppress(OSError):
            client.set_nodelay(True)
            lines = [b"HTTP/1.1 101 Switching Protocols", *(b": ".join(header) for header in headers)]
            await client.write(b"\r\n".join([*lines, b"", b""]))
            await wire.race(_inward(client, service), _outward(service, client))


async def _inward(client: IOStream, service: Stream) -> None:
    while True:
        await service.write(await client.read_bytes(_CHUNK_BYTES, partial=True))


async def _outward(service: Stream, client: IOStream) -> None:
    while data := await service.read():
        await client.write(data)
