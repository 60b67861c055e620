"""Has a request served by the node that holds its session. Only a cluster's nodes import this."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager

import h11
from tornado.httputil import HTTPServerRequest
from tornado.iostream import StreamClosedError

from interpreter.api import relaying
from interpreter.api.base_handlers import SERVICE_RESTART, BaseHandler, SocketHandler
from interpreter.api.request_body import RequestBody
from interpreter.api.routing import AGE_HEADER
from interpreter.cluster.connections import Connections
from interpreter.cluster.node import Node
from interpreter.cluster.peers import PROOF_HEADER, Answer, Peer, broke_off, hops
from interpreter.common import limits
from interpreter.common.tasks import first_of
from interpreter.egress import http1
from interpreter.egress.http1 import HttpConnection
from interpreter.errors import ClusterUnavailable
from interpreter.observability import telemetry
from interpreter.policy.roles import Principal
from interpreter.sessions.state.coordinator import Elsewhere, SessionMoving

# A request goes on to a third node only if the second's route was out of date, or the session has just moved.
_MOST_HOPS, _MOST_ATTEMPTS = 4, 6
_MOVE_WAIT_S, _LAST_REPLIES_S, _POLL_S = 60, 3, 0.05
_REROUTED = b"cellblock-rerouted"
_SMALL_REPLY_BYTES = 64 * limits.KIB


def _unsettled() -> ClusterUnavailable:
    return ClusterUnavailable("node_unreachable", "The session is between nodes. Try again.", retry_after_s=1)


class Forwarder:
    """The front doors' side of a node."""

    def __init__(self, node: Node) -> None:
        self.node, self._membership, self._peers = node, node.membership, node.peers
        self._connections = Connections(node.membership, node.peers)
        self._sockets: dict[SocketHandler, str] = {}
        """The WebSockets that other nodes have forwarded here, each with that node's id."""
        self.is_leaving = False

    # Requests from other nodes

    def is_forwarded(self, request: HTTPServerRequest) -> bool:
        return PROOF_HEADER in request.headers

    def _check_proof(self, request: HTTPServerRequest) -> tuple[int, str]:
        return self._peers.check(request.headers[PROOF_HEADER], str(request.method), str(request.uri))

    def admit(self, handler: BaseHandler, principal: Principal) -> bool:
        """Check that this node may act for a principal. Return whether another node has sent the request."""
        # Without its lease it would not hear that a token was revoked.
        if (refusal := self._membership.lease.refusal) and not principal.is_operator:
            raise refusal
        if is_forwarded := self.is_forwarded(handler.request):
            hops.set(self._check_proof(handler.request)[0])
        return is_forwarded

    @contextmanager
    def tracking(self, socket: SocketHandler) -> Iterator[None]:
        if self.is_forwarded(socket.request):
            self._sockets[socket] = self._check_proof(socket.request)[1]
        try:
            yield
        finally:
            self._sockets.pop(socket, None)

    async def close_sockets(self, via: str) -> None:
        """Close the WebSockets that come through a stopping node. Cutting them could lose messages."""
        for socket in [socket for socket, node_id in self._sockets.items() if node_id == via]:
            socket.close(SERVICE_RESTART, "The node that you came through is stopping. Connect again.")

    # Requests for other nodes

    async def serve(
        self, handler: BaseHandler, respond: Callable[[], Awaitable[None]], body: RequestBody | None
    ) -> None:
        """Respond here, or else forward the request. One whose session is moving waits, and starts again."""
        unreached: set[str] = set()
        for _ in range(_MOST_ATTEMPTS):
            try:
                return await respond()
            except Elsewhere as elsewhere:
                if hops.get() >= _MOST_HOPS or not (body is None or body.can_be_read_again):
                    raise _unsettled() from None
                if await self._try_to_forward(handler, body, elsewhere, unreached):
                    return None
            except SessionMoving as moving:
                if not (moving.is_over and _may_start_again(handler, body, moving)):
                    raise
                await first_of(moving.is_over, within_s=_MOVE_WAIT_S)
                if not moving.is_over.is_set():
                    raise
                if not moving.did_nothing:
                    _note_attempt(handler.request)
        raise _unsettled()

    async def _try_to_forward(
        self, handler: BaseHandler, body: RequestBody | None, elsewhere: Elsewhere, unreached: set[str]
    ) -> bool:
        """Forward a request. Return False if the node could not be reached, and it is worth looking again."""
        if refusal := self._membership.lease.refusal:
            raise refusal
        if (node := self._membership.nodes.get(elsewhere.node_id)) is None:
            return False
        try:
            async with self._connections.to(node) as upstream:
                await self._relay(handler, body, upstream, elsewhere, node)
        except ClusterUnavailable as error:
            telemetry.FORWARDED.labels("failed").inc()
            self.node.locator.forget(elsewhere)
            if error.code != "node_unreachable" or node.id in unreached:
                raise
            unreached.add(node.id)
            if elsewhere.is_optional:
                # A request that has come through a node is not sent on for room.
                hops.set(hops.get() + 1)
            return False
        telemetry.FORWARDED.labels("ok").inc()
        return True

    def _headers(self, request: HTTPServerRequest) -> http1.Headers:
        headers = http1.without_headers(
            http1.end_to_end_headers(relaying.raw_headers(request)), PROOF_HEADER.lower().encode()
        )
        proof = self._peers.prove(str(request.method), str(request.uri))
        return [*headers, (b"Host", request.host.encode("latin-1")), (PROOF_HEADER.encode(), proof.encode())]

    async def _relay(
        self,
        handler: BaseHandler,
        body: RequestBody | None,
        upstream: HttpConnection,
        elsewhere: Elsewhere,
        node: Peer,
    ) -> None:
        request, headers = handler.request, self._headers(handler.request)
        if is_upgrade := relaying.is_upgrade(request):
            headers += relaying.UPGRADE_HEADERS
        if is_upgrade and body:
            await body.drain()
        try:
            if body is None or is_upgrade or body.whole is not None:
                whole = body.whole if body and body.whole else b""
                head = relaying.build_request(
                    request.method, str(request.uri), [*headers, (b"Content-Length", b"%d" % len(whole))]
                )
                await upstream.send(head, h11.Data(whole), h11.EndOfMessage())
                await self._relay_reply(handler, upstream, elsewhere)
            else:
                headers += http1.framing_headers(relaying.raw_headers(request))
                head = relaying.build_request(request.method, str(request.uri), headers)
                await http1.race(
                    self._relay_reply(handler, upstream, elsewhere),
                    relaying.send_and_wait(upstream, head, body.chunks()),
                )
        except StreamClosedError:
            raise
        except (OSError, h11.ProtocolError):
            raise broke_off(node) from None

    async def _relay_reply(
        self, handler: BaseHandler, upstream: HttpConnection, elsewhere: Elsewhere
    ) -> None:
        reply = await relaying.receive_reply(upstream)
        raw = reply.headers.raw_items()
        if http1.header_values(raw, _REROUTED):
            self.node.locator.forget(elsewhere)
        headers = http1.without_headers(http1.end_to_end_headers(raw), _REROUTED)
        headers += [(_REROUTED, b"1")] * self.is_forwarded(handler.request)
        if isinstance(reply, h11.InformationalResponse):
            await relaying.switch_protocols(handler, headers, upstream.raw_stream())
            return
        headers += [(b"Connection", b"close")] * self.is_leaving
        if (length := http1.declared_length(raw)) is None or length > _SMALL_REPLY_BYTES:
            relaying.copy_head(handler, reply, headers)
            await relaying.stream_body(handler, upstream)
            return
        chunks = []
        while chunk := await upstream.read_body_chunk():
            chunks.append(chunk)
        relaying.copy_head(handler, reply, headers)
        handler.finish(b"".join(chunks) or None)

    async def ask(
        self, node: Peer, request: HTTPServerRequest, body: bytes, within_s: float | None
    ) -> Answer:
        """Send a client's request to a node, with this body, and return the whole reply."""
        headers = {name.decode("latin-1"): value.decode("latin-1") for name, value in self._headers(request)}
        return await self._peers.send(node, str(request.method), str(request.uri), headers, body, within_s)

    # Stopping

    async def drain(self) -> None:
        """Move the node's sessions away, while it still serves."""
        self.is_leaving = True
        await self.node.drain_for_shutdown()

    async def finish_forwarding(self) -> None:
        """Give the requests that are passing through a moment to end, once the node takes no more."""
        owners = filter(None, map(self._membership.nodes.get, self._connections.busy_with))
        await self._peers.call_each(
            {node: {"via": self._membership.id} for node in owners}, "close_sockets", _LAST_REPLIES_S
        )
        deadline = time.monotonic() + _LAST_REPLIES_S
        while self._connections.busy_with and time.monotonic() < deadline:
            await asyncio.sleep(_POLL_S)
        self._connections.close()


def _may_start_again(handler: BaseHandler, body: RequestBody | None, moving: SessionMoving) -> bool:
    request = handler.request
    is_idempotent = request.method == "GET" or "Idempotency-Key" in request.headers
    return (
        (moving.did_nothing or is_idempotent)
        and not handler._headers_written
        and (body is None or body.can_be_read_again)
    )


def _note_attempt(request: HTTPServerRequest) -> None:
    """Have a keyed request say that it may have been carried out, as its client would on sending it again."""
    if age := request.headers.get(AGE_HEADER):
        request.headers[AGE_HEADER] = f"{float(age) + request.request_time() + 0.001:.3f}"
