"""Counts what each project's awake sandboxes take of the host."""

from collections import defaultdict
from dataclasses import dataclass

from interpreter.common.limits import MIB
from interpreter.sandbox.contract import Sandbox
from interpreter.settings import Settings

SMALL_SESSION = 150 * MIB
_SHARE_OF_HOST = 0.8


@dataclass(eq=False)
class Reservation:
    """One sandbox's place on the host. It counts from when it is added to `reservations`."""

    reservations: set["Reservation"]
    project_id: str
    promised_mb: int
    expected_bytes: int
    can_give_way: bool
    """Whether its session could hibernate now, to make room for another."""
    is_copy: bool = False
    """Whether it is for a dry run, and so is no session."""
    _sandbox: Sandbox | None = None

    def track(self, sandbox: Sandbox | None) -> None:
        """Count what this sandbox really uses from now on, instead of what was expected."""
        self._sandbox, self.expected_bytes = sandbox, 0

    def used_bytes(self) -> int:
        """Return the memory that it counts for, which is at least a small session's."""
        return max(self._sandbox.memory_bytes() if self._sandbox else self.expected_bytes, SMALL_SESSION)

    def release(self) -> None:
        self.reservations.discard(self)


class Occupancy:
    """The host's ceilings, and the reservations that count against them."""

    def __init__(self, settings: Settings, host_memory_bytes: int) -> None:
        self.total_memory_mb = settings.total_memory_mb or int(host_memory_bytes * _SHARE_OF_HOST / MIB)
        self.max_sessions = settings.max_sessions or max(1, self.total_memory_mb * MIB // SMALL_SESSION)
        self.promisable_mb = self.total_memory_mb * settings.memory_overcommit
        self.reservations: set[Reservation] = set()

    def spare_bytes(self) -> int:
        return self.total_memory_mb * MIB - sum(other.used_bytes() for other in self.reservations)

    def load(self, reservations: list[Reservation]) -> float:
        """Return the part of the host that these take, by whichever ceiling they are nearest to."""
        return max(
            len(reservations) / self.max_sessions,
            sum(other.promised_mb for other in reservations) / self.promisable_mb,
            sum(other.used_bytes() for other in reservations) / (self.total_memory_mb * MIB),
        )

    def by_project(self) -> defaultdict[str, list[Reservation]]:
        projects = defaultdict(list)
        for reservation in self.reservations:
            projects[reservation.project_id].append(reservation)
        return projects

    def must_yield_to(self, wanted: Reservation) -> set[str]:
        """Return the projects that are over their share, if `wanted` would keep its own within that.

        A share is an equal part of the host for each project that has or wants a place. It is at least
        one place.
        """
        projects = self.by_project()
        own = projects.pop(wanted.project_id, [])
        share = 1 / (len(projects) + 1)
        if own and self.load([*own, wanted]) > share:
            return set()
        return {key for key, held in projects.items() if len(held) > 1 and self.load(held) > share}
