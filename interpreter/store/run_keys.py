"""The Idempotency-Keys that one-shot runs have used. A row holds a key's hash, and nothing of the request."""

import time

from sqlalchemy import Connection, bindparam, delete, select, text

from interpreter.store.database import Transact
from interpreter.store.schema import run_keys

_IS_KEY = (run_keys.c.project_id == bindparam("project_id")) & (run_keys.c.name == bindparam("name"))
_HOLDER = select(run_keys.c.session_id).where(_IS_KEY)
# SQLite and PostgreSQL spell this alike, but SQLAlchemy builds it for one of them only.
_INSERT_IF_FREE = text(
    "INSERT INTO run_keys (project_id, name, session_id, created_at) "
    "VALUES (:project_id, :name, :session_id, :created_at) ON CONFLICT DO NOTHING"
)
_RELEASE = delete(run_keys).where(_IS_KEY, run_keys.c.session_id == bindparam("session_id"))


class RunKeys:
    """Gives each key to one session, for as long as retention keeps it."""

    def __init__(self, transact: Transact) -> None:
        self._transact = transact

    async def holder(self, project_id: str, name: str) -> str | None:
        """Return the id of the session that has used a key, if one has."""
        key = {"project_id": project_id, "name": name}
        found: str | None = await self._transact(lambda connection: connection.scalar(_HOLDER, key))
        return found

    async def claim(self, project_id: str, name: str, session_id: str) -> bool:
        """Give a key to a session, unless another has it. Return whether this session has it now."""
        row = {"project_id": project_id, "name": name, "session_id": session_id, "created_at": time.time()}

        def claim(connection: Connection) -> bool:
            is_new = connection.execute(_INSERT_IF_FREE, row).rowcount > 0
            return is_new or connection.scalar(_HOLDER, row) == session_id

        return await self._transact(claim)

    async def release(self, project_id: str, name: str, session_id: str) -> None:
        """Free a key whose session has run nothing."""
        row = {"project_id": project_id, "name": name, "session_id": session_id}
        await self._transact(lambda connection: connection.execute(_RELEASE, row))
