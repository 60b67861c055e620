"""One outbound request or tunnel, and what the proxy needs from the session that makes it."""

import asyncio
import uuid
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Protocol

from interpreter.common import limits
from interpreter.models.admin import Policy
from interpreter.policy.addresses import Address
from interpreter.policy.destinations import Destination
from interpreter.policy.projects import Project


class Refusal(Exception):
    """The message is for the sandbox, and reads on from "refused:" or "failed:"."""

    def __init__(self, reason: str, status: int = 403) -> None:
        super().__init__(reason)
        self.status = status


@dataclass
class RequestRecord:
    method: str
    destination: Destination | None = None
    """None if the request made no sense."""
    id: str = field(default_factory=lambda: str(uuid.uuid4()))
    secrets: list[str] = field(default_factory=list)
    """The names of those that were swapped in."""
    status: int | None = None
    bytes_sent: int = 0
    bytes_received: int = 0

    def __str__(self) -> str:
        return f"{self.method} {self.destination.url}" if self.destination else "A request"

    def describe_refusal(self, refusal: Refusal) -> str:
        outcome = "failed" if refusal.status >= 500 else "was refused by the egress proxy"
        return f"{str(self)[:200]} {outcome}: {refusal}."


class EgressAuditor(Protocol):
    async def wait_for_approval(self, reason: str) -> None:
        """Waits for one, or raises `Refusal`."""

    async def record_start(self, addresses: Sequence[Address]) -> None:
        """Returns when the trip is on record, or raises `Refusal`."""

    def add_note(self, text: str) -> None: ...


class EgressContext(Protocol):
    @property
    def project(self) -> Project: ...

    @property
    def placeholder_seeds(self) -> Sequence[str]: ...

    @property
    def why_blocked(self) -> str | None:
        """Why nothing at all may leave."""

    def audit(self, trip: RequestRecord) -> AbstractContextManager[EgressAuditor]:
        """Records how the trip ended, if it left or was refused."""


def require_room(policy: Policy, sent: int = 0, received: int = 0) -> None:
    for name, size in (("egress_upload_mb", sent), ("egress_download_mb", received)):
        if size > (most_mb := getattr(policy, name)) * limits.MIB:
            raise Refusal(f"it is larger than the project's {name} of {most_mb:,}")


class Meter:
    """Counts a trip's bytes against its limits, and ends one that stands still."""

    def __init__(self, trip: RequestRecord, project: Project, silence: asyncio.Timeout) -> None:
        self._trip, self._policy, self._silence = trip, project.policy, silence
        self._put_off()

    def _put_off(self) -> None:
        if not self._silence.expired():
            self._silence.reschedule(asyncio.get_running_loop().time() + limits.EGRESS_SILENCE_S)

    def expect(self, received: int) -> None:
        require_room(self._policy, received=received)

    def count(self, sent: int = 0, received: int = 0) -> None:
        trip = self._trip
        require_room(self._policy, trip.bytes_sent + sent, trip.bytes_received + received)
        trip.bytes_sent += sent
        trip.bytes_received += received
        self._put_off()
