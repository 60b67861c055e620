"""A node's answers to what the core asks of the cluster."""

import asyncio
import logging
from collections import defaultdict
from collections.abc import AsyncIterator, Collection
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta
from functools import partial

from interpreter.cluster import entries
from interpreter.cluster.claims import Claims
from interpreter.cluster.holdings import Holding, Holdings
from interpreter.cluster.images import ClusterImages
from interpreter.cluster.locator import Locator
from interpreter.cluster.membership import Membership
from interpreter.cluster.peers import Peers, hops
from interpreter.cluster.publisher import Publisher
from interpreter.cluster.quotas import Quotas
from interpreter.cluster.shared_blobs import SharedBlobs
from interpreter.common.clock import now
from interpreter.errors import ClusterUnavailable, Conflict, RequestError, Unavailable
from interpreter.sandbox.contract import Image
from interpreter.sessions.idempotency import IdempotencyKey
from interpreter.sessions.state.coordinator import (
    Arrival,
    Coordinator,
    Elsewhere,
    Search,
    SessionMoving,
    SessionStatus,
)
from interpreter.sessions.state.notices import RETRIES_AUDIENCE
from interpreter.sessions.state.record import SessionRecord
from interpreter.sessions.state.saved import SavedState
from interpreter.store.cluster import catalog, directory
from interpreter.store.cluster.database import ClusterDatabase
from interpreter.store.cluster.lists import DirectoryLists
from interpreter.store.cluster.nodes import NodeRow
from interpreter.store.rows import Alias
from interpreter.store.run_keys import RunKeys

logger = logging.getLogger(__name__)
_STATUS_S, _KEY_S, _PULL_S = 2, 1, 300
# For the time that a request took to arrive, and for what the nodes' clocks differ by.
_RETRY_SLACK = timedelta(minutes=5)


@dataclass(kw_only=True)
class NodeCoordinator(Coordinator):
    """The `Coordinator` of a cluster's node. `Coordinator` says what each method is for."""

    database: ClusterDatabase
    membership: Membership
    peers: Peers
    holdings: Holdings
    blobs: SharedBlobs
    images: ClusterImages
    publisher: Publisher
    locator: Locator
    claims: Claims
    quotas: Quotas

    def __post_init__(self) -> None:
        self.node_name, self._alias_turn = self.membership.name, asyncio.Lock()
        self.node_id = self.membership.id

    @property
    def refusal(self) -> RequestError | None:
        return self.membership.lease.refusal

    async def wait_for_lease(self) -> None:
        await self.membership.lease.wait_until_held()

    def _holding(self, record: SessionRecord) -> Holding:
        if (holding := self.holdings.get(record.id)) is None:
            raise SessionMoving.already_over()
        holding.record = record
        return holding

    # Finding sessions

    def follow_known_route(self, search: Search) -> None:
        self.locator.follow_known_route(search)

    async def locate(self, search: Search) -> str | None:
        return await self.locator.locate(search)

    async def has_name(self, project_id: str, names: Collection[str]) -> bool:
        aliases = [Alias("name", name) for name in names]
        return bool(
            aliases
            and await self.database.read(lambda c: directory.locate(c, project_id, aliases, or_closed=False))
        )

    @asynccontextmanager
    async def locked(self, project_id: str, alias: Alias) -> AsyncIterator[None]:
        # One at a time, or those who wait could take every connection from the one who has the lock.
        async with self._alias_turn, self.database.locked(directory.lock_of(project_id, alias)):
            yield

    async def claim(self, session_id: str) -> Arrival | None:
        return await self.claims.claim(session_id)

    async def pull(self, elsewhere: Elsewhere) -> None:
        self.locator.forget(elsewhere)
        self.locator.place(must_stay=True)
        arguments = {"session_id": elsewhere.session_id, "to": self.membership.id}
        if elsewhere.session_id:
            await self.peers.call(self.membership.nodes[elsewhere.node_id], "hand_over", arguments, _PULL_S)

    async def statuses(self, session_ids: Collection[str]) -> dict[str, SessionStatus]:
        found: dict[str, SessionStatus] = {}
        to_ask: defaultdict[str, list[str]] = defaultdict(list)
        owners: dict[str, NodeRow] = {}
        for row, is_awake, node in (
            await DirectoryLists(self.database).owned(session_ids) if session_ids else ()
        ):
            found[row.id] = status = SessionStatus.stored(row)
            status.node, owners[node.id] = node.name, node
            if is_awake:
                status.record.state = "running"
            if node.is_live and node.id != self.membership.id:
                to_ask[node.id].append(row.id)
        calls = {owners[node_id]: {"session_ids": ids} for node_id, ids in to_ask.items()}
        for answer in (await self.peers.call_each(calls, "statuses", _STATUS_S)).values():
            found |= {status.record.id: status for status in map(SessionStatus.model_validate, answer)}
        return found

    # Starting and waking

    def require_image_arrived(self, name: str) -> None:
        self.images.require_arrived(name)

    def place(self, *, must_stay: bool) -> None:
        self.locator.place(must_stay=must_stay)

    async def register(self, record: SessionRecord) -> bool:
        return await self.claims.register(record)

    @asynccontextmanager
    async def waking(self, record: SessionRecord) -> AsyncIterator[None]:
        (holding := self._holding(record)).require_staying()
        # First, so that a slow download does not count as time awake, in which a death costs the memory.
        await self.fetch(record.image, record.saved)
        check = partial(self.quotas.check_awake, record=record)
        holding.is_waking = True
        try:
            await self.quotas.with_room(record.project_id, lambda: self.publisher.mark_awake(holding, check))
            yield
            record.unfit_nodes.clear()
        finally:
            holding.is_waking = False
            if record.state == "hibernated":
                holding.writes += 1
                self.publisher.catch_up_soon(holding)

    async def count_memory(self, record: SessionRecord, memory_mb: int) -> None:
        count = partial(self.quotas.count_memory, record=record, memory_mb=memory_mb)
        await self.publisher.set_memory(self._holding(record), memory_mb, count)

    async def fetch(self, image: Image, saved: SavedState | None) -> None:
        await self.blobs.fetch(entries.blobs_of_save(image, saved))

    def refuse_to_drop_memory(self, record: SessionRecord, why: str) -> None:
        record.unfit_nodes, record.restore_timeouts = [*{*record.unfit_nodes, self.membership.id}], 0
        if other := self.membership.roomy_other(but_for=frozenset(record.unfit_nodes)):
            self.holdings.unrestorable[self._holding(record)] = other.id, (is_over := asyncio.Event())
            self.holdings.needs_moves.set()
            raise SessionMoving.until(is_over, did_nothing=True)
        record.unfit_nodes = []
        message = (
            f"No node can restore the session's memory: {why}. It is kept for a node that can. To go on with "
            f"the files alone, POST /v1/sessions/{record.id}/resume?allow_loss=true."
        )
        raise Unavailable("cannot_restore", message, retry_after_s=30)

    async def find_template(self, prefix: str) -> str | None:
        with suppress(RequestError):
            if name := await self.database.read(
                lambda connection: catalog.oldest_with_prefix(connection, prefix)
            ):
                await self.blobs.fetch([name])
                return name
        return None

    async def share_template(self, prefix: str, name: str) -> str:
        with suppress(RequestError):
            await self.blobs.offer([name])
        return await self.find_template(prefix) or name

    # Batches

    @property
    def takes_work(self) -> bool:
        return not self.membership.is_draining

    def is_live(self, node_id: str) -> bool:
        return self.membership.is_other_live_node(node_id)

    def keep_new_sessions_here(self) -> None:
        # As for a request that another node has forwarded.
        hops.set(1)

    # Running and saving

    async def claim_job_key(self, record: SessionRecord, key: IdempotencyKey) -> None:
        """Refuse a keyed job that may have run on a node which died before it had saved that.

        A client that says how old its request is needs no more. For others, each key is noted in PostgreSQL.
        """
        lost_at = record.taken_over_at
        if key.age_s is not None:
            may_have_run = bool(
                key.age_s and lost_at and now() - timedelta(seconds=key.age_s) < lost_at + _RETRY_SLACK
            )
        else:
            # The dead node may have been cut off, and so unable to note the key.
            may_have_run = bool(record.pending_notices.peek(RETRIES_AUDIENCE))
            record.pending_notices.remove_audience(RETRIES_AUDIENCE)
            holder = "refused" if may_have_run else str(lost_at)
            with suppress(ClusterUnavailable, TimeoutError):
                async with asyncio.timeout(_KEY_S):
                    claim = RunKeys(self.database.read).claim(
                        record.project_id, key.name_for_job(record.id), holder
                    )
                    may_have_run |= not await claim
        if may_have_run:
            told = record.last_loss.note if record.last_loss else ""
            advice = "so it is not run again. To run it, use a new Idempotency-Key."
            message = f"{told} This request may have run before that, {advice}"
            raise Conflict("sandbox_lost", message.strip())

    async def before_code_runs(self, record: SessionRecord) -> None:
        if (holding := self._holding(record)).may_seem_asleep:
            await self.publisher.write_entry(holding)

    async def note_stored(self, record: SessionRecord, last_seq: int) -> None:
        await self.publisher.note_stored(record, last_seq)

    async def reserve_storage(self, record: SessionRecord, size: int, quota_bytes: int) -> bool:
        return await self.publisher.reserve_storage(self._holding(record), size, quota_bytes)

    async def publish(self, record: SessionRecord) -> None:
        await self.publisher.write_bundle(self._holding(record))
