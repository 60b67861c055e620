"""Decides when an unused session is to be frozen, hibernated or expired, and freezes it."""

import asyncio
import time
from contextlib import suppress

from interpreter.common.clock import now
from interpreter.models import CloseReason
from interpreter.sessions.control.autosave import Autosaver
from interpreter.sessions.control.sandbox_controller import SandboxController
from interpreter.sessions.execution.submitter import JobSubmitter
from interpreter.sessions.provisioning.connected_sandbox import SANDBOX_FAULTS, ConnectedSandbox
from interpreter.sessions.state.context import SessionContext
from interpreter.sessions.state.machine import Event, State

_LONGEST_BETWEEN_CHECKS_S = 15


class IdleTracker:
    """Knows whether a session is in use, and for how long it has not been."""

    def __init__(
        self,
        context: SessionContext,
        controller: SandboxController,
        submitter: JobSubmitter,
        autosaver: Autosaver,
    ) -> None:
        self._record, self._state = context.record, context.state
        self._settings, self._background = context.settings, context.background
        self._controller, self._submitter, self._autosaver = controller, submitter, autosaver
        self._check: asyncio.Task[None] | None = None
        self._checked_at = 0.0

    @property
    def idle_s(self) -> float:
        return (now() - self._record.last_activity).total_seconds()

    @property
    def _is_in_use(self) -> bool:
        return self._submitter.has_work or not self._controller.lock.is_free

    @property
    def is_idle(self) -> bool:
        """Whether the session takes room on the host, with no job, transfer or save under way."""
        return self._state.is_in(State.RUNNING, State.FROZEN, State.LOST) and not self._is_in_use

    def expiry(self, *, is_attended: bool) -> CloseReason | None:
        """Return why the session should close now, if it should. It never does while it is in use.

        `is_attended` says that an open notebook or a pending approval keeps it from counting as unused.
        """
        record, settings = self._record, self._settings
        if is_attended:
            record.attend()
        # A parked cell holds the lock too, and has a time limit of its own.
        if self._state.is_in(State.STARTING) or self._is_in_use or self._controller.lock.is_held:
            return None
        if record.is_past_lifetime():
            return "ttl"
        limit_s = settings.idle_timeout_s
        if record.is_ephemeral:
            limit_s = min(limit_s, settings.ephemeral_idle_timeout_s)
        unused_s = (now() - record.unused_since).total_seconds()
        return "idle_timeout" if unused_s >= limit_s else None

    def freeze_if_due(self) -> None:
        """If the session has been idle long enough, start a check that freezes it unless code is running."""
        connected = self._controller.current
        if connected is None or not self._may_freeze:
            return
        # The longer its background work has gone on, the less often it is asked.
        is_due = time.monotonic() - self._checked_at >= min(self.idle_s / 2, _LONGEST_BETWEEN_CHECKS_S)
        is_checking = self._check is not None and not self._check.done()
        if self.idle_s >= self._settings.freeze_after_s and is_due and not is_checking:
            self._check = self._background.spawn(self._freeze_if_quiet(connected))

    @property
    def _may_freeze(self) -> bool:
        return self._state.allows(Event.FREEZE) and not (self._is_in_use or self._autosaver.is_running)

    async def _freeze_if_quiet(self, connected: ConnectedSandbox) -> None:
        def is_untouched() -> bool:
            controller = self._controller
            return (
                controller.current is connected
                and controller.acquisitions == acquisitions
                and self._may_freeze
            )

        acquisitions, self._checked_at = self._controller.acquisitions, time.monotonic()
        with suppress(*SANDBOX_FAULTS):
            if is_untouched() and await connected.supervisor.is_idle() and is_untouched():
                self._controller.freeze()
