"""Keeps a sandbox under a session: obtains, adopts or wakes one, reads its journal, and notices its loss."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import ExitStack, asynccontextmanager, contextmanager, suppress
from typing import Protocol

from interpreter.common.tasks import first_of
from interpreter.errors import RequestError, Unavailable
from interpreter.sandbox.contract import HostDiskFull
from interpreter.sandbox.journal import Entry
from interpreter.sandbox.supervisor import Done, LinkLost, Supervisor
from interpreter.sessions import notes
from interpreter.sessions.attachment import FAULTS, Attachment, reason
from interpreter.sessions.facilities import Facilities
from interpreter.sessions.jobs.job import Scope
from interpreter.sessions.log import SessionLog
from interpreter.sessions.oversight.masking import Masker
from interpreter.sessions.oversight.outlet import Outlet
from interpreter.sessions.record import Saved, now
from interpreter.sessions.saving.revival import Arrival, Heritage, revive
from interpreter.sessions.stock.admission import Room
from interpreter.store.database import disk_full

logger = logging.getLogger(__name__)
_ENTRIES_PER_TURN = 32


class Listener(Protocol):
    def apply(self, entry: Entry) -> None: ...

    def lose_sandbox(self, note: str, change: str = ...) -> None: ...


async def follow_journal(supervisor: Supervisor, log: SessionLog, apply: Callable[[Entry], None]) -> str:
    """Returns only when the sandbox is of no more use, with the reason."""
    journal = supervisor.journal
    try:
        while True:
            for _ in range(_ENTRIES_PER_TURN):
                apply(await supervisor.next_entry())
                if journal.owes_acknowledgement:
                    # Reading no further until this is stored is what bounds the server's memory.
                    log.save()
                    await log.commit(patiently=True)
                    journal.acknowledge()
            # A flood must not keep other sessions from their turn.
            await asyncio.sleep(0)
    except LinkLost as error:
        return str(error)
    except Exception:
        logger.exception("a journal entry could not be applied")
        return "the server could not make sense of what it sent"


@contextmanager
def start_faults(session_id: str) -> Iterator[None]:
    try:
        yield
    except HostDiskFull:
        raise disk_full() from None
    except FAULTS as error:
        logger.error("a sandbox could not start", extra={"session": session_id, "why": reason(error)})
        message = f"A sandbox could not be started: {reason(error)}. Try again, or run `cellblock doctor`."
        raise Unavailable("sandbox_start_failed", message, retry_after_s=5) from None


class SandboxKeeper:
    def __init__(self, scope: Scope, facilities: Facilities, listener: Listener, outlet: Outlet) -> None:
        self._outlet = outlet
        self._record, self._log, self._settings = scope.record, scope.log, scope.settings
        self._facilities, self._background, self._listener = facilities, facilities.background, listener
        self.current: Attachment | None = None
        self.room: Room | None = None
        self.uses = 0
        """How often the sandbox has been asked for."""
        self._readers: list[asyncio.Task[None]] = []
        """Of its journal, and of its connections to the proxy."""
        self._starting: asyncio.Task[None] | None = None
        self._has_caught_up = asyncio.Event()
        self._wake_timeouts = 0

    def memory_bytes(self) -> int:
        return self.current.sandbox.memory_bytes() if self.current else 0

    async def attachment(self, heritage: Heritage | None = None) -> Attachment:
        """Starts, wakes or thaws the sandbox. One that was lost is replaced only here, when it is needed."""
        while self.current is None:
            self._record.require_open()
            if self._starting is None or self._starting.done():
                is_asleep = self._record.state == "hibernated"
                self._starting = self._background.spawn(self._wake() if is_asleep else self._start(heritage))
            starting = self._starting
            await asyncio.wait([starting])
            if not starting.cancelled():
                starting.result()
                self._record.require_open()
                if self.current is None:
                    raise Unavailable(
                        "sandbox_start_failed", "The sandbox ended as it started.", retry_after_s=5
                    )
        if self._starting and not self._starting.done():
            # It is awake, but a crash would still take it back to what was saved.
            await asyncio.wait([self._starting])
            return await self.attachment()
        self.uses += 1
        self.current.thaw()
        return self.current

    async def _start(self, heritage: Heritage | None) -> None:
        facilities, record = self._facilities, self._record
        self._outlet.grant_environment()
        with start_faults(record.id):
            if heritage is None:
                arrival = Arrival(await facilities.supply.obtain(record))
            else:
                try:
                    arrival = await revive(facilities, record, heritage, self._wake_timeouts)
                except TimeoutError:
                    self._wake_timeouts += 1
                    raise
            self._take(arrival)

    async def _wake(self) -> None:
        record, saved = self._record, self._record.saved
        expected_bytes = saved.memory_bytes if saved else 0
        with self.held_until_stored(saved):
            self.room = await self._facilities.admission.admit(
                record.limits.memory_mb, expected_bytes, is_waking=True
            )
            try:
                await self._start(Heritage(saved) if saved else None)
            except BaseException:
                self.vacate()
                raise
            self._wake_timeouts = 0
            self._log.append("session", state="running", change="resumed")
        # A full disk does not keep its files from being read.
        with suppress(RequestError):
            await self._log.commit()

    @contextmanager
    def held_until_stored(self, saved: Saved | None, *names: str | None) -> Iterator[None]:
        """The stored record may name these blobs for longer than the one in memory does."""

        async def let_go() -> None:
            with pin:
                await self._log.commit(patiently=True)
            vault.may_hold_garbage.set()

        pin, vault = ExitStack(), self._facilities.vault
        pin.enter_context(vault.pinned(*(saved.blobs if saved else ()), *names))
        try:
            yield
        finally:
            self._background.spawn(let_go())

    def _take(self, arrival: Arrival) -> None:
        record, (attachment, position, loss) = self._record, arrival
        position = attachment.journal_end if position is None else position
        with self._facilities.launcher.on_trial(attachment):
            attachment.supervisor.open_journal(position)
        attachment.sandbox.end_with_server(record.is_ephemeral)
        record.sandbox_id, record.template = attachment.sandbox.id, attachment.template
        record.journal_position, record.saved, record.last_activity = position, None, now()
        if record.state == "hibernated":
            record.state = "running"
        self._attach(attachment)
        self._log.save()
        if loss:
            self._listener.lose_sandbox(loss, "memory_lost")

    async def replace(self, arrival: Arrival) -> None:
        """The old sandbox goes only when a new server would no longer look for it."""
        old = self.current
        try:
            self._take(arrival)
            await self._log.commit(patiently=True)
        finally:
            if old and old is not self.current:
                self._facilities.launcher.dismiss(old)

    async def adopt(self, sandbox_id: str) -> None:
        """Take over from a dead server. Returns once the entries written in between have been applied."""
        record = self._record
        try:
            async with self._facilities.launcher.adopt(
                sandbox_id, record.limits, record.imprint
            ) as attachment:
                self._attach(attachment)
        except FAULTS as error:
            await self._facilities.backend.remove(sandbox_id)
            if record.saved:
                self._fall_back_to_saved()
            else:
                self._report_loss(f"it could not be adopted when the server restarted, as {reason(error)}")
            return
        if record.saved:
            with self.held_until_stored(record.saved):
                record.saved = None
                self._log.save()
        logger.info("adopted a sandbox", extra={"session": record.id})
        await first_of(self._has_caught_up, within_s=self._settings.unresponsive_s)

    def _fall_back_to_saved(self) -> None:
        self.vacate()
        self._record.state, self._record.sandbox_id = "hibernated", None
        self._log.append(
            "session", state="hibernated", change="hibernated", reason="shutdown", saves_memory=False
        )

    def _attach(self, attachment: Attachment) -> None:
        supervisor = attachment.supervisor

        def note_position() -> None:
            self._record.journal_position = supervisor.journal.position
            if supervisor.journal.position >= attachment.journal_end:
                self._has_caught_up.set()

        def apply(entry: Entry) -> None:
            for masked in Masker(self._record.held_output, self._outlet.project.policy.mask).apply(entry):
                self._listener.apply(masked)
            note_position()

        async def read() -> None:
            self.abandon(supervisor, await follow_journal(supervisor, self._log, apply))

        self._stop_reading()
        note_position()
        self.current = attachment
        self._readers = list(map(self._background.spawn, (read(), self._outlet.serve(supervisor))))
        if self.room:
            self.room.meter = self.memory_bytes

    def _stop_reading(self) -> None:
        while self._readers:
            self._readers.pop().cancel()

    @asynccontextmanager
    async def paused(self, attachment: Attachment) -> AsyncIterator[None]:
        """For a checkpoint. Unless the sandbox is released meanwhile, it then goes on as before."""
        await attachment.supervisor.call("before_save", {}, Done)
        await attachment.supervisor.pause()
        if self.current is not attachment:
            raise LinkLost("it died")
        self._stop_reading()
        try:
            yield
        finally:
            await asyncio.shield(self._background.spawn(self._reconnect(attachment)))

    async def _reconnect(self, attachment: Attachment) -> None:
        if self.current is not attachment:
            return
        attachment.thaw()
        try:
            position = self._record.journal_position
            await attachment.connect(self._settings.start_timeout_s, position=position, resuming=True)
        except FAULTS as error:
            self.abandon(attachment.supervisor, reason(error))
        if self.current is attachment:
            self._attach(attachment)

    def abandon(self, supervisor: Supervisor, why: str) -> None:
        """Give up on the sandbox that this supervisor belongs to, if it is still the session's."""
        if self.current and self.current.supervisor is supervisor:
            stderr_tail = self.current.sandbox.stderr_tail()
            if self.current.sandbox.reached_memory_cap():
                why = "it reached the host's memory cap, which very many small files can cause"
            self._destroy()
            self._report_loss(why, stderr_tail)

    def _report_loss(self, why: str, stderr_tail: str = "") -> None:
        logger.warning(
            "a sandbox was lost", extra={"session": self._record.id, "why": why, "detail": stderr_tail}
        )
        self._record.sandbox_id = self._record.template = None
        self._record.held_output.clear()
        self._has_caught_up.set()
        self._listener.lose_sandbox(notes.sandbox_lost(why))

    def _destroy(self) -> None:
        self._stop_reading()
        if attachment := self.current:
            self.current = None
            self._facilities.launcher.dismiss(attachment)

    def vacate(self) -> None:
        """Destroy the sandbox, off the caller's path, and give up its room."""
        if self._starting and self._starting is not asyncio.current_task():
            self._starting.cancel()
        self._destroy()
        if self.room:
            self.room.leave()
            self.room = None

    async def settle(self) -> None:
        """Wait out a start that is under way."""
        if self._starting:
            await asyncio.wait([self._starting])

    async def let_go(self) -> None:
        """Leave the sandbox running, for the next server to adopt."""
        self._stop_reading()
        if attachment := self.current:
            self.current = None
            await attachment.supervisor.close()
