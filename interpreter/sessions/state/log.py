"""A session's numbered event log, and the one writer of all that is stored about the session."""

import asyncio
import logging
import sys
from collections.abc import AsyncGenerator, Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from pydantic_core import to_json

from interpreter.common import limits
from interpreter.common.clock import now
from interpreter.common.tasks import Background
from interpreter.errors import Invalid, RequestError, TooMany, Unavailable
from interpreter.sessions.state.coordinator import Coordinator, SessionMoving
from interpreter.sessions.state.record import SessionRecord
from interpreter.store import audit_chain
from interpreter.store.queries import Store
from interpreter.store.rows import EventRow, JobRow, SessionLookups

logger = logging.getLogger(__name__)

# A short cell ends within this, and is then stored in one transaction instead of several.
_BATCH_S = 0.005
_RETRY_S = 0.5
_KEPT_AFTER_TRIM = 0.8


def shutting_down() -> Unavailable:
    """Make the error that refuses work during a shutdown."""
    return Unavailable(
        "shutting_down", "The server is shutting down. Try again when it is back.", retry_after_s=5
    )


def _write_failed() -> Unavailable:
    message = "The server failed to store this session, and keeps trying. Its operator's log has the cause."
    return Unavailable("storage_failed", message, retry_after_s=5)


class Stores(NamedTuple):
    """The two databases: the one on disk, and one in memory for ephemeral sessions."""

    on_disk: Store
    in_memory: Store

    def of(self, record: SessionRecord) -> Store:
        return self.in_memory if record.is_ephemeral else self.on_disk


class LoggedEvent(NamedTuple):
    """A stored event, still encoded as JSON."""

    seq: int
    job_id: str | None
    json: str
    is_gap: bool = False


@dataclass
class Move:
    """How far a session has got in leaving this node."""

    is_drain: bool = False
    refuses_work: bool = False
    has_left: bool = False
    """From here on, nothing of it is stored on this node."""
    is_over: asyncio.Event = field(default_factory=asyncio.Event)


class SessionLog:
    """Collects a session's events, audit records and changed jobs, and stores them with its record."""

    def __init__(
        self,
        record: SessionRecord,
        last_seq: int,
        store: Store,
        quota_bytes: int,
        background: Background,
        coordinator: Coordinator | None = None,
    ) -> None:
        self._record, self._store, self._background = record, store, background
        self.coordinator = coordinator or Coordinator()
        if store.sealer:
            record.seal_with(store.sealer)
        self._quota = quota_bytes
        self._size = None if last_seq else 0
        """How much of the quota the stored events use. For a stored log, it is read when first needed."""
        self.on_change: Callable[[], None] | None = None
        """Called whenever there is something new to store."""
        self.last_seq = self.stored_seq = last_seq
        self._events: list[EventRow] = []
        self._audit_records: list[audit_chain.Record] = []
        self._jobs: dict[str, Callable[[], JobRow]] = {}
        self._changes = self._stored_changes = 0
        self._stored_lookups: SessionLookups | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._is_writing = False
        self.next_write = asyncio.Event()
        """Set when the next write succeeds or fails, and then replaced."""
        self._subscribers = 0
        self._failure: RequestError | None = None
        self._is_shutting_down = False
        self.move: Move | None = None
        """Its move to another node, while that is under way and once it has succeeded."""

    @property
    def is_failing(self) -> bool:
        """Whether the last write failed. All that it held is tried again until one succeeds."""
        return self._failure is not None

    @property
    def blocked_by(self) -> RequestError | None:
        """The reason why no client should wait for more events: a failing write, a move, a shutdown."""
        return self._failure or self._refusal

    @property
    def _refusal(self) -> RequestError | None:
        if self.move and self.move.refuses_work:
            return SessionMoving.until(self.move.is_over)
        return shutting_down() if self._is_shutting_down else self.coordinator.refusal

    @property
    def is_in_use(self) -> bool:
        """Whether it has an open stream, or changes that are not stored yet."""
        return self._subscribers > 0 or self._stored_changes < self._changes

    def require_writable(self) -> None:
        if self._failure:
            raise self._failure.with_traceback(None)

    def require_room_for_audit(self) -> None:
        """Refuse work if writes are failing, and too many audit records wait for them already."""
        if len(self._audit_records) >= limits.MAX_UNSTORED_AUDIT_RECORDS:
            self.require_writable()

    def require_serving(self) -> None:
        if refusal := self._refusal:
            raise refusal

    def require_staying(self) -> None:
        """Refuse to hand the session to a new request while it moves, or while its node has no lease."""
        if self.move:
            raise SessionMoving.until(self.move.is_over, did_nothing=True)
        if refusal := self.coordinator.refusal:
            raise refusal

    def require_not_left(self) -> None:
        if self.move and self.move.has_left:
            raise SessionMoving.until(self.move.is_over)

    def announce_shutdown(self) -> None:
        """Wake all clients that wait for events, so that they learn of the shutdown."""
        self._is_shutting_down = True
        self.wake_waiters()

    def assume_stored(self) -> None:
        """Note that the record is as the database has it, having just been read from there."""
        self._stored_lookups = self._record.lookups()

    def save_lookups(self) -> None:
        """Store the record if queries would find it otherwise. A mere use changes it without a `save`."""
        if self._record.lookups() != self._stored_lookups:
            self.save()

    def append(
        self,
        kind: str,
        *,
        kernel_id: str | None = None,
        execution_id: str | None = None,
        extra_size: int = 0,
        **fields: Any,
    ) -> EventRow:
        """Add an event, to be stored soon. `extra_size` counts towards the quota along with it."""
        seq, time = self.last_seq + 1, now()
        common = {"seq": seq, "type": kind, "kernel_id": kernel_id, "execution_id": execution_id}
        encoded = to_json({**common, "time": time, **fields})
        job_id = execution_id or fields.get("command_id")
        size = len(encoded) + extra_size
        row = EventRow(self._record.id, seq, job_id, time.timestamp(), size, encoded.decode())
        self.last_seq = seq
        self._events.append(row)
        self.save()
        return row

    def append_change(self, change: str, **fields: Any) -> None:
        """Add a `session` event, which says what changed and gives the state that the session is now in."""
        self.append("session", state=self._record.state, change=change, **fields)

    def audit(self, kind: str, /, **fields: object) -> None:
        """Add an audit record, to be stored soon."""
        record = self._record
        fields |= {"owner_id": record.owner.id} if record.owner else {}
        self._audit_records.append(audit_chain.entry(kind, record.project_id, record.id, **fields))
        self.save()

    def save_job(self, job_id: str, to_row: Callable[[], JobRow]) -> None:
        """Store a job soon. It is encoded only then, so many changes cost one encoding."""
        self._jobs[job_id] = to_row
        self.save()

    def save(self) -> None:
        """Store the session's record soon, with whatever else is waiting."""
        self._changes += 1
        if self.on_change:
            self.on_change()
        if self._timer is None and not self._is_writing:
            self._timer = asyncio.get_running_loop().call_later(_BATCH_S, self._start_writer)

    async def commit(self, *, retry_forever: bool = False) -> None:
        """Wait until all changes so far are stored. If a write fails, raise, unless `retry_forever`."""
        if not retry_forever:
            self.require_not_left()
        changes = self._changes
        self._start_writer()
        while self._stored_changes < changes:
            if not retry_forever:
                self.require_writable()
            await self.next_write.wait()

    async def commit_durably(self) -> None:
        """Store the record, and wait until it would survive a power cut."""
        self.save()
        await self.commit()
        await self._store.flush()

    def _start_writer(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None
        if not self._is_writing and self._stored_changes < self._changes:
            self._is_writing = True
            self._background.spawn(self._write_until_stored())

    async def _write_until_stored(self) -> None:
        try:
            while self._stored_changes < self._changes:
                try:
                    await self._write_batch()
                except Exception as error:
                    self._note_failure(error)
                    await asyncio.sleep(_RETRY_S)
        finally:
            self._is_writing = False

    def _note_failure(self, error: Exception) -> None:
        """Log the first of a run of failures, report it at /readyz, and wake all who wait."""
        refusal = error if isinstance(error, RequestError) else None
        if self._failure is None:
            facts = {"session": self._record.id, "why": error}
            logger.error("cannot store a session", extra=facts, exc_info=None if refusal else error)
        self._failure = refusal or _write_failed()
        self._background.mark_failing(self, "event_log")
        self.wake_waiters()

    async def _write_rows(
        self, jobs: list[JobRow], events: list[EventRow], audit: list[audit_chain.Record]
    ) -> None:
        if self.move and self.move.has_left:
            return
        lookups, last_seq = self._record.lookups(), self.last_seq
        changed = lookups if lookups != self._stored_lookups else None
        await self._store.write(self._record.to_row(last_seq), jobs, events, audit, changed)
        self._stored_lookups = lookups
        await self.coordinator.note_stored(self._record, last_seq)

    async def _write_batch(self) -> None:
        changes, last_seq = self._changes, self.last_seq
        events, audit = self._events.copy(), self._audit_records.copy()
        jobs, self._jobs = self._jobs, {}
        try:
            await self._write_rows([to_row() for to_row in jobs.values()], events, audit)
        except Exception:
            self._jobs = jobs | self._jobs
            raise
        del self._events[: len(events)], self._audit_records[: len(audit)]
        self._stored_changes, self.stored_seq, self._failure = changes, last_seq, None
        self._background.mark_recovered(self)
        self.wake_waiters()
        if events:
            await self._keep_within_quota(sum(event.size for event in events))

    async def _keep_within_quota(self, added_bytes: int) -> None:
        """Drop the oldest events if need be. A failure holds up no one: the next write tries again."""
        store, session_id = self._store, self._record.id
        try:
            with suppress(RequestError):
                self._size = (
                    await store.log_size(session_id) if self._size is None else self._size + added_bytes
                )
                if self._size > self._quota:
                    self._size = await store.trim_log(session_id, int(self._quota * _KEPT_AFTER_TRIM))
        except Exception:
            logger.exception("cannot trim a session's log", extra={"session": self._record.id})

    def wake_waiters(self) -> None:
        """Have all who wait for a write look again, as at what now blocks the log."""
        self.next_write.set()
        self.next_write = asyncio.Event()

    def check_cursor(self, after: int) -> None:
        if after > self.stored_seq:
            raise Invalid(
                "cursor_ahead", f"The log ends at {self.stored_seq}, so {after} is no cursor of this session."
            )

    async def read(self, after: int, limit: int = limits.MAX_PAGE_ITEMS) -> list[LoggedEvent]:
        """Read a page of stored events. Those that the quota or retention has removed show as one `gap`."""
        stored_seq = self.stored_seq
        if after >= stored_seq:
            return []
        rows = await self._store.events_after(self._record.id, after, limit)
        # Its rows go when it leaves, which is no gap.
        self.require_not_left()
        # A takeover skips numbers. The next page starts with that gap.
        page = [
            LoggedEvent(r.seq, r.job_id, r.document) for at, r in enumerate(rows) if r.seq == rows[0].seq + at
        ]
        gap_end = rows[0].seq - 1 if rows else stored_seq
        if gap_end > after:
            gap = {"seq": gap_end, "type": "gap", "kernel_id": None, "execution_id": None, "time": now()}
            encoded = to_json({**gap, "missing": gap_end - after}).decode()
            page.insert(0, LoggedEvent(gap_end, None, encoded, is_gap=True))
        return page[:limit]

    @contextmanager
    def subscription(self) -> Iterator[None]:
        """Count an open event stream against the session's limit."""
        if self._subscribers >= limits.MAX_SUBSCRIBERS:
            message = f"The session has {limits.MAX_SUBSCRIBERS} event streams open. Close one first."
            raise TooMany("too_many_subscribers", message, retry_after_s=1)
        self._subscribers += 1
        try:
            yield
        finally:
            self._subscribers -= 1

    async def follow(
        self, after: int, last: Callable[[], int | None]
    ) -> AsyncGenerator[list[LoggedEvent], None]:
        """Yield pages as they are stored, up to the seq that `last` gives. A slow reader holds one page."""
        while (final := last()) is None or after < final:
            if page := await self.read(after):
                after = page[-1].seq
                yield page
            elif error := self.blocked_by:
                raise error.with_traceback(None)
            else:
                await self.next_write.wait()

    def scratch_copy(self, record: SessionRecord) -> "SessionLog":
        """Return an empty log for a dry run's copy of the record. It stores nothing."""
        return _DiscardingLog(record, 0, self._store, sys.maxsize, self._background)


class _DiscardingLog(SessionLog):
    async def _write_rows(self, *_: object) -> None:
        """Drop the rows."""
