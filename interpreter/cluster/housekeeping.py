"""The work on the cluster's stores that no request asks for. Every node does a share of it."""

import random
import time
from contextlib import suppress
from functools import partial

from sqlalchemy import Connection, delete, select, tuple_

from interpreter.cluster.claims import Claims
from interpreter.cluster.membership import Membership
from interpreter.cluster.shared_blobs import SharedBlobs
from interpreter.errors import RequestError
from interpreter.sessions.loader import SessionLoader
from interpreter.settings import Settings
from interpreter.store.cluster import catalog, directory, nodes, registry
from interpreter.store.cluster.database import ClusterDatabase
from interpreter.store.cluster.schema import run_keys

_PER_STEP = 50
# A node that was only cut off finds its sessions as it left them, unless someone has asked for them.
_LEASES_BEFORE_SWEEP = 4
# A node that has just read a snapshot's or a fork's description gets this long to fetch its blobs.
_READERS_S = 60


class Housekeeping:
    """Finds nodes for sessions that need one, and removes what retention no longer keeps."""

    def __init__(
        self,
        settings: Settings,
        database: ClusterDatabase,
        membership: Membership,
        claims: Claims,
        blobs: SharedBlobs,
        loader: SessionLoader,
    ) -> None:
        self._settings, self._database, self._membership = settings, database, membership
        self._claims, self._blobs, self._loader = claims, blobs, loader
        self.collect_after_s = min(settings.collect_after_s, _READERS_S)

    async def claim_neglected(self) -> None:
        """Claim sessions whose jobs must go on, whose time is up, or whose node is long dead."""
        settings, membership = self._settings, self._membership
        if membership.is_draining or not membership.lease.is_held:
            return
        dead_for_s = _LEASES_BEFORE_SWEEP * settings.lease_s
        found = await self._database.read(
            lambda c: directory.in_need_of_a_node(
                c, time.time(), settings.idle_timeout_s, dead_for_s, _PER_STEP
            )
        )
        # Other nodes have read the same list.
        for session_id in [*self._claims.unfinished, *random.sample(found, len(found))]:
            with suppress(RequestError):
                await self._loader.claim(session_id)

    async def collect(self) -> None:
        while due := await self._database.read(
            lambda connection: directory.forgettable(connection, time.time(), _PER_STEP)
        ):
            for session_id, project_id in due:
                await self._database.transact(partial(_forget_session, session_id, project_id))
        while await self._database.transact(
            partial(_forget_run_keys, time.time() - self._settings.log_retention_s)
        ):
            pass
        await self._database.transact(registry.purge_removals)
        await self._database.transact(nodes.forget_gone)
        await self._blobs.collect(self.collect_after_s)


def _forget_session(session_id: str, project_id: str, connection: Connection) -> None:
    directory.add_usage(connection, project_id)
    if directory.forget(connection, session_id, time.time()):
        catalog.set_references(connection, session_id, project_id, {})


def _forget_run_keys(older_than: float, connection: Connection) -> bool:
    old = select(*run_keys.primary_key).where(run_keys.c.created_at < older_than).limit(1000)
    return connection.execute(delete(run_keys).where(tuple_(*run_keys.primary_key).in_(old))).rowcount > 0
