"""A session's numbered event log, and the one writer of all that is stored about the session."""

import asyncio
import logging
from collections.abc import AsyncGenerator, Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

from pydantic_core import to_json

from interpreter.common import limits
from interpreter.common.tasks import Background
from interpreter.errors import Invalid, RequestError, TooMany
from interpreter.sessions.record import SessionRecord, now
from interpreter.store import chain
from interpreter.store.queries import Store
from interpreter.store.rows import EventRow, JobRow

logger = logging.getLogger(__name__)

# A short cell ends within this, and is then stored in one transaction instead of several.
_GATHER_S = 0.005
_RETRY_S = 0.5
_KEPT_AFTER_TRIM = 0.8


class Logged(NamedTuple):
    seq: int
    job_id: str | None
    json: str
    is_gap: bool = False


class SessionLog:
    def __init__(
        self, record: SessionRecord, last_seq: int, store: Store, quota_bytes: int, background: Background
    ) -> None:
        self._record, self._store, self._background = record, store, background
        self._quota = quota_bytes
        self._size = 0
        self.last_seq = self.stored_seq = last_seq
        self._events: list[EventRow] = []
        self._acts: list[chain.Record] = []
        self._jobs: dict[str, Callable[[], JobRow]] = {}
        self._changes = self._stored_changes = 0
        self._timer: asyncio.TimerHandle | None = None
        self._is_writing = False
        self.next_progress = asyncio.Event()
        """Set when the next write succeeds or fails."""
        self._subscribers = 0
        self.failure: RequestError | None = None
        """Why the last write failed, until one succeeds. All that it held is tried again."""
        self._farewell: RequestError | None = None

    @property
    def obstacle(self) -> RequestError | None:
        """Why no one should wait for more."""
        return self.failure or self._farewell

    def dismiss_waiters(self, why: RequestError) -> None:
        self._farewell = why
        self._announce()

    async def measure(self) -> None:
        self._size = await self._store.log_size(self._record.id)

    def append(
        self,
        kind: str,
        *,
        kernel_id: str | None = None,
        execution_id: str | None = None,
        extra_size: int = 0,
        **fields: Any,
    ) -> EventRow:
        self.last_seq += 1
        time = now()
        common = {"seq": self.last_seq, "type": kind, "kernel_id": kernel_id, "execution_id": execution_id}
        encoded = to_json({**common, "time": time, **fields})
        job_id = execution_id or fields.get("command_id")
        size = len(encoded) + extra_size
        row = EventRow(self._record.id, self.last_seq, job_id, time.timestamp(), size, encoded.decode())
        self._events.append(row)
        self.save()
        return row

    def audit(self, kind: str, /, **fields: object) -> None:
        self._acts.append(chain.entry(kind, self._record.project_id, self._record.id, **fields))
        self.save()

    def save_job(self, job_id: str, to_row: Callable[[], JobRow]) -> None:
        self._jobs[job_id] = to_row
        self.save()

    def save(self) -> None:
        """The session's record, and whatever else is waiting, will be stored soon."""
        self._changes += 1
        if self._timer is None and not self._is_writing:
            self._timer = asyncio.get_running_loop().call_later(_GATHER_S, self._write_now)

    def _write_now(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None
        if not self._is_writing and self._stored_changes < self._changes:
            self._is_writing = True
            self._background.spawn(self._write_all())

    async def _write_all(self) -> None:
        try:
            while self._stored_changes < self._changes:
                try:
                    await self._write()
                except RequestError as error:
                    if self.failure is None:
                        logger.error(
                            "cannot store a session", extra={"session": self._record.id, "why": error}
                        )
                    self.failure = error
                    self._announce()
                    await asyncio.sleep(_RETRY_S)
        finally:
            self._is_writing = False

    async def _put(self, jobs: list[JobRow], events: list[EventRow], acts: list[chain.Record]) -> None:
        await self._store.write(self._record.to_row(self.last_seq), jobs, events, acts)

    async def _write(self) -> None:
        changes, last_seq, events, acts = self._changes, self.last_seq, self._events.copy(), self._acts.copy()
        jobs, self._jobs = self._jobs, {}
        try:
            await self._put([to_row() for to_row in jobs.values()], events, acts)
        except RequestError:
            self._jobs = jobs | self._jobs
            raise
        del self._events[: len(events)], self._acts[: len(acts)]
        self._stored_changes, self.stored_seq, self.failure = changes, last_seq, None
        self._announce()
        self._size += sum(event.size for event in events)
        if self._size > self._quota:
            with suppress(RequestError):
                self._size = await self._store.trim_log(self._record.id, int(self._quota * _KEPT_AFTER_TRIM))

    def _announce(self) -> None:
        self.next_progress.set()
        self.next_progress = asyncio.Event()

    async def commit(self, *, patiently: bool = False) -> None:
        """Wait until all changes so far are stored. If that fails, raise; or, `patiently`, go on waiting."""
        changes = self._changes
        self._write_now()
        while self._stored_changes < changes:
            if self.failure and not patiently:
                raise self.failure.with_traceback(None)
            await self.next_progress.wait()

    def check_cursor(self, after: int) -> None:
        if after > self.stored_seq:
            raise Invalid(
                "cursor_ahead", f"The log ends at {self.stored_seq}, so {after} is no cursor of this session."
            )

    async def read(self, after: int, limit: int = limits.MAX_PAGE_ITEMS) -> list[Logged]:
        """The next page. Events that the quota or retention has removed show as one `gap`."""
        stored_seq = self.stored_seq
        if after >= stored_seq:
            return []
        rows = await self._store.events_after(self._record.id, after, limit)
        page = [Logged(row.seq, row.job_id, row.document) for row in rows]
        gap_end = rows[0].seq - 1 if rows else stored_seq
        if gap_end > after:
            gap = {"seq": gap_end, "type": "gap", "kernel_id": None, "execution_id": None, "time": now()}
            page.insert(0, Logged(gap_end, None, to_json({**gap, "missing": gap_end - after}).decode(), True))
        return page[:limit]

    @contextmanager
    def subscription(self) -> Iterator[None]:
        if self._subscribers >= limits.MAX_SUBSCRIBERS:
            message = f"The session has {limits.MAX_SUBSCRIBERS} event streams open. Close one first."
            raise TooMany("too_many_subscribers", message, retry_after_s=1)
        self._subscribers += 1
        try:
            yield
        finally:
            self._subscribers -= 1

    async def follow(self, after: int, last: Callable[[], int | None]) -> AsyncGenerator[list[Logged], None]:
        """Pages, as they are stored, until the seq that `last` gives. A slow reader holds one page only."""
        while (final := last()) is None or after < final:
            if page := await self.read(after):
                after = page[-1].seq
                yield page
            elif self.obstacle:
                raise self.obstacle.with_traceback(None)
            else:
                await self.next_progress.wait()
