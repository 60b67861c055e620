"""Decides whether the host has room for one more sandbox, and makes projects wait for it by turns."""

import asyncio
import math
import time
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field
from enum import Enum, auto

from interpreter.common import limits
from interpreter.common.limits import MIB
from interpreter.errors import Invalid, RequestError, TooMany, Unavailable
from interpreter.policy.projects import Projects
from interpreter.sessions.provisioning.occupancy import Occupancy, Reservation
from interpreter.sessions.provisioning.slots import CORES, host_turns
from interpreter.sessions.state.log import shutting_down
from interpreter.sessions.state.record import SessionRecord
from interpreter.settings import Settings

__all__ = ["Admission", "Applicant", "Reservation", "Shortage", "awake_quota_error"]

_POLL_S = 0.05
_STARTS_PER_CORE = 2
# At most one place in so many is kept free for the projects that have none.
_PLACES_PER_KEPT_PLACE = 4
_ADVICE = "Delete or hibernate sessions that you do not need now, or try again."


def _retry_after_s(wait_s: float) -> int:
    return max(1, math.ceil(wait_s / 2))


def awake_quota_error(quota: int, wait_s: float) -> TooMany:
    message = f"The project has its max_awake_sessions of {quota:,}. {_ADVICE}"
    return TooMany("quota_exceeded", message, retry_after_s=_retry_after_s(wait_s))


class Shortage(Enum):
    """What a request for a place lacks."""

    QUOTA = auto()
    """Its project has its `max_awake_sessions`."""
    SHARE = auto()
    """The places that are left are kept for other projects."""
    PLACES = auto()
    MEMORY = auto()


@dataclass(eq=False)
class Applicant:
    """A request that waits for a place."""

    wanted: Reservation
    is_waking: bool
    shortage: Shortage | None = None
    """What it lacked when it was last tried."""
    since: float = field(default_factory=lambda: time.monotonic())


class Admission:
    """Admits sandboxes under the host's ceilings and the projects' quotas."""

    def __init__(self, settings: Settings, host_memory_bytes: int, projects: Projects) -> None:
        self.occupancy = occupancy = Occupancy(settings, host_memory_bytes)
        self.total_memory_mb, self.max_sessions = occupancy.total_memory_mb, occupancy.max_sessions
        self._projects = projects
        self._wait_s, self._start_wait_s = settings.admission_wait_s, settings.start_timeout_s
        self._retry_s = _retry_after_s(self._wait_s)
        self._queues: dict[str, dict[Applicant, asyncio.Event]] = {}
        """Each project's applicants in order, with the event that is set when one comes to the front."""
        self._starts = host_turns("starting", _STARTS_PER_CORE * CORES)
        self.needs_room = asyncio.Event()
        """Set while a request lacks room. Whoever sees to that clears it."""
        self.is_shutting_down = False

    def refuse_new_sessions(self) -> None:
        self.is_shutting_down = True

    def require_serving(self) -> None:
        if self.is_shutting_down:
            raise shutting_down()

    def spare_bytes(self) -> int:
        """Return how much of the sessions' shared memory is free. It is negative when they use too much."""
        return self.occupancy.spare_bytes()

    def load(self) -> float:
        """Return the part of the host's room that is taken, by whichever ceiling is nearest."""
        return self.occupancy.load(list(self.occupancy.reservations))

    def first_in_line(self) -> list[Applicant]:
        """List the applicant at the front of each project's queue."""
        return [next(iter(queue)) for queue in self._queues.values()]

    def _quota_refusal(self, wanted: Reservation) -> RequestError | None:
        own = self.occupancy.by_project()[wanted.project_id]
        project = self._projects.get(wanted.project_id)
        if (quota := project.policy.max_awake_sessions) is None or wanted.is_copy:
            return None
        project.note_usage("max_awake_sessions", awake := sum(not other.is_copy for other in own) + 1)
        return awake_quota_error(quota, self._wait_s) if awake > quota else None

    def _would_take_a_kept_place(self, wanted: Reservation) -> bool:
        """Whether a project with no place could then get none, even if all idle sessions hibernated."""
        holders = self.occupancy.by_project().keys()
        kept = min(len(self._projects.by_id.keys() - holders), self.max_sessions // _PLACES_PER_KEPT_PLACE)
        fixed = sum(not other.can_give_way for other in self.occupancy.reservations)
        return wanted.project_id in holders and fixed >= self.max_sessions - kept

    def _refusal(self, wanted: Reservation) -> tuple[Shortage, RequestError] | None:
        """Return why one more sandbox does not fit now, or None if it does."""
        occupancy, reservations, retry = self.occupancy, self.occupancy.reservations, self._retry_s
        if refusal := self._quota_refusal(wanted):
            return Shortage.QUOTA, refusal
        if len(reservations) >= self.max_sessions:
            message = f"The server has its maximum of {self.max_sessions} sessions awake. {_ADVICE}"
            return Shortage.PLACES, TooMany("too_many_sessions", message, retry_after_s=retry)
        if self._would_take_a_kept_place(wanted):
            message = f"The server's last places are kept for projects that have no session awake. {_ADVICE}"
            return Shortage.SHARE, TooMany("too_many_sessions", message, retry_after_s=retry)
        if sum(other.promised_mb for other in reservations) + wanted.promised_mb > occupancy.promisable_mb:
            return Shortage.MEMORY, self._overcommitted()
        if reservations and (spare := self.spare_bytes()) < wanted.used_bytes():
            in_use_mb = self.total_memory_mb - spare // MIB
            message = (
                f"Sessions use {in_use_mb} MB of the {self.total_memory_mb} MB that they share. {_ADVICE}"
            )
            return Shortage.MEMORY, Unavailable("memory_exhausted", message, retry_after_s=retry)
        return None

    def _has_turn(self, applicant: Applicant) -> bool:
        """Whether an applicant goes before the others that would fit: the project with least goes first."""
        others = [other for other in self.first_in_line() if other is not applicant]
        if not (rivals := [other for other in others if not self._refusal(other.wanted)]):
            return True
        held = self.occupancy.by_project()
        return applicant is min(
            [applicant, *rivals], key=lambda one: (len(held[one.wanted.project_id]), one.since)
        )

    def _reservation(self, record: SessionRecord, expected_bytes: int = 0) -> Reservation:
        return Reservation(
            self.occupancy.reservations,
            record.project_id,
            record.limits.memory_mb,
            expected_bytes,
            can_give_way=not (record.is_ephemeral or record.is_one_shot),
        )

    def reserve(self, record: SessionRecord) -> Reservation:
        """Count a session's sandbox without checking for room."""
        self.occupancy.reservations.add(reservation := self._reservation(record))
        return reservation

    async def admit(
        self,
        record: SessionRecord,
        expected_bytes: int = 0,
        *,
        is_waking: bool = False,
        is_copy: bool = False,
        unless: Callable[[], bool] = lambda: False,
    ) -> Reservation:
        """Wait for room, and reserve it. If `unless` comes true meanwhile, reserve at once."""
        wanted, promisable_mb = self._reservation(record, expected_bytes), self.occupancy.promisable_mb
        if is_copy:
            wanted.is_copy, wanted.can_give_way = True, False
        if wanted.promised_mb > promisable_mb:
            message = (
                f"limits.memory_mb is {wanted.promised_mb}, above the server's total of {promisable_mb:.0f}."
            )
            raise Invalid("limit_exceeded", message)
        crowded = TooMany(
            "server_busy", "Too many requests are waiting for a session. Try again.", retry_after_s=5
        )
        if len(self._queues.get(record.project_id, ())) >= limits.MAX_WAITING_FOR_ADMISSION:
            raise crowded
        try:
            async with asyncio.timeout(self._wait_s):
                await self._wait_for_room(Applicant(wanted, is_waking), unless)
        except TimeoutError:
            refusal = self._refusal(wanted)
            raise refusal[1] if refusal else crowded from None
        self.occupancy.reservations.add(wanted)
        return wanted

    async def _wait_for_room(self, applicant: Applicant, unless: Callable[[], bool]) -> None:
        project_id = applicant.wanted.project_id
        queue = self._queues.setdefault(project_id, {})
        queue[applicant] = is_first = asyncio.Event()
        try:
            if len(queue) > 1:
                await is_first.wait()
            while not unless():
                refusal = self._refusal(applicant.wanted)
                applicant.shortage = refusal[0] if refusal else None
                if refusal:
                    self.needs_room.set()
                elif self._has_turn(applicant):
                    return
                await asyncio.sleep(_POLL_S)
        finally:
            del queue[applicant]
            if queue:
                next(iter(queue.values())).set()
            else:
                del self._queues[project_id]

    def require_room_to_grow(self, extra_mb: int) -> None:
        """Refuse to raise an awake session's memory limit past what the host may promise."""
        occupancy = self.occupancy
        if sum(other.promised_mb for other in occupancy.reservations) + extra_mb > occupancy.promisable_mb:
            raise self._overcommitted()

    def _overcommitted(self) -> Unavailable:
        most_mb = self.occupancy.promisable_mb
        message = f"The sessions' memory limits would add up to over {most_mb:.0f} MB. {_ADVICE}"
        return Unavailable("memory_overcommitted", message, retry_after_s=self._retry_s)

    def start_slot(self, project_id: str) -> AbstractAsyncContextManager[None]:
        """Limit how many sandboxes start at once. Too many would all time out, and starve running cells."""
        return self._starts.slot(project_id, self._start_wait_s)
