"""Lets an endpoint put its own request to the other nodes of a cluster. A single server has none."""

import asyncio
from contextlib import suppress
from typing import TYPE_CHECKING

from interpreter.api.base_handlers import BaseHandler
from interpreter.api.request_body import RequestBody
from interpreter.errors import RequestError
from interpreter.policy.roles import Principal

if TYPE_CHECKING:
    from interpreter.cluster.peers import Peer


class OtherNodes:
    """The rest of the cluster, for one request."""

    def __init__(self, handler: BaseHandler, principal: Principal, body: RequestBody) -> None:
        self._forwarder, self._request = handler.services.forwarder, handler.request
        self._principal, self._body = principal, body

    @property
    def exist(self) -> bool:
        return self._forwarder is not None

    async def repeat(
        self, within_s: float, *, only_with_approvals: bool = False, body: bytes | None = None
    ) -> list[bytes]:
        """Send the request to the nodes that hold sessions in the caller's reach. Return the good replies.

        A request that came from another node goes no further.
        """
        if (forwarder := self._forwarder) is None or forwarder.is_forwarded(self._request):
            return []
        project_id, replies = None if self._principal.is_operator else self._principal.project_id, []

        async def ask(node: "Peer") -> None:
            with suppress(RequestError):
                if (
                    answer := await forwarder.ask(
                        node, self._request, body or self._body.whole or b"", within_s
                    )
                ).status == 200:
                    replies.append(answer.body)

        await asyncio.gather(
            *map(ask, await forwarder.node.owners(project_id, only_with_approvals=only_with_approvals))
        )
        return replies

    async def send_alone(self, body: bytes) -> bytes:
        """Have a part of the request served as a request of its own, on whichever node it belongs to."""
        assert self._forwarder is not None
        membership = self._forwarder.node.membership
        return (await self._forwarder.ask(membership.nodes[membership.id], self._request, body, None)).body
