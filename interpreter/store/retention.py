"""Deletes old history, in transactions so short that live sessions can write in between."""

import time
from functools import partial

from sqlalchemy import ColumnElement, Connection, Table, TextClause, and_, bindparam, delete, exists, select

from interpreter.store.database import Database, PreparedStatement
from interpreter.store.schema import WAS_DELETED, events, jobs, run_keys, sessions

Condition = ColumnElement[bool] | TextClause

_ROWS_PER_STEP = 500
# A row may hold megabytes, so a count alone would not bound a step.
_STEP_S = 0.005
_DELETE_ONE = {
    table: PreparedStatement(delete(table).where(*(key == bindparam(key.name) for key in table.primary_key)))
    for table in (events, jobs, run_keys, sessions)
}


async def sweep(database: Database, older_than: float, deleted_before: float) -> None:
    """Remove what retention no longer keeps, and give the space back."""
    closed_at = sessions.c.closed_at
    for is_over in (and_(WAS_DELETED, closed_at < deleted_before), closed_at < older_than):
        while session_ids := await _session_ids(database, is_over):
            await delete_histories(database, session_ids)
            await _delete(database, sessions, sessions.c.id.in_(session_ids))
    await _delete(database, events, events.c.time < older_than)
    await _delete(database, jobs, jobs.c.finished_at < older_than)
    has_session = exists().where(sessions.c.id == run_keys.c.session_id)
    await _delete(database, run_keys, (run_keys.c.created_at < older_than) & ~has_session)
    await database.give_back_space()


async def drop_histories(database: Database, closed_before: float, forget_before: float) -> None:
    """Delete the jobs and events of sessions closed before a time, and later their rows too.

    The sessions' own rows stay until `forget_before`, so that a late caller learns how they ended.
    """
    has_history = (sessions.c.closed_at < closed_before) & exists().where(
        events.c.session_id == sessions.c.id
    )
    while session_ids := await _session_ids(database, has_history):
        await delete_histories(database, session_ids)
    await _delete(database, sessions, sessions.c.closed_at < min(forget_before, closed_before))


async def _session_ids(database: Database, condition: Condition) -> list[str]:
    query = select(sessions.c.id).where(condition).limit(_ROWS_PER_STEP)
    return await database.transact(lambda connection: list(connection.scalars(query)))


async def delete_histories(database: Database, session_ids: list[str]) -> None:
    for table in (jobs, events):
        await _delete(database, table, table.c.session_id.in_(session_ids))


async def _delete(database: Database, table: Table, condition: Condition) -> None:
    while await database.transact(partial(_delete_some, table, condition)):
        pass


def _delete_some(table: Table, condition: Condition, connection: Connection) -> bool:
    """Delete rows for the length of one step. Return whether there were any."""
    keys = connection.execute(select(*table.primary_key).where(condition).limit(_ROWS_PER_STEP)).all()
    deadline = time.perf_counter() + _STEP_S
    for key in keys:
        _DELETE_ONE[table].run(connection, [key._asdict()])
        if time.perf_counter() > deadline:
            break
    return bool(keys)
