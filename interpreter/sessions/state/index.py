"""The index of the open sessions that are in memory, by id and by name, and the count of all open ones.

A session that is released stays in the index for exactly as long as anything else holds it, or any part of it
that could change it. So there is never a second object for one session, whoever holds the first.
"""

import time
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Generic, Protocol, TypeVar
from weakref import WeakValueDictionary

from interpreter.sessions.state.log import SessionLog
from interpreter.sessions.state.record import SessionRecord
from interpreter.store.rows import ProjectUsage


class _Indexable(Protocol):
    @property
    def record(self) -> SessionRecord: ...

    @property
    def log(self) -> SessionLog: ...


Entry = TypeVar("Entry", bound=_Indexable)


class SessionIndex(Generic[Entry]):
    """Holds each loaded session, and each closed one until the database says that it has closed."""

    def __init__(self) -> None:
        self._loaded: WeakValueDictionary[str, Entry] = WeakValueDictionary()
        self._names: WeakValueDictionary[tuple[str, str], Entry] = WeakValueDictionary()
        self._kept: dict[str, tuple[Entry, float]] = {}
        """The sessions that are not released, each with the time when it was last needed."""
        self._closing: dict[str, Entry] = {}
        self._watched_names: Counter[tuple[str, str]] = Counter()
        self._usage: dict[str, ProjectUsage] = {}

    def __iter__(self) -> Iterator[Entry]:
        """Iterate over the open sessions that are loaded. All others are hibernated, and have no jobs."""
        return iter(list(self._loaded.values()))

    def of_project(self, project_id: str) -> Iterator[Entry]:
        return (entry for entry in self if entry.record.project_id == project_id)

    # Counting

    @property
    def usage(self) -> Mapping[str, ProjectUsage]:
        """The open sessions, loaded or not, of each project that has any."""
        return self._usage

    def count(self, project_id: str, sessions: int, memory_mb: int) -> None:
        """Add to a project's `usage`, or take from it."""
        old = self._usage.pop(project_id, ProjectUsage())
        if old.sessions + sessions:
            self._usage[project_id] = ProjectUsage(old.sessions + sessions, old.memory_mb + memory_mb)

    # Coming and going

    def add(self, entry: Entry, *, is_counted: bool = False) -> None:
        """Add a session. One that was hibernated in the database is in `usage` already."""
        record = entry.record
        assert self.by_id(record.id) is None
        self._loaded[record.id] = entry
        self._names.update({(record.project_id, name): entry for name in record.names})
        if not is_counted:
            self.count(record.project_id, 1, record.limits.memory_mb)
        # Every part that can change the session holds its log, and through this the whole session.
        entry.log.on_change = partial(self.keep, entry)
        self.keep(entry)

    def keep(self, entry: Entry) -> None:
        """Keep a session in memory until it is next released."""
        self._kept[entry.record.id] = entry, time.monotonic()

    def unneeded_s(self, entry: Entry) -> float | None:
        """Return the time since a session was last kept, or None if it is released."""
        kept = self._kept.get(entry.record.id)
        return time.monotonic() - kept[1] if kept else None

    def release(self, entry: Entry) -> None:
        """Let a session leave memory once nothing else holds it, unless one of its names is watched."""
        record = entry.record
        if not any((record.project_id, name) in self._watched_names for name in record.names):
            del self._kept[record.id]

    @contextmanager
    def watching(self, project_id: str, *names: str) -> Iterator[None]:
        """Release no session of these names during the block, so that `named` cannot miss a new one."""
        watched = Counter((project_id, name) for name in names)
        self._watched_names += watched
        try:
            yield
        finally:
            self._watched_names -= watched

    def mark_closed(self, record: SessionRecord) -> None:
        """Free a session's names and its share of the quotas at once. `lookup` finds it until `remove`."""
        self._closing[record.id] = self.drop(record)

    def drop(self, record: SessionRecord) -> Entry:
        """Take an open session out of the index and its counts."""
        entry = self._loaded.pop(record.id)
        entry.log.on_change = None
        self._kept.pop(record.id, None)
        self.count(record.project_id, -1, -record.limits.memory_mb)
        for name in record.names:
            self._names.pop((record.project_id, name), None)
        return entry

    def remove(self, record: SessionRecord) -> None:
        del self._closing[record.id]

    # Finding

    def _needed(self, entry: Entry | None) -> Entry | None:
        if entry:
            self.keep(entry)
        return entry

    def get(self, session_id: str) -> Entry | None:
        """Return the open session that has this id, if it is loaded."""
        return self._needed(self._loaded.get(session_id))

    def by_id(self, session_id: str) -> Entry | None:
        """Return a session that is loaded or has only just closed. Its stored row may be out of date."""
        return self._loaded.get(session_id) or self._closing.get(session_id)

    def named(self, project_id: str, *names: str | None) -> Entry | None:
        """Return the project's loaded session that has any of these names."""
        found = (self._names.get((project_id, name)) for name in names if name)
        return self._needed(next(filter(None, found), None))

    def lookup(self, project_id: str, id_or_name: str) -> Entry | None:
        """Find a session that is loaded or has only just closed: by id in any project, or by name in this."""
        session_id = id_or_name.lower()
        if (
            entry := self.get(session_id)
            or self._closing.get(session_id)
            or self.named(project_id, id_or_name)
        ):
            return entry
        same_name = (e for e in reversed(self._closing.values()) if e.record.lookup_name == id_or_name)
        return next((entry for entry in same_name if entry.record.project_id == project_id), None)
