"""The proxy's handling of one connection from a sandbox: requests, tunnels, and requests in a tunnel."""

import asyncio
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, closing, suppress
from dataclasses import replace
from http import HTTPStatus
from typing import NamedTuple

import h11

from interpreter.common import limits
from interpreter.egress import http1, request_parsing, tls
from interpreter.egress.aws.error_replies import error_reply
from interpreter.egress.exchange import Exchange, OutboundRequest
from interpreter.egress.http1 import HttpConnection, PrefixedStream, Stream
from interpreter.egress.placeholders import find_placeholders
from interpreter.egress.preparation import prepare
from interpreter.egress.request_record import (
    EgressAuditor,
    EgressContext,
    EgressError,
    RequestRecord,
    TrafficMeter,
    check_rate_limit,
    check_size_limits,
)
from interpreter.egress.service import EgressService, recheck
from interpreter.egress.upstream import UpstreamSocket
from interpreter.policy.addresses import Address
from interpreter.policy.destinations import Destination

# Below the shortest time that servers usually keep an idle connection, so that none closes under a request.
_REUSE_WITHIN_S = 1.5
_DRAIN_S = 5


class _Upstream(NamedTuple):
    """A connection to an upstream server, kept for reuse by the next request on the same route."""

    route: tuple[object, ...]
    socket: UpstreamSocket
    peer: HttpConnection
    idle_since: float


class ProxyConnection:
    """One client connection from a sandbox to the egress proxy."""

    def __init__(self, egress_service: EgressService, context: EgressContext) -> None:
        self._egress_service, self._context = egress_service, context
        self._upstream: _Upstream | None = None

    async def serve(self, stream: Stream) -> None:
        """Serve requests until the client hangs up, or one is refused."""
        try:
            with suppress(OSError, h11.RemoteProtocolError):
                await self._serve_requests(HttpConnection(h11.SERVER, stream), None)
        finally:
            self._close_upstream()

    def _close_upstream(self) -> None:
        if self._upstream:
            self._upstream.socket.close()
            self._upstream = None

    async def _serve_requests(self, client: HttpConnection, tunnel: Destination | None) -> None:
        while True:
            try:
                async with asyncio.timeout(limits.CLIENT_IDLE_TIMEOUT_S):
                    if not isinstance(request := await client.receive(), h11.Request):
                        return
            except h11.RemoteProtocolError:
                request = None
            record = RequestRecord(request.method.decode()[:32] if request else "")
            try:
                with self._context.audit(record) as auditor:
                    intercepted = await self._serve_request(client, request, tunnel, record, auditor)
            except EgressError as refusal:
                await _send_refusal(client, request, record, refusal)
                return
            if intercepted:
                stream, to = intercepted
                await self._serve_requests(HttpConnection(h11.SERVER, stream), to)
                if isinstance(stream, tls.TlsServerStream):
                    await stream.send_close_notify()
            if intercepted or not client.start_next_request():
                return

    async def _serve_request(
        self,
        client: HttpConnection,
        request: h11.Request | None,
        tunnel: Destination | None,
        record: RequestRecord,
        auditor: EgressAuditor,
    ) -> tuple[Stream, Destination] | None:
        """Serve one request. For a CONNECT that is intercepted, return the tunnel's stream and target."""
        check_rate_limit(self._context.project, "egress_requests_per_minute")
        if request is None:
            raise EgressError("it is not HTTP/1.1, or its headers are too long", 400)
        to = record.destination = request_parsing.parse_destination(request, tunnel)
        request_parsing.require_consistent_host(request, to, tunnel)
        if to.scheme is None:
            return await self._open_tunnel(client, to, record, auditor)
        await self._forward(client, request, to, record, auditor)
        return None

    @asynccontextmanager
    async def _metered(self, record: RequestRecord) -> AsyncIterator[TrafficMeter]:
        try:
            async with asyncio.timeout(None) as idle_timeout:
                yield TrafficMeter(record, self._context.project, idle_timeout)
        except TimeoutError:
            raise EgressError(f"it stood still for {limits.EGRESS_IDLE_TIMEOUT_S} s", 504) from None

    async def _forward(
        self,
        client: HttpConnection,
        request: h11.Request,
        to: Destination,
        record: RequestRecord,
        auditor: EgressAuditor,
    ) -> None:
        """Check a request, wait for any approval, put in its secrets, record it and send it upstream."""
        egress_service, context, client_headers = (
            self._egress_service,
            self._context,
            request.headers.raw_items(),
        )
        sent = find_placeholders(request.target, client_headers)
        if sent and (misused := egress_service.misused_secrets(context, to, sent)):
            auditor.note_misuse(misused)
        interpretations = request_parsing.interpretations(request, to)
        name_verdict = egress_service.check_name(context, interpretations)
        check_size_limits(context.project.policy, sent=http1.declared_length(client_headers) or 0)
        if name_verdict.action == "approve":
            await http1.race(auditor.wait_for_approval(name_verdict.reason), client.wait_for_disconnect())
        addresses, verdict = await egress_service.route(context, interpretations)
        if verdict.action == "approve" and name_verdict.action != "approve":
            await http1.race(auditor.wait_for_approval(verdict.reason), client.wait_for_disconnect())
            # The policy may have changed meanwhile.
            addresses = recheck(context.project.egress, interpretations, addresses)
        headers = [*http1.end_to_end_headers(client_headers), *http1.framing_headers(client_headers)]
        outbound = OutboundRequest(to, [(b"Host", to.authority.encode()), *headers], client.request_body())
        async with AsyncExitStack() as stack:
            record.secrets = await prepare(egress_service, context, outbound, addresses, auditor, stack)
            await auditor.record_start(addresses)
            await self._exchange(client, outbound, addresses, record, auditor)

    async def _exchange(
        self,
        client: HttpConnection,
        outbound: OutboundRequest,
        addresses: Sequence[Address],
        record: RequestRecord,
        auditor: EgressAuditor,
    ) -> None:
        egress_service, to = self._egress_service, outbound.to
        proxy = egress_service.forwarding_proxy(to, addresses)
        async with self._metered(record) as meter:
            upstream = await self._connect(to, addresses)
            exchange = Exchange(client, upstream.peer, record, meter, auditor, outbound, proxy)
            await exchange.run(egress_service.request_head(to, addresses, outbound.headers))
        self._upstream = upstream._replace(idle_since=time.monotonic())
        if upstream.peer.http.trailing_data[0] or not upstream.peer.start_next_request():
            self._close_upstream()

    async def _connect(self, to: Destination, addresses: Sequence[Address]) -> _Upstream:
        route, upstream = (to.origin, frozenset(addresses)), self._upstream
        if (
            upstream
            and upstream.route == route
            and upstream.socket.is_open
            and time.monotonic() - upstream.idle_since < _REUSE_WITHIN_S
        ):
            return upstream
        self._close_upstream()
        socket = await self._egress_service.connect(to, addresses)
        self._upstream = _Upstream(route, socket, HttpConnection(h11.CLIENT, socket), time.monotonic())
        return self._upstream

    async def _open_tunnel(
        self, client: HttpConnection, to: Destination, record: RequestRecord, auditor: EgressAuditor
    ) -> tuple[Stream, Destination] | None:
        """Answer a CONNECT. Return its stream and target if it is intercepted, or else relay it."""
        egress_service, context = self._egress_service, self._context
        egress_service.check_name(context, [to])
        addresses: list[Address] | None = None
        # In an intercepted tunnel each request is checked, and only then is the name resolved.
        if not egress_service.needs_interception(context, to, []):
            addresses = (await egress_service.route(context, [to])).addresses
            await auditor.record_start(addresses)
        async with asyncio.timeout(limits.CLIENT_IDLE_TIMEOUT_S):
            if await client.read_body_chunk():
                raise EgressError("CONNECT has no body", 400)
            await client.send(h11.Response(status_code=200, reason=b"Connection established", headers=[]))
            first = await (stream := client.raw_stream()).read()
            if not first.startswith(tls.HANDSHAKE_RECORD):
                return PrefixedStream(stream, first), replace(to, scheme="http")
            client_hello, server_name = await tls.read_client_hello(PrefixedStream(stream, first))
        request_parsing.require_matching_sni(server_name, to)
        stream, to = PrefixedStream(stream, client_hello), replace(to, scheme="https")
        if addresses is None or egress_service.needs_interception(context, to, addresses):
            return tls.TlsServerStream(stream, egress_service.certificates.context_for(to.host)), to
        await self._relay_tunnel(stream, to, addresses, record)
        return None

    async def _relay_tunnel(
        self, stream: Stream, to: Destination, addresses: Sequence[Address], record: RequestRecord
    ) -> None:
        """Relay a tunnel's encrypted bytes both ways, for as long as the project's policy allows it."""
        project = self._context.project
        addresses = recheck(project.egress, [to], addresses)

        def require_still_allowed() -> None:
            nonlocal project
            if project is not self._context.project:
                project = self._context.project
                is_allowed = recheck(project.egress, [to], addresses) == addresses
                if not is_allowed or project.egress.needs_interception(to, addresses):
                    raise EgressError("the project's policy has changed. Connect again")

        async def upload() -> None:
            while data := await stream.read():
                require_still_allowed()
                meter.count(sent=len(data))
                await socket.write(data)

        async def download() -> None:
            while data := await socket.read():
                require_still_allowed()
                meter.count(received=len(data))
                await stream.write(data)

        async with self._metered(record) as meter:
            with closing(await self._egress_service.connect(to, addresses, is_relay=True)) as socket:
                await http1.race(download(), upload())


async def _send_refusal(
    client: HttpConnection, request: h11.Request | None, record: RequestRecord, refusal: EgressError
) -> None:
    """Send a refusal as an HTTP response, unless a response or a tunnel has begun.

    In that case, hanging up is all that is left.
    """
    if client.http.our_state not in (h11.IDLE, h11.SEND_RESPONSE):
        return
    sentence = record.describe_refusal(refusal)
    for_aws = error_reply(request, refusal.status, sentence) if request else None
    content_type, text = for_aws or ("text/plain; charset=utf-8", sentence)
    body = f"{text}\n".encode(errors="replace")
    headers = [
        ("Content-Type", content_type),
        ("Content-Length", str(len(body))),
        ("Connection", "close"),
    ]
    head = h11.Response(status_code=refusal.status, reason=HTTPStatus(refusal.status).phrase, headers=headers)
    await client.send(head, *[h11.Data(body)] * (record.method != "HEAD"), h11.EndOfMessage())
    # Many clients read no reply until they have sent all, and closing first would reset the connection.
    if client.http.their_state is h11.SEND_BODY:
        async with asyncio.timeout(_DRAIN_S):
            while await client.read_body_chunk():
                pass
