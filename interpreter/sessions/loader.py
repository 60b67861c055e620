"""Loads hibernated sessions from the database when they are needed, and lets them leave memory again."""

import asyncio
import gc
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from interpreter.sessions.assembly import SessionAssembler
from interpreter.sessions.session import Session
from interpreter.sessions.state.coordinator import Search
from interpreter.sessions.state.index import SessionIndex
from interpreter.sessions.state.record import SessionRecord
from interpreter.store.queries import Store
from interpreter.store.rows import Alias, SessionRow

_EVERY_S = 1
# A session that was just asked for is likely to be asked for again.
_KEPT_FOR_S = 60
_MAX_DORMANT_KEPT = 100
_EXPIRED_PER_STEP = 50


class SessionLoader:
    """Moves sessions between the database and the index.

    The database answers in order, and a row is loaded with no await after its read. So if the session is not
    in the index by then, nothing can have changed it since the read.
    """

    def __init__(self, index: SessionIndex[Session], store: Store, assembler: SessionAssembler) -> None:
        self._index, self._store, self._assembler = index, store, assembler
        self._coordinator, self._background = assembler.coordinator, assembler.background
        self._arriving: dict[str, asyncio.Task[None]] = {}
        self._leaving: set[str] = set()
        self._is_shutting_down = False
        self._released = 0

    def build(self, row: SessionRow) -> Session:
        """Build a stored session, without adding it to the index."""
        session = self._assembler.build(SessionRecord.from_row(row), row.last_seq)
        session.log.assume_stored()
        return session

    async def load_active(self) -> None:
        """Count the sessions that an earlier server left, and load those that it left awake or with jobs."""
        for project_id, usage in (await self._store.hibernated.usage()).items():
            self._index.count(project_id, *usage)
        for row in sorted(await self._store.active_sessions(), key=lambda row: row.created_at):
            session = self.build(row)
            self._index.add(session, is_counted=session.record.state == "hibernated")

    def _load(self, rows: Iterable[SessionRow]) -> list[Session]:
        """Return the sessions of hibernated rows that were read just now, without those that have closed."""
        return [session for row in rows if (session := self._index.get(row.id) or self._add(row))]

    def _add(self, row: SessionRow) -> Session | None:
        if self._index.by_id(row.id) or row.id in self._arriving or row.id in self._leaving:
            return None
        self._index.add(session := self.build(row), is_counted=True)
        session.has_started.set()
        if self._is_shutting_down:
            session.log.announce_shutdown()
        return session

    async def by_id(self, session_id: str) -> Session | None:
        """Return the open session that has this id."""
        if session := self._index.get(session_id):
            return session
        self._load(await self._store.hibernated.by_id(session_id))
        return self._index.get(session_id)

    async def named(self, project_id: str, *names: str | None) -> Session | None:
        """Return the project's open session that has any of these names."""
        for name in filter(None, names):
            if self._index.named(project_id, *names):
                break
            self._load(await self._store.hibernated.by_alias(project_id, Alias("name", name)))
        return self._index.named(project_id, *names)

    async def with_alias(self, project_id: str, alias: Alias) -> list[Session]:
        """Return the project's open sessions that have an alias."""
        self._load(await self._store.hibernated.by_alias(project_id, alias))
        return [session for session in self._index.of_project(project_id) if alias in session.record.aliases]

    async def bring(self, search: Search) -> str | None:
        """Have a cluster's session on this node, and return its id. Raise `Elsewhere` if another has it."""
        if session_id := await self._coordinator.locate(search):
            await self.claim(session_id)
        return session_id

    async def claim(self, session_id: str) -> None:
        """Take a session over, with its jobs, if no live node holds it. It goes on if the caller leaves."""
        if session_id not in self._arriving:
            self._arriving[session_id] = self._background.spawn(self._claim(session_id))
        await asyncio.shield(self._arriving[session_id])

    async def _claim(self, session_id: str) -> None:
        try:
            arrival = await self._coordinator.claim(session_id)
            if arrival and arrival.row.closed_at is None:
                self._index.add(session := self.build(arrival.row))
                try:
                    session.jobs.relays.deliver(arrival.unread)
                    await session.reload()
                finally:
                    session.resume_jobs()
        finally:
            del self._arriving[session_id]

    @contextmanager
    def leaving(self, session_id: str) -> Iterator[None]:
        """Load no session of this id during the block, in which the caller removes its rows."""
        self._leaving.add(session_id)
        try:
            if (session := self._index.get(session_id)) is not None:
                self._index.drop(session.record)
            yield
        finally:
            self._leaving.discard(session_id)

    def start(self, idle_timeout_s: float) -> list[asyncio.Task[None]]:
        """Start the loops. Cancel the tasks to stop them."""
        return [
            self._background.repeat("unloading", self._release_dormant, every_s=_EVERY_S),
            self._background.repeat(
                "hibernated_expiry", lambda: self._expire(idle_timeout_s), every_s=_EVERY_S
            ),
        ]

    def refuse_new_work(self) -> None:
        """Have the sessions that are loaded from now on refuse work too."""
        self._is_shutting_down = True

    async def _release_dormant(self) -> None:
        self._release(self._dormant_by_last_need())
        if self._released >= _MAX_DORMANT_KEPT:
            # A session is a cycle of references, and a quiet server would be slow to collect those.
            self._released = 0
            gc.collect()

    def _dormant_by_last_need(self) -> list[tuple[float, Session]]:
        """List the dormant sessions that are not yet released, the most recently needed first."""
        found = []
        for session in self._index:
            if session.is_dormant:
                session.log.save_lookups()
            if not session.is_dormant:
                self._index.keep(session)
            elif (unneeded_s := self._index.unneeded_s(session)) is not None:
                found.append((unneeded_s, session))
        return sorted(found, key=lambda pair: pair[0])

    def _release(self, dormant: list[tuple[float, Session]]) -> None:
        for rank, (unneeded_s, session) in enumerate(dormant):
            if rank >= _MAX_DORMANT_KEPT or unneeded_s >= _KEPT_FOR_S:
                self._index.release(session)
                self._released += 1

    async def _expire(self, idle_timeout_s: float) -> None:
        """End the stored sessions whose time is up. `Maintenance` sees to the loaded ones."""
        while not self._coordinator.refusal and (session_ids := await self._expired_ids(idle_timeout_s)):
            sessions = self._load(await self._store.hibernated.by_ids(session_ids))
            for session in filter(lambda session: session.is_dormant and not session.log.move, sessions):
                if reason := session.idle.expiry(is_attended=False):
                    session.closer.close(reason)
                elif session.e2b_timer.has_run_out:
                    session.e2b_timer.expire()
            for session in sessions:
                await session.log.commit(retry_forever=True)

    async def _expired_ids(self, idle_timeout_s: float) -> list[str]:
        # Loaded sessions may look expired in the database, and must not crowd out the others.
        now, limit = time.time(), _EXPIRED_PER_STEP + len(list(self._index))
        found = await self._store.hibernated.expired_ids(now, now - idle_timeout_s, limit)
        found -= {*self._arriving, *self._leaving}
        return [session_id for session_id in found if not self._index.by_id(session_id)][:_EXPIRED_PER_STEP]
