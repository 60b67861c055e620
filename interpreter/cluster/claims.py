"""Makes a node a session's owner: of a new one, of one that no node holds, or of a dead node's."""

import asyncio
import logging

from sqlalchemy import Connection

from interpreter.cluster import bundles, entries
from interpreter.cluster.bundles import Bundle
from interpreter.cluster.holdings import Holding, Holdings
from interpreter.cluster.lease import lapsed
from interpreter.cluster.locator import no_node_serves
from interpreter.cluster.membership import Membership
from interpreter.cluster.peers import unreachable
from interpreter.cluster.publisher import Publisher
from interpreter.cluster.quotas import Quotas
from interpreter.cluster.shared_blobs import SharedBlobs
from interpreter.common.clock import now
from interpreter.errors import ClusterUnavailable
from interpreter.observability import telemetry
from interpreter.sessions.state.coordinator import Arrival, SessionMoving
from interpreter.sessions.state.log import Stores
from interpreter.sessions.state.machine import StateMachine
from interpreter.sessions.state.record import SessionRecord
from interpreter.settings import Settings
from interpreter.store.cluster import directory
from interpreter.store.cluster.database import ClusterDatabase
from interpreter.store.cluster.directory import Claim, Claimed
from interpreter.store.cluster.nodes import NodeRow

logger = logging.getLogger(__name__)
# The dead node may have made jobs that no one knows of, whose numbers must not be used again.
_JOBS_PER_TAKEOVER = 10**6


def as_taken_over(record: SessionRecord, node_name: str) -> None:
    """Change the record of a session that was awake on a node which died, so that it loads as lost.

    Its saved memory is dropped: code may have run since, and a cell saved in mid-run would run again.
    """
    record.state, record.sandbox_id, record.template = "running", None, None
    record.saved = record.saved and record.saved.changed(memory=None, is_backup=False)
    record.unsaved_since = record.unsaved_since or now()
    record.lost_with_node, record.taken_over_at = node_name, now()
    record.jobs_made += _JOBS_PER_TAKEOVER


class Claims:
    """Adds to a node's holdings."""

    def __init__(
        self,
        settings: Settings,
        database: ClusterDatabase,
        local: Stores,
        membership: Membership,
        holdings: Holdings,
        blobs: SharedBlobs,
        publisher: Publisher,
        quotas: Quotas,
    ) -> None:
        self._settings, self._database, self._local, self._membership = settings, database, local, membership
        self._holdings, self._blobs, self._publisher, self._quotas = holdings, blobs, publisher, quotas
        self.unfinished: set[str] = set()
        """Sessions that the directory may give to this node, though it does not hold them."""

    async def register(self, record: SessionRecord) -> bool:
        """Add a new session to the directory. Return False if its name is taken."""
        if refusal := self._membership.lease.refusal:
            raise refusal
        record.epoch = 1
        holding = Holding(
            Claim(record.id, self._membership.id, 1),
            record,
            outline=entries.outline(record),
            is_registered=False,
        )
        own = {
            "node_id": self._membership.id,
            "epoch": 1,
            "is_awake": True,
            "has_jobs": False,
            "bundle": None,
        }
        fields, aliases = entries.fields(record, 0, self._settings) | own, entries.aliases(record)

        def add(connection: Connection) -> None:
            self._quotas.count_new(connection, record)
            directory.add(connection, fields, aliases)

        self._holdings[record.id] = holding
        try:
            async with holding.lock:
                await self._quotas.with_room(record.project_id, lambda: self._database.transact(add))
        except (ClusterUnavailable, asyncio.CancelledError):
            # It may have been added all the same.
            StateMachine(record).close("start_failed")
            self._publisher.catch_up_soon(holding)
            raise
        except BaseException as error:
            del self._holdings[record.id]
            if isinstance(error, directory.NameTaken):
                return False
            raise
        finally:
            holding.is_registered = True
        return True

    async def claim(self, session_id: str) -> Arrival | None:
        """Take a session that no live node holds, and copy its rows into this node's database."""
        if holding := self._holdings.get(session_id):
            holding.require_staying()
            return None
        membership = self._membership
        if refusal := membership.lease.refusal or (no_node_serves() if membership.is_draining else None):
            raise refusal
        may_take_over, term = membership.may_take_over, membership.lease.term
        self.unfinished.add(session_id)
        claimed = await self._database.transact(
            lambda c: directory.claim(c, session_id, membership.id, may_take_over=may_take_over)
        )
        arrival = await self._copy_in(session_id, claimed, term) if isinstance(claimed, Claimed) else None
        self.unfinished.discard(session_id)
        if isinstance(claimed, NodeRow):
            if not claimed.is_live:
                raise unreachable(claimed)
            # Another node was quicker. The request looks again.
            raise SessionMoving.already_over(did_nothing=True)
        return arrival

    async def _copy_in(self, session_id: str, claimed: Claimed, term: int) -> Arrival:
        record, bundle = SessionRecord.model_validate_json(claimed.document), Bundle.parse(claimed.bundle)
        record.epoch, record.saved = claimed.epoch, None if record.state == "closed" else bundle.saved
        if claimed.is_awake:
            as_taken_over(record, claimed.dead_owner.name if claimed.dead_owner else self._membership.name)
        store = self._local.of(record)
        await store.transfers.remove(session_id)
        async with self._blobs.open([segment.blob for segment in bundle.history]) as segments:
            unread = await bundles.read_history(store, segments)
        row = record.to_row(claimed.last_seq)
        holding = Holding(
            Claim(session_id, self._membership.id, claimed.epoch), record, claimed.last_seq, bundle
        )
        holding.outline, holding.may_seem_asleep = entries.outline(record), not claimed.is_awake
        await store.write(row, [], [], [], record.lookups())
        # If the lease has lapsed meanwhile, another node may have the session by now.
        if (lease := self._membership.lease).term != term or not lease.is_held:
            await store.transfers.remove(session_id)
            raise lapsed()
        self._holdings[session_id] = holding
        if claimed.dead_owner and claimed.dead_owner.state != "stopped":
            telemetry.TAKEOVERS.labels("awake" if claimed.is_awake else "hibernated").inc()
            logger.info("took a session over", extra={"session": session_id, "from": claimed.dead_owner.name})
        return Arrival(row, unread)

    async def resume_holdings(self) -> None:
        """At start, hold those of this node's stored sessions that are still its own, and remove the rest."""
        node_id, store = self._membership.id, self._local.on_disk
        epochs, stored = await self._database.transact(
            lambda c: (directory.epochs_of(c, node_id), directory.bundles_of(c, node_id))
        )
        for session_id in await store.transfers.session_ids():
            row, _ = await store.transfers.current(session_id)
            assert row is not None
            if (record := SessionRecord.from_row(row)).epoch != epochs.get(session_id):
                await store.transfers.remove(session_id)
                continue
            claim, bundle = Claim(session_id, node_id, record.epoch), Bundle.parse(stored[session_id])
            self._holdings[session_id] = Holding(
                claim, record, row.last_seq, bundle, writes=1, may_seem_asleep=True
            )
        self.unfinished |= epochs.keys() - self._holdings.keys()
