"""Keeps a one-shot run from running twice, even when its session and its result are long gone."""

from contextlib import suppress

from interpreter.errors import Gone, RequestError
from interpreter.policy.roles import Principal, scoped
from interpreter.sessions.directory import Directory
from interpreter.sessions.idempotency import IdempotencyKey
from interpreter.sessions.jobs.executions import Execution
from interpreter.sessions.session import Session
from interpreter.store.run_keys import RunKeys

RESULT_GONE = "result_gone"


def _name(session: Session, key: IdempotencyKey) -> str:
    return scoped(session.record.owner_id, key.name_for_run())


class RunAttempts:
    """Ties a run's Idempotency-Key to one session, on the disk and before any code is sent."""

    def __init__(self, directory: Directory, keys: RunKeys) -> None:
        self._directory, self._keys = directory, keys

    async def find(self, principal: Principal, key: IdempotencyKey) -> tuple[Session, Execution] | None:
        """Return what an earlier attempt with this key ran, or None if it is still to be run.

        Raises `Gone` if it may have run, and its result is no longer kept.
        """
        name = principal.own_name(key.name_for_run())
        holder = await self._keys.holder(principal.project_id, name)
        if holder is None:
            return None
        if earlier := await self._directory.lookup(principal, holder):
            had_closed = earlier.record.state == "closed"
            if execution := await earlier.history.find_by_key(Execution, key):
                return earlier, execution
            if not had_closed:
                return None
            # Only a job that was never sent gives up its key.
            if await earlier.history.is_complete():
                await self._keys.release(principal.project_id, name, holder)
                return None
        principal.require_unbound("make another sandbox")
        message = (
            "A request with this Idempotency-Key was accepted before, so it is not run again. Its result is "
            "gone, as it was ephemeral, was deleted or was on a node that died. Use a new key to run the "
            "code again."
        )
        raise Gone(RESULT_GONE, message)

    async def claim(self, session: Session, key: IdempotencyKey) -> bool:
        """Give the key to a session. Return False if another attempt's session has it."""
        return await self._keys.claim(session.record.project_id, _name(session, key), session.id)

    async def give_up(self, session: Session, key: IdempotencyKey) -> None:
        """Free the key of a session that closed with no job, if the database can be written."""
        with suppress(RequestError):
            await self._keys.release(session.record.project_id, _name(session, key), session.id)
