"""The front doors' way into the core. It builds the shared services, and recovers and saves all sessions."""

import asyncio
import logging
import math
from collections.abc import Collection
from contextlib import suppress

from interpreter import models
from interpreter.common.tasks import Background
from interpreter.egress.service import EgressService
from interpreter.errors import RequestError
from interpreter.models.policy import Policy
from interpreter.policy.access_control import AccessControl
from interpreter.policy.projects import project_in_use
from interpreter.policy.roles import Principal
from interpreter.sandbox.contract import Backend
from interpreter.sessions.assembly import SessionAssembler
from interpreter.sessions.batches.service import Batches
from interpreter.sessions.creation import SessionCreator
from interpreter.sessions.directory import Directory
from interpreter.sessions.enforcement.tracer import cannot_trace
from interpreter.sessions.garbage_collection import GarbageCollector, start_retention
from interpreter.sessions.image_catalog import ImageCatalog
from interpreter.sessions.loader import SessionLoader
from interpreter.sessions.maintenance import Maintenance
from interpreter.sessions.provisioning.services import SandboxServices
from interpreter.sessions.run_attempts import RunAttempts
from interpreter.sessions.session import Session
from interpreter.sessions.snapshots import Snapshots
from interpreter.sessions.starter import SessionStarter
from interpreter.sessions.state.coordinator import Coordinator
from interpreter.sessions.state.index import SessionIndex
from interpreter.sessions.state.log import Stores
from interpreter.sessions.usage.meter import UsageMeter
from interpreter.sessions.usage.reports import UsageReports
from interpreter.settings import Settings
from interpreter.store.blobs import Blobs
from interpreter.store.shared_tables import SharedTables
from interpreter.volumes.catalog import VolumeCatalog
from interpreter.volumes.files import VolumeFiles
from interpreter.volumes.mounter import Mounter

logger = logging.getLogger(__name__)
_SHUTDOWN_WAIT_S = 20
_TIDY_VOLUMES_EVERY_S = 600


def _within_capabilities(settings: Settings, backend: Backend) -> Settings:
    """Turn off the features that a backend lacks."""
    capabilities = backend.capabilities
    return settings.model_copy(
        update={
            "use_templates": settings.use_templates and capabilities.saves_memory,
            "freeze_after_s": settings.freeze_after_s if capabilities.freezes else math.inf,
        }
    )


def _unmeasured(settings: Settings, backend: Backend) -> list[str]:
    """Say what reports on usage lack."""
    if not backend.capabilities.measures_usage:
        return [f"The {settings.backend} backend cannot measure CPU or memory, so both count as zero."]
    return [] if backend.capabilities.host_caps else ["This host has no cgroups, so CPU counts as zero."]


class SessionManager:
    """All sessions of a server. Find them in `directory`, and make them with `creator`."""

    def __init__(
        self,
        settings: Settings,
        backend: Backend,
        stores: Stores,
        blobs: Blobs,
        access_control: AccessControl,
        egress_service: EgressService,
        tables: SharedTables,
        coordinator: Coordinator,
    ) -> None:
        self._settings = settings = _within_capabilities(settings, backend)
        self._backend, self._stores, self._tables = backend, stores, tables
        self.access_control = access_control
        self.background = background = Background()
        self._loops: list[asyncio.Task[None]] = []

        # Where sandboxes come from.
        self.volumes = VolumeCatalog(
            settings,
            access_control.store,
            access_control.projects,
            self._open_ids,
            background,
            can_mount=backend.capabilities.mounts_folders,
        )
        self.volume_files = VolumeFiles(
            self.volumes, access_control.store.registry, background, settings.max_upload_mb
        )
        mounter = Mounter(self.volumes)
        sandboxes = SandboxServices(
            settings,
            backend,
            background,
            tables=tables,
            coordinator=coordinator,
            blobs=blobs,
            projects=access_control.projects,
            mounter=mounter,
            proxy_certificate=egress_service.certificates.certificate,
        )
        self.admission = admission = sandboxes.admission
        self._provisioner = provisioner = sandboxes.provisioner
        checkpoints = sandboxes.checkpoints
        self.may_hold_garbage = checkpoints.may_hold_garbage

        self._meter = UsageMeter(tables.usage, coordinator.node_id)
        self.usage_reports = UsageReports(
            tables.usage, self._meter, access_control, _unmeasured(settings, backend)
        )

        # Where sessions come from.
        self.loaded = sessions = SessionIndex[Session]()
        assembler = SessionAssembler(
            settings=settings,
            capabilities=backend.capabilities,
            packages=backend.packages,
            full_volumes=self.volumes.full,
            background=background,
            stores=stores,
            projects=access_control.projects,
            tokens=access_control.tokens,
            egress_service=egress_service,
            admission=admission,
            factory=sandboxes.factory,
            checkpoints=checkpoints,
            index=sessions,
            coordinator=coordinator,
            meter=self._meter,
        )
        self.loader = loader = SessionLoader(sessions, stores.on_disk, assembler)
        starter = SessionStarter(
            sessions, loader, assembler, admission, access_control.projects, settings.max_open_sessions
        )
        self.directory = Directory(sessions, stores, tables, loader, coordinator, backend.capabilities)
        assert stores.on_disk.sealer is not None
        self.snapshots = Snapshots(
            tables,
            stores.on_disk.sealer,
            checkpoints,
            access_control.projects,
            background,
            settings.max_snapshots,
        )
        self.catalog = ImageCatalog(
            settings, backend, access_control.projects, access_control.secrets, coordinator
        )
        attempts = RunAttempts(self.directory, tables.run_keys)
        self.creator = SessionCreator(settings, starter, self.snapshots, self.catalog, attempts, mounter)

        # What goes on unasked.
        self.batches = Batches(
            settings,
            access_control=access_control,
            runs=tables.batch_runs,
            sealer=stores.on_disk.sealer,
            creator=self.creator,
            attempts=attempts,
            max_sessions=admission.max_sessions,
            coordinator=coordinator,
            background=background,
        )
        saves_memory = backend.capabilities.saves_memory
        self._maintenance = Maintenance(settings, sessions, admission, background, saves_memory=saves_memory)
        self._collector = GarbageCollector(
            sessions, self.snapshots, stores.on_disk, provisioner, checkpoints, backend
        )

    async def _open_ids(self, session_ids: Collection[str]) -> set[str]:
        """Return those of these ids whose sessions are open, on any node."""
        here = {key: session for key in session_ids if (session := self.loaded.by_id(key))}
        stored = await self._tables.open_ids({*session_ids} - here.keys())
        return stored | {key for key, session in here.items() if session.record.state != "closed"}

    def pool_status(self, principal: Principal) -> list[models.Stock]:
        return self._provisioner.pool_status(principal)

    def require_support_for(self, policy: Policy) -> None:
        """Refuse a policy that this server's backend could not keep."""
        if policy.needs_trace and not self._backend.capabilities.traces:
            raise cannot_trace(self._settings.backend)

    def failing_parts(self) -> list[str]:
        """Name all that keeps the server from being ready for work."""
        return [*self.background.failing, *["shutdown"] * self.admission.is_shutting_down]

    async def open(self) -> None:
        """Adopt what an earlier server left running, remove whatever else it left, and start the loops."""
        await self.volumes.load()
        await self._meter.load()
        await self.loader.load_active()
        await self.snapshots.load()
        await self.batches.catalog.load()
        bound = self.access_control.tokens.bound_sessions()
        await self.access_control.tokens.remove_with_sessions(bound - await self._tables.open_ids(bound))
        for session in list(self.loaded):
            if session.record.state == "starting":
                session.closer.close("start_failed")
        sessions = list(self.loaded)
        orphans = set(self._backend.sandbox_ids()) - {session.record.sandbox_id for session in sessions}
        for orphan in orphans:
            logger.info("removing a sandbox that belongs to no session", extra={"sandbox": orphan})
        await asyncio.gather(*map(self._backend.remove, orphans), *(session.reload() for session in sessions))
        await self._clear_staging()
        for session in sessions:
            session.resume_jobs()
        self._loops = [
            self._provisioner.start(),
            *self._maintenance.start(),
            *self.loader.start(self._settings.idle_timeout_s),
            *self._collector.start(self._settings, self.background),
            *self.batches.start(),
            *self._meter.start(self.background),
            start_retention(self._settings, self._stores, self.background),
            self.background.repeat("volumes", self.volumes.tidy, every_s=_TIDY_VOLUMES_EVERY_S),
        ]

    async def _clear_staging(self) -> None:
        """Discard all staged checkpoints but those that a cell may still be rolled back to."""
        await self._backend.clear_staging(
            {name for s in self.loaded for name in s.jobs.rollback_checkpoints()}
        )

    def refuse_new_work(self) -> None:
        """Begin a shutdown: take no more work, stop the loops, and answer all who wait."""
        if self.admission.is_shutting_down:
            return
        self.admission.refuse_new_sessions()
        for loop in self._loops:
            loop.cancel()
        self._provisioner.close()
        self.batches.refuse_new_work()
        self.loader.refuse_new_work()
        for session in list(self.loaded):
            session.refuse_new_work()

    async def close(self) -> None:
        """Save every session, and wait a limited time for all background work to end."""
        self.refuse_new_work()
        await asyncio.gather(*(session.save_for_shutdown() for session in self.loaded))
        try:
            await self._collector.collect_assets()
        except (OSError, ValueError, RequestError) as error:
            logger.warning("unused assets could not be collected", extra={"why": str(error)})
        await self.background.finish(_SHUTDOWN_WAIT_S)
        await self._meter.store_if_possible()
        await self._clear_staging()
        await self.volumes.close()

    async def delete_project(self, principal: Principal, project_id: str) -> None:
        """Delete a project that has no sessions, snapshots, volumes or running batches."""

        def require_empty() -> None:
            self.batches.require_none_active(project_id)
            has_stored = self.snapshots.count(project_id) or self.volumes.own(project_id)
            if project_id in self.loaded.usage or has_stored:
                raise project_in_use()

        await self.access_control.delete_project(principal, project_id, require_empty)

    async def delete(self, principal: Principal, session: Session) -> None:
        """Delete a session. Its sandbox goes even if the disk is too full to record that."""
        session.closer.delete(principal)
        with suppress(RequestError):
            await session.log.commit()

    async def cancel(self, principal: Principal, idempotency_key: str) -> None:
        """Stop the jobs or the batch that a key started, for a client that never learnt their ids."""
        keyed = [
            job
            for session in self.directory.loaded_in_reach(principal)
            for job in session.jobs.unfinished()
            if job.metadata.idempotency_key == idempotency_key
            and session.record.is_open_to(principal)
            # Another project may happen to use the operator's key.
            and (session.record.project_id == principal.project_id or job.metadata.actor == principal.actor)
        ]
        for job in keyed:
            job.stop("cancel")
        for job in keyed:
            await job.wait_for_result(until_end=True)
        await self.batches.cancel_by_key(principal, idempotency_key)
