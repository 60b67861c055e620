"""The record of one outbound request or tunnel, and what the proxy needs from the session that makes it."""

import asyncio
import uuid
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, Protocol

from interpreter.common import limits
from interpreter.errors import RequestError
from interpreter.models.policy import Policy
from interpreter.policy.addresses import Address
from interpreter.policy.destinations import Destination
from interpreter.policy.projects import Project, RateLimit


class EgressError(Exception):
    """An outbound request that the proxy refused, or that failed.

    The message is for the sandbox, and reads on from "refused:" or "failed:".
    """

    def __init__(self, reason: str, status: int = 403) -> None:
        super().__init__(reason)
        self.status = status


@dataclass
class RequestRecord:
    """The facts about one outbound request or tunnel that go into the audit log."""

    method: str
    destination: Destination | None = None
    """Where the request goes. None if it could not be parsed."""
    id: str = field(default_factory=lambda: str(uuid.uuid4()))
    secrets: list[str] = field(default_factory=list)
    """The names of the secrets that were put into the request."""
    status: int | None = None
    bytes_sent: int = 0
    bytes_received: int = 0
    facts: dict[str, object] = field(default_factory=dict)
    """More fields for its audit records."""
    private_facts: dict[str, object] = field(default_factory=dict)
    """More fields for its first record, which quote the sandbox and so are left out for an ephemeral one."""
    has_private_reason: bool = False
    """Whether the reason for its failure may quote the sandbox."""

    def __str__(self) -> str:
        return f"{self.method} {self.destination.url}" if self.destination else "A request"

    def describe_refusal(self, refusal: EgressError) -> str:
        """Return the sentence that tells the sandbox why this request was refused or failed."""
        outcome = "failed" if refusal.status >= 500 else "was refused by the egress proxy"
        return f"{str(self)[:200]} {outcome}: {refusal}."


class Statement(NamedTuple):
    """An SQL statement that a sandbox sends to a database, as the audit log gets it."""

    kind: Literal["query", "prepare", "execute", "function_call"]
    text: str | None = None
    """The statement, or its start if `is_truncated`. None if it is not known."""
    sha256: str | None = None
    is_truncated: bool = False
    name: str = ""
    """The name of the prepared statement, or the number of the function."""
    times: int = 1


class EgressAuditor(Protocol):
    """The session's hooks for approving and recording one outbound request."""

    async def wait_for_approval(self, reason: str) -> None:
        """Wait until an approver allows the request, or raise `EgressError`."""

    async def record_start(self, addresses: Sequence[Address]) -> None:
        """Store the request's audit record before it leaves, or raise `EgressError`."""

    async def record_statements(self, statements: Sequence[Statement]) -> None:
        """Store the audit records of a connection's statements before they leave, or raise `EgressError`."""

    def note_misuse(self, secrets: Sequence[str]) -> None:
        """Hear that the request holds placeholders of secrets that are not for its host."""

    def add_note(self, text: str) -> None:
        """Add a note to the results of the session's running jobs."""


class EgressContext(Protocol):
    """The session that a proxied connection belongs to, as the proxy sees it."""

    @property
    def project(self) -> Project: ...

    @property
    def session_id(self) -> str: ...

    @property
    def placeholder_seeds(self) -> Sequence[str]:
        """The seeds whose placeholders are honoured: the session's own, and then its ancestors'."""

    @property
    def blocked_reason(self) -> str | None:
        """The reason that no request at all may leave, or None if the rules decide."""

    def audit(self, record: RequestRecord) -> AbstractContextManager[EgressAuditor]:
        """Give a request's auditor. On exit, record how the request ended, if it left or was refused."""


def check_rate_limit(project: Project, limit: RateLimit) -> None:
    """Count one use against a rate limit of the project, or raise `EgressError`."""
    try:
        project.enforce_rate_limit(limit)
    except RequestError as error:
        raise EgressError(error.message[0].lower() + error.message[1:-1], error.status) from None


def check_size_limits(policy: Policy, sent: int = 0, received: int = 0) -> None:
    """Raise `EgressError` if the bytes sent or received are over the project's limits for one request."""
    for name, size in (("egress_upload_mb", sent), ("egress_download_mb", received)):
        if size > (limit_mb := getattr(policy, name)) * limits.MIB:
            raise EgressError(f"it is larger than the project's {name} of {limit_mb:,}")


class TrafficMeter:
    """The byte counts of one request or tunnel, which enforce its size limits and idle timeout."""

    def __init__(self, record: RequestRecord, project: Project, idle_timeout: asyncio.Timeout) -> None:
        self._record, self._policy, self._idle_timeout = record, project.policy, idle_timeout
        self._reset_idle_timeout()

    def _reset_idle_timeout(self) -> None:
        if not self._idle_timeout.expired():
            self._idle_timeout.reschedule(asyncio.get_running_loop().time() + limits.EGRESS_IDLE_TIMEOUT_S)

    def check_declared_size(self, received: int) -> None:
        """Raise `EgressError` if a response's declared length is over the download limit."""
        check_size_limits(self._policy, received=received)

    def count(self, sent: int = 0, received: int = 0) -> None:
        """Add to the counts and restart the idle timeout, or raise `EgressError` at a size limit."""
        record = self._record
        check_size_limits(self._policy, record.bytes_sent + sent, record.bytes_received + received)
        record.bytes_sent += sent
        record.bytes_received += received
        self._reset_idle_timeout()
