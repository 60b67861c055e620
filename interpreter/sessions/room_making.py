"""Chooses the idle sessions that give way when the host, or a project's quota, is short of room."""

import asyncio
import time
from collections import defaultdict
from typing import NamedTuple

from interpreter.common.tasks import Background
from interpreter.sessions.provisioning.admission import Admission, Applicant, Shortage
from interpreter.sessions.session import Session
from interpreter.sessions.state.index import SessionIndex
from interpreter.settings import Settings

# One that is in steady use would only be woken again at once.
_MIN_IDLE_TO_GIVE_WAY_S = 2
# Where it would lose its variables, a newcomer's claim weighs less.
_MIN_IDLE_TO_LOSE_STATE_S = 300
# When a save takes longer than this, another session is asked to give way as well.
_SLOW_SAVE_S = 1
_MOST_SAVES_PER_PROJECT = 3
_THE_HOST = ""


class _Save(NamedTuple):
    task: asyncio.Task[None]
    session: Session
    began_at: float

    @property
    def is_slow(self) -> bool:
        # Once it is being recorded, no other save could be done sooner.
        return time.monotonic() - self.began_at >= _SLOW_SAVE_S and self.session.record.state == "running"


def min_idle_to_give_way_s(saves_memory: bool) -> float:
    return _MIN_IDLE_TO_GIVE_WAY_S if saves_memory else _MIN_IDLE_TO_LOSE_STATE_S


def _used_bytes(session: Session) -> int:
    reservation = session.controller.reservation
    return reservation.used_bytes() if reservation else 0


class RoomMaker:
    """Makes room for each project that waits. None of them waits for a save that another has caused."""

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
        self._min_idle_s = min_idle_to_give_way_s(saves_memory)
        self._saves: defaultdict[str, list[_Save]] = defaultdict(list)
        """The saves under way, by the project that they make room for."""

    async def make_room(self) -> None:
        self._admission.needs_room.clear()
        for key, saves in list(self._saves.items()):
            saves[:] = [save for save in saves if not save.task.done()]
            if not saves:
                del self._saves[key]
        for session in self._sessions:
            if (reservation := session.controller.reservation) and session.has_started.is_set():
                reservation.can_give_way = session.saver.may_hibernate_unasked and not session.jobs.has_work
        for applicant in self._admission.first_in_line():
            if applicant.shortage:
                self._make_room_for(applicant)
        if self._admission.spare_bytes() < 0 and not self._saves:
            self._hibernate_one(_THE_HOST, self._idle(self._min_idle_s), set(), prefers_small=False)

    def _idle(self, min_idle_s: float) -> list[Session]:
        leaving = {save.session for saves in self._saves.values() for save in saves}
        idle = (session for session in self._sessions if session.idle.is_idle and session not in leaving)
        return [session for session in idle if session.idle.idle_s >= min_idle_s]

    def _make_room_for(self, applicant: Applicant) -> None:
        project_id, shortage = applicant.wanted.project_id, applicant.shortage
        saves = self._saves.get(project_id, [])
        may_add_one = all(save.is_slow for save in saves) and len(saves) < _MOST_SAVES_PER_PROJECT
        if shortage is Shortage.SHARE or not may_add_one:
            return
        idle, over_share = (
            self._idle(self._min_idle_s),
            self._admission.occupancy.must_yield_to(applicant.wanted),
        )
        if shortage is Shortage.QUOTA:
            idle, over_share = [session for session in idle if session.record.project_id == project_id], set()
        elif shortage is Shortage.PLACES and self._settings.max_sessions and not applicant.is_waking:
            # The operator chose this count, so a newcomer has no claim but to its project's share.
            idle = [session for session in idle if session.record.project_id in over_share]
        if self._hibernate_one(project_id, idle, over_share, prefers_small=shortage is not Shortage.MEMORY):
            return
        if not saves and time.monotonic() - applicant.since >= self._settings.admission_wait_s / 4:
            self._evict_one(applicant, over_share)

    def _hibernate_one(
        self, for_project: str, idle: list[Session], over_share: set[str], *, prefers_small: bool
    ) -> bool:
        """Start to hibernate the best of these sessions. Return False if none can be.

        Projects that are over their share go first. Large sessions, which are slow to save, and those with
        background work go last. Otherwise the longest unused goes.
        """
        if not (idle := [session for session in idle if session.saver.may_hibernate_unasked]):
            return False
        sizes = {session: _used_bytes(session) for session in idle}
        small_bytes = 1.5 * min(sizes.values()) if prefers_small else max(sizes.values())
        session = min(
            idle,
            key=lambda s: (
                s.record.project_id not in over_share,
                sizes[s] > small_bytes,
                not s.is_frozen,
                s.record.last_activity,
            ),
        )
        # It takes a turn of its own, not one of its project's, which may all be taken.
        saving = session.saver.hibernate_if_unused("memory_pressure", turn_of=session.id)
        self._saves[for_project].append(_Save(self._background.spawn(saving), session, time.monotonic()))
        return True

    def _evict_one(self, applicant: Applicant, over_share: set[str]) -> None:
        """As a last resort, close the longest unused ephemeral session of a project over its share."""
        # Only a frozen one is sure to have no background work.
        frozen = (s for s in self._idle(0) if s.is_frozen)
        idle = [s for s in frozen if not (s.jobs.relays.has_connections or s.terminals.viewers)]
        if victims := [s for s in idle if s.record.is_ephemeral and s.record.project_id in over_share]:
            min(victims, key=lambda session: session.record.last_activity).closer.close("evicted")
            applicant.shortage = None
