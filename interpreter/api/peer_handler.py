"""The route by which a cluster's nodes call each other. No token opens it, and it is no part of the API."""

from typing import Any

from pydantic_core import from_json, to_json

from interpreter.api.base_handlers import no_such_route
from interpreter.api.route_handler import RouteHandler
from interpreter.cluster.peers import PROOF_HEADER
from interpreter.common import limits

_MOST_BYTES = 8 * limits.MIB


class PeerHandler(RouteHandler):
    """The handler that checks a node's proof, and makes its call."""

    route_name = "(another node's call)"

    def initialize(self, **_: Any) -> None:  # type: ignore[override]
        super().initialize({})

    async def respond(self) -> None:
        forwarder, name = self.services.forwarder, self.path_kwargs["call"]
        assert forwarder is not None
        if PROOF_HEADER not in self.request.headers:
            raise no_such_route()
        body = await self._body.read(_MOST_BYTES)
        forwarder.node.peers.check(
            self.request.headers[PROOF_HEADER], str(self.request.method), str(self.request.uri), body
        )
        self.mark_authenticated()
        call = forwarder.close_sockets if name == "close_sockets" else getattr(forwarder.node.calls, name)
        self.send_json(200, to_json(await call(**from_json(body))))
