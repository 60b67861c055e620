"""Builds a session from its parts. Each is made from parts that already exist, so none can form a cycle."""

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass

from interpreter.common.limits import MIB
from interpreter.common.tasks import Background
from interpreter.egress.service import EgressService
from interpreter.policy.projects import Projects
from interpreter.policy.tokens import Tokens
from interpreter.sandbox.contract import Capabilities, Image
from interpreter.sessions.closing import SessionCloser
from interpreter.sessions.control.autosave import Autosaver
from interpreter.sessions.control.journal_dispatcher import JournalDispatcher
from interpreter.sessions.control.sandbox_access import SandboxAccess
from interpreter.sessions.control.sandbox_controller import SandboxController
from interpreter.sessions.control.save_access import SaveAccess
from interpreter.sessions.copier import Copier
from interpreter.sessions.departure import Departure
from interpreter.sessions.enforcement.approvals import Approvals
from interpreter.sessions.enforcement.screening import Screener
from interpreter.sessions.enforcement.session_egress import SessionEgress
from interpreter.sessions.enforcement.tracer import Tracer
from interpreter.sessions.execution.completion import Completer
from interpreter.sessions.execution.dry_run import DryRunner
from interpreter.sessions.execution.kernel_queues import KernelQueues
from interpreter.sessions.execution.kernels import Kernels
from interpreter.sessions.execution.previews import Previews
from interpreter.sessions.execution.rollback import RollbackRunner
from interpreter.sessions.execution.runner import JobRunner
from interpreter.sessions.execution.scheduler import JobScheduler
from interpreter.sessions.execution.submitter import JobSubmitter
from interpreter.sessions.files import Files
from interpreter.sessions.jobs.active import ActiveJobs
from interpreter.sessions.jobs.history import JobHistory
from interpreter.sessions.jupyter.relay import Relays
from interpreter.sessions.lifetime.e2b_timeout import E2bTimer
from interpreter.sessions.lifetime.idle import IdleTracker
from interpreter.sessions.memory_account import MemoryAccount
from interpreter.sessions.ports import Ports
from interpreter.sessions.provisioning.admission import Admission
from interpreter.sessions.provisioning.checkpoint_store import CheckpointStore
from interpreter.sessions.provisioning.sandbox_factory import SandboxFactory
from interpreter.sessions.saver import Saver
from interpreter.sessions.session import Session
from interpreter.sessions.state.context import SessionContext
from interpreter.sessions.state.coordinator import Coordinator
from interpreter.sessions.state.index import SessionIndex
from interpreter.sessions.state.log import SessionLog, Stores
from interpreter.sessions.state.machine import StateMachine
from interpreter.sessions.state.record import SessionRecord
from interpreter.sessions.terminals.access import TerminalAccess
from interpreter.sessions.terminals.terminals import Terminals
from interpreter.sessions.trace_polling import TracePoller
from interpreter.sessions.updater import SessionUpdater
from interpreter.sessions.usage.meter import UsageMeter
from interpreter.sessions.usage_history import UsageHistory
from interpreter.sessions.watchers import Watchers
from interpreter.settings import Settings


@dataclass(frozen=True, kw_only=True)
class SessionAssembler:
    """Holds the server's shared services, and gives each part of a session the ones that it needs."""

    settings: Settings
    capabilities: Capabilities
    packages: Callable[[Image], Iterable[str]]
    full_volumes: Callable[[str], Collection[str]]
    background: Background
    stores: Stores
    projects: Projects
    tokens: Tokens
    egress_service: EgressService
    admission: Admission
    factory: SandboxFactory
    checkpoints: CheckpointStore
    index: SessionIndex[Session]
    coordinator: Coordinator
    meter: UsageMeter

    def _context(self, record: SessionRecord, last_seq: int) -> SessionContext:
        quota_mb = self.settings.log_quota_mb
        if record.is_ephemeral:
            quota_mb = min(quota_mb, self.settings.ephemeral_log_quota_mb)
        log = SessionLog(
            record, last_seq, self.stores.of(record), quota_mb * MIB, self.background, self.coordinator
        )
        return SessionContext(
            record,
            StateMachine(record),
            log,
            self.settings,
            self.capabilities,
            self.background,
            self.packages,
            self.full_volumes,
            self.projects.alert,
            self.meter.count,
        )

    def build(self, record: SessionRecord, last_seq: int = 0) -> Session:
        """Build the session of a new record, or of a stored one whose log ends at `last_seq`."""
        context = self._context(record, last_seq)
        jobs = ActiveJobs(Relays(self.background))
        history = JobHistory(context, self.stores.of(record), jobs)
        approvals = Approvals(context)

        # The sandbox, and what comes out of it.
        tracer = Tracer(context, jobs, self.projects)
        dispatcher = JournalDispatcher(context, jobs, self.projects, tracer)
        egress = SessionEgress(context, jobs, approvals, self.projects, self.egress_service)
        controller = SandboxController(
            context, self.factory, self.checkpoints, jobs, dispatcher, egress, tracer, self.meter
        )
        access = SandboxAccess(context, controller)
        autosaver = Autosaver(context, controller, jobs, self.checkpoints)
        save_access = SaveAccess(context, controller, jobs, self.checkpoints, autosaver)
        saver = Saver(context, controller, save_access, self.checkpoints)
        copier = Copier(context, controller, save_access, jobs, self.checkpoints, autosaver)
        closer = SessionCloser(context, controller, jobs, self.index, self.tokens)
        account = MemoryAccount(context, self.index, self.projects, self.admission)

        # A job's path, from its end back to its request.
        queues = KernelQueues()
        dry_runs = DryRunner(record, controller.lock, copier, self.factory, dispatcher, egress, self.meter)
        rollbacks = RollbackRunner(controller, copier, self.factory, self.checkpoints, dispatcher)
        runner = JobRunner(context.state, queues, controller, dry_runs, rollbacks)
        previews = Previews(context, runner)
        scheduler = JobScheduler(context, jobs, runner, approvals, previews, closer)
        kernels = Kernels(context, jobs, queues, access, self.projects)
        screener = Screener(context, self.projects, approvals)
        submitter = JobSubmitter(context, history, kernels, screener, scheduler, controller)

        return Session(
            context=context,
            submitter=submitter,
            jobs=jobs,
            history=history,
            kernels=kernels,
            completer=Completer(record, jobs, kernels, self.projects),
            files=Files(context, access),
            ports=Ports(context, access),
            terminals=Terminals(context, TerminalAccess(context, access, self.projects)),
            approvals=approvals,
            previews=previews,
            e2b_timer=E2bTimer(context, jobs, access, saver, closer),
            updater=SessionUpdater(
                context, controller, save_access, copier, self.factory, dispatcher, account
            ),
            watchers=Watchers(context, access),
            usage_history=UsageHistory(context, controller, access),
            trace=TracePoller(context, controller, access, tracer),
            controller=controller,
            access=access,
            scheduler=scheduler,
            saver=saver,
            autosaver=autosaver,
            copier=copier,
            idle=IdleTracker(context, controller, submitter, autosaver),
            closer=closer,
            departure=Departure(context, jobs, scheduler, controller, dispatcher, saver, closer),
        )
