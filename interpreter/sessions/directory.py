"""Finds and lists the sessions that a principal may reach, whether they are in memory or only stored."""

import json
import math
from collections import Counter
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from datetime import UTC, datetime
from itertools import chain
from typing import Literal, NamedTuple

from interpreter import models
from interpreter.errors import NotFound
from interpreter.models import paging
from interpreter.policy.roles import Principal
from interpreter.sandbox.contract import Capabilities
from interpreter.sessions.loader import SessionLoader
from interpreter.sessions.session import Session, view_record
from interpreter.sessions.state.index import SessionIndex
from interpreter.sessions.state.log import Stores
from interpreter.sessions.state.record import SessionRecord
from interpreter.store.rows import Alias, HibernatedRow, SessionRow

_ROWS_PER_READ = 128
_SUMMARIES_PER_READ = 2048


class Listed(NamedTuple):
    """A session in a list. Listing loads none, so `session` is None for one that is only stored."""

    record: SessionRecord
    last_seq: int
    session: Session | None = None

    @classmethod
    def stored(cls, row: SessionRow) -> "Listed":
        return cls(SessionRecord.from_row(row), row.last_seq)

    @classmethod
    def loaded(cls, session: Session) -> "Listed":
        return cls(session.record, session.log.stored_seq, session)

    def created_at(self) -> datetime:
        return self.record.created_at


class ListedKernels(NamedTuple):
    """A session's kernels in a list. `session` is None for one that is only stored."""

    kernelspecs: dict[str, str]
    """Kernelspec names by kernel id."""
    image_name: str
    last_activity: datetime
    created_at: float
    session: Session | None = None

    @classmethod
    def stored(cls, row: HibernatedRow) -> "ListedKernels":
        last_activity = datetime.fromtimestamp(row.last_activity, UTC)
        return cls(json.loads(row.kernels), row.image_name, last_activity, row.created_at)

    @classmethod
    def of(cls, record: SessionRecord, session: Session | None) -> "ListedKernels":
        return cls(
            record.kernels, record.image.name, record.last_activity, record.created_at.timestamp(), session
        )


class Directory:
    """Looks sessions up by id or name, within a principal's reach."""

    def __init__(
        self, index: SessionIndex[Session], stores: Stores, loader: SessionLoader, capabilities: Capabilities
    ) -> None:
        self._index, self._stores, self._loader, self._capabilities = index, stores, loader, capabilities

    async def lookup(self, principal: Principal, id_or_name: str) -> Session | None:
        """Return a session, open or closed, once it has started.

        Names are those of the principal's project. By id, the operator reaches any.
        """
        project_id = principal.project_id
        session = (
            self._index.get(id_or_name.lower())
            or self._index.named(project_id, id_or_name)
            or await self._loader.by_id(id_or_name.lower())
            or await self._loader.named(project_id, id_or_name)
            or self._index.lookup(project_id, id_or_name)
            or await self._read_closed(project_id, id_or_name)
        )
        if session is None or not principal.can_access(session.record.project_id, session.id):
            return None
        if session.record.state != "closed":
            await session.has_started.wait()
        return session

    async def _read_closed(self, project_id: str, id_or_name: str) -> Session | None:
        rows = [row for store in self._stores if (row := await store.closed_session(project_id, id_or_name))]
        return self._loader.build(max(rows, key=lambda row: row.created_at)) if rows else None

    async def find(self, principal: Principal, id_or_name: str) -> Session:
        """Return a session as `lookup` does, or raise. An expired one is found, and a deleted one not."""
        session = await self.lookup(principal, id_or_name)
        if session is None or session.record.close_reason == "deleted":
            message = f"There is no session {id_or_name[:128]!r}. Create one with POST /v1/sessions."
            raise NotFound("session_not_found", message)
        return session

    async def find_open(self, principal: Principal, session_id: str) -> Session | None:
        """Return an open session by its exact id, without waiting for it to start."""
        session = await self._loader.by_id(session_id)
        return session if session and principal.can_access(session.record.project_id, session.id) else None

    async def find_in_project(
        self, principal: Principal, kind: Literal["id", "name", "kernel", "notebook", "path"], value: str
    ) -> list[Session]:
        """Return the open sessions of a principal's own project that have this id, or this alias."""
        project_id = principal.project_id
        if kind == "name":
            found = [await self._loader.named(project_id, value)]
        elif kind == "id":
            found = [await self._loader.by_id(value)]
        else:
            found = [*await self._loader.with_alias(project_id, Alias(kind, value))]
        return [session for session in found if session and _is_own(principal, session)]

    def loaded_in_reach(self, principal: Principal) -> list[Session]:
        """List the loaded sessions that a principal may reach. No other has a job or an approval.

        For the operator, that is every project's.
        """
        return [s for s in self._index if principal.can_access(s.record.project_id, s.id)]

    def unloaded_counts(self, principal: Principal) -> Counter[str]:
        """Count the hibernated sessions that `loaded_in_reach` leaves out, by project."""
        usage = self._index.usage
        counts = Counter(
            {project: usage[project].sessions for project in usage if principal.can_access(project)}
        )
        return counts - Counter(session.record.project_id for session in self._index)

    async def open_in_project(
        self,
        principal: Principal,
        after: float | None = None,
        *,
        newest_first: bool = False,
        only_e2b: bool = False,
        only_notebooks: bool = False,
        rows_per_read: int = _ROWS_PER_READ,
    ) -> AsyncGenerator[Listed, None]:
        """Yield the open sessions that a principal may reach in its own project, in order of age.

        The `only_` options skip hibernated sessions that the caller would filter out anyway.
        """
        sign = -1 if newest_first else 1
        bound = (
            await self.find_in_project(principal, "id", principal.session_id)
            if principal.session_id
            else None
        )
        while True:
            rows = []
            if bound is None:
                rows = await self._stores.on_disk.hibernated.page(
                    principal.project_id,
                    after,
                    rows_per_read,
                    newest_first=newest_first,
                    only_e2b=only_e2b,
                    only_notebooks=only_notebooks,
                )
            start = -math.inf if after is None else sign * after
            end = sign * rows[-1].created_at if len(rows) == rows_per_read else math.inf
            loaded = self._index.of_project(principal.project_id) if bound is None else bound
            found = [
                Listed.loaded(s) for s in loaded if start < sign * s.record.created_at.timestamp() <= end
            ]
            found += [Listed.stored(row) for row in rows if not self._index.by_id(row.id)]
            for listed in sorted(found, key=Listed.created_at, reverse=newest_first):
                yield listed
            if end == math.inf:
                return
            after = rows[-1].created_at

    async def kernels_in_project(self, principal: Principal) -> list[ListedKernels]:
        """Return the kernels that a principal may reach in its own project, but for those of one-shot runs.

        Jupyter's list has no pages, so this parses no hibernated session's document.
        """
        rows: list[HibernatedRow] = []
        if principal.session_id:
            loaded = await self.find_in_project(principal, "id", principal.session_id)
        else:
            read = self._stores.on_disk.hibernated.summaries
            while page := await read(
                principal.project_id, rows[-1].created_at if rows else 0, _SUMMARIES_PER_READ
            ):
                rows += page
            loaded = list(self._index.of_project(principal.project_id))
        found = [ListedKernels.stored(row) for row in rows if not self._index.by_id(row.id)]
        found += [
            ListedKernels.of(session.record, session)
            for session in loaded
            if session.has_started.is_set() and not session.record.is_one_shot
        ]
        return sorted(found, key=lambda kernels: kernels.created_at)

    async def first_open(
        self,
        principal: Principal,
        after: float | None,
        count: int,
        *,
        newest_first: bool,
        only_e2b: bool = False,
        matching: Callable[[SessionRecord], bool] | None = None,
    ) -> list[Listed]:
        """Return the first `count` of the sessions that `open_in_project` yields and `matching` accepts."""
        found: list[Listed] = []
        rows_per_read = _ROWS_PER_READ if matching else min(count, _ROWS_PER_READ)
        in_order = self.open_in_project(
            principal, after, newest_first=newest_first, only_e2b=only_e2b, rows_per_read=rows_per_read
        )
        async with aclosing(in_order):
            async for listed in in_order:
                if matching is None or matching(listed.record):
                    found.append(listed)
                if len(found) == count:
                    break
        return found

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

        def view_listed(listed: Listed) -> models.Session:
            record, last_seq, session = listed
            return view(session) if session else view_record(record, last_seq, self._capabilities)

        if closed:
            principal.require_unbound("list other sessions")
            stored = [
                await store.closed_sessions(principal.project_id, after, limit + 1, newest_first=newest_first)
                for store in self._stores
            ]
            rows = sorted(chain(*stored), key=lambda row: row.created_at, reverse=newest_first)
            found = list(map(Listed.stored, rows[: limit + 1]))
        else:
            found = await self.first_open(principal, after, limit + 1, newest_first=newest_first)
        return paging.paginate(found, Listed.created_at, view_listed, after, limit, newest_first=newest_first)


def _is_own(principal: Principal, session: Session) -> bool:
    return session.record.project_id == principal.project_id and principal.session_id in (None, session.id)
