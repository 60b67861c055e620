"""Hibernates a session: on request, when it is idle or must make room, for a move, and at shutdown."""

import asyncio
import logging
import time
from contextlib import suppress
from datetime import datetime
from typing import Literal

from interpreter.errors import RequestError
from interpreter.sessions.control.autosave import PAUSE_AFTER_FAILURE_S
from interpreter.sessions.control.sandbox_controller import SandboxController
from interpreter.sessions.control.save_access import SaveAccess
from interpreter.sessions.provisioning.checkpoint_store import CheckpointStore
from interpreter.sessions.provisioning.connected_sandbox import (
    ConnectedSandbox,
)
from interpreter.sessions.provisioning.save_writer import SaveWriter
from interpreter.sessions.provisioning.slots import LONGEST_WAIT_S
from interpreter.sessions.state.context import SessionContext
from interpreter.sessions.state.machine import State

logger = logging.getLogger(__name__)
HibernationReason = Literal["request", "idle", "memory_pressure", "shutdown", "move"]
_IN_MID_CELL = ("shutdown", "move")


class Saver:
    """Saves one session. Its sandbox is destroyed only once the save is safe, and survives a failed one."""

    def __init__(
        self,
        context: SessionContext,
        controller: SandboxController,
        access: SaveAccess,
        checkpoints: CheckpointStore,
    ) -> None:
        self._context, self._record = context, context.record
        self._state, self._log = context.state, context.log
        self._controller, self._access, self._checkpoints = controller, access, checkpoints
        self._saves_memory = context.capabilities.saves_memory
        self._retry_at = 0.0

    async def hibernate_on_request(self) -> None:
        """Hibernate for a client. It goes on if the client leaves."""
        self._context.require_usable()
        await asyncio.shield(self._context.background.spawn(self._hibernate("request")))
        await self._log.commit()
        # Its save is safe already. This adds its last event.
        with suppress(RequestError):
            await self._context.coordinator.publish(self._record)

    @property
    def may_hibernate_unasked(self) -> bool:
        """Whether the session can be stored at all, and has not just failed to be."""
        return not self._record.is_ephemeral and time.monotonic() >= self._retry_at

    async def hibernate_if_unused(self, reason: HibernationReason, turn_of: str | None = None) -> None:
        """Hibernate, unless the session is used before its turn comes. A failure is only logged.

        The save takes one of its project's turns, or else one of `turn_of`'s.
        """
        try:
            await self._hibernate(reason, self._record.last_activity, turn_of)
        except Exception as error:
            is_busy = isinstance(error, RequestError) and error.code == "session_busy"
            if self._record.state == "running" and not is_busy:
                self._retry_at = time.monotonic() + PAUSE_AFTER_FAILURE_S
                logger.warning("a session stays awake", extra={"session": self._record.id, "why": str(error)})
            if not isinstance(error, RequestError):
                raise

    async def save_for_move(self) -> None:
        """Hibernate, with any running jobs."""
        await self._hibernate("move")

    async def save_for_shutdown(self) -> None:
        """Hibernate, with any running jobs. If that would cost the variables, only back up the files."""
        if self._saves_memory or self._controller.current is None:
            await self._hibernate("shutdown")
            return
        async with self._access.locked("exclusive", after_cells=False):
            if self._controller.current:
                async with (
                    self._access.saving(within_s=None) as connected,
                    SaveWriter.begin(self._context, self._checkpoints) as writer,
                ):
                    files = await writer.add_files(connected)
                    self._controller.last_save.replace(files.changed(is_backup=True))
                    await self._controller.last_save.make_durable()

    async def _hibernate(
        self, reason: HibernationReason, unless_used_after: datetime | None = None, turn_of: str | None = None
    ) -> None:
        self._access.require_storable()
        async with self._access.locked("hibernation", after_cells=reason not in _IN_MID_CELL):
            # One may be under way for a client that has left.
            await self._controller.wait_for_startup()
            was_used = unless_used_after not in (None, self._record.last_activity)
            if self._state.is_in(State.HIBERNATED) or was_used:
                return
            self._log.require_writable()
            if self._state.is_in(State.LOST):
                self._controller.enter_hibernation()
            else:
                # A shutdown saves every session, however long their queue.
                within_s = None if reason in _IN_MID_CELL else LONGEST_WAIT_S
                async with self._access.saving(turn_of, within_s) as connected:
                    await self._save_and_hibernate(connected)
            self._log.append_change("hibernated", reason=reason, saves_memory=self._saves_memory)
            logger.info("session hibernated", extra={"session": self._record.id, "reason": reason})

    async def _save_and_hibernate(self, connected: ConnectedSandbox) -> None:
        async with SaveWriter.begin(self._context, self._checkpoints) as writer:
            saved = await writer.add_files(connected)
            if not self._saves_memory:
                await self._controller.hibernate(saved)
                return
            async with self._controller.link_paused(connected):
                with await self._access.stage(connected) as checkpoint:
                    # Whatever it did from now on would be lost, and would take CPU from the save.
                    connected.sandbox.freeze()
                    saved = await writer.add_memory(saved, checkpoint)
                await self._controller.hibernate(saved)
