"""Reads and writes stored files for code that runs in another session, which may be on another node."""

from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, closing, suppress
from urllib.parse import quote

import h11
from pydantic_core import from_json
from tornado.httputil import HTTPServerRequest

from interpreter.api import relaying
from interpreter.api.base_handlers import Services
from interpreter.api.librechat.file_store import FileStore
from interpreter.api.librechat.ids import Batch, check_id
from interpreter.api.librechat.users import ChatPrincipal
from interpreter.egress import http1
from interpreter.errors import RequestError
from interpreter.sessions.state.coordinator import Elsewhere, SessionMoving

_USER_HEADERS = ("Authorization", "User-Id")


class StoredFiles:
    """All file stores, for one request.

    A store that is not on this node is reached by a request to our own routes, which the cluster forwards.
    """

    def __init__(
        self, services: Services, principal: ChatPrincipal, request: HTTPServerRequest, token: str
    ) -> None:
        self._services, self._principal, self._request, self._token = services, principal, request, token

    @property
    def is_for_another_node(self) -> bool:
        """Whether the request came from a node. Authentication has checked its proof."""
        return bool((forwarder := self._services.forwarder) and forwarder.is_forwarded(self._request))

    @asynccontextmanager
    async def read(
        self, batch: Batch, file_id: str
    ) -> AsyncIterator[tuple[int | None, AsyncIterator[bytes]]]:
        """Open a file, and yield its size and its content."""
        async with AsyncExitStack() as stack:
            try:
                store = await FileStore.of_batch(self._services, self._principal, batch)
                entry, chunks = await stack.enter_async_context(store.read(await store.find(batch, file_id)))
                opened: tuple[int | None, AsyncIterator[bytes]] = entry.size, chunks
            except (Elsewhere, SessionMoving):
                target = f"/librechat/download/{batch.id}/{check_id(file_id)}"
                opened = await stack.enter_async_context(self._ask_cluster("GET", target))
            yield opened

    async def write(
        self, batch: Batch, file_id: str, name: str, size: int, chunks: AsyncIterator[bytes]
    ) -> None:
        """Add a file, starting its store if need be."""
        try:
            store = await FileStore.find_or_start(self._services, self._principal, batch.store_key)
            await store.make_room(size)
        except (Elsewhere, SessionMoving):
            target = f"/librechat/files/{batch.id}/{file_id}?name={quote(name, safe='')}"
            async with self._ask_cluster("PUT", target, size, chunks):
                return
        await store.write(batch, file_id, name, size, chunks)

    @asynccontextmanager
    async def _ask_cluster(
        self, method: str, target: str, size: int = 0, body: AsyncIterator[bytes] | None = None
    ) -> AsyncIterator[tuple[int | None, AsyncIterator[bytes]]]:
        """Send a request as the same user, and yield its reply's size and content. Raise its refusal."""
        # Only a cluster needs what these import.
        from interpreter.cluster.connections import Connections
        from interpreter.cluster.peers import PROOF_HEADER, broke_off

        assert self._services.forwarder is not None
        membership, peers = self._services.forwarder.node.membership, self._services.forwarder.node.peers
        node, sent = membership.nodes[membership.id], self._request.headers
        headers = {name: sent[name] for name in _USER_HEADERS if name in sent}
        headers |= {"Host": self._request.host, "X-API-Key": self._token.strip(), "Content-Length": str(size)}
        headers[PROOF_HEADER] = peers.prove(method, target)
        encoded = [(name.encode(), value.encode("latin-1")) for name, value in headers.items()]

        async def content() -> AsyncIterator[bytes]:
            try:
                while chunk := await upstream.read_body_chunk():
                    yield chunk
            except (OSError, h11.ProtocolError):
                raise broke_off(node) from None

        with closing(Connections(membership, peers)) as connections:
            async with connections.to(node) as upstream:
                try:
                    await upstream.send(relaying.build_request(method, target, encoded))
                    if body:
                        async for chunk in body:
                            await upstream.send(h11.Data(chunk))
                    await upstream.send(h11.EndOfMessage())
                    reply = await relaying.receive_reply(upstream)
                except (OSError, h11.ProtocolError):
                    raise broke_off(node) from None
                if reply.status_code >= 300:
                    refusal: RequestError = broke_off(node)
                    with suppress(ValueError, KeyError):
                        document = from_json(b"".join([chunk async for chunk in content()]))
                        refusal = RequestError(document["error"], document["message"])
                        refusal.status = reply.status_code
                    raise refusal
                yield http1.declared_length(reply.headers.raw_items()), content()
