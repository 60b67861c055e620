"""Serves one connection from a sandbox: requests, tunnels, and the requests inside a tunnel."""

import asyncio
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, closing, suppress
from dataclasses import replace
from http import HTTPStatus
from typing import NamedTuple

import h11

from interpreter.common import limits
from interpreter.egress import requests, tls, wire
from interpreter.egress.exchange import Exchange
from interpreter.egress.gateway import Gateway, clear
from interpreter.egress.request_record import (
    EgressAuditor,
    EgressContext,
    Meter,
    Refusal,
    RequestRecord,
    require_room,
)
from interpreter.egress.upstream import Socket
from interpreter.egress.wire import Peer, Rewound, Stream
from interpreter.errors import RequestError
from interpreter.policy.addresses import Address
from interpreter.policy.destinations import Destination

# Below the shortest time that servers usually keep an idle connection, so that none closes under a request.
_REUSE_WITHIN_S = 1.5
_DRAIN_S = 5
_WITHHELD = "went out with a placeholder in it: a secret is sent only to its own hosts, over HTTPS."


class _Kept(NamedTuple):
    route: tuple[object, ...]
    socket: Socket
    peer: Peer
    since: float


class Connection:
    def __init__(self, gateway: Gateway, context: EgressContext) -> None:
        self._gateway, self._context = gateway, context
        self._kept: _Kept | None = None

    async def serve(self, stream: Stream) -> None:
        try:
            with suppress(OSError, h11.RemoteProtocolError):
                await self._serve_requests(Peer(h11.SERVER, stream), None)
        finally:
            self._hang_up()

    def _hang_up(self) -> None:
        if self._kept:
            self._kept.socket.close()
            self._kept = None

    async def _serve_requests(self, client: Peer, tunnel: Destination | None) -> None:
        while True:
            try:
                async with asyncio.timeout(limits.CLIENT_SILENCE_S):
                    if not isinstance(request := await client.receive(), h11.Request):
                        return
            except h11.RemoteProtocolError:
                request = None
            trip = RequestRecord(request.method.decode()[:32] if request else "")
            try:
                with self._context.audit(trip) as auditor:
                    inside = await self._serve_one(client, request, tunnel, trip, auditor)
            except Refusal as refusal:
                await _refuse(client, trip, refusal)
                return
            if inside:
                stream, to = inside
                await self._serve_requests(Peer(h11.SERVER, stream), to)
                if isinstance(stream, tls.TlsServerStream):
                    await stream.end()
            if inside or not client.begin_again():
                return

    async def _serve_one(
        self,
        client: Peer,
        request: h11.Request | None,
        tunnel: Destination | None,
        trip: RequestRecord,
        auditor: EgressAuditor,
    ) -> tuple[Stream, Destination] | None:
        """Gives a tunnel whose requests are to be served in their turn."""
        self._spend()
        if request is None:
            raise Refusal("it is not HTTP/1.1, or its headers are too long", 400)
        to = trip.destination = requests.destination(request, tunnel)
        requests.require_agreement(request, to, tunnel)
        if to.scheme is None:
            return await self._open_tunnel(client, to, trip, auditor)
        await self._forward(client, request, to, trip, auditor)
        return None

    def _spend(self) -> None:
        try:
            self._context.project.spend("egress_requests_per_minute")
        except RequestError as error:
            raise Refusal(error.message[0].lower() + error.message[1:-1], error.status) from None

    @asynccontextmanager
    async def _metered(self, trip: RequestRecord) -> AsyncIterator[Meter]:
        try:
            async with asyncio.timeout(None) as silence:
                yield Meter(trip, self._context.project, silence)
        except TimeoutError:
            raise Refusal(f"it stood still for {limits.EGRESS_SILENCE_S} s", 504) from None

    async def _forward(
        self, client: Peer, request: h11.Request, to: Destination, trip: RequestRecord, auditor: EgressAuditor
    ) -> None:
        gateway, context, given = self._gateway, self._context, request.headers.raw_items()
        views = requests.views(request, to)
        by_name = gateway.by_name(context, views)
        require_room(context.project.policy, sent=wire.declared_length(given) or 0)
        if by_name.action == "approve":
            await wire.race(auditor.wait_for_approval(by_name.reason), client.until_gone())
        addresses, verdict = await gateway.clearance(context, views)
        if verdict.action == "approve" and by_name.action != "approve":
            await wire.race(auditor.wait_for_approval(verdict.reason), client.until_gone())
            # The policy may have changed meanwhile.
            addresses = clear(context.project.egress, views, addresses).addresses
        swap = gateway.swap_for(context, to, addresses)
        headers = swap.apply(wire.end_to_end(given), gateway.index.login_for(to))
        trip.secrets = sorted(swap.used)
        if swap.was_withheld:
            auditor.add_note(f"A request to {to.origin} {_WITHHELD}")
        headers = [(b"Host", to.authority.encode()), *headers, *wire.framing(given)]
        outgoing = h11.Request(
            method=request.method, target=str(to.target).encode("latin-1"), headers=headers
        )
        await auditor.record_start(addresses)
        async with self._metered(trip) as meter:
            kept = await self._connect(to, addresses)
            await Exchange(client, kept.peer, trip, meter, swap.scrubber()).carry(outgoing)
        self._kept = kept._replace(since=time.monotonic())
        if kept.peer.http.trailing_data[0] or not kept.peer.begin_again():
            self._hang_up()

    async def _connect(self, to: Destination, addresses: Sequence[Address]) -> _Kept:
        route, kept = (to.origin, frozenset(addresses)), self._kept
        if (
            kept
            and kept.route == route
            and kept.socket.is_open
            and time.monotonic() - kept.since < _REUSE_WITHIN_S
        ):
            return kept
        self._hang_up()
        socket = await self._gateway.dialer.dial(to, addresses, with_tls=to.scheme == "https")
        self._kept = _Kept(route, socket, Peer(h11.CLIENT, socket), time.monotonic())
        return self._kept

    async def _open_tunnel(
        self, client: Peer, to: Destination, trip: RequestRecord, auditor: EgressAuditor
    ) -> tuple[Stream, Destination] | None:
        gateway, context = self._gateway, self._context
        gateway.by_name(context, [to])
        addresses: list[Address] = []
        # Otherwise each request inside is judged, and only then is the name looked up.
        if not gateway.must_look_into(context, to, []):
            addresses = (await gateway.clearance(context, [to])).addresses
            await auditor.record_start(addresses)
        async with asyncio.timeout(limits.CLIENT_SILENCE_S):
            if await client.body_chunk():
                raise Refusal("CONNECT has no body", 400)
            await client.send(h11.Response(status_code=200, reason=b"Connection established", headers=[]))
            first = await (stream := client.rest()).read()
            if not first.startswith(tls.HANDSHAKE_RECORD):
                return Rewound(stream, first), replace(to, scheme="http")
            greeting, server_name = await tls.read_greeting(Rewound(stream, first))
        requests.require_same_name(server_name, to)
        stream, to = Rewound(stream, greeting), replace(to, scheme="https")
        if not addresses or gateway.must_look_into(context, to, addresses):
            return tls.TlsServerStream(stream, gateway.certificates.context_for(to.host)), to
        await self._pass_unseen(stream, to, addresses, trip)
        return None

    async def _pass_unseen(
        self, stream: Stream, to: Destination, addresses: Sequence[Address], trip: RequestRecord
    ) -> None:
        project = self._context.project
        addresses = clear(project.egress, [to], addresses).addresses

        def require_still_allowed() -> None:
            nonlocal project
            if project is not self._context.project:
                project = self._context.project
                is_cleared = clear(project.egress, [to], addresses).addresses == addresses
                if not is_cleared or project.egress.must_look_into(to, addresses):
                    raise Refusal("the project's policy has changed. Connect again")

        async def outward() -> None:
            while data := await stream.read():
                require_still_allowed()
                meter.count(sent=len(data))
                await socket.write(data)

        async def inward() -> None:
            while data := await socket.read():
                require_still_allowed()
                meter.count(received=len(data))
                await stream.write(data)

        async with self._metered(trip) as meter:
            with closing(await self._gateway.dialer.dial(to, addresses, with_tls=False)) as socket:
                await wire.race(inward(), outward())


async def _refuse(client: Peer, trip: RequestRecord, refusal: Refusal) -> None:
    """Once a reply or a tunnel has begun, hanging up is all that is left."""
    if client.http.our_state not in (h11.IDLE, h11.SEND_RESPONSE):
        return
    body = f"{trip.describe_refusal(refusal)}\n".encode(errors="replace")
    headers = [
        ("Content-Type", "text/plain; charset=utf-8"),
        ("Content-Length", str(len(body))),
        ("Connection", "close"),
    ]
    head = h11.Response(status_code=refusal.status, reason=HTTPStatus(refusal.status).phrase, headers=headers)
    await client.send(head, *[h11.Data(body)] * (trip.method != "HEAD"), h11.EndOfMessage())
    # Many clients read no reply until they have sent all, and closing first would reset the connection.
    if client.http.their_state is h11.SEND_BODY:
        async with asyncio.timeout(_DRAIN_S):
            while await client.body_chunk():
                pass
