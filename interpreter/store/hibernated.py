"""Finds, lists and counts hibernated sessions, which the server does not keep in memory."""

from collections.abc import Collection

from sqlalchemy import Connection, bindparam, delete, insert

from interpreter.store.database import PreparedStatement
from interpreter.store.rows import Alias, HibernatedRow
from interpreter.store.schema import aliases, hibernated

_REMOVE = PreparedStatement(delete(hibernated).where(hibernated.c.id == bindparam("session")))
_REMOVE_ALIASES = PreparedStatement(delete(aliases).where(aliases.c.session_id == bindparam("session")))
_INSERT, _INSERT_ALIASES = PreparedStatement(insert(hibernated)), PreparedStatement(insert(aliases))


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
