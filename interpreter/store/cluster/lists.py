"""The queries that list the directory's sessions."""

from collections.abc import Collection
from typing import Any, NamedTuple

from sqlalchemy import ColumnElement, Select, String, any_, bindparam, select
from sqlalchemy.dialects.postgresql import ARRAY

from interpreter.store.cluster.database import ClusterDatabase
from interpreter.store.cluster.directory import IS_OPEN
from interpreter.store.cluster.nodes import NODE_COLUMNS, NodeRow
from interpreter.store.cluster.schema import nodes, sessions
from interpreter.store.rows import HibernatedRow, SessionRow
from interpreter.store.schema import CLOSED_BUT_NOT_DELETED, is_for_reader

_columns = sessions.c
_ROWS = select(*(_columns[name] for name in SessionRow._fields))
_SUMMARIES = select(*(_columns[name] for name in HibernatedRow._fields))
_HAS_ID = _columns.id == any_(bindparam("ids", type_=ARRAY(String)))
_OWNED = (
    _ROWS.add_columns(_columns.is_awake, *NODE_COLUMNS)
    .join(nodes, nodes.c.id == _columns.node_id)
    .where(_HAS_ID)
)
_OPEN_IDS = select(_columns.id).where(_HAS_ID, IS_OPEN)


class OwnedSession(NamedTuple):
    """A session that a node holds, as the directory has it."""

    row: SessionRow
    is_awake: bool
    node: NodeRow


def _in_order(query: Select[Any], project_id: str, after: float | None, newest_first: bool) -> Select[Any]:
    age = _columns.created_at
    if after is not None:
        query = query.where(age < after if newest_first else age > after)
    return query.where(_columns.project_id == project_id).order_by(age.desc() if newest_first else age)


class DirectoryLists:
    """The cluster's `SessionLists`, and its closed sessions."""

    def __init__(self, database: ClusterDatabase) -> None:
        self._read = database.read

    async def _rows(self, query: Select[Any]) -> list[SessionRow]:
        return await self._read(
            lambda connection: list(map(SessionRow._make, connection.execute(query).all()))
        )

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
        conditions: list[ColumnElement[bool]] = [
            IS_OPEN,
            is_for_reader(sessions, reader),
            *[_columns.is_e2b] * only_e2b,
            *[_columns.has_notebook] * only_notebooks,
        ]
        return await self._rows(
            _in_order(_ROWS.where(*conditions), project_id, after, newest_first).limit(limit)
        )

    async def summaries(
        self, project_id: str, after: float, limit: int, reader: str | None = None
    ) -> list[HibernatedRow]:
        query = _SUMMARIES.where(IS_OPEN, is_for_reader(sessions, reader))
        query = _in_order(query, project_id, after, False).limit(limit)
        return await self._read(
            lambda connection: list(map(HibernatedRow._make, connection.execute(query).all()))
        )

    async def closed(
        self, project_id: str, after: float | None, limit: int, *, newest_first: bool, reader: str | None
    ) -> list[SessionRow]:
        query = _ROWS.where(CLOSED_BUT_NOT_DELETED, is_for_reader(sessions, reader))
        return await self._rows(_in_order(query, project_id, after, newest_first).limit(limit))

    async def open_ids(self, session_ids: Collection[str]) -> set[str]:
        return await self._read(
            lambda connection: set(connection.scalars(_OPEN_IDS, {"ids": [*session_ids]}))
        )

    async def owned(self, session_ids: Collection[str]) -> list[OwnedSession]:
        """Return those of these sessions that a node holds."""
        rows = await self._read(lambda connection: connection.execute(_OWNED, {"ids": [*session_ids]}).all())
        end = len(SessionRow._fields)
        return [OwnedSession(SessionRow(*row[:end]), row[end], NodeRow(*row[end + 1 :])) for row in rows]
