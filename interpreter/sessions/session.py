"""A session: its parts, and its life from start to close."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable
from contextlib import ExitStack, asynccontextmanager
from typing import Any

from interpreter import models
from interpreter.common import limits
from interpreter.common.tasks import first_of
from interpreter.errors import Conflict, Gone, RequestError, TooMany
from interpreter.models import CloseReason
from interpreter.policy.roles import Principal
from interpreter.sandbox.supervisor import Supervisor
from interpreter.sessions import notes
from interpreter.sessions.dispatch import Dispatcher
from interpreter.sessions.facilities import Facilities, shutting_down
from interpreter.sessions.files import Files
from interpreter.sessions.gate import Gate
from interpreter.sessions.jobs.executions import Execution
from interpreter.sessions.jobs.history import History
from interpreter.sessions.jobs.job import Job, Scope, unfinished
from interpreter.sessions.jupyter.relay import Relays
from interpreter.sessions.keeper import SandboxKeeper
from interpreter.sessions.kernels import Kernels
from interpreter.sessions.lifetime.idleness import Idleness
from interpreter.sessions.lifetime.tenancy import Tenancy
from interpreter.sessions.log import SessionLog
from interpreter.sessions.oversight.approvals import Approvals
from interpreter.sessions.oversight.outlet import Outlet
from interpreter.sessions.oversight.previews import Previews
from interpreter.sessions.oversight.screening import Oversight
from interpreter.sessions.ports import Ports
from interpreter.sessions.record import SessionRecord, now
from interpreter.sessions.runner import Runner
from interpreter.sessions.saving.revival import Heritage
from interpreter.sessions.saving.saver import Saver
from interpreter.sessions.saving.trials import Trials
from interpreter.sessions.stock.admission import Room
from interpreter.sessions.work import Work, sandbox_faults

logger = logging.getLogger(__name__)


class Session:
    def __init__(self, record: SessionRecord, last_seq: int, facilities: Facilities) -> None:
        self.record, self.id = record, record.id
        settings, background = facilities.settings, facilities.background
        self._facilities, self._settings, self._background = facilities, settings, background
        store, quota_mb = facilities.store, settings.log_quota_mb
        if record.is_ephemeral:
            store, quota_mb = facilities.ephemeral_store, min(quota_mb, settings.ephemeral_log_quota_mb)
        self.log = SessionLog(record, last_seq, store, quota_mb * limits.MIB, background)
        scope = Scope(record, self.log, settings)
        self._jobs: dict[str, Job[Any]] = {}
        self._visitors = 0
        self._gate = Gate()
        self.relays = Relays(self._jobs, background)
        dispatcher = Dispatcher(scope, self._jobs, self.relays)
        self.approvals = Approvals(scope)
        outlet = self.outlet = Outlet(scope, facilities, self._jobs, self.approvals)
        keeper = self._keeper = SandboxKeeper(scope, facilities, dispatcher, outlet)
        self.saver = Saver(scope, facilities, keeper, self._gate, self.unfinished)
        self.idleness = Idleness(scope, keeper, self.saver, background, self._is_working)
        trials = Trials(scope, facilities, keeper, self.saver, self._gate, dispatcher, outlet)
        runner = Runner(scope, keeper, self._gate, trials)
        self.history = History(scope, store, self._jobs)
        self.kernels = Kernels(
            scope,
            self._jobs,
            runner,
            self.relays,
            self._visit,
            background,
            lambda: outlet.project.policy.mask,
        )
        self.previews = Previews(scope, facilities, runner)
        oversight = Oversight(outlet, self.previews, self.relays)
        parts = (self.history, self.kernels, self.relays, keeper, runner, oversight, facilities)
        self.work = Work(scope, self._jobs, *parts, self.require_usable, self.close)
        self.tenancy = Tenancy(
            scope, self.idleness, background, self.unfinished, self.hibernate, self.wake, self.close
        )
        self.files = Files(self._visit, settings.max_upload_mb)
        self.ports = Ports(record, self._visit)
        self.has_started = asyncio.Event()
        self.on_close: Callable[[], None] = lambda: None

    def view(self, *, with_usage: bool = False) -> models.Session:
        record, attached = self.record, self._keeper.current
        return models.Session(
            id=self.id,
            project_id=record.project_id,
            name=None if record.is_one_shot else record.name,
            state=record.state,
            close_reason=record.close_reason,
            busy=bool(self.unfinished()),
            frozen=self.is_frozen,
            saves_memory=self._facilities.saves_memory,
            ephemeral=record.is_ephemeral,
            egress=record.has_egress,
            image=record.image.name,
            limits=record.limits,
            metadata=record.metadata,
            created_at=record.created_at,
            last_activity=record.last_activity,
            last_seq=self.log.stored_seq,
            usage=attached.sandbox.usage() if with_usage and attached else None,
        )

    @property
    def is_frozen(self) -> bool:
        return self._keeper.current is not None and self._keeper.current.is_frozen

    def unfinished(self) -> list[Job[Any]]:
        return unfinished(self._jobs)

    def _is_working(self) -> bool:
        return bool(self._visitors or self.work.is_under_way or not self._gate.is_empty)

    def start(self, room: Room, heritage: Heritage | None) -> asyncio.Task[None]:
        """It holds on to its heritage, since whoever asked for it may leave."""

        async def begin() -> None:
            await self._keeper.attachment(heritage)
            self.record.require_open()
            self.record.state = "running"
            if lease := self.record.lease:
                self.record.lease = lease.renewed(lease.length_s)
            self.log.append("session", state="running", change="started")
            await self.log.commit()
            self.has_started.set()
            logger.info("session started", extra={"session": self.id, "image": self.record.image.name})

        def on_done(task: asyncio.Task[None]) -> None:
            held.close()
            if task.cancelled() or task.exception():
                self.close("start_failed")

        self._keeper.room, held = room, ExitStack()
        if heritage:
            heritage.hold(held, self._facilities.vault)
        starting = self._background.spawn(begin())
        starting.add_done_callback(on_done)
        return starting

    async def reload(self) -> None:
        """Take over what an earlier server had stored, and its sandbox."""
        await self.log.measure()
        self.outlet.grant_environment()
        for job in await self.history.reload_unfinished():
            self._jobs[job.id] = job
            self.relays.follow(job)
            self.relays.expect_return(job)
        if self.record.state == "running":
            self.record.last_activity = now()
            self._keeper.room = self._facilities.admission.occupy(self.record.limits.memory_mb)
        if self.record.sandbox_id:
            await self._keeper.adopt(self.record.sandbox_id)

    def checkpoints(self) -> list[str]:
        """Those that its cells may yet be rolled back to."""
        return [
            job.books.undo.checkpoint for job in self.unfinished() if job.books.undo and job.model.started_at
        ]

    def carry_on(self) -> None:
        record, jobs = self.record, list(self._jobs.values())
        # Those that had started get their places at the gate back first.
        for job in sorted(jobs, key=lambda job: job.model.started_at is None):
            self.work.begin(job)
        self.has_started.set()
        if record.is_one_shot and not jobs:
            self.close("finished")

    def turn_away(self) -> None:
        record = self.record
        if record.is_ephemeral or record.state == "starting" or (record.is_one_shot and not self._jobs):
            self.close("shutdown")
            return
        for trial in reversed(self._trials()):
            trial.note(notes.TRIAL_AT_SHUTDOWN)
            trial.stop("cancel")
        self.log.dismiss_waiters(shutting_down())

    def _trials(self) -> list[Execution]:
        cells = (job for job in self.unfinished() if isinstance(job, Execution) and not job.stands_aside)
        return [cell for cell in cells if cell.model.dry_run or cell.model.rollback_on_error]

    async def put_away(self) -> None:
        """Save it, in mid-cell if need be. A sandbox that then still runs is left for the next server."""
        for trial in self._trials():
            await first_of(trial.has_ended, within_s=self._settings.start_timeout_s)
        await self.work.suspend()
        try:
            await self._keeper.settle()
            if self.record.state == "running" and not self.checkpoints():
                await self.saver.hibernate("shutdown")
        except RequestError as error:
            if self.record.state != "closed":
                logger.warning("a sandbox is left running", extra={"session": self.id, "why": error.message})
        await self._keeper.let_go()

    async def hibernate(self) -> None:
        self.require_usable()
        await asyncio.shield(self._background.spawn(self.saver.hibernate("request")))
        await self.log.commit()

    async def wake(self) -> None:
        async with self._visit():
            pass

    def close(self, reason: CloseReason, principal: Principal | None = None) -> None:
        record = self.record
        if record.state == "closed":
            return
        self._keeper.vacate()
        # The newest first, or a notebook's queued cells would be aborted with no reason given.
        for job in reversed(self.unfinished()):
            job.model.state_lost = True
            job.end("killed" if job.model.started_at else "cancelled", None, notes.session_closed(reason))
        if record.saved:
            self._facilities.vault.may_hold_garbage.set()
        record.state, record.close_reason, record.closed_at = "closed", reason, now()
        record.sandbox_id, record.saved, record.template, record.env = None, None, None, {}
        self.log.append("session", state="closed", change="closed", close_reason=reason)
        self.log.audit("session_closed", reason=reason, actor=principal.actor if principal else None)
        record.held_output.clear()
        for kernel_id in record.kernels:
            self.relays.close(kernel_id)
        self.has_started.set()
        self.on_close()

    def require_usable(self) -> None:
        self.record.require_open()
        self._facilities.require_serving()
        if self.record.state != "starting" and self.record.is_past_lifetime():
            raise Gone("session_expired", "The session has expired: its ttl_s is over. Create a new one.")

    @asynccontextmanager
    async def _visit(self, *, wake: bool = True) -> AsyncIterator[Supervisor]:
        """It counts as work; without `wake`, only while it lasts."""
        self.require_usable()
        if self._visitors >= limits.MAX_SANDBOX_REQUESTS:
            message = (
                f"The session has {limits.MAX_SANDBOX_REQUESTS} requests under way. Wait for one to end."
            )
            raise TooMany("too_many_requests", message, retry_after_s=1)
        self._visitors += 1
        try:
            async with self._gate.enter("visit"), sandbox_faults(self.record):
                if not wake and self.record.state == "hibernated":
                    raise Conflict("session_hibernated", "The session is hibernated. Resume it to see this.")
                yield (await self._keeper.attachment()).supervisor
        finally:
            self._visitors -= 1
            if wake:
                self.record.last_activity = now()
