"""A node of a cluster: its parts, its background loops, and its way in and out."""

import asyncio
import logging
import shutil
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from datetime import UTC, datetime
from typing import get_args

from prometheus_client.core import GaugeMetricFamily
from sqlalchemy import Connection

from interpreter import models
from interpreter.cluster import identity
from interpreter.cluster.audit_reading import SealedAudit
from interpreter.cluster.audit_sealing import AuditSealer
from interpreter.cluster.claims import Claims
from interpreter.cluster.coordinator import NodeCoordinator
from interpreter.cluster.fencing import Fence
from interpreter.cluster.holdings import Holdings
from interpreter.cluster.housekeeping import Housekeeping
from interpreter.cluster.images import IMAGE_KIND, ClusterImages
from interpreter.cluster.lease import Lease
from interpreter.cluster.locator import Locator
from interpreter.cluster.membership import Membership, Occupancy
from interpreter.cluster.mover import Mover
from interpreter.cluster.peer_calls import PeerCalls
from interpreter.cluster.peers import Peers
from interpreter.cluster.project_images import ClusterImageSharing
from interpreter.cluster.publisher import Publisher
from interpreter.cluster.quotas import Quotas
from interpreter.cluster.shared_blobs import SharedBlobs
from interpreter.cluster.shared_registry import SharedRegistry
from interpreter.cluster.stores import ClusterStores, open_stores
from interpreter.cluster.tables import ClusterTables
from interpreter.common.tasks import Background
from interpreter.errors import ClusterUnavailable, Conflict, NotFound, RequestError, SetupError
from interpreter.observability import telemetry
from interpreter.policy.projects import Projects
from interpreter.policy.signatures import Signer
from interpreter.sandbox.contract import Backend
from interpreter.sandbox.provision import image_library
from interpreter.sessions.manager import SessionManager
from interpreter.sessions.state.coordinator import Elsewhere
from interpreter.sessions.state.log import Stores
from interpreter.settings import Settings
from interpreter.store.blobs import Blobs
from interpreter.store.cluster import directory
from interpreter.store.cluster.database import Lock, take_lock
from interpreter.store.cluster.nodes import NodeRow
from interpreter.store.database import Database
from interpreter.store.sealing import ENV_KEY_KIND, EnvSealer

logger = logging.getLogger(__name__)
_SEAL_EVERY_S, _PROBE_EVERY_S, _IMAGES_EVERY_S = 5, 5, 30
_SEAL_WAIT_S = 5


class Node:
    """The cluster's side of a server. The core is built between `coordinate` and `start`."""

    def __init__(
        self,
        settings: Settings,
        backend: Backend,
        stores: ClusterStores,
        local: Database,
        blobs: Blobs,
        *,
        node_id: str,
        url: str,
        token: str,
    ) -> None:
        telemetry.start_cluster_counters()
        self._settings, self._backend, self.stores = settings, backend, stores
        self._background, self._loops = Background(), list[asyncio.Task[None]]()
        self.membership = membership = Membership(
            settings, stores, Lease(settings.lease_s, backend.pause_all_at), node_id, url, token
        )
        self.peers = Peers(settings, Signer(stores.keyring.current.secret, token), node_id)
        self._holdings = Holdings()
        self._blobs = SharedBlobs(stores, blobs, settings.assets, membership.run_id)
        self._sealer = AuditSealer(stores, local, node_id)

        # What the core is given in place of a single server's own.
        self.registry = SharedRegistry(stores.database, membership, self.peers, self._sealer)
        self.audit = SealedAudit(stores, self._seal)
        self.tables = ClusterTables(stores.database, self.registry, self._blobs)
        self.image_sharing = ClusterImageSharing(
            image_library(settings), self.registry, self._blobs, membership, self._background
        )
        self._images = ClusterImages(settings, stores, self._blobs, self.image_sharing)

    @asynccontextmanager
    async def membership_held(self) -> AsyncIterator[None]:
        """Join the cluster, and renew the lease until the block ends. Then end all of the node's work."""
        try:
            await self.membership.join()
            self._heartbeat = self._background.repeat(
                "heartbeat", self.membership.beat, every_s=self.membership.lease.beat_s
            )
            yield
        finally:
            await self._background.finish(0)
            await self.peers.close()
            await self.membership.close()

    async def coordinate(self, local: Stores, projects: Projects) -> NodeCoordinator:
        """Build the core's `Coordinator`, and drop the stored sessions that are no longer this node's."""
        settings, database, membership, holdings = (
            self._settings,
            self.stores.database,
            self.membership,
            self._holdings,
        )
        self._local = local
        self._publisher = publisher = Publisher(
            settings, self.stores, local, self._blobs, holdings, self._background
        )
        self.locator = Locator(database, membership, self.peers, holdings, publisher)
        quotas = Quotas(settings, projects, membership, self.peers)
        self._claims = Claims(settings, database, local, membership, holdings, self._blobs, publisher, quotas)
        await self._hold_lease()
        return NodeCoordinator(
            database=database,
            membership=membership,
            peers=self.peers,
            holdings=holdings,
            blobs=self._blobs,
            images=self._images,
            publisher=publisher,
            locator=self.locator,
            claims=self._claims,
            quotas=quotas,
        )

    async def _hold_lease(self) -> None:
        lease = self.membership.lease
        while not lease.is_held:
            if (renewed_at := lease.renewed_at) is None:
                raise SetupError("The cluster's database went away as the node started. Start it again.")
            self._holdings.clear()
            await self._claims.resume_holdings()
            if lease.put_off_pause(renewed_at):
                lease.regain(renewed_at)

    async def start(self, manager: SessionManager) -> None:
        """Start the loops that the core needs as it opens, which may take longer than a lease."""
        settings, database, membership, holdings = (
            self._settings,
            self.stores.database,
            self.membership,
            self._holdings,
        )
        self._manager = manager
        self._mover = mover = Mover(
            settings, manager, self._local, membership, self.peers, holdings, self._publisher, self._sealer
        )
        self.calls = PeerCalls(manager, self.registry, holdings, self.locator, mover, self._sealer)
        fence = Fence(manager, self._backend, database, membership, self.registry, holdings, mover)
        membership.measure = self._measure
        beat_s = membership.lease.beat_s
        self._repeat("fence", fence.follow_lease, beat_s / 4)
        self._repeat("registry", self.registry.catch_up_if_behind, beat_s / 2)
        self._repeat("survey", membership.survey, beat_s, is_shared=True)
        self._repeat("audit_sealing", self._sealer.seal, _SEAL_EVERY_S, self._sealer.is_wanted)
        self._repeat("object_store_probe", self.stores.objects.probe, _PROBE_EVERY_S)
        await self.registry.watch(IMAGE_KIND, self._images.hear)
        if settings.backend != "kubernetes":
            self._repeat("images", self._keep_images, _IMAGES_EVERY_S, self._images.has_changed)
            sharing = self.image_sharing
            self._repeat(
                "project_image_fetching", sharing.fetch_missing, _IMAGES_EVERY_S, sharing.has_changed
            )

    def start_moves(self) -> None:
        """Start to give sessions up and to take them on, once the core has recovered its own."""
        holdings, mover, beat_s = self._holdings, self._mover, self.membership.lease.beat_s
        housekeeping = Housekeeping(
            self._settings,
            self.stores.database,
            self.membership,
            self._claims,
            self._blobs,
            self._manager.loader,
        )
        for holding in holdings.values():
            self._publisher.catch_up_soon(holding)
        self._repeat("moves", mover.make_wanted_moves, beat_s, holdings.needs_moves)
        self._repeat("idle_release", mover.release_idle, 1)
        self._repeat("neglected_sessions", housekeeping.claim_neglected, beat_s, is_shared=True)
        self._repeat(
            "cluster_collection", housekeeping.collect, housekeeping.collect_after_s / 2, is_shared=True
        )

    def _repeat(
        self,
        name: str,
        step: Callable[[], Awaitable[None]],
        every_s: float,
        or_when: asyncio.Event | None = None,
        *,
        is_shared: bool = False,
    ) -> None:
        """Start one of the node's loops.

        Work that `is_shared` is done less often in a large cluster, as any node's round does it for all.
        """

        async def round_of_work() -> None:
            await step()
            if is_shared:
                await asyncio.sleep(every_s * (self.membership.crowding - 1))

        self._loops.append(self._background.repeat(name, round_of_work, every_s=every_s, or_when=or_when))

    async def _keep_images(self) -> None:
        await self._images.install_all()
        if (name := self._settings.default_image) not in self._images.named and self._images.own(name):
            await self._images.push(name, logger.info, only_if_new=True)

    def _measure(self) -> Occupancy:
        admission = self._manager.admission
        return Occupancy(len(self._holdings), len(admission.occupancy.reservations), admission.load())

    async def _seal(self, on_all_nodes: bool) -> None:
        others = self.membership.others() if on_all_nodes else []
        await asyncio.gather(
            self._sealer.seal(),
            self.peers.call_each({node: {} for node in others}, "seal_audit", _SEAL_WAIT_S),
        )

    # For the front doors

    def failing_parts(self) -> list[str]:
        reasons = {"lease": not self.membership.lease.is_held, "draining": self.membership.is_draining}
        return [*self._background.failing, *(name for name, holds in reasons.items() if holds)]

    def gauges(self) -> list[GaugeMetricFamily]:
        membership = self.membership
        states = Counter(self.view(node).state for node in membership.nodes.values())
        by_state = GaugeMetricFamily("cellblock_cluster_nodes", "The cluster's nodes.", labels=["state"])
        for state in get_args(models.NodeState):
            by_state.add_metric([state], states[state])
        stores = GaugeMetricFamily(
            "cellblock_cluster_store_up", "Whether this node reaches a store.", labels=["store"]
        )
        stores.add_metric(["database"], self.stores.database.is_up)
        stores.add_metric(["objects"], self.stores.objects.is_up)
        return [
            by_state,
            stores,
            GaugeMetricFamily(
                "cellblock_cluster_sessions", "Open sessions, on any node or none.", membership.open_sessions
            ),
            GaugeMetricFamily(
                "cellblock_node_lease_held", "Whether this node may run code.", membership.lease.is_held
            ),
            GaugeMetricFamily(
                "cellblock_node_draining", "Whether it takes no sessions.", membership.is_draining
            ),
        ]

    async def list_nodes(self) -> list[models.Node]:
        await self.membership.survey()
        return list(map(self.view, self.membership.nodes.values()))

    def view(self, node: NodeRow) -> models.Node:
        fields = node._asdict() | {"started_at": datetime.fromtimestamp(node.started_at, UTC)}
        if node.id == self.membership.id:
            fields |= self._measure()._asdict() | {
                "state": "draining" if self.membership.is_draining else "serving"
            }
        elif not node.is_live and node.state != "stopped":
            fields["state"] = "dead"
        return models.Node.model_validate(fields)

    async def owners(self, project_id: str | None, *, only_with_approvals: bool) -> list[NodeRow]:
        """List the other nodes that hold sessions of a project, or of any. With no directory, list all."""
        with suppress(ClusterUnavailable):
            found = await self.stores.database.read(
                lambda c: directory.live_owners(c, project_id, only_with_approvals=only_with_approvals)
            )
            return [node for node in found if node.id != self.membership.id]
        return self.membership.others()

    async def set_draining(self, name: str, is_draining: bool) -> models.Node:
        """Move all of a node's sessions away and have it take no more, or have it take sessions again."""
        membership = self.membership
        await membership.survey()
        if name.lower() != membership.name:
            if other := next((node for node in membership.others() if node.name == name.lower()), None):
                raise Elsewhere(other.id)
            raise NotFound(
                "node_not_found", f"No running node is named {name[:128]!r}. List them with GET /v1/nodes."
            )
        if is_draining and not membership.is_draining and membership.roomy_other() is None:
            raise Conflict(
                "last_node", "No other node is serving, so its sessions would have nowhere to go. Start one."
            )
        if not self._manager.admission.is_shutting_down:
            membership.is_draining = is_draining
        await membership.beat()
        if is_draining:
            await asyncio.shield(self._background.spawn(self._mover.drain()))
        return self.view(membership.nodes[membership.id])

    # Leaving

    async def drain_for_shutdown(self) -> None:
        self.membership.is_draining = True
        try:
            await self.membership.beat()
            await self.membership.survey()
            await self._mover.drain()
        except (RequestError, SetupError) as error:
            logger.warning("some sessions could not be moved", extra={"why": str(error)})

    async def leave(self) -> None:
        """Give up what the core's shutdown has left, and end the lease unless a sandbox still runs."""
        for loop in self._loops:
            loop.cancel()
        with suppress(RequestError):
            await self._sealer.seal()
            for holding in list(self._holdings.values()):
                await self._publisher.write_entry(holding)
        self._holdings.clear()
        if not self._backend.sandbox_ids():
            self._heartbeat.cancel()
            await asyncio.wait([self._heartbeat])
            await self.membership.leave()


@asynccontextmanager
async def joined(
    settings: Settings, backend: Backend, local: Database, blobs: Blobs, url: str, token: str
) -> AsyncIterator[Node]:
    """Join the cluster, and yield the node, whose lease is renewed until the block ends."""
    scratch = settings.data_dir / "transfers"
    shutil.rmtree(scratch, ignore_errors=True)
    scratch.mkdir(mode=0o700)
    async with AsyncExitStack() as stack:
        stores = await stack.enter_async_context(open_stores(settings, scratch))
        node_id = await identity.node_id(local, stores.cluster_id)
        local.label_audit_records(chain=node_id, node=settings.node_name)
        node = Node(settings, backend, stores, local, blobs, node_id=node_id, url=url, token=token)
        await stack.enter_async_context(node.membership_held())

        def load_sealer(connection: Connection) -> EnvSealer:
            take_lock(connection, Lock.SET_UP)
            return EnvSealer(connection, stores.keyring)

        local.sealer = sealer = await stores.database.transact(load_sealer)
        await node.registry.watch(ENV_KEY_KIND, sealer.add_keys)
        yield node
