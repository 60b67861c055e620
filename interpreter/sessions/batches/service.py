"""Builds the parts that run batches, and gives the front door what it needs of them."""

import asyncio
from contextlib import suppress

from interpreter.common.tasks import Background
from interpreter.errors import Conflict, NotFound
from interpreter.policy.access_control import AccessControl
from interpreter.policy.roles import Principal
from interpreter.sessions.batches.catalog import BatchCatalog
from interpreter.sessions.batches.dispatcher import BatchDispatcher
from interpreter.sessions.batches.record import BatchRecord
from interpreter.sessions.batches.reuse import SandboxReuse
from interpreter.sessions.batches.runner import BatchRunner
from interpreter.sessions.batches.slots import Slots
from interpreter.sessions.batches.stored_runs import StoredRuns
from interpreter.sessions.batches.submitter import BatchSubmitter
from interpreter.sessions.creation import SessionCreator
from interpreter.sessions.idempotency import IdempotencyKey
from interpreter.sessions.provisioning.slots import CORES
from interpreter.sessions.run_attempts import RunAttempts
from interpreter.sessions.state.coordinator import Coordinator
from interpreter.settings import Settings
from interpreter.store.batch_runs import BatchRuns
from interpreter.store.sealing import EnvSealer

_SWEEP_EVERY_S = 60


class Batches:
    """All batches of a server or a cluster. Make them with `submitter`, and read them in `catalog`."""

    def __init__(
        self,
        settings: Settings,
        *,
        access_control: AccessControl,
        runs: BatchRuns,
        sealer: EnvSealer,
        creator: SessionCreator,
        attempts: RunAttempts,
        max_sessions: int,
        coordinator: Coordinator,
        background: Background,
    ) -> None:
        self._retention_s, self._background = settings.log_retention_s, background
        projects, tokens = access_control.projects, access_control.tokens
        stored = StoredRuns(sealer, settings.default_execution_timeout_s)
        self.catalog = catalog = BatchCatalog(settings, access_control.store, projects, runs, stored)
        self.submitter = BatchSubmitter(catalog, runs, stored, creator, projects, background)
        reuse = SandboxReuse(creator, attempts)
        runner = BatchRunner(
            catalog, runs, stored, creator, attempts, reuse, tokens, coordinator, self._retention_s
        )
        slots = Slots(settings.batch_concurrency or CORES + 1, max_sessions)
        self._dispatcher = BatchDispatcher(
            catalog, runs, runner, reuse, slots, access_control, coordinator, background
        )

    def start(self) -> list[asyncio.Task[None]]:
        """Start the loops, once sessions are recovered. To stop, cancel them and call `refuse_new_work`."""
        every_s = min(_SWEEP_EVERY_S, self._retention_s / 2)
        return [
            self._dispatcher.start(),
            self._background.repeat("batch_retention", self.catalog.sweep, every_s=every_s),
        ]

    def refuse_new_work(self) -> None:
        self._dispatcher.close()
        self.catalog.announce_shutdown()

    def require_none_active(self, project_id: str) -> None:
        """Refuse to delete a project that has a batch under way. Its ended ones go with it."""
        if any(batch.is_active for batch in self.catalog.of_project(project_id)):
            raise Conflict(
                "project_conflict", "The project has batches that are running. Cancel those first."
            )

    async def cancel(self, principal: Principal, batch: BatchRecord) -> BatchRecord:
        """Stop a batch's runs, and return it once it has ended."""
        await self.catalog.cancel(batch, principal)
        return await self.catalog.wait(batch)

    async def cancel_by_key(self, principal: Principal, key: str) -> None:
        """Cancel the batch that was submitted with an Idempotency-Key, or stop it from starting."""
        name = principal.own_name(IdempotencyKey(key, "").name_for_run())
        batch = self.catalog.with_key(principal.project_id, name)
        if batch and principal.can_access(batch.project_id):
            await self.catalog.abandon_submission(batch)
            with suppress(NotFound):
                await self.cancel(principal, batch)

    async def delete(self, principal: Principal, batch: BatchRecord) -> None:
        """Cancel a batch if it is running, and delete it. That goes on if the caller leaves."""

        async def delete() -> None:
            await self.catalog.remove(await self.cancel(principal, batch), principal)

        await asyncio.shield(self._background.spawn(delete()))
