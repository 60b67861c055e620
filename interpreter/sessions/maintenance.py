"""The background loops that freeze, hibernate and expire idle sessions."""

import asyncio
import itertools

from interpreter.common.tasks import Background
from interpreter.sessions.provisioning.admission import Admission
from interpreter.sessions.saver import HibernationReason
from interpreter.sessions.session import Session
from interpreter.sessions.state.index import SessionIndex
from interpreter.settings import Settings

_TICK_S = 0.5
# Hibernated sessions are many, and have nothing to do but expire.
_TICKS_PER_FULL_ROUND = 4
# Under pressure, one that is in steady use would only be woken again at once.
_MIN_IDLE_TO_GIVE_WAY_S = 2
# Where it would lose its variables, a newcomer's claim weighs less.
_MIN_IDLE_TO_LOSE_STATE_S = 300


class Maintenance:
    """Moves unused sessions down the idle tiers, and sooner when the host is short of room."""

    def __init__(
        self,
        settings: Settings,
        sessions: SessionIndex[Session],
        admission: Admission,
        background: Background,
        *,
        saves_memory: bool,
    ) -> None:
        self._settings, self._sessions = settings, sessions
        self._admission, self._background = admission, background
        self._give_way_after_s = _MIN_IDLE_TO_GIVE_WAY_S if saves_memory else _MIN_IDLE_TO_LOSE_STATE_S
        self._ticks = itertools.count()
        self._hibernation: asyncio.Task[None] | None = None

    def start(self) -> list[asyncio.Task[None]]:
        """Start the loops. Cancel the tasks to stop them."""
        repeat, needs_room = self._background.repeat, self._admission.needs_room
        return [
            repeat("memory_pressure", self._make_room, every_s=_TICK_S, or_when=needs_room),
            repeat("idle_sessions", self._check_sessions, every_s=_TICK_S),
        ]

    async def _make_room(self) -> None:
        is_needed = self._admission.needs_room.is_set()
        self._admission.needs_room.clear()
        if is_needed or self._admission.spare_bytes() < 0:
            self._hibernate_one("memory_pressure", self._give_way_after_s)

    async def _check_sessions(self) -> None:
        """Check each session's timers. A fault in one is raised only after all the others were checked."""
        is_full_round = next(self._ticks) % _TICKS_PER_FULL_ROUND == 0
        fault = None
        for session in [s for s in self._sessions if is_full_round or s.record.state == "running"]:
            try:
                _check_timers(session)
            except Exception as error:
                fault = error
        self._hibernate_one("idle", self._settings.hibernate_after_s)
        if fault:
            # The retry must reach that session again, hibernated or not.
            self._ticks = itertools.count()
            raise fault

    def _hibernate_one(self, reason: HibernationReason, min_idle_s: float) -> None:
        """Start to hibernate the longest unused session. Those with background work go last.

        One at a time: a session that waited in a queue of saves would keep its own user waiting too.
        """
        if self._hibernation and not self._hibernation.done():
            return
        idle = (s for s in self._sessions if s.idle.is_idle and s.saver.may_hibernate_unasked)
        if due := [session for session in idle if session.idle.idle_s >= min_idle_s]:
            session = max(due, key=lambda s: (s.is_frozen, s.idle.idle_s))
            self._hibernation = self._background.spawn(session.saver.hibernate_if_unused(reason))


def _check_timers(session: Session) -> None:
    is_attended = session.jobs.relays.has_connections or bool(session.approvals.pending())
    if reason := session.idle.expiry(is_attended=is_attended):
        session.closer.close(reason)
    elif session.e2b_timer.has_run_out:
        session.e2b_timer.expire()
    elif not session.ports.connections:
        session.idle.freeze_if_due()
