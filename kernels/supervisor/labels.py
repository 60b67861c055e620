"""The states of the workspace that the host has named, and the paths that have changed since each."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from . import workspace_index
from .workspace_index import WorkspaceIndex

MAX_LABELS = 64


@dataclass(eq=False)
class State:
    """A moment in the workspace's history, and what is known of the chain of layers that holds it."""

    number: int
    left_out: set[str] = field(default_factory=set)
    """The files that the chain lacks."""
    digests: dict[int, bytes] = field(default_factory=dict)
    """What the chain holds of the files that could be written through mmap, by inode."""


class Labels:
    """A listener to the index, which logs changed paths for as long as an earlier state may be asked for."""

    def __init__(self, index: WorkspaceIndex) -> None:
        self.index = index
        self._labelled: dict[str, State] = {}
        self._in_use: list[State] = []
        self._latest = 0
        self._forgotten = 0
        """The log says nothing of states up to this number."""
        self._log: dict[str, int] = {}
        """For each path, the number of the latest state before its last change."""
        index.listeners.append(self)

    def on_change(self, path: str, old: bytes | None, new: bytes | None) -> None:
        if self._latest > self._forgotten:
            self._log[path] = self._latest
            if len(self._log) > 2 * workspace_index.MAX_ENTRIES:
                self.on_overflow()

    def on_overflow(self) -> None:
        self._forgotten = self._latest
        self._labelled.clear()
        self._log.clear()

    def find(self, label: str | None) -> State | None:
        return None if label is None else self._labelled.get(label)

    def newest(self) -> State | None:
        return max(self._labelled.values(), key=lambda state: state.number, default=None)

    def changed_since(self, state: State) -> list[str]:
        return [path for path, number in self._log.items() if number >= state.number]

    def forget_before(self, state: State) -> None:
        self._labelled = {
            label: kept for label, kept in self._labelled.items() if kept.number >= state.number
        }

    @contextmanager
    def new_state(self, label: str | None) -> Iterator[State]:
        """Yield the index's present state. It gets the label only if the block ends without an exception."""
        self._latest += 1
        if not self.index.is_complete:
            self.on_overflow()
        self._in_use.append(state := State(self._latest))
        try:
            yield state
            if label is not None and state.number > self._forgotten:
                self._labelled[label] = state
        finally:
            self._in_use.remove(state)
            self._trim()

    def _trim(self) -> None:
        # The oldest stays, since it is the one that the host last named.
        if len(self._labelled) > MAX_LABELS:
            del self._labelled[sorted(self._labelled, key=lambda label: self._labelled[label].number)[1]]
        needed = [state.number for state in (*self._labelled.values(), *self._in_use)]
        if (oldest := min(needed, default=self._latest + 1)) > self._forgotten + 1:
            self._forgotten = oldest - 1
            self._log = {path: number for path, number in self._log.items() if number >= oldest}
