"""The in-memory index of open sessions, by id and by name."""

from collections.abc import Iterator
from typing import Generic, Protocol, TypeVar

from interpreter.sessions.state.record import SessionRecord


class _HasRecord(Protocol):
    @property
    def record(self) -> SessionRecord: ...


Entry = TypeVar("Entry", bound=_HasRecord)


class SessionIndex(Generic[Entry]):
    """Holds each open session, and each closed one until the database says that it has closed."""

    def __init__(self) -> None:
        self._open: dict[str, Entry] = {}
        self._names: dict[tuple[str, str], Entry] = {}
        self._closing: dict[str, Entry] = {}

    def __iter__(self) -> Iterator[Entry]:
        """Iterate over the open sessions, oldest first."""
        return iter(self._open.values())

    def __len__(self) -> int:
        return len(self._open)

    def add(self, entry: Entry) -> None:
        record = entry.record
        self._open[record.id] = entry
        self._names.update({(record.project_id, name): entry for name in record.names})

    def mark_closed(self, record: SessionRecord) -> None:
        """Free a session's names at once. `lookup` finds it until `remove`."""
        self._closing[record.id] = self._open.pop(record.id)
        for name in record.names:
            self._names.pop((record.project_id, name), None)

    def remove(self, record: SessionRecord) -> None:
        del self._closing[record.id]

    def get(self, session_id: str) -> Entry | None:
        """Return the open session that has this id."""
        return self._open.get(session_id)

    def named(self, project_id: str, *names: str | None) -> Entry | None:
        """Return the project's open session that has any of these names."""
        found = (self._names.get((project_id, name)) for name in names if name)
        return next(filter(None, found), None)

    def of_project(self, project_id: str) -> Iterator[Entry]:
        return (entry for entry in self if entry.record.project_id == project_id)

    def lookup(self, project_id: str, id_or_name: str) -> Entry | None:
        """Find a session that is open or has only just closed: by id in any project, or by name in this."""
        session_id = id_or_name.lower()
        if (
            entry := self.get(session_id)
            or self._closing.get(session_id)
            or self.named(project_id, id_or_name)
        ):
            return entry
        same_name = (e for e in reversed(self._closing.values()) if e.record.lookup_name == id_or_name)
        return next((entry for entry in same_name if entry.record.project_id == project_id), None)
