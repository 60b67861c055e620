"""Keeps the directory and the object store up to date with the sessions that a node owns."""

import asyncio
import logging
import time
from collections.abc import Callable, Sequence
from typing import Any

from sqlalchemy import Connection

from interpreter.cluster import bundles, entries
from interpreter.cluster.bundles import Bundle
from interpreter.cluster.holdings import Holding, Holdings
from interpreter.cluster.shared_blobs import SharedBlobs
from interpreter.cluster.stores import ClusterStores
from interpreter.common.tasks import Background
from interpreter.errors import ClusterUnavailable, RequestError
from interpreter.sessions.state.log import Stores
from interpreter.sessions.state.record import SessionRecord
from interpreter.settings import Settings
from interpreter.store.cluster import catalog, directory
from interpreter.store.cluster.database import Outcome
from interpreter.store.database import disk_full
from interpreter.store.rows import UnreadMessage

logger = logging.getLogger(__name__)
# A new kernel or approval should be found from any node at once, but no outage may hold a session up.
_WAIT_FOR_DIRECTORY_S = 1
_RETRY_S = 1


class Publisher:
    """Writes a session's entry when what finds it changes, and its bundle when it is saved or at rest."""

    def __init__(
        self,
        settings: Settings,
        stores: ClusterStores,
        local: Stores,
        blobs: SharedBlobs,
        holdings: Holdings,
        background: Background,
    ) -> None:
        self._settings, self._database, self._scratch = settings, stores.database, stores.scratch
        self._local, self._blobs, self._holdings, self._background = local, blobs, holdings, background

    async def note_stored(self, record: SessionRecord, last_seq: int) -> None:
        if (holding := self._holdings.get(record.id)) is None:
            return
        holding.record, holding.last_seq, holding.used_at = record, last_seq, time.monotonic()
        holding.writes += 1
        if self._is_entry_behind(holding):
            writing = self._background.spawn(self.write_entry(holding))
            self.catch_up_soon(holding)
            await asyncio.wait([writing], timeout=_WAIT_FOR_DIRECTORY_S)
        elif self._is_bundle_behind(holding):
            self.catch_up_soon(holding)

    def _is_entry_behind(self, holding: Holding) -> bool:
        is_awake_unannounced = holding.may_seem_asleep and holding.record.state == "running"
        return is_awake_unannounced or holding.outline != entries.outline(holding.record)

    def _is_bundle_behind(self, holding: Holding) -> bool:
        """Whether a session at rest has changed. An awake one's bundle waits for its next save."""
        return (
            not holding.is_awake
            and holding.bundled_writes < holding.writes
            and _keeps_history(holding.record)
        )

    def catch_up_soon(self, holding: Holding) -> None:
        if holding.catching_up is None or holding.catching_up.done():
            holding.catching_up = self._background.spawn(self._catch_up(holding))

    async def _catch_up(self, holding: Holding) -> None:
        while self._holdings.get(holding.id) is holding and holding not in self._holdings.lost:
            try:
                if self._is_entry_behind(holding):
                    await self.write_entry(holding)
                elif self._is_bundle_behind(holding):
                    await self.write_bundle(holding)
                else:
                    return
            except RequestError:
                await asyncio.sleep(_RETRY_S)

    async def write_entry(self, holding: Holding) -> None:
        """Bring a session's entry up to date, if it is behind. It stays awake if the directory has it so."""
        async with holding.lock:
            if not self._is_entry_behind(holding):
                return
            record, is_awake = holding.record, holding.is_awake
            changes: dict[str, Any] = {"is_awake": True} if is_awake else {}
            if record.state == "closed":
                changes = {"is_awake": False, "has_jobs": False}
            if drops_bundle := record.close_reason == "deleted":
                changes["bundle"] = None

            def drop_references(connection: Connection) -> None:
                if drops_bundle:
                    catalog.set_references(connection, record.id, record.project_id, {})

            await self._commit(holding, record, holding.last_seq, changes, drop_references)
            holding.may_seem_asleep &= not is_awake

    async def mark_awake(self, holding: Holding, check: Callable[[Connection], None]) -> None:
        """Have the directory know that a session may run code, unless `check` refuses that."""

        def write(connection: Connection) -> None:
            check(connection)
            directory.change(connection, holding.claim, {"is_awake": True})

        async with holding.lock:
            await self._as_owner(holding, write)
            holding.may_seem_asleep = False

    async def set_memory(self, holding: Holding, memory_mb: int, count: Callable[[Connection], None]) -> None:
        """Change the memory that the directory counts for a session, unless `count` refuses that."""

        def write(connection: Connection) -> None:
            count(connection)
            directory.change(connection, holding.claim, {"memory_mb": memory_mb})

        async with holding.lock:
            await self._as_owner(holding, write)

    async def reserve_storage(self, holding: Holding, size: int, quota_bytes: int) -> bool:
        """Count bytes in a project's quota until the session's next bundle. Return False if they pass it."""

        def write(connection: Connection) -> bool:
            used = directory.saved_and_reserved_bytes(connection, holding.record.project_id, holding.id)
            fits = used + size <= quota_bytes
            directory.change(connection, holding.claim, {"reserved_bytes": size if fits else 0})
            return fits

        async with holding.lock:
            return await self._as_owner(holding, write)

    async def write_bundle(self, holding: Holding) -> None:
        """Publish all that this node's database has of a session, if that is more than the cluster has."""
        writes = holding.writes
        async with holding.lock:
            if holding.bundled_writes < writes:
                await self._write_bundle(holding, (), {})

    async def release(self, holding: Holding, unread: Sequence[UnreadMessage]) -> None:
        """Publish a session that is at rest, and give it up."""
        await self.write_entry(holding)
        async with holding.lock:
            if holding.is_awake:
                raise ClusterUnavailable(
                    "session_busy", "The session woke as it was to move.", retry_after_s=1
                )
            if _keeps_history(holding.record):
                await self._write_bundle(holding, unread, {"node_id": None})
            else:
                await self._as_owner(holding, lambda c: directory.change(c, holding.claim, {"node_id": None}))

    async def _write_bundle(
        self, holding: Holding, unread: Sequence[UnreadMessage], changes: dict[str, Any]
    ) -> None:
        store, writes = self._local.on_disk, holding.writes
        row, unfinished = await store.transfers.current(holding.id)
        if row is None:
            # Retention has removed it.
            holding.bundled_writes = writes
            if changes:
                await self._as_owner(holding, lambda c: directory.change(c, holding.claim, changes))
            return
        record = SessionRecord.from_row(row)
        record.pending_approvals = holding.record.pending_approvals
        try:
            history = await bundles.write_history(
                store, self._scratch, holding.bundle.history, row, unfinished, unread
            )
        except OSError as error:
            raise disk_full() from error
        bundle = Bundle(saved=record.saved, history=history)

        async def commit(refer: Callable[[Connection], None]) -> None:
            is_awake = holding.is_awake or record.state in ("starting", "running")
            holding.may_seem_asleep |= not is_awake
            facts = {
                "bundle": bundle.model_dump_json(),
                "reserved_bytes": 0,
                "is_awake": is_awake,
                "has_jobs": bool(unfinished),
            }
            await self._commit(holding, record, row.last_seq, facts | changes, refer)

        try:
            await self._blobs.store(
                record.id, record.project_id, entries.blobs_of_bundle(record, bundle), commit, record.account
            )
        finally:
            for segment in history[-1:]:
                self._scratch.delete(segment.blob)
        holding.bundle, holding.bundled_writes = bundle, writes

    async def _commit(
        self,
        holding: Holding,
        record: SessionRecord,
        last_seq: int,
        changes: dict[str, Any],
        also: Callable[[Connection], None],
    ) -> None:
        """Write a record to the directory, with other changes to its row, in one transaction with `also`."""
        fields = entries.fields(record, last_seq, self._settings) | changes
        # It is the session's part of its project's totals, and changes only together with those.
        del fields["memory_mb"]
        outline, aliases, is_closed = (
            entries.outline(record),
            entries.aliases(record),
            record.state == "closed",
        )
        has_new_outline = outline != holding.outline

        def write(connection: Connection) -> None:
            if is_closed:
                directory.count_closing(connection, record.id, record.project_id)
            also(connection)
            directory.change(connection, holding.claim, fields)
            if has_new_outline:
                directory.set_aliases(connection, record.id, record.project_id, aliases)

        # If this fails, there is no knowing which of the two the directory has.
        if has_new_outline:
            holding.outline = None
        await self._as_owner(holding, write)
        holding.outline = outline

    async def _as_owner(self, holding: Holding, write: Callable[[Connection], Outcome]) -> Outcome:
        try:
            return await self._database.transact(write)
        except directory.NotOwner:
            self._holdings.lost.add(holding)
            self._holdings.needs_moves.set()
            raise ClusterUnavailable(
                "session_moving", "The session is now another node's. Try again.", retry_after_s=1
            ) from None


def _keeps_history(record: SessionRecord) -> bool:
    return not record.is_ephemeral and record.close_reason not in ("deleted", "start_failed")
