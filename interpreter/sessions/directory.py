"""Finds and lists the sessions that a principal may reach, whether they are in memory or only stored."""

import json
import math
from collections import Counter
from collections.abc import AsyncGenerator, Callable, Mapping
from contextlib import AbstractAsyncContextManager, aclosing
from datetime import UTC, datetime
from functools import partial
from typing import NamedTuple

from interpreter import models
from interpreter.errors import NotFound
from interpreter.models import paging
from interpreter.models.base import looks_like_id
from interpreter.policy.roles import Principal
from interpreter.sandbox.contract import Capabilities
from interpreter.sessions.loader import SessionLoader
from interpreter.sessions.session import Session, view_status
from interpreter.sessions.state.coordinator import Coordinator, Elsewhere, KernelStatus, Search, SessionStatus
from interpreter.sessions.state.index import SessionIndex
from interpreter.sessions.state.log import Stores
from interpreter.sessions.state.record import SessionRecord
from interpreter.store.rows import Alias, HibernatedRow
from interpreter.store.shared_tables import SharedTables

_ROWS_PER_READ = 128
_SUMMARIES_PER_READ = 2048


class ListedKernels(NamedTuple):
    """A session's kernels in a list."""

    kernelspecs: dict[str, str]
    """Kernelspec names by kernel id."""
    image_name: str
    last_activity: datetime
    created_at: float
    statuses: dict[str, KernelStatus]
    """Empty for a session that is only stored."""

    @classmethod
    def stored(cls, row: HibernatedRow) -> "ListedKernels":
        last_activity = datetime.fromtimestamp(row.last_activity, UTC)
        return cls(json.loads(row.kernels), row.image_name, last_activity, row.created_at, {})

    @classmethod
    def of(cls, status: SessionStatus) -> "ListedKernels":
        record, created_at = status.record, status.record.created_at.timestamp()
        return cls(record.kernels, record.image.name, record.last_activity, created_at, status.kernels)


class Directory:
    """Looks sessions up by id or name, within a principal's reach.

    In a cluster, a look-up claims a session that no node holds, and raises `Elsewhere` for another node's.
    """

    def __init__(
        self,
        index: SessionIndex[Session],
        stores: Stores,
        tables: SharedTables,
        loader: SessionLoader,
        coordinator: Coordinator,
        capabilities: Capabilities,
    ) -> None:
        self._index, self._stores, self._tables, self._loader = index, stores, tables, loader
        self._coordinator, self._capabilities = coordinator, capabilities

    async def lookup(self, principal: Principal, id_or_name: str) -> Session | None:
        """Return a session, open or closed, once it has started.

        Names are the principal's own: its user's, or else its project's. By id, the operator reaches any.
        """
        project_id = principal.project_id
        if not looks_like_id(id_or_name):
            id_or_name = principal.own_name(id_or_name)
        session = self._index.get(id_or_name.lower()) or self._index.named(project_id, id_or_name)
        if session is None:
            aliases = Alias("id", id_or_name.lower()), Alias("name", id_or_name)
            search = Search(project_id, aliases, principal, or_closed=True)
            self._coordinator.follow_known_route(search)
            session = await self._load_open(project_id, id_or_name)
            if session is None and (brought := await self._loader.bring(search)):
                session, id_or_name = await self._loader.by_id(brought), brought
            session = (
                session
                or self._index.lookup(project_id, id_or_name)
                or await self._read_closed(project_id, id_or_name)
            )
        if session is None or not _admit(principal, session):
            return None
        if session.record.state != "closed":
            await session.has_started.wait()
        session.log.require_staying()
        return session

    async def _load_open(self, project_id: str, id_or_name: str) -> Session | None:
        return await self._loader.by_id(id_or_name.lower()) or await self._loader.named(
            project_id, id_or_name
        )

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
        found = await self._find_all(Search(None, (Alias("id", session_id),), principal))
        return next((session for session in found if _admit(principal, session)), None)

    async def find_in_project(self, principal: Principal, **aliases: str) -> list[Session]:
        """Return the open sessions of a principal's own project that have the first of these that any has.

        They are `id`, `name`, `kernel`, `notebook` and `path`.
        """
        own = {kind: principal.own_name(aliases[kind]) for kind in ("name", "path") if kind in aliases}
        found = await self._find_all(
            Search(principal.project_id, tuple(map(Alias._make, (aliases | own).items())), principal)
        )
        return [s for s in found if s.record.project_id == principal.project_id and _admit(principal, s)]

    async def with_approval(self, principal: Principal, approval_id: str) -> Session | None:
        """Return the session in a principal's reach that has this approval open."""

        def here() -> Session | None:
            return next((s for s in self.loaded_in_reach(principal) if s.approvals.find(approval_id)), None)

        if here() is None:
            project_id = None if principal.is_operator else principal.project_id
            await self._loader.bring(Search(project_id, (Alias("approval", approval_id),), principal))
        if session := here():
            session.log.require_staying()
        return session

    async def _find_all(self, search: Search) -> list[Session]:
        found = await self._load_all(search)
        if not found:
            self._coordinator.follow_known_route(search)
            found = await self._load_all(search) if await self._loader.bring(search) else []
        for session in found:
            session.log.require_staying()
        return found

    async def _load_all(self, search: Search) -> list[Session]:
        project_id = search.project_id or ""
        for alias in search.aliases:
            if alias.kind == "id":
                found = [await self._loader.by_id(alias.value)]
            elif alias.kind == "name":
                found = [await self._loader.named(project_id, alias.value)]
            else:
                found = [*await self._loader.with_alias(project_id, alias)]
            if any(found):
                return list(filter(None, found))
        return []

    def path_locked(self, principal: Principal, path: str) -> AbstractAsyncContextManager[None]:
        """Keep a cluster's other nodes from giving a notebook's path away during a short block."""
        return self._coordinator.locked(principal.project_id, Alias("path", principal.own_name(path)))

    async def pull(self, elsewhere: Elsewhere) -> None:
        """Have another node's session moved here, for a request that also needs one that is here."""
        await self._coordinator.pull(elsewhere)

    def loaded_in_reach(self, principal: Principal) -> list[Session]:
        """List a principal's project's loaded sessions, private or not. No other has a job or an approval.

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
        with_usage: bool = False,
        rows_per_read: int = _ROWS_PER_READ,
    ) -> AsyncGenerator[SessionStatus, None]:
        """Yield the open sessions that a principal may reach in its own project, in order of age.

        The `only_` options skip hibernated sessions that the caller would filter out anyway.
        """
        sign = -1 if newest_first else 1
        bound = (
            await self.find_in_project(principal, id=principal.session_id) if principal.session_id else None
        )
        while True:
            rows = []
            if bound is None:
                rows = await self._tables.open_sessions.page(
                    principal.project_id,
                    after,
                    rows_per_read,
                    newest_first=newest_first,
                    only_e2b=only_e2b,
                    only_notebooks=only_notebooks,
                    reader=principal.reader,
                )
            start = -math.inf if after is None else sign * after
            end = sign * rows[-1].created_at if len(rows) == rows_per_read else math.inf
            loaded = self._index.of_project(principal.project_id) if bound is None else bound
            found = [
                s.status(with_usage=with_usage)
                for s in loaded
                if start < sign * s.record.created_at.timestamp() <= end
            ]
            others = [row for row in rows if not self._index.by_id(row.id)]
            live = await self._coordinator.statuses([row.id for row in others])
            found += [live.get(row.id) or SessionStatus.stored(row) for row in others]
            for status in sorted(found, key=SessionStatus.created_at, reverse=newest_first):
                if status.record.state != "closed" and principal.is_among(status.record.readers):
                    yield (
                        status
                        if with_usage or not status.usage
                        else status.model_copy(update={"usage": None})
                    )
            if end == math.inf:
                return
            after = rows[-1].created_at

    async def kernels_in_project(self, principal: Principal) -> list[ListedKernels]:
        """Return the kernels that a principal may reach in its own project, but for those of one-shot runs.

        Jupyter's list has no pages, so this parses no hibernated session's document.
        """
        rows: list[HibernatedRow] = []
        if principal.session_id:
            loaded = await self.find_in_project(principal, id=principal.session_id)
        else:
            read = self._tables.open_sessions.summaries
            while page := await read(
                principal.project_id,
                rows[-1].created_at if rows else 0,
                _SUMMARIES_PER_READ,
                principal.reader,
            ):
                rows += page
            loaded = list(self._index.of_project(principal.project_id))
        statuses = [session.status() for session in loaded]
        others = [row for row in rows if not self._index.by_id(row.id)]
        live = await self._coordinator.statuses([row.id for row in others])
        found = [ListedKernels.stored(row) for row in others if row.id not in live]
        found += [
            ListedKernels.of(status)
            for status in (*statuses, *live.values())
            if status.has_started
            and not status.record.is_one_shot
            and principal.is_among(status.record.readers)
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
        with_usage: bool = False,
        matching: Callable[[SessionRecord], bool] | None = None,
    ) -> list[SessionStatus]:
        """Return the first `count` of the sessions that `open_in_project` yields and `matching` accepts."""
        found: list[SessionStatus] = []
        rows_per_read = _ROWS_PER_READ if matching else min(count, _ROWS_PER_READ)
        in_order = self.open_in_project(
            principal,
            after,
            newest_first=newest_first,
            only_e2b=only_e2b,
            with_usage=with_usage,
            rows_per_read=rows_per_read,
        )
        async with aclosing(in_order):
            async for listed in in_order:
                if matching is None or matching(listed.record):
                    found.append(listed)
                if len(found) == count:
                    break
        return found

    async def _first_closed(
        self,
        principal: Principal,
        after: float | None,
        count: int,
        newest_first: bool,
        metadata: Mapping[str, str],
    ) -> list[SessionStatus]:
        principal.require_unbound("list other sessions")
        found: list[SessionStatus] = []
        rows_per_read = _ROWS_PER_READ if metadata else count
        while len(found) < count:
            rows = await self._tables.closed_sessions(
                principal.project_id, after, rows_per_read, newest_first=newest_first, reader=principal.reader
            )
            found += [s for s in map(SessionStatus.stored, rows) if s.record.has_metadata(metadata)]
            if len(rows) < rows_per_read:
                break
            after = rows[-1].created_at
        return found

    async def page(
        self,
        principal: Principal,
        after: float | None,
        limit: int,
        *,
        closed: bool,
        newest_first: bool,
        with_usage: bool,
        metadata: Mapping[str, str] = {},
    ) -> models.Page[models.Session]:
        """Return a page of the open, or else the closed, sessions of a principal's project."""
        if closed:
            found = await self._first_closed(principal, after, limit + 1, newest_first, metadata)
        else:
            matching = partial(SessionRecord.has_metadata, wanted=metadata) if metadata else None
            found = await self.first_open(
                principal,
                after,
                limit + 1,
                newest_first=newest_first,
                with_usage=with_usage,
                matching=matching,
            )
        view = partial(view_status, capabilities=self._capabilities)
        return paging.paginate(found, SessionStatus.created_at, view, after, limit, newest_first=newest_first)


def _admit(principal: Principal, session: Session) -> bool:
    """Return whether a principal may use a session, and note if that could be taken back."""
    record = session.record
    if (is_open := record.is_open_to(principal)) and not principal.is_among(record.owner_id):
        principal.borrowed_sessions.add(record.id)
    return is_open
