"""Routes for a cluster's nodes."""

from typing import TYPE_CHECKING

from interpreter import __version__, models
from interpreter.api.base_handlers import Services
from interpreter.api.routing import JsonReply, Routes
from interpreter.errors import Conflict
from interpreter.models import Page

if TYPE_CHECKING:
    from interpreter.cluster.node import Node

routes = Routes()
_DRAIN = "/v1/nodes/{name}/drain"


def _node(services: Services) -> "Node":
    if services.forwarder is None:
        raise Conflict(
            "not_a_cluster", "This is a single server, whose sessions have no other node to go to."
        )
    return services.forwarder.node


@routes.add("GET", "/v1/nodes", "operate", {200: Page[models.Node]})
async def list_nodes(services: Services) -> JsonReply:
    """List the cluster's nodes, oldest first. A single server lists itself."""
    if services.forwarder:
        return JsonReply(Page(items=await services.forwarder.node.list_nodes()))
    manager = services.sessions
    own = models.Node(
        name=services.settings.node_name,
        url=None,
        state="serving",
        version=__version__,
        sessions=sum(usage.sessions for usage in manager.loaded.usage.values()),
        awake_sessions=len(manager.admission.occupancy.reservations),
        load=manager.admission.load(),
        started_at=services.started_at,
    )
    return JsonReply(Page(items=[own]))


@routes.add("POST", _DRAIN, "operate", {200: models.Node})
async def drain_node(services: Services, name: str) -> JsonReply:
    """Move a node's sessions to the others, and have it take no more. Answers when they have moved."""
    return JsonReply(await _node(services).set_draining(name, True))


@routes.add("DELETE", _DRAIN, "operate", {200: models.Node})
async def undrain_node(services: Services, name: str) -> JsonReply:
    """Have a drained node take sessions again."""
    return JsonReply(await _node(services).set_draining(name, False))
