"""Finds and lists sessions. Open ones are in memory; closed ones are read when asked for."""

import logging
from collections.abc import Callable, Iterable, Iterator
from itertools import chain

from interpreter import models
from interpreter.errors import NotFound
from interpreter.models import paging
from interpreter.policy.roles import Principal
from interpreter.sessions.facilities import Facilities
from interpreter.sessions.record import SessionRecord
from interpreter.sessions.session import Session
from interpreter.store.rows import SessionRow

logger = logging.getLogger(__name__)


class Directory:
    def __init__(self, facilities: Facilities) -> None:
        self._facilities = facilities
        self._stores = (facilities.store, facilities.ephemeral_store)
        self.open: dict[str, Session] = {}
        """By id, oldest first."""
        self._names: dict[tuple[str, str], Session] = {}
        self._closing: dict[str, Session] = {}
        """Until their closing is stored."""

    def _from_row(self, row: SessionRow) -> Session:
        return Session(SessionRecord.from_row(row), row.last_seq, self._facilities)

    async def load(self) -> None:
        for row in sorted(await self._facilities.store.open_sessions(), key=lambda row: row.created_at):
            self.add(self._from_row(row))

    def add(self, session: Session) -> None:
        self.open[session.id] = session
        self._names.update({(session.record.project_id, name): session for name in session.record.names})
        session.on_close = lambda: self._remove(session)

    def _remove(self, session: Session) -> None:
        async def forget_when_stored() -> None:
            await session.log.commit(patiently=True)
            del self._closing[session.id]

        logger.info("session closed", extra={"session": session.id, "reason": session.record.close_reason})
        self._closing[session.id] = self.open.pop(session.id)
        for name in session.record.names:
            self._names.pop((session.record.project_id, name), None)
        self._facilities.background.spawn(forget_when_stored())

    def named(self, project_id: str, *names: str | None) -> Session | None:
        found = (self._names.get((project_id, name)) for name in names if name)
        return next(filter(None, found), None)

    async def lookup(self, principal: Principal, id_or_name: str) -> Session | None:
        """Names are those of the principal's project. By id, the operator reaches any."""
        session = await self._lookup(principal, id_or_name)
        if session is None or not principal.reaches(session.record.project_id, session.id):
            return None
        if session.record.state != "closed":
            await session.has_started.wait()
        return session

    async def _lookup(self, principal: Principal, id_or_name: str) -> Session | None:
        key, project_id = id_or_name.lower(), principal.project_id
        session = self.open.get(key) or self._closing.get(key) or self.named(project_id, id_or_name)
        if session is None:
            just_closed = (s for s in reversed(self._closing.values()) if s.record.name == id_or_name)
            session = next((s for s in just_closed if s.record.project_id == project_id), None)
        if session is None:
            rows = [
                row for store in self._stores if (row := await store.closed_session(project_id, id_or_name))
            ]
            return self._from_row(max(rows, key=lambda row: row.created_at)) if rows else None
        return session

    async def find(self, principal: Principal, id_or_name: str) -> Session:
        """One that has expired can still be read. One that is starting is waited for."""
        session = await self.lookup(principal, id_or_name)
        if session is None or session.record.close_reason == "deleted":
            message = f"There is no session {id_or_name[:128]!r}. Create one with POST /v1/sessions."
            raise NotFound("session_not_found", message)
        return session

    def open_to(self, principal: Principal) -> Iterator[Session]:
        return (s for s in self.of_project(principal.project_id) if principal.session_id in (None, s.id))

    def of_project(self, project_id: str) -> Iterator[Session]:
        return (session for session in self.open.values() if session.record.project_id == project_id)

    async def page(
        self,
        principal: Principal,
        after: float | None,
        limit: int,
        view: Callable[[Session], models.Session],
        *,
        closed: bool,
        newest_first: bool,
    ) -> models.Page[models.Session]:
        sessions: Iterable[Session]
        if closed:
            principal.require_unbound("list other sessions")
            found = [
                await store.closed_sessions(principal.project_id, after, limit + 1, newest_first=newest_first)
                for store in self._stores
            ]
            rows = sorted(chain(*found), key=lambda row: row.created_at, reverse=newest_first)
            sessions = map(self._from_row, rows)
        else:
            sessions = reversed([*self.open_to(principal)]) if newest_first else self.open_to(principal)
        return paging.by_age(
            sessions, lambda session: session.record.created_at, view, after, limit, newest_first=newest_first
        )
