"""A session's state machine: every state and every transition, in one table."""

from enum import Enum, auto

from interpreter.common.clock import now
from interpreter.models import CloseReason, SessionState
from interpreter.sessions.state.record import SessionRecord


class State(Enum):
    """Where a session is in its life. Clients see the coarser `PUBLIC_STATES`."""

    STARTING = auto()
    """Its first sandbox is being made."""
    ADOPTING = auto()
    """An earlier server left its sandbox running, and this one is reconnecting."""
    RUNNING = auto()
    FROZEN = auto()
    """Its sandbox is idle and stopped, so that it uses no CPU."""
    SAVING = auto()
    """Its sandbox is being copied: for a fork, a snapshot, a dry run, a rollback or hibernation."""
    HIBERNATING = auto()
    """It is saved. The sandbox is kept until the record that says so is safe on disk."""
    HIBERNATED = auto()
    WAKING = auto()
    """A sandbox is being made from what was saved."""
    LOST = auto()
    """Its sandbox died. It gets an empty one when it next needs one."""
    REPLACING = auto()
    """That empty sandbox is being made."""
    DETACHED = auto()
    """The server is shutting down, and has left the sandbox running for the next one."""
    CLOSED = auto()


class Event(Enum):
    """Something that moves a session from one state to another."""

    ATTACH = auto()
    """A sandbox is connected, and is now the session's."""
    NEED_SANDBOX = auto()
    START_FAILED = auto()
    FREEZE = auto()
    THAW = auto()
    BEGIN_SAVE = auto()
    END_SAVE = auto()
    RECORD_SAVE = auto()
    RECORD_FAILED = auto()
    HIBERNATE = auto()
    LOSE_SANDBOX = auto()
    DETACH = auto()
    CLOSE = auto()


TRANSITIONS: dict[State, dict[Event, State]] = {
    State.STARTING: {
        Event.ATTACH: State.RUNNING,
        Event.CLOSE: State.CLOSED,
    },
    State.ADOPTING: {
        Event.ATTACH: State.RUNNING,
        Event.LOSE_SANDBOX: State.LOST,
        # The sandbox is gone, but the earlier server had saved its files.
        Event.HIBERNATE: State.HIBERNATED,
        Event.CLOSE: State.CLOSED,
    },
    State.RUNNING: {
        # A rollback swaps in a restored copy.
        Event.ATTACH: State.RUNNING,
        Event.FREEZE: State.FROZEN,
        Event.BEGIN_SAVE: State.SAVING,
        Event.LOSE_SANDBOX: State.LOST,
        Event.DETACH: State.DETACHED,
        Event.CLOSE: State.CLOSED,
    },
    State.FROZEN: {
        Event.THAW: State.RUNNING,
        Event.LOSE_SANDBOX: State.LOST,
        Event.DETACH: State.DETACHED,
        Event.CLOSE: State.CLOSED,
    },
    State.SAVING: {
        Event.END_SAVE: State.RUNNING,
        Event.RECORD_SAVE: State.HIBERNATING,
        Event.LOSE_SANDBOX: State.LOST,
        Event.DETACH: State.DETACHED,
        Event.CLOSE: State.CLOSED,
    },
    State.HIBERNATING: {
        Event.HIBERNATE: State.HIBERNATED,
        Event.RECORD_FAILED: State.SAVING,
        Event.CLOSE: State.CLOSED,
    },
    State.HIBERNATED: {
        Event.NEED_SANDBOX: State.WAKING,
        Event.CLOSE: State.CLOSED,
    },
    State.WAKING: {
        Event.ATTACH: State.RUNNING,
        Event.START_FAILED: State.HIBERNATED,
        Event.CLOSE: State.CLOSED,
    },
    State.LOST: {
        Event.NEED_SANDBOX: State.REPLACING,
        # A rollback makes good a sandbox that died during its cell.
        Event.ATTACH: State.RUNNING,
        Event.HIBERNATE: State.HIBERNATED,
        Event.CLOSE: State.CLOSED,
    },
    State.REPLACING: {
        Event.ATTACH: State.RUNNING,
        Event.START_FAILED: State.LOST,
        Event.CLOSE: State.CLOSED,
    },
    State.DETACHED: {
        Event.CLOSE: State.CLOSED,
    },
    State.CLOSED: {},
}

PUBLIC_STATES: dict[State, SessionState] = {
    State.STARTING: "starting",
    State.ADOPTING: "running",
    State.RUNNING: "running",
    State.FROZEN: "running",
    State.SAVING: "running",
    State.HIBERNATING: "hibernated",
    State.HIBERNATED: "hibernated",
    State.WAKING: "hibernated",
    State.LOST: "running",
    State.REPLACING: "running",
    State.DETACHED: "running",
    State.CLOSED: "closed",
}
"""The value that is stored and shown for each state."""


class InvalidTransition(RuntimeError):
    """An event came in a state that has no transition for it. This is a bug in the caller."""


class StateMachine:
    """Holds a session's state. Nothing else sets the record's `state`."""

    def __init__(self, record: SessionRecord) -> None:
        self._record = record
        self._current = _initial_state(record)

    @property
    def current(self) -> State:
        return self._current

    def is_in(self, *states: State) -> bool:
        return self._current in states

    def allows(self, event: Event) -> bool:
        return event in TRANSITIONS[self._current]

    def apply(self, event: Event) -> None:
        """Move to the next state, or raise and change nothing. The caller stores the record."""
        if not self.allows(event):
            raise InvalidTransition(f"session {self._record.id} is {self._current.name}: no {event.name}")
        self._current = TRANSITIONS[self._current][event]
        self._record.state = PUBLIC_STATES[self._current]

    def close(self, reason: CloseReason) -> None:
        """Apply `CLOSE`, and record when and why."""
        self.apply(Event.CLOSE)
        self._record.close_reason, self._record.closed_at = reason, now()

    def mark_deleted(self) -> None:
        """Change why a closed session ended, so that it is no longer listed or found."""
        assert self._current is State.CLOSED
        self._record.close_reason = "deleted"


def _initial_state(record: SessionRecord) -> State:
    """Return the state of a new record, or of one that an earlier server stored."""
    if record.state == "running":
        return State.ADOPTING if record.sandbox_id else State.LOST
    return {"starting": State.STARTING, "hibernated": State.HIBERNATED, "closed": State.CLOSED}[record.state]
