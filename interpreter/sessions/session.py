"""A session as the front doors and the manager see it: its parts, its start, and its handover at shutdown."""

import asyncio
import logging
from contextlib import suppress
from dataclasses import dataclass, field

from interpreter import models
from interpreter.errors import RequestError
from interpreter.sandbox.contract import Capabilities
from interpreter.sessions.closing import SessionCloser
from interpreter.sessions.control.autosave import Autosaver
from interpreter.sessions.control.sandbox_access import SandboxAccess
from interpreter.sessions.control.sandbox_controller import SandboxController
from interpreter.sessions.copier import Copier
from interpreter.sessions.departure import Departure
from interpreter.sessions.enforcement.approvals import Approvals
from interpreter.sessions.execution.completion import Completer
from interpreter.sessions.execution.kernels import Kernels
from interpreter.sessions.execution.previews import Previews
from interpreter.sessions.execution.scheduler import JobScheduler
from interpreter.sessions.execution.submitter import JobSubmitter
from interpreter.sessions.files import Files
from interpreter.sessions.jobs.active import ActiveJobs
from interpreter.sessions.jobs.history import JobHistory
from interpreter.sessions.lifetime.e2b_timeout import E2bTimer
from interpreter.sessions.lifetime.idle import IdleTracker
from interpreter.sessions.ports import Ports
from interpreter.sessions.provisioning.admission import Reservation
from interpreter.sessions.provisioning.restore import RestoreSource
from interpreter.sessions.saver import Saver
from interpreter.sessions.state.context import SessionContext
from interpreter.sessions.state.coordinator import KernelStatus, SessionStatus
from interpreter.sessions.state.log import SessionLog
from interpreter.sessions.state.machine import State
from interpreter.sessions.state.record import SessionRecord
from interpreter.sessions.terminals.terminals import Terminals
from interpreter.sessions.trace_polling import TracePoller
from interpreter.sessions.updater import SessionUpdater
from interpreter.sessions.usage_history import UsageHistory
from interpreter.sessions.watchers import Watchers

logger = logging.getLogger(__name__)


def view_status(status: SessionStatus, capabilities: Capabilities) -> models.Session:
    """Describe a session for a client."""
    record = status.record
    return models.Session(
        id=record.id,
        project_id=record.project_id,
        name=record.name,
        state=record.state,
        close_reason=record.close_reason,
        busy=status.busy,
        frozen=status.frozen,
        saves_memory=capabilities.saves_memory,
        ephemeral=record.is_ephemeral,
        egress=record.has_egress,
        root=record.image.has_root,
        image=record.image.name,
        workdir=record.image.working_folder,
        limits=record.limits,
        volumes=record.volumes,
        metadata=record.metadata,
        created_at=record.created_at,
        last_activity=record.last_activity,
        saved_at=status.saved_at,
        last_loss=record.last_loss,
        last_seq=status.last_seq,
        usage=status.usage,
        node=status.node,
        owner=record.owner,
        shared_with=record.shared_with,
        shared_with_project=record.is_shared_with_project,
    )


@dataclass(frozen=True, eq=False, kw_only=True)
class Session:
    """One session. `SessionAssembler` builds it, and none of its parts calls back into it."""

    context: SessionContext

    # What front doors use.
    submitter: JobSubmitter
    jobs: ActiveJobs
    history: JobHistory
    kernels: Kernels
    completer: Completer
    files: Files
    ports: Ports
    terminals: Terminals
    approvals: Approvals
    previews: Previews
    e2b_timer: E2bTimer
    updater: SessionUpdater
    watchers: Watchers
    usage_history: UsageHistory
    trace: TracePoller

    # What only the core uses.
    controller: SandboxController
    access: SandboxAccess
    scheduler: JobScheduler
    saver: Saver
    autosaver: Autosaver
    copier: Copier
    idle: IdleTracker
    closer: SessionCloser
    departure: Departure

    has_started: asyncio.Event = field(default_factory=asyncio.Event)
    """Set when its start is over, even if that failed."""

    @property
    def id(self) -> str:
        return self.context.record.id

    @property
    def record(self) -> SessionRecord:
        """The stored record, for reading only."""
        return self.context.record

    @property
    def log(self) -> SessionLog:
        return self.context.log

    @property
    def is_frozen(self) -> bool:
        return self.context.state.is_in(State.FROZEN)

    @property
    def is_dormant(self) -> bool:
        """Whether it is hibernated, and has nothing in memory that the database lacks."""
        relays = self.jobs.relays
        return (
            self.context.state.is_in(State.HIBERNATED)
            and self.controller.lock.is_free
            and not (self.jobs or self.log.is_in_use or relays.has_connections or relays.has_unread_messages)
        )

    def view(self, *, with_usage: bool = False) -> models.Session:
        """Describe the session for a client."""
        return view_status(self.status(with_usage=with_usage), self.context.capabilities)

    def status(self, *, with_usage: bool = False) -> SessionStatus:
        """Describe the session for a list, on this node or another."""
        connected = self.controller.current if with_usage else None
        return SessionStatus(
            node=self.context.coordinator.node_name,
            record=self.record,
            last_seq=self.log.stored_seq,
            has_started=self.has_started.is_set(),
            busy=bool(self.jobs.unfinished()),
            frozen=self.is_frozen,
            saved_at=self.controller.last_save.confirmed_at,
            usage=connected.sandbox.usage() if connected else None,
            kernels={kernel_id: self._kernel_status(kernel_id) for kernel_id in self.record.kernels},
        )

    def _kernel_status(self, kernel_id: str) -> KernelStatus:
        relay = self.jobs.relays.of(kernel_id)
        is_busy = relay.is_busy or bool(self.jobs.in_kernel(kernel_id))
        return KernelStatus(is_busy=is_busy, connections=relay.clients.connections)

    def require_usable(self) -> None:
        self.context.require_usable()

    async def hibernate(self) -> None:
        await self.saver.hibernate_on_request()

    async def wake(self, *, allow_loss: bool = False) -> None:
        await self.access.wake(allow_loss=allow_loss)

    def start(self, reservation: Reservation, source: RestoreSource | None) -> asyncio.Task[None]:
        """Start a new session in the background. If that fails or is cancelled, the session closes."""

        async def finish() -> None:
            await self.controller.require_success(startup)
            self.e2b_timer.start()
            self.log.append_change("started")
            await self.log.commit()
            self.has_started.set()
            logger.info("session started", extra={"session": self.id, "image": self.record.image.name})

        def on_done(task: asyncio.Task[None]) -> None:
            self.has_started.set()
            if task.cancelled() or task.exception():
                self.closer.close("start_failed")

        startup = self.controller.start(reservation, source)
        starting = self.context.background.spawn(finish())
        starting.add_done_callback(on_done)
        return starting

    async def reload(self) -> None:
        """Take over the jobs and the sandbox that an earlier server or node left. Then call `resume_jobs`."""
        for job in await self.history.reload_unfinished():
            self.scheduler.reload(job)
        await self.controller.recover()
        self.departure.report_dead_node()

    def resume_jobs(self) -> None:
        self.has_started.set()
        self.scheduler.resume()

    def refuse_new_work(self) -> None:
        """Begin a shutdown: answer all who wait, and close the session if no later server could use it."""
        record = self.record
        if record.is_ephemeral or record.state == "starting" or (record.is_one_shot and not self.jobs):
            self.closer.close("shutdown")
            return
        self.scheduler.cancel_unsavable()
        self.log.announce_shutdown()

    async def save_for_shutdown(self) -> None:
        """Save the session, in mid-cell if need be. A sandbox that still runs is left to the next server."""
        await self.scheduler.suspend()
        try:
            await self.controller.wait_for_startup()
            if self.record.state == "running" and not self.jobs.rollback_checkpoints():
                await self.saver.save_for_shutdown()
        except RequestError as error:
            if self.record.state != "closed":
                logger.warning("a sandbox is left running", extra={"session": self.id, "why": error.message})
        except Exception:
            # The other sessions must still be saved.
            logger.exception("a session could not be saved for the shutdown", extra={"session": self.id})
        await self.controller.detach()
        # The database closes soon, and would not wait for a batch that is still being gathered.
        with suppress(RequestError):
            await self.log.commit()
