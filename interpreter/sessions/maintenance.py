"""The background loops that autosave, freeze, hibernate and expire sessions."""

import asyncio
import itertools

from interpreter.common.tasks import Background
from interpreter.sessions.provisioning.admission import Admission
from interpreter.sessions.provisioning.slots import CORES
from interpreter.sessions.room_making import RoomMaker
from interpreter.sessions.session import Session
from interpreter.sessions.state.index import SessionIndex
from interpreter.settings import Settings

_TICK_S = 0.5
# Hibernated sessions have nothing to do but expire.
_TICKS_PER_FULL_ROUND = 4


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
        self._room_maker = RoomMaker(settings, sessions, admission, background, saves_memory=saves_memory)
        self._ticks = itertools.count()
        self._hibernations: dict[str, asyncio.Task[None]] = {}
        """The hibernation that is under way for each project."""

    def start(self) -> list[asyncio.Task[None]]:
        """Start the loops. Cancel the tasks to stop them."""
        repeat, needs_room = self._background.repeat, self._admission.needs_room
        return [
            repeat("memory_pressure", self._room_maker.make_room, every_s=_TICK_S, or_when=needs_room),
            repeat("idle_sessions", self._check_sessions, every_s=_TICK_S),
        ]

    def _in_service(self) -> list[Session]:
        """List the sessions but for those that are moving, or whose node has lost its lease."""
        return [s for s in self._sessions if not (s.log.move or s.context.coordinator.refusal)]

    async def _check_sessions(self) -> None:
        """Check each session's timers. A fault in one is raised only after all the others were checked."""
        is_full_round = next(self._ticks) % _TICKS_PER_FULL_ROUND == 0
        fault = None
        for session in [s for s in self._in_service() if is_full_round or s.record.state == "running"]:
            try:
                _check_timers(session)
            except Exception as error:
                fault = error
        self._hibernate_unused()
        if fault:
            # The retry must reach that session again, hibernated or not.
            self._ticks = itertools.count()
            raise fault

    def _hibernate_unused(self) -> None:
        """Start to hibernate each project's longest unused session. Those with background work go last.

        One at a time for a project: a session in a queue of saves would keep its own user waiting too.
        """
        self._hibernations = {key: task for key, task in self._hibernations.items() if not task.done()}
        idle = (s for s in self._in_service() if s.idle.is_idle and s.saver.may_hibernate_unasked)
        due = [session for session in idle if session.idle.idle_s >= self._settings.hibernate_after_s]
        for session in sorted(due, key=lambda s: (not s.is_frozen, s.record.last_activity)):
            if session.record.project_id not in self._hibernations and len(self._hibernations) < CORES:
                saving = session.saver.hibernate_if_unused("idle")
                self._hibernations[session.record.project_id] = self._background.spawn(saving)


def _check_timers(session: Session) -> None:
    has_clients = session.jobs.relays.has_connections or session.terminals.viewers > 0
    is_attended = has_clients or bool(session.approvals.pending())
    if reason := session.idle.expiry(is_attended=is_attended):
        session.closer.close(reason)
    elif session.e2b_timer.has_run_out:
        session.e2b_timer.expire()
    else:
        session.terminals.enforce_policy()
        session.autosaver.start_if_due()
        session.usage_history.sample_if_due()
        session.trace.poll()
        if not session.ports.connections:
            session.idle.freeze_if_due()
