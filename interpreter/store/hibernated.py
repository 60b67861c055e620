"""Finds, lists and counts hibernated sessions, which the server does not keep in memory."""

from collections.abc import Collection, Mapping
from typing import Any

from sqlalchemy import Connection, Select, bindparam, delete, func, insert, select

from interpreter.store.database import Database, PreparedStatement
from interpreter.store.rows import Alias, HibernatedRow, ProjectUsage, SessionRow
from interpreter.store.schema import aliases, hibernated, is_for_reader, sessions

_REMOVE = PreparedStatement(delete(hibernated).where(hibernated.c.id == bindparam("session")))
_REMOVE_ALIASES = PreparedStatement(delete(aliases).where(aliases.c.session_id == bindparam("session")))
_INSERT, _INSERT_ALIASES = PreparedStatement(insert(hibernated)), PreparedStatement(insert(aliases))
_ROWS = select(sessions).join_from(hibernated, sessions, sessions.c.id == hibernated.c.id)
_BY_ID = _ROWS.where(hibernated.c.id == bindparam("session"))
_WITH_ALIAS = select(aliases.c.session_id).filter_by(
    project_id=bindparam("project"), kind=bindparam("kind"), value=bindparam("value")
)
_BY_ALIAS = _ROWS.where(hibernated.c.id.in_(_WITH_ALIAS))


def replace(
    connection: Connection, session_id: str, row: HibernatedRow | None, found_by: Collection[Alias]
) -> None:
    """Set a session's rows in the caller's transaction. One that is not hibernated has none."""
    if _REMOVE.run(connection, [{"session": session_id}]):
        _REMOVE_ALIASES.run(connection, [{"session": session_id}])
    if row:
        _INSERT.run(connection, [row._asdict()])
        owner = {"session_id": session_id, "project_id": row.project_id}
        _INSERT_ALIASES.run(connection, [owner | alias._asdict() for alias in found_by])


class HibernatedSessions:
    """The queries on hibernated sessions. Each is one transaction."""

    def __init__(self, database: Database) -> None:
        self._transact = database.transact

    async def _rows(
        self, query: Select[Any], parameters: Mapping[str, str] | None = None
    ) -> list[SessionRow]:
        return await self._transact(
            lambda connection: list(map(SessionRow._make, connection.execute(query, parameters).all()))
        )

    async def by_id(self, session_id: str) -> list[SessionRow]:
        return await self._rows(_BY_ID, {"session": session_id})

    async def by_ids(self, session_ids: Collection[str]) -> list[SessionRow]:
        return await self._rows(_ROWS.where(hibernated.c.id.in_(session_ids)))

    async def by_alias(self, project_id: str, alias: Alias) -> list[SessionRow]:
        return await self._rows(_BY_ALIAS, {"project": project_id, **alias._asdict()})

    async def page(
        self,
        project_id: str,
        after: float | None,
        limit: int,
        *,
        newest_first: bool,
        only_e2b: bool = False,
        only_notebooks: bool = False,
        reader: str | None = None,
    ) -> list[SessionRow]:
        """Return a page of a project's sessions. `after` is the creation time of the previous page's last."""
        age = hibernated.c.created_at
        query = _ROWS.where(hibernated.c.project_id == project_id, is_for_reader(sessions, reader))
        if only_notebooks:
            query = query.where(hibernated.c.has_notebook)
        if only_e2b:
            query = query.where(hibernated.c.is_e2b)
        if after is not None:
            query = query.where(age < after if newest_first else age > after)
        return await self._rows(query.order_by(age.desc() if newest_first else age).limit(limit))

    async def summaries(
        self, project_id: str, after: float, limit: int, reader: str | None = None
    ) -> list[HibernatedRow]:
        """Return a page of a project's rows, oldest first, without the sessions' documents."""
        age = hibernated.c.created_at
        query = select(hibernated).filter_by(project_id=project_id).where(age > after).order_by(age)
        if reader is not None:
            query = query.join(sessions, sessions.c.id == hibernated.c.id).where(
                is_for_reader(sessions, reader)
            )
        return await self._transact(
            lambda connection: list(map(HibernatedRow._make, connection.execute(query.limit(limit)).all()))
        )

    async def expired_ids(self, now: float, unused_before: float, limit: int) -> set[str]:
        """Return up to `limit` sessions whose time has run out, and as many that are unused for too long."""
        conditions = (hibernated.c.ends_at <= now, hibernated.c.unused_since <= unused_before)
        queries = [select(hibernated.c.id).where(condition).limit(limit) for condition in conditions]
        return await self._transact(
            lambda connection: {found for query in queries for found in connection.scalars(query)}
        )

    async def one_for_each_assets(self) -> list[SessionRow]:
        """Return a few sessions that between them need every image, runsc and supervisor that any does."""
        examples = select(func.min(hibernated.c.id)).group_by(hibernated.c.assets)
        return await self._rows(select(sessions).where(sessions.c.id.in_(examples)))

    async def usage(self) -> dict[str, ProjectUsage]:
        """Return how many sessions each project has, and the sum of their memory limits."""
        project_id = hibernated.c.project_id
        query = select(project_id, func.count(), func.sum(hibernated.c.memory_mb)).group_by(project_id)
        return await self._transact(
            lambda connection: {project: ProjectUsage(*sums) for project, *sums in connection.execute(query)}
        )
