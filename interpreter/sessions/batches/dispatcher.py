"""Keeps this node working on the batches that are running, and ends those that are done."""

import asyncio
import time
from collections import Counter
from contextlib import suppress
from functools import partial

from interpreter.common.limits import MIB
from interpreter.common.tasks import Background
from interpreter.errors import StorageFull
from interpreter.policy.access_control import AccessControl
from interpreter.sessions.batches.catalog import BatchCatalog
from interpreter.sessions.batches.record import BatchRecord
from interpreter.sessions.batches.reuse import SandboxReuse
from interpreter.sessions.batches.runner import BatchRunner, Claim
from interpreter.sessions.batches.slots import Slots, project_limit
from interpreter.sessions.state.coordinator import Coordinator
from interpreter.store.batch_runs import BatchRuns

_SURVEY_EVERY_S = 1
_MEASURE_EVERY_BYTES = MIB


class BatchDispatcher:
    """Claims runs as slots come free, and takes up those that no one is working on."""

    def __init__(
        self,
        catalog: BatchCatalog,
        runs: BatchRuns,
        runner: BatchRunner,
        reuse: SandboxReuse,
        slots: Slots,
        access_control: AccessControl,
        coordinator: Coordinator,
        background: Background,
    ) -> None:
        self._catalog, self._runs, self._runner, self._slots = catalog, runs, runner, slots
        self._projects, self._registry = access_control.projects, access_control.store.registry
        self._reuse, self._coordinator, self._background = reuse, coordinator, background
        self._tasks: dict[Claim, asyncio.Task[None]] = {}
        self._drained: set[str] = set()
        """The batches that had no queued run when this node last looked."""
        self._may_be_done: set[str] = set()
        self._unmeasured_bytes: Counter[str] = Counter()
        self._next_survey_at = 0.0

    def start(self) -> asyncio.Task[None]:
        """Start the loop. To stop, cancel it and call `close`."""
        changed = self._catalog.needs_dispatch
        return self._background.repeat("batches", self._step, every_s=_SURVEY_EVERY_S, or_when=changed)

    def close(self) -> None:
        """Stop following the claimed runs. The next server, or another node, goes on with them."""
        self._reuse.discard_unused()
        for task in self._tasks.values():
            task.cancel()

    async def _step(self) -> None:
        changed = self._catalog.needs_dispatch
        changed.clear()
        while not self._catalog.active:
            await changed.wait()
            changed.clear()
        if self._coordinator.refusal:
            return
        # A full disk passes, and is no failure of the loop's.
        with suppress(StorageFull):
            await self._stop_cancelled()
            if time.monotonic() >= self._next_survey_at:
                await self._survey()
            await self._measure()
            await self._fill_slots()
            await self._end_finished()

    async def _stop_cancelled(self) -> None:
        """End cancelled batches' queued runs. Their claimed ones are dropped, to be taken up and stopped."""
        active = self._catalog.active
        outdated = [
            task
            for claim, task in self._tasks.items()
            if (batch := active.get(claim.batch.id)) is None or batch.state != claim.batch.state
        ]
        for task in outdated:
            task.cancel()
        for batch in [b for b in active.values() if b.state == "cancelling" and b.id not in self._drained]:
            await self._runs.cancel_queued(batch.id)
            self._drained.add(batch.id)
            self._may_be_done.add(batch.id)

    async def _survey(self) -> None:
        """Take up the claimed runs that no one is working on: this node's own, and those of dead nodes."""
        self._next_survey_at = time.monotonic() + _SURVEY_EVERY_S
        coordinator, active = self._coordinator, self._catalog.active
        self._drained, self._may_be_done = set(), set(active)
        self._slots.forget_all_but(active.values())
        for run in await self._runs.held():
            is_own = run.holder == coordinator.node_id
            is_orphan = not is_own and coordinator.takes_work and not coordinator.is_live(run.holder)
            if is_own or (is_orphan and await self._runs.hand_over(run, coordinator.node_id)):
                is_followed = any((c.batch.id, c.number) == (run.batch_id, run.number) for c in self._tasks)
                if not is_followed and run.batch_id in active:
                    self._follow(Claim(active[run.batch_id], run.number))
        await self._stop_cancelled()

    async def _measure(self) -> None:
        for batch_id, size in list(self._unmeasured_bytes.items()):
            batch = self._catalog.active.get(batch_id)
            if batch is None or size >= _MEASURE_EVERY_BYTES:
                del self._unmeasured_bytes[batch_id]
                if batch:
                    await self._catalog.enforce_storage_limit(batch)

    def _limit_of(self, batch: BatchRecord) -> int | None:
        policy = self._projects.get(batch.project_id).policy
        return project_limit(policy, batch.memory_mb, self._registry.sharers)

    async def _fill_slots(self) -> None:
        while self._coordinator.takes_work:
            running = (batch for batch in self._catalog.active.values() if batch.state == "running")
            wanting = [(batch, self._limit_of(batch)) for batch in running if batch.id not in self._drained]
            if (batch := self._slots.choose(wanting, self._tasks)) is None:
                return
            if (number := await self._runs.claim_next(batch.id, self._coordinator.node_id)) is None:
                self._drained.add(batch.id)
            else:
                self._follow(Claim(self._catalog.active.get(batch.id, batch), number))

    def _follow(self, claim: Claim) -> None:
        self._tasks[claim] = task = self._background.spawn(self._runner.see_through(claim))
        task.add_done_callback(partial(self._on_done, claim))

    def _on_done(self, claim: Claim, task: asyncio.Task[None]) -> None:
        del self._tasks[claim]
        self._may_be_done.add(claim.batch.id)
        self._unmeasured_bytes[claim.batch.id] += claim.result_bytes
        if task.cancelled():
            self._next_survey_at = 0
        self._catalog.needs_dispatch.set()

    async def _end_finished(self) -> None:
        """End the batches whose runs have all ended, on whichever nodes."""
        to_check, self._may_be_done = self._may_be_done - {claim.batch.id for claim in self._tasks}, set()
        for batch_id in to_check:
            if (batch := self._catalog.active.get(batch_id)) and not await self._runs.has_unfinished(
                batch.id
            ):
                self._reuse.discard_unused(batch_id)
                await self._catalog.end(batch)
