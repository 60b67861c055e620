"""Closes a session: ends its jobs and tokens, destroys its sandbox and frees its names."""

import logging
from typing import Any

from interpreter.models import CloseReason
from interpreter.policy.roles import Principal
from interpreter.policy.tokens import Tokens
from interpreter.sessions import notes
from interpreter.sessions.control.sandbox_controller import SandboxController
from interpreter.sessions.jobs.active import ActiveJobs
from interpreter.sessions.state.context import SessionContext
from interpreter.sessions.state.index import SessionIndex
from interpreter.sessions.state.machine import State

logger = logging.getLogger(__name__)


class SessionCloser:
    """The one way to the `CLOSED` state. Nothing here awaits, so no one sees a session half closed."""

    def __init__(
        self,
        context: SessionContext,
        controller: SandboxController,
        jobs: ActiveJobs,
        index: SessionIndex[Any],
        tokens: Tokens,
    ) -> None:
        self._tokens = tokens
        self._record, self._state, self._log = context.record, context.state, context.log
        self._background, self._controller, self._jobs, self._index = (
            context.background,
            controller,
            jobs,
            index,
        )

    def close(self, reason: CloseReason, principal: Principal | None = None) -> None:
        """Close the session, if it is open."""
        record = self._record
        if self._state.is_in(State.CLOSED):
            return
        self._controller.discard()
        self._state.close(reason)
        self._index.mark_closed(record)
        self._tokens.end_with_session(record.id)
        self._background.spawn(self._forget_when_stored())
        # The newest first, or a notebook's queued cells would be aborted with no reason given.
        for job in reversed(self._jobs.unfinished()):
            job.model.state_lost = True
            job.end("killed" if job.model.started_at else "cancelled", None, notes.session_closed(reason))
        record.erase_user_data()
        self._log.append_change("closed", close_reason=reason)
        self._log.audit("session_closed", reason=reason, actor=principal.actor if principal else None)
        for kernel_id in record.kernels:
            self._jobs.relays.close(kernel_id)
        logger.info("session closed", extra={"session": record.id, "reason": reason})

    def delete(self, principal: Principal) -> None:
        """Close the session and hide it. One that had already expired is only hidden."""
        if self._state.is_in(State.CLOSED):
            self._state.mark_deleted()
            self._log.audit("session_closed", reason="deleted", actor=principal.actor)
        self.close("deleted", principal)

    async def _forget_when_stored(self) -> None:
        await self._log.commit(retry_forever=True)
        self._index.remove(self._record)
        await self._tokens.remove_with_sessions([self._record.id])
