"""Keeps a sandbox under a session: starts, adopts, wakes, freezes, replaces and destroys it."""

import asyncio
import logging
from collections.abc import AsyncIterator, Iterator
from contextlib import ExitStack, asynccontextmanager, contextmanager, suppress

from interpreter.common.tasks import first_of
from interpreter.errors import RequestError, Unavailable
from interpreter.sandbox.supervisor import LinkLost, Supervisor
from interpreter.sessions.control.journal_dispatcher import JournalDispatcher
from interpreter.sessions.control.last_save import LastSave
from interpreter.sessions.control.sandbox_lock import SandboxLock
from interpreter.sessions.enforcement.session_egress import SessionEgress
from interpreter.sessions.enforcement.tracer import Tracer
from interpreter.sessions.jobs.active import ActiveJobs
from interpreter.sessions.provisioning.admission import Reservation
from interpreter.sessions.provisioning.checkpoint_store import CheckpointStore
from interpreter.sessions.provisioning.connected_sandbox import (
    SANDBOX_FAULTS,
    ConnectedSandbox,
    describe_fault,
)
from interpreter.sessions.provisioning.restore import NewSandbox, RestoreSource
from interpreter.sessions.provisioning.sandbox_factory import SandboxFactory, start_faults_as_errors
from interpreter.sessions.state import losses
from interpreter.sessions.state.context import SessionContext
from interpreter.sessions.state.log import shutting_down
from interpreter.sessions.state.machine import Event, State
from interpreter.sessions.state.saved import SavedState
from interpreter.sessions.usage.meter import UsageMeter

logger = logging.getLogger(__name__)


class SandboxController:
    """Owns a session's sandbox, and applies every event of its state machine but `CLOSE`."""

    def __init__(
        self,
        context: SessionContext,
        factory: SandboxFactory,
        checkpoints: CheckpointStore,
        jobs: ActiveJobs,
        dispatcher: JournalDispatcher,
        egress: SessionEgress,
        tracer: Tracer,
        meter: UsageMeter,
    ) -> None:
        self._tracer, self._meter, self._alert = tracer, meter, context.alert
        self._record, self._state, self._log = context.record, context.state, context.log
        self._settings, self._background = context.settings, context.background
        self._coordinator = context.coordinator
        self._factory, self._checkpoints = factory, checkpoints
        self._jobs, self._dispatcher, self._egress = jobs, dispatcher, egress
        self.lock = SandboxLock()
        self.last_save = LastSave(context, checkpoints)
        self._current: ConnectedSandbox | None = None
        self._reservation: Reservation | None = None
        self._readers: list[asyncio.Task[None]] = []
        """The tasks that read the sandbox's journal and accept its connections to the proxy."""
        self._startup: asyncio.Task[None] | None = None
        self.acquisitions = 0
        """How often the sandbox has been asked for. While this stays the same, no one has used it."""

    @property
    def current(self) -> ConnectedSandbox | None:
        """The sandbox as it is, which may be frozen. To use it, call `acquire`."""
        return self._current

    @property
    def reservation(self) -> Reservation | None:
        return self._reservation

    @property
    def has_connections(self) -> bool:
        """Whether code has a connection open through the proxy, which a checkpoint would cut."""
        return self._egress.open_connections > 0

    # Getting a sandbox

    def start(self, reservation: Reservation, source: RestoreSource | None) -> asyncio.Task[None]:
        """Start a new session's sandbox in the background. `source` stays pinned, as the caller may leave."""
        self._reservation, pins = reservation, ExitStack()
        if source:
            pins.enter_context(self._checkpoints.keeping(source.state))
        self._startup = self._background.spawn(self._start(source))
        self._startup.add_done_callback(lambda _: pins.close())
        return self._startup

    async def acquire(self) -> ConnectedSandbox:
        """Return the sandbox, ready for use. Wake, thaw or replace it first if need be."""
        # A woken sandbox waits too: until the wake is stored, a crash would take it back to what was saved.
        while self._current is None or self._is_starting_up or self._coordinator.refusal:
            if self._coordinator.refusal:
                await self._coordinator.wait_for_lease()
                continue
            self._log.require_not_left()
            self._record.require_open()
            await self.require_success(
                self._startup if self._startup and self._is_starting_up else self._begin_startup()
            )
        self.acquisitions += 1
        self._egress.update_granted_env()
        self.thaw()
        return self._current

    async def acquire_for_code(self) -> ConnectedSandbox:
        """Acquire the sandbox in order to run code in it. Memory that was saved earlier is dropped first."""
        await self.acquire()
        await self.last_save.before_code_runs()
        while self._tracer.is_missing(connected := await self.acquire()):
            try:
                await self._tracer.start(connected)
            except Unavailable:
                # A sandbox that has died meanwhile is replaced, as it would be without a trace.
                if self._current is connected:
                    raise
        return connected

    async def require_success(self, startup: asyncio.Task[None]) -> None:
        """Wait for a start or a wake, and raise if it failed. It goes on if the caller is cancelled."""
        await asyncio.wait([startup])
        self._log.require_not_left()
        self._record.require_open()
        startup.result()
        if self._current is None:
            raise Unavailable("sandbox_start_failed", "The sandbox ended as it started.", retry_after_s=5)

    @property
    def _is_starting_up(self) -> bool:
        return self._startup is not None and not self._startup.done()

    async def wait_for_startup(self) -> None:
        """Wait out a start or a wake that is under way, however it ends."""
        if self._startup and self._is_starting_up:
            await asyncio.wait([self._startup])

    def _begin_startup(self) -> asyncio.Task[None]:
        if self._state.is_in(State.DETACHED):
            raise shutting_down()
        self._state.apply(Event.NEED_SANDBOX)
        work = self._wake() if self._state.is_in(State.WAKING) else self._restore()
        self._startup = self._background.spawn(work)
        return self._startup

    @contextmanager
    def _undone_on_failure(self) -> Iterator[None]:
        """Go back to hibernated or lost if the block fails before it has attached a sandbox."""
        try:
            yield
        except BaseException:
            if self._state.is_in(State.WAKING):
                self._release_reservation()
            if self._state.allows(Event.START_FAILED):
                self._state.apply(Event.START_FAILED)
            raise

    async def _create(self, source: RestoreSource | None) -> NewSandbox:
        with self._undone_on_failure(), start_faults_as_errors(self._record.id):
            self._egress.update_granted_env()
            state = source.state if source else None
            await self._coordinator.fetch(
                self._record.image, state if isinstance(state, SavedState) else None
            )
            try:
                new = await self._factory.create(self._record, source)
            except TimeoutError:
                self._record.restore_timeouts += source is not None
                self._log.save()
                raise
            self._record.restore_timeouts = 0
            self._take_over(new)
        for note in new.notes:
            self._dispatcher.report_volume_change(note)
        return new

    async def _start(self, source: RestoreSource | None) -> None:
        """Make a new session's sandbox: empty, or as a copy."""
        loss = (await self._create(source)).loss
        if source:
            self.last_save.note_copied(source.state, loss)
        if loss:
            self._dispatcher.report_sandbox_loss(loss, "memory_lost")
        if self._record.saved:
            # A full disk is no reason to keep a session from its user.
            with suppress(RequestError):
                await self.last_save.make_durable()

    async def _restore(self) -> None:
        """Go on from the last save, after hibernation or a loss. With none, go on in an empty sandbox."""
        saved, is_waking = self._record.saved, self._state.is_in(State.WAKING)
        with self._checkpoints.pinned(*(saved.blobs if saved else ())):
            loss = (await self._create(RestoreSource(saved) if saved else None)).loss
        self.last_save.note_restored(loss)
        if self._jobs.running():
            self.last_save.note_code_runs()
        if loss:
            self._dispatcher.report_sandbox_loss(loss, "memory_lost")
        if is_waking:
            self._log.append_change("resumed")

    async def _wake(self) -> None:
        with self._undone_on_failure():
            self._reservation = await self._factory.reserve_for_wake(self._record)
            async with self._coordinator.waking(self._record):
                await self._restore()
                # Until this is safe, a power cut would leave the session hibernated, with no word of a loss.
                await self.last_save.try_to_sync()

    async def replace(self, new: NewSandbox) -> None:
        """Swap in another sandbox. The old one goes only when a new server would no longer look for it."""
        old = self._current
        try:
            self._take_over(new._replace(journal_position=None))
            self.last_save.note_change()
            await self._log.commit(retry_forever=True)
        finally:
            if old and old is not self._current:
                self._tracer.retire(old)

    async def recover(self) -> None:
        """Take over from an earlier server. Return once what its sandbox wrote meanwhile has been applied."""
        record = self._record
        self._egress.update_granted_env()
        if record.state == "running":
            record.touch()
            self._reservation = self._factory.reserve_for_adoption(record)
        if not self._state.is_in(State.ADOPTING):
            return
        try:
            adopted = await self._factory.adopt(record)
        except SANDBOX_FAULTS as error:
            if record.saved and record.saved.is_backup:
                self.enter_hibernation()
                self._log.append_change("hibernated", reason="shutdown", saves_memory=False)
            else:
                self._report_loss(
                    f"it could not be adopted when the server restarted, as {describe_fault(error)}"
                )
            return
        self._state.apply(Event.ATTACH)
        self._start_readers(adopted)
        if record.saved and record.saved.is_backup:
            self.last_save.replace(record.saved.changed(is_backup=False))
            self.last_save.note_change()
        logger.info("adopted a sandbox", extra={"session": record.id})
        await first_of(adopted.has_caught_up, within_s=self._settings.unresponsive_s)

    def _take_over(self, new: NewSandbox) -> None:
        """Make a new sandbox the session's, and name it in the record."""
        record, connected, position = self._record, new.connected, new.journal_position
        with connected.destroyed_on_error():
            record.require_open()
            connected.supervisor.open_journal(connected.journal_end if position is None else position)
            connected.sandbox.set_kill_on_server_exit(record.is_ephemeral)
            self._state.apply(Event.ATTACH)
        record.sandbox_id, record.template = connected.sandbox.id, connected.template
        record.touch()
        self._start_readers(connected)
        self._log.save()

    def _start_readers(self, connected: ConnectedSandbox) -> None:
        async def read_journal() -> None:
            self.abandon(connected.supervisor, await self._dispatcher.follow(connected, self._log))

        self._stop_readers()
        self._current = connected
        self._meter.track(self._record, connected)
        self._dispatcher.note_position(connected)
        self._readers = list(
            map(self._background.spawn, (read_journal(), self._egress.serve(connected.supervisor)))
        )
        if self._reservation:
            self._reservation.track(connected.sandbox)

    def _stop_readers(self) -> None:
        while self._readers:
            self._readers.pop().cancel()

    # Freezing and saving

    def freeze(self) -> None:
        """Stop the sandbox's processes until it is next acquired."""
        assert self._current is not None
        self._state.apply(Event.FREEZE)
        self._current.sandbox.freeze()

    def thaw(self) -> None:
        if self._current and self._state.is_in(State.FROZEN) and not self._coordinator.refusal:
            self._state.apply(Event.THAW)
            self._current.sandbox.thaw()

    @asynccontextmanager
    async def saving(self) -> AsyncIterator[ConnectedSandbox]:
        """Acquire the sandbox in order to save it. The caller holds the lock, so no other save overlaps."""
        connected = await self.acquire()
        self._state.apply(Event.BEGIN_SAVE)
        try:
            yield connected
        finally:
            if self._state.is_in(State.SAVING):
                self._state.apply(Event.END_SAVE)

    @asynccontextmanager
    async def link_paused(self, connected: ConnectedSandbox) -> AsyncIterator[None]:
        """Stop all traffic on the link, for a checkpoint. Then reconnect, if the sandbox is still there."""
        connected.paths_in_use = await connected.supervisor.prepare_to_save(
            has_volumes=bool(self._record.volumes)
        )
        await connected.supervisor.pause()
        if self._tracer.is_on(connected):
            await self._tracer.read(connected, settle=True)
        if self._current is not connected:
            raise LinkLost("it died")
        self._stop_readers()
        try:
            yield
        finally:
            await asyncio.shield(self._background.spawn(self._reconnect(connected)))

    async def _reconnect(self, connected: ConnectedSandbox) -> None:
        if self._current is not connected:
            return
        try:
            connected.sandbox.thaw()
            position = self._record.journal_position
            await connected.connect(self._settings.start_timeout_s, position=position, resuming=True)
        except SANDBOX_FAULTS as error:
            self.abandon(connected.supervisor, describe_fault(error))
        except Exception:
            # With no link, every later call would wait for good.
            logger.exception("cannot reconnect to a sandbox", extra={"session": self._record.id})
            self.abandon(connected.supervisor, "the server could not reconnect to it after a save")
        if self._current is connected:
            self._start_readers(connected)

    async def hibernate(self, saved: SavedState) -> None:
        """Exchange the sandbox for a save of it, once the record of that would survive a power cut."""
        record, state, connected = self._record, self._state, self._current
        record.require_open()
        if not state.is_in(State.LOST):
            sandbox_id, record.sandbox_id = record.sandbox_id, None
            state.apply(Event.RECORD_SAVE)
            self.last_save.replace(saved)
            self.last_save.set_unsaved_since(None)
            try:
                await self.last_save.make_durable()
            except BaseException:
                if state.is_in(State.HIBERNATING):
                    state.apply(Event.RECORD_FAILED)
                    record.sandbox_id = sandbox_id
                    self.last_save.note_code_runs()
                    if connected and connected.supervisor.is_lost:
                        self.abandon(connected.supervisor, "it died")
                raise
            record.require_open()
        self.enter_hibernation()

    def enter_hibernation(self) -> None:
        """Give up the sandbox, if there is one, and its place. The session will wake from its last save."""
        self._state.apply(Event.HIBERNATE)
        self._record.sandbox_id = None
        self._destroy()
        self._release_reservation()

    # Losing and leaving it

    def abandon(self, supervisor: Supervisor, why: str) -> None:
        """Give up on the sandbox that this supervisor belongs to, if it is still the session's."""
        if self._current is None or self._current.supervisor is not supervisor:
            return
        if self._state.is_in(State.HIBERNATING):
            # It is saved and about to go, so nothing is lost.
            return
        sandbox = self._current.sandbox
        stderr_tail = sandbox.stderr_tail()
        if sandbox.reached_memory_cap():
            why = "it reached the host's memory cap, which very many small files can cause"
            self._alert("out_of_memory", "", memory_mb=self._record.limits.memory_mb)
        self._destroy()
        self._report_loss(why, stderr_tail)

    def _report_loss(self, why: str, stderr_tail: str = "") -> None:
        logger.warning(
            "a sandbox was lost", extra={"session": self._record.id, "why": why, "detail": stderr_tail}
        )
        self._state.apply(Event.LOSE_SANDBOX)
        self._record.sandbox_id = self._record.template = None
        if self._jobs.running():
            self.last_save.note_code_runs()
        self._dispatcher.report_sandbox_loss(losses.sandbox_lost(self._record, why))

    def _destroy(self) -> None:
        self._stop_readers()
        if connected := self._current:
            self._current = None
            connected.has_caught_up.set()
            self._tracer.retire(connected)
        if self._reservation:
            self._reservation.track(None)

    def _release_reservation(self) -> None:
        if self._reservation:
            self._reservation.release()
            self._reservation = None

    def discard(self) -> None:
        """Destroy the sandbox and drop what was saved, as the session is closing."""
        if self._startup:
            self._startup.cancel()
        self._destroy()
        self._release_reservation()
        self.last_save.discard()
        self._record.sandbox_id = self._record.template = None

    async def evict(self) -> None:
        """Destroy the sandbox, and wait until it is gone: the session now belongs to another node."""
        connected = self._current
        self.discard()
        await self.wait_for_startup()
        if connected:
            await connected.destroy()

    async def detach(self) -> None:
        """Leave the sandbox running, for the next server to adopt."""
        if self._current and self._state.allows(Event.DETACH):
            self._state.apply(Event.DETACH)
            self._stop_readers()
            connected, self._current = self._current, None
            await connected.supervisor.close()
