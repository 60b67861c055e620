"""A node's place in the cluster: joining it, renewing its lease, and what it knows of the other nodes."""

import asyncio
import hmac
import json
import logging
import math
import platform
import random
import time
import uuid
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

from sqlalchemy import Connection

from interpreter import __version__
from interpreter.cluster.lease import Lease, boot_time
from interpreter.cluster.stores import ClusterStores, database_url
from interpreter.errors import ClusterUnavailable, SetupError
from interpreter.settings import Settings
from interpreter.store.cluster import directory, nodes
from interpreter.store.cluster.database import ClusterDatabase, Lock, describe, take_lock
from interpreter.store.cluster.nodes import NodeRow

logger = logging.getLogger(__name__)
PROTOCOL = 1
"""The version of all that nodes tell and leave each other. Releases that have the same can run together."""

_NODES_AT_FULL_RATE = 20
_MUCH_MORE_ROOM = 0.3
_DIFFERENCES = {
    "protocol": "speak version {theirs} of the protocol, and this one {own}. Stop all nodes to upgrade",
    "key": "have the newest key {theirs}, and this one {own}. All need the same keys; stop all to add one",
    "token": "have another operator_token. All nodes need the same; stop all to change it",
    "backend": "have the backend {theirs}, and this one {own}. All nodes need the same",
    "machine": "have {theirs} processors, and this one {own}. All need the same, as they share images",
}


class Occupancy(NamedTuple):
    """How full a node is."""

    sessions: int = 0
    awake_sessions: int = 0
    load: float = 0


class Membership:
    """This node's row in the cluster, and a copy of the other nodes' that is a few beats old."""

    def __init__(
        self, settings: Settings, stores: ClusterStores, lease: Lease, node_id: str, url: str, token: str
    ) -> None:
        self.id, self.run_id, self.name, self._url = node_id, str(uuid.uuid4()), settings.node_name, url
        self.lease, self._database = lease, stores.database
        self._timeout_s = min(5, max(1, settings.lease_s / 3))
        # Of its own, so that no queue of other calls can cost the lease.
        self._heartbeats = ClusterDatabase(database_url(settings), 1, self._timeout_s)
        key = stores.keyring.current
        self._agreement: dict[str, Any] = {
            "protocol": PROTOCOL,
            "key": key.id.hex(),
            "token": hmac.digest(key.secret, f"cellblock agreement {token}".encode(), "sha256").hex(),
            "backend": settings.backend,
            "machine": platform.machine(),
        }
        self.is_draining = False
        self.measure: Callable[[], Occupancy] = Occupancy
        self.nodes: dict[str, NodeRow] = {}
        self.open_sessions = self.registry_revision = 0
        self._gone: dict[str, asyncio.Event] = {}
        self._failed_at = -math.inf

    # Its own row

    def _changing_fields(self, state: str | None = None) -> dict[str, Any]:
        state = state or ("draining" if self.is_draining else "serving")
        return {"id": self.id, "state": state, **self.measure()._asdict()}

    async def join(self) -> None:
        """Enter the cluster. A node of the same name that has just died is waited out."""
        deadline = None
        while namesake := await self._try_to_enter():
            deadline = deadline or time.monotonic() + namesake.lease_left_s + self.lease.beat_s
            if time.monotonic() + namesake.lease_left_s > deadline:
                raise SetupError(
                    f"A node named {self.name} is running, at {namesake.url}. Choose another node_name."
                )
            await asyncio.sleep(self.lease.beat_s)
        await self.survey()

    async def _try_to_enter(self, *, again: bool = False) -> NodeRow | None:
        """Add this node's row, unless a live node has its name. Then return that one."""

        def enter(connection: Connection) -> NodeRow | None:
            take_lock(connection, Lock.SET_UP)
            everyone = nodes.list_all(connection)
            others = [node for node in everyone if node.is_live and (again or node.id != self.id)]
            for other in others:
                self._require_agreement(other)
            if namesake := next(
                (other for other in others if self.name == other.name or self.id == other.id), None
            ):
                return namesake
            nodes.set_key(connection, self._agreement["key"])
            fixed = {"run_id": self.run_id, "name": self.name, "url": self._url, "version": __version__}
            fields = {**fixed, "agreement": json.dumps(self._agreement), **self._changing_fields()}
            nodes.enter(connection, fields, self.lease.stored_s)
            return None

        sent_at = boot_time()
        if (namesake := await self._database.transact(enter)) is None:
            self.lease.note_renewal(sent_at)
        return namesake

    def _require_agreement(self, other: NodeRow) -> None:
        theirs = json.loads(other.agreement)
        for field, difference in _DIFFERENCES.items():
            if theirs.get(field) != self._agreement[field]:
                told = difference.format(theirs=theirs.get(field), own=self._agreement[field])
                raise SetupError(
                    f"The running nodes, such as {other.name} (release {other.version}), {told}."
                )

    async def beat(self) -> None:
        """Renew the lease. Whether that works decides whether other calls try the database at all."""
        fields, sent_at = self._changing_fields(), boot_time()
        try:
            revision = await self._heartbeats.read(
                lambda c: nodes.renew(c, self.run_id, fields, self.lease.stored_s)
            )
            if not self._database.is_up:
                logger.info("the cluster's database is back")
            self._database.mark_up()
            if revision is not None:
                self.registry_revision = revision
                self.lease.note_renewal(sent_at)
            elif namesake := await self._try_to_enter(again=True):
                # It was away for so long that its row has gone, or a copy of its data folder has started.
                raise SetupError(
                    f"Another node, at {namesake.url}, has taken this one's name or data folder."
                )
        except ClusterUnavailable as error:
            if self._database.is_up:
                logger.warning("the cluster's database cannot be reached", extra={"why": describe(error)})
            self._database.mark_down()
            self._failed_at = time.monotonic()

    async def leave(self) -> None:
        """End the lease at once. The caller has no sandbox left."""
        with suppress(ClusterUnavailable):
            await self._heartbeats.read(
                lambda c: nodes.renew(c, self.run_id, self._changing_fields("stopped"), 0)
            )

    async def close(self) -> None:
        await self._heartbeats.close()

    @property
    def may_take_over(self) -> bool:
        """Whether the other nodes have had time to renew their leases since the database was last away."""
        return time.monotonic() - self._failed_at > self._timeout_s + 2 * self.lease.beat_s

    # The others

    @property
    def crowding(self) -> int:
        """By how much each node slows the work that all do, so that its sum does not grow with them."""
        return math.ceil((len(self.others()) + 1) / _NODES_AT_FULL_RATE)

    async def survey(self) -> None:
        found, self.open_sessions = await self._database.read(
            lambda c: (nodes.list_all(c), directory.count_open(c))
        )
        self.nodes = {node.id: node for node in found}
        # Just after an outage, every lease looks lapsed.
        if self.may_take_over:
            self._announce_gone(self._gone.keys() - {node.id for node in found if node.is_live})

    def note(self, node: NodeRow) -> None:
        """Take a node's row that was read for another purpose, which may be news."""
        self.nodes[node.id] = node

    def others(self) -> list[NodeRow]:
        return [node for node in self.nodes.values() if node.is_live and node.id != self.id]

    def is_other_live_node(self, node_id: str) -> bool:
        return any(node.id == node_id for node in self.others())

    def gone(self, node_id: str) -> asyncio.Event:
        """Return an event that is set when a node is found dead, so that no one waits for its answer."""
        return self._gone.setdefault(node_id, asyncio.Event())

    def give_up_on_all(self) -> None:
        self._announce_gone(set(self._gone))

    def _announce_gone(self, node_ids: set[str]) -> None:
        for node_id in node_ids:
            self._gone.pop(node_id).set()

    def roomy_other(self, *, but_for: frozenset[str] = frozenset()) -> NodeRow | None:
        """Return a serving node with much room. It is not always the same, as all nodes choose at once."""
        serving = [node for node in self.others() if node.is_serving and node.id not in but_for]
        least = min((node.load for node in serving), default=0)
        return (
            random.choice([node for node in serving if node.load <= least + _MUCH_MORE_ROOM / 3])
            if serving
            else None
        )

    def roomier_other(self) -> NodeRow | None:
        """Return a node that has much more room than this one, or that has any while this one has none."""
        if (other := self.roomy_other()) is None:
            return None
        own = self.measure().load
        return other if own - other.load >= _MUCH_MORE_ROOM or own >= 1 > other.load else None
