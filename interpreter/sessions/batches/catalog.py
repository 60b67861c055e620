"""Keeps all batches in memory, and makes every change to their documents."""

import asyncio
from collections import defaultdict
from collections.abc import Iterator
from datetime import timedelta

from interpreter import models
from interpreter.common import limits
from interpreter.common.clock import now
from interpreter.errors import NotFound, StorageFull, TooMany
from interpreter.models import paging
from interpreter.policy.audited_store import AuditedStore
from interpreter.policy.projects import Projects
from interpreter.policy.roles import Principal
from interpreter.sessions.batches.record import BATCH_KIND, TRANSITIONS, BatchRecord, State
from interpreter.sessions.batches.stored_runs import StoredRuns
from interpreter.sessions.state.log import shutting_down
from interpreter.settings import Settings
from interpreter.store import audit_chain
from interpreter.store.batch_runs import BatchRuns

# A submission that has got no further by then was cut short, and its client has not tried again.
_SUBMISSION_TIMEOUT = timedelta(hours=1)
_AUDIT_TYPES: dict[State, str] = {
    "running": "batch_created",
    "cancelling": "batch_cancelled",
    "finished": "batch_finished",
    "cancelled": "batch_finished",
    "deleted": "batch_deleted",
}


def _not_found(batch_id: str) -> NotFound:
    message = (
        f"There is no batch {batch_id[:64]!r}. List them with GET /v1/batches; old ones go with retention."
    )
    return NotFound("batch_not_found", message)


class BatchCatalog:
    """Finds, lists, ends and removes batches. A change takes effect once it is stored, on every node."""

    def __init__(
        self, settings: Settings, store: AuditedStore, projects: Projects, runs: BatchRuns, stored: StoredRuns
    ) -> None:
        self._settings, self._store, self._projects = settings, store, projects
        self._runs, self._stored = runs, stored
        self._by_id: dict[str, BatchRecord] = {}
        self._by_project: defaultdict[str, dict[str, BatchRecord]] = defaultdict(dict)
        self._measured_sizes: dict[str, int] = {}
        """What running batches took when this node last looked."""
        self._next_change = asyncio.Event()
        self._is_shutting_down = False
        self.active: dict[str, BatchRecord] = {}
        self.needs_dispatch = asyncio.Event()
        """Set at each change. The dispatcher clears it."""

    async def load(self) -> None:
        await self._store.watch(BATCH_KIND, BatchRecord, self._apply)

    def _apply(self, changed: list[BatchRecord], removed_ids: list[str]) -> None:
        for batch_id in (*removed_ids, *(batch.id for batch in changed)):
            self.active.pop(batch_id, None)
            self._measured_sizes.pop(batch_id, None)
            if old := self._by_id.pop(batch_id, None):
                del self._by_project[old.project_id][batch_id]
        for batch in sorted(changed, key=lambda batch: batch.created_at):
            self._by_id[batch.id] = self._by_project[batch.project_id][batch.id] = batch
            if batch.is_active:
                self.active[batch.id] = batch
        self.needs_dispatch.set()
        self._wake_waiters()

    def _wake_waiters(self) -> None:
        self._next_change.set()
        self._next_change = asyncio.Event()

    def announce_shutdown(self) -> None:
        self._is_shutting_down = True
        self._wake_waiters()

    # Reading

    def of_project(self, project_id: str) -> Iterator[BatchRecord]:
        return iter(self._by_project.get(project_id, {}).values())

    def get(self, batch_id: str) -> BatchRecord:
        """Return a batch as it is now, with no check of access, or raise `NotFound`."""
        batch = self._by_id.get(batch_id)
        if batch is None or not batch.is_visible or batch.project_id not in self._projects.by_id:
            raise _not_found(batch_id)
        return batch

    def find(self, principal: Principal, batch_id: str) -> BatchRecord:
        batch = self.get(batch_id.lower())
        if not (principal.can_access(batch.project_id) and principal.is_among(batch.owner_id)):
            raise _not_found(batch_id)
        return batch

    async def wait(self, batch: BatchRecord) -> BatchRecord:
        """Wait until a batch has ended, and return it."""
        while (batch := self.get(batch.id)).is_active:
            if self._is_shutting_down:
                raise shutting_down()
            await self._next_change.wait()
        return batch

    async def view(self, batch: BatchRecord) -> models.Batch:
        return batch.view((await self._runs.totals(batch.id)).counts if batch.is_active else batch.counts)

    async def page(self, principal: Principal, after: float | None, limit: int) -> models.Page[models.Batch]:
        """Return a page of the batches of a principal's project, oldest first."""
        principal.require_unbound("list batches")
        visible = (
            b
            for b in self.of_project(principal.project_id)
            if b.is_visible and principal.is_among(b.owner_id)
        )
        in_order = sorted(visible, key=lambda batch: batch.created_at)
        page = paging.paginate(in_order, lambda batch: batch.created_at, lambda batch: batch, after, limit)
        return models.Page(items=[await self.view(batch) for batch in page.items], next=page.next)

    async def results(self, batch: BatchRecord, after: int, limit: int) -> models.BatchPage:
        """Return a batch with a page of its results. Read in this order, an ended one has no unended run."""
        view = await self.view(batch)
        rows = await self._runs.page(batch.id, after, limit)
        # Its rows may have been going as they were read.
        self.get(batch.id)
        items, end = [self._stored.result(batch, row) for row in rows], after + len(rows)
        return models.BatchPage(**dict(view), items=items, next=str(end) if end < batch.total else None)

    # Limits

    def _bytes_left(self, project_id: str) -> int:
        used = sum(self._measured_sizes.get(batch.id, batch.size) for batch in self.of_project(project_id))
        return self._settings.max_batch_storage_mb * limits.MIB - used

    @property
    def _storage_limit(self) -> str:
        return f"the {self._settings.max_batch_storage_mb:,} MB that they may store (max_batch_storage_mb)"

    def require_room(self, project_id: str, size: int) -> None:
        """Refuse one more batch, of this many bytes, if that would take its project past a limit."""
        own = list(self.of_project(project_id))
        if len(own) >= limits.MAX_BATCHES:
            raise TooMany("too_many_batches", f"A project may keep {limits.MAX_BATCHES:,}. Delete some.")
        if sum(batch.finished_at is None for batch in own) >= limits.MAX_UNFINISHED_BATCHES:
            message = f"The project has {limits.MAX_UNFINISHED_BATCHES} unfinished batches. Wait for one."
            raise TooMany("too_many_batches", message, retry_after_s=5)
        if size > self._bytes_left(project_id):
            message = f"That would take the project's batches past {self._storage_limit}. Delete some."
            raise StorageFull("batch_storage_full", message)

    async def enforce_storage_limit(self, batch: BatchRecord) -> None:
        """Measure a running batch, and cancel it if its project's batches now store too much."""
        size = (await self._runs.totals(batch.id)).size
        if batch.id in self.active:
            self._measured_sizes[batch.id] = size
            if self._bytes_left(batch.project_id) < 0:
                note = f"Its results took the project's batches past {self._storage_limit}."
                await self.cancel(batch, None, note)

    # Changing

    def with_key(self, project_id: str, idempotency_name: str | None) -> BatchRecord | None:
        """Return the batch that an earlier request with an Idempotency-Key made, or began to make."""
        own = self.of_project(project_id) if idempotency_name else ()
        return next((b for b in own if b.idempotency_name == idempotency_name and b.state != "deleted"), None)

    async def reserve(self, batch: BatchRecord) -> BatchRecord:
        """Store a new batch, still hidden. If another attempt has taken its key, return that one's."""
        async with self._store.changing():
            if earlier := self.with_key(batch.project_id, batch.idempotency_name):
                return earlier
            self.require_room(self._projects.get(batch.project_id).id, batch.size)
            # Lists are in order of age, and a batch should not appear behind a cursor that was given out.
            batch = batch.model_copy(update={"created_at": now()})
            await self._store.commit({(BATCH_KIND, batch.id): batch})
        return batch

    async def start(self, batch: BatchRecord, principal: Principal) -> BatchRecord:
        """Let nodes work on a batch whose rows are all stored."""
        await self._move(batch, "running", principal)
        try:
            return self.get(batch.id)
        except NotFound:
            # It was removed while this attempt was still adding rows.
            await self._runs.delete(batch.id)
            raise

    async def abandon_submission(self, batch: BatchRecord) -> None:
        """Remove a batch whose rows are still being stored. One that has started since is left alone."""
        if batch.state == "submitting":
            await self.remove(batch, None)

    async def cancel(self, batch: BatchRecord, principal: Principal | None, note: str | None = None) -> None:
        """Have a batch's runs stopped. It ends when they have."""
        await self._move(batch, "cancelling", principal, note=note)

    async def end(self, batch: BatchRecord) -> None:
        """Record that all of a batch's runs have ended."""
        counts, size = await self._runs.totals(batch.id)
        state: State = "finished" if batch.state == "running" else "cancelled"
        await self._move(batch, state, None, counts=counts, size=size, finished_at=now())

    async def remove(self, batch: BatchRecord, principal: Principal | None) -> None:
        """Delete a batch that is not active, with its results. `sweep` finishes what is cut short."""
        await self._move(batch, "deleted", principal)
        if (current := self._by_id.get(batch.id)) and current.state == "deleted":
            await self._runs.delete(batch.id)
            async with self._store.changing():
                await self._store.commit({(BATCH_KIND, batch.id): None})

    async def _move(
        self, batch: BatchRecord, state: State, principal: Principal | None, **changes: object
    ) -> None:
        """Store a batch's next state, unless another request or node has got there first."""
        async with self._store.changing():
            current = self._by_id.get(batch.id)
            if current is None or state not in TRANSITIONS[current.state]:
                return
            if state == "running":
                self._projects.get(batch.project_id)
            moved = current.model_copy(update={**changes, "state": state})
            facts = moved.model_dump(
                include={"total", "reuse_sandboxes", "counts", "note"}, exclude_defaults=True
            )
            actor = principal.actor if principal else None
            entry = audit_chain.entry(
                _AUDIT_TYPES[state], batch.project_id, actor=actor, batch_id=batch.id, **facts
            )
            was_seen = current.is_visible or moved.is_visible
            await self._store.commit({(BATCH_KIND, batch.id): moved}, *[entry] * was_seen)

    async def sweep(self) -> None:
        """Remove the batches that are past retention, were left half made, or whose project is gone."""
        retention = timedelta(seconds=min(self._settings.log_retention_s, 10**10))
        for batch in [batch for batch in self._by_id.values() if not batch.is_active]:
            age = now() - (batch.finished_at or batch.created_at)
            is_old = age > (retention if batch.finished_at else _SUBMISSION_TIMEOUT)
            if is_old or batch.state == "deleted" or batch.project_id not in self._projects.by_id:
                await self.remove(batch, None)
