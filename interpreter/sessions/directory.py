"""Finds and lists the sessions that a principal may reach. Closed ones are read from the database."""

from collections.abc import Callable, Iterable, Iterator
from itertools import chain

from interpreter import models
from interpreter.errors import NotFound
from interpreter.models import paging
from interpreter.policy.roles import Principal
from interpreter.sessions.assembly import SessionAssembler
from interpreter.sessions.session import Session
from interpreter.sessions.state.index import SessionIndex
from interpreter.sessions.state.log import Stores
from interpreter.sessions.state.record import SessionRecord
from interpreter.store.rows import SessionRow


class Directory:
    """Looks sessions up by id or name, within a principal's reach."""

    def __init__(self, index: SessionIndex[Session], stores: Stores, assembler: SessionAssembler) -> None:
        self._index, self._stores, self._assembler = index, stores, assembler

    def _from_row(self, row: SessionRow) -> Session:
        return self._assembler.build(SessionRecord.from_row(row), row.last_seq)

    async def load(self) -> None:
        """Put the sessions that an earlier server left open into the index."""
        for row in sorted(await self._stores.on_disk.open_sessions(), key=lambda row: row.created_at):
            self._index.add(self._from_row(row))

    async def lookup(self, principal: Principal, id_or_name: str) -> Session | None:
        """Return a session, open or closed, once it has started.

        Names are those of the principal's project. By id, the operator reaches any.
        """
        project_id = principal.project_id
        session = self._index.lookup(project_id, id_or_name) or await self._read_closed(
            project_id, id_or_name
        )
        if session is None or not principal.can_access(session.record.project_id, session.id):
            return None
        if session.record.state != "closed":
            await session.has_started.wait()
        return session

    async def _read_closed(self, project_id: str, id_or_name: str) -> Session | None:
        rows = [row for store in self._stores if (row := await store.closed_session(project_id, id_or_name))]
        return self._from_row(max(rows, key=lambda row: row.created_at)) if rows else None

    async def find(self, principal: Principal, id_or_name: str) -> Session:
        """Return a session as `lookup` does, or raise. An expired one is found, and a deleted one not."""
        session = await self.lookup(principal, id_or_name)
        if session is None or session.record.close_reason == "deleted":
            message = f"There is no session {id_or_name[:128]!r}. Create one with POST /v1/sessions."
            raise NotFound("session_not_found", message)
        return session

    def find_open(self, principal: Principal, session_id: str) -> Session | None:
        """Return an open session by its exact id, without waiting for it to start."""
        session = self._index.get(session_id)
        return session if session and principal.can_access(session.record.project_id, session.id) else None

    def open_in_project(self, principal: Principal) -> Iterator[Session]:
        """Iterate over the open sessions that a principal may reach in its own project."""
        own = self._index.of_project(principal.project_id)
        return (session for session in own if principal.session_id in (None, session.id))

    def open_in_reach(self, principal: Principal) -> list[Session]:
        """List the open sessions that a principal may reach. For the operator, that is every project's."""
        return list(self._index if principal.is_operator else self.open_in_project(principal))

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
        """Return a page of the open, or else the closed, sessions of a principal's project."""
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
            sessions = self.open_in_project(principal)
            sessions = reversed([*sessions]) if newest_first else sessions
        return paging.paginate(
            sessions, lambda session: session.record.created_at, view, after, limit, newest_first=newest_first
        )
