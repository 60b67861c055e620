"""Takes an unused session down through the tiers: frozen, hibernated, expired."""

import asyncio
import logging
import time
from collections.abc import Callable
from contextlib import suppress

from interpreter.common.tasks import Background
from interpreter.errors import RequestError
from interpreter.models import CloseReason
from interpreter.sessions.attachment import FAULTS, Attachment
from interpreter.sessions.jobs.job import Scope
from interpreter.sessions.keeper import SandboxKeeper
from interpreter.sessions.record import now
from interpreter.sessions.saving.saver import Occasion, Saver

logger = logging.getLogger(__name__)

_LONGEST_BETWEEN_LOOKS_S = 15
_PAUSE_AFTER_FAILED_SAVE_S = 60


class Idleness:
    def __init__(
        self,
        scope: Scope,
        keeper: SandboxKeeper,
        saver: Saver,
        background: Background,
        is_working: Callable[[], bool],
    ) -> None:
        self._record, self._log, self._settings = scope.record, scope.log, scope.settings
        self._keeper, self._saver, self._background, self._is_working = keeper, saver, background, is_working
        self._looking: asyncio.Task[None] | None = None
        self._hibernating: asyncio.Task[None] | None = None
        self._looked_at = self._save_again_at = 0.0
        self._attended_at = scope.record.last_activity

    @property
    def idle_s(self) -> float:
        return (now() - self._record.last_activity).total_seconds()

    @property
    def is_hibernating(self) -> bool:
        return self._hibernating is not None and not self._hibernating.done()

    def expiry(self, *, is_attended: bool) -> CloseReason | None:
        """A working session's lifetime ends only when that work does. An open notebook keeps it too."""
        record, settings = self._record, self._settings
        if is_attended:
            self._attended_at = now()
        if record.state == "starting" or self._is_working():
            return None
        if record.is_past_lifetime():
            return "ttl"
        limit_s = (
            min(settings.idle_timeout_s, settings.ephemeral_idle_timeout_s)
            if record.is_ephemeral
            else settings.idle_timeout_s
        )
        unused_s = (now() - max(self._attended_at, record.last_activity)).total_seconds()
        return "idle_timeout" if unused_s >= limit_s else None

    def _is_idle(self) -> bool:
        return self._record.state == "running" and not self._is_working() and not self.is_hibernating

    def may_hibernate(self, min_idle_s: float) -> bool:
        is_storable = not self._record.is_ephemeral and time.monotonic() >= self._save_again_at
        return is_storable and self._is_idle() and self.idle_s >= min_idle_s

    def freeze_if_due(self) -> None:
        attachment = self._keeper.current
        if attachment is None or attachment.is_frozen or not self._is_idle():
            return
        # The longer its background work has gone on, the less often it is asked.
        is_due = time.monotonic() - self._looked_at >= min(self.idle_s / 2, _LONGEST_BETWEEN_LOOKS_S)
        is_looking = self._looking is not None and not self._looking.done()
        if self.idle_s >= self._settings.freeze_after_s and is_due and not is_looking:
            self._looking = self._background.spawn(self._freeze_if_quiet(attachment))

    async def _freeze_if_quiet(self, attachment: Attachment) -> None:
        def is_unchanged() -> bool:
            return self._keeper.current is attachment and self._keeper.uses == uses and self._is_idle()

        uses, self._looked_at = self._keeper.uses, time.monotonic()
        with suppress(*FAULTS):
            if is_unchanged() and await attachment.supervisor.is_quiet() and is_unchanged():
                attachment.freeze()

    def hibernate(self, occasion: Occasion) -> None:
        self._hibernating = self._background.spawn(self._hibernate(occasion))

    async def _hibernate(self, occasion: Occasion) -> None:
        last_activity = self._record.last_activity
        try:
            await self._saver.hibernate(occasion, lambda: self._record.last_activity == last_activity)
        except RequestError as error:
            if self._record.state == "running" and error.code != "session_busy":
                self._save_again_at = time.monotonic() + _PAUSE_AFTER_FAILED_SAVE_S
                logger.warning(
                    "a session stays awake", extra={"session": self._record.id, "why": error.message}
                )
