"""How nodes reach each other, and prove that they are nodes."""

import asyncio
import hashlib
import ssl
import time
from collections.abc import Mapping
from contextlib import suppress
from contextvars import ContextVar
from typing import Any, NamedTuple, Protocol

import aiohttp
from pydantic_core import from_json, to_json
from yarl import URL

from interpreter.errors import ClusterUnavailable, Forbidden, RequestError
from interpreter.policy.signatures import Signer
from interpreter.settings import Settings

PROOF_HEADER = "Cellblock-Forwarded"
CALL_PATH = "/cluster/v1/{call}"
CONNECT_TIMEOUT_S = 3
hops: ContextVar[int] = ContextVar("hops", default=0)
"""How many nodes the current request has come through."""

_PURPOSE = "node"
_VALID_FOR_S = 300


class Peer(Protocol):
    """Another node, as far as it takes to reach it."""

    @property
    def name(self) -> str: ...

    @property
    def url(self) -> str: ...


class Answer(NamedTuple):
    """A node's whole reply."""

    status: int
    body: bytes


def unreachable(peer: Peer) -> ClusterUnavailable:
    """Make the error for a request that a node cannot have received."""
    message = f"The node {peer.name} cannot be reached. If it has died, another soon takes its sessions over."
    return ClusterUnavailable("node_unreachable", message, retry_after_s=1)


def broke_off(peer: Peer) -> ClusterUnavailable:
    """Make the error for a request that a node may have carried out."""
    message = f"The node {peer.name} did not answer, and may have carried the request out."
    return ClusterUnavailable("node_lost", message, retry_after_s=1)


class Peers:
    """A client for the other nodes."""

    def __init__(self, settings: Settings, signer: Signer, node_id: str) -> None:
        self._signer, self._node_id = signer, node_id
        self.tls = ssl.create_default_context()
        if settings.tls_cert_path:
            self.tls.load_verify_locations(settings.tls_cert_path)
            self.tls.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
        self._http = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, ssl=self.tls, force_close=True),
            cookie_jar=aiohttp.DummyCookieJar(),
        )

    async def close(self) -> None:
        await self._http.close()

    def prove(self, method: str, target: str, body: bytes = b"") -> str:
        """Return the header that marks a request as a node's. A forwarded one is signed without its body."""
        fields = str(hops.get() + 1), str(int(time.time())), self._node_id
        signature = self._signer.sign(_PURPOSE, *fields, method, target, hashlib.sha256(body).hexdigest())
        return " ".join([*fields, signature])

    def check(self, proof: str, method: str, target: str, body: bytes = b"") -> tuple[int, str]:
        """Return how many nodes a request has come through, and the last one's id. Or raise `Forbidden`."""
        *fields, signature = proof.split(" ")
        claims = (*fields, method, target, hashlib.sha256(body).hexdigest())
        if len(fields) != 3 or not self._signer.has_signed(signature, _PURPOSE, *claims):
            raise Forbidden("permission_denied", f"Only the cluster's own nodes may send {PROOF_HEADER}.")
        if abs(time.time() - int(fields[1])) > _VALID_FOR_S:
            raise Forbidden("permission_denied", f"Two nodes' clocks differ by over {_VALID_FOR_S} s.")
        return int(fields[0]), fields[2]

    async def send(
        self,
        peer: Peer,
        method: str,
        target: str,
        headers: Mapping[str, str],
        body: bytes,
        within_s: float | None,
    ) -> Answer:
        """Send a request whose reply is small."""
        timeout = aiohttp.ClientTimeout(total=within_s, connect=CONNECT_TIMEOUT_S)
        url = URL(peer.url + target, encoded=True)
        try:
            async with self._http.request(
                method, url, headers=headers, data=body, timeout=timeout, allow_redirects=False
            ) as reply:
                return Answer(reply.status, await reply.read())
        except (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError):
            raise unreachable(peer) from None
        except (aiohttp.ClientError, TimeoutError):
            raise broke_off(peer) from None

    async def call(self, peer: Peer, name: str, arguments: Mapping[str, object], within_s: float) -> Any:
        """Call a method of another node's `PeerCalls`. Its refusal is raised here."""
        target, body = CALL_PATH.format(call=name), to_json(arguments)
        status, reply = await self.send(
            peer, "POST", target, {PROOF_HEADER: self.prove("POST", target, body)}, body, within_s
        )
        try:
            document = from_json(reply)
            if status == 200:
                return document
            refusal = RequestError(**document["error"], retry_after_s=1 if status == 503 else None)
        except (ValueError, KeyError, TypeError):
            raise broke_off(peer) from None
        refusal.status = status
        raise refusal

    async def call_each(
        self, calls: Mapping[Any, Mapping[str, object]], name: str, within_s: float
    ) -> dict[Any, Any]:
        """Make a call of several nodes at once, each with its arguments. Return the answers that came."""
        answers = {}

        async def call_one(peer: Peer) -> None:
            with suppress(RequestError):
                answers[peer] = await self.call(peer, name, calls[peer], within_s)

        await asyncio.gather(*map(call_one, calls))
        return answers
