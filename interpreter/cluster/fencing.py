"""Stops a node's sandboxes when its lease lapses, and lets those that are still its own go on afterwards."""

import logging

from interpreter.cluster.holdings import Holdings
from interpreter.cluster.membership import Membership
from interpreter.cluster.mover import Mover
from interpreter.cluster.shared_registry import SharedRegistry
from interpreter.common.tasks import first_of
from interpreter.sandbox.contract import Backend
from interpreter.sessions.manager import SessionManager
from interpreter.store.cluster import directory
from interpreter.store.cluster.database import ClusterDatabase

logger = logging.getLogger(__name__)


class Fence:
    """Follows the lease. The backend's watchdog pauses the sandboxes even if this cannot run."""

    def __init__(
        self,
        manager: SessionManager,
        backend: Backend,
        database: ClusterDatabase,
        membership: Membership,
        registry: SharedRegistry,
        holdings: Holdings,
        mover: Mover,
    ) -> None:
        self._manager, self._backend, self._database = manager, backend, database
        self._membership, self._lease, self._registry = membership, membership.lease, registry
        self._holdings, self._mover = holdings, mover
        self._fenced_in_term: int | None = None

    async def follow_lease(self) -> None:
        """Wait for the lease to lapse. From then on, each call tries to regain it."""
        while self._lease.is_held:
            await first_of(self._lease.changed, within_s=self._lease.left_s)
        if self._fenced_in_term != self._lease.term:
            self._fenced_in_term = self._lease.term
            self._stop_serving()
        if (renewed_at := self._lease.renewed_at) is None:
            await first_of(self._lease.changed, within_s=self._lease.beat_s)
        else:
            await self._resume(renewed_at)

    def _stop_serving(self) -> None:
        logger.warning("this node's lease has lapsed, and its sessions are paused")
        self._membership.give_up_on_all()
        for session in self._manager.loaded:
            session.log.wake_waiters()
            if not self._backend.capabilities.freezes and (connected := session.controller.current):
                session.controller.abandon(connected.supervisor, "its node lost touch with the cluster")

    async def _resume(self, renewed_at: float) -> None:
        """No session can have been taken since the renewal, so the directory now says which were before."""
        held = [holding for holding in self._holdings.values() if holding.is_registered]
        epochs = await self._database.read(
            lambda connection: directory.epochs_of(connection, self._membership.id)
        )
        await self._mover.evict(
            [holding for holding in held if epochs.get(holding.id) != holding.claim.epoch]
        )
        await self._registry.catch_up()
        await self._membership.survey()
        if not self._lease.put_off_pause(renewed_at):
            return
        await self._backend.resume_all()
        for session in self._manager.loaded:
            if session.is_frozen and (connected := session.controller.current):
                connected.sandbox.freeze()
        self._lease.regain(renewed_at)
        logger.info("this node has its lease again")
