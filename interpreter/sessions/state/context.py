"""The stored state and fixed configuration that all parts of one session work on."""

from collections.abc import Callable, Collection, Iterable
from copy import deepcopy
from dataclasses import dataclass, replace
from typing import Self

from interpreter.common.tasks import Background
from interpreter.errors import Conflict, Gone
from interpreter.models.policy import AlertType
from interpreter.sandbox.contract import Capabilities, Image
from interpreter.sessions.state.coordinator import Coordinator
from interpreter.sessions.state.log import SessionLog
from interpreter.sessions.state.machine import State, StateMachine
from interpreter.sessions.state.notices import PendingNotices
from interpreter.sessions.state.record import SessionRecord
from interpreter.settings import Settings


def _do_nothing(*_: object, **__: object) -> None:
    pass


@dataclass(frozen=True)
class SessionContext:
    """A session's record, state and log. It holds no other part, and so leads to none."""

    record: SessionRecord
    state: StateMachine
    log: SessionLog
    settings: Settings
    capabilities: Capabilities
    background: Background
    packages: Callable[[Image], Iterable[str]] = lambda _: ()
    """The backend's list of an image's Python packages."""
    full_volumes: Callable[[str], Collection[str]] = lambda _: ()
    """The names of a project's volumes that are known to be full."""
    raise_alert: Callable[..., None] = _do_nothing
    """Takes a project's id, and then what `Project.alert` does."""
    count_usage: Callable[..., None] = _do_nothing
    """Takes what `UsageMeter.count` does."""

    @property
    def coordinator(self) -> Coordinator:
        return self.log.coordinator

    def alert(self, kind: AlertType, subject: str, /, **fields: object) -> None:
        """Raise an alert about the session. One with the `subject` of a recent one of its own is dropped."""
        record = self.record
        own = {"session_id": record.id, "owner": record.owner}
        self.raise_alert(record.project_id, kind, f"{record.id} {subject}", **own, **fields)

    def require_usable(self) -> None:
        """Refuse new work if the session has closed or expired, or the server is shutting down."""
        self.record.require_open()
        self.log.require_serving()
        if not self.state.is_in(State.STARTING) and self.record.is_past_lifetime():
            raise Gone("session_expired", "The session has expired: its ttl_s is over. Create a new one.")

    def require_checkpoints(self, in_order_to: str) -> None:
        """Refuse what needs a copy of the sandbox's memory, on a backend that cannot make one."""
        if not self.capabilities.saves_memory:
            raise Conflict(
                "unsupported_by_backend",
                f"This backend cannot {in_order_to}: {self.settings.backend} keeps a session's files, "
                "but cannot copy its memory. Do without, or use a server on the runsc backend.",
            )

    def scratch_copy(self) -> Self:
        """Return a context for a dry run. Nothing that is done to it is stored, or reaches the session."""
        own = {"pending_notices": PendingNotices(), "held_output": [], "terminals": {}}
        record = self.record.model_copy(
            update=own | {"background_output": deepcopy(self.record.background_output)}
        )
        log = self.log.scratch_copy(record)
        return replace(
            self,
            record=record,
            state=StateMachine(record),
            log=log,
            raise_alert=_do_nothing,
            count_usage=_do_nothing,
        )
