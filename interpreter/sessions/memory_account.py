"""Keeps the totals that a session's `memory_mb` is part of right when that changes."""

from typing import Any

from interpreter.models import Limits
from interpreter.policy.projects import Projects
from interpreter.sessions.provisioning.admission import Admission, Reservation
from interpreter.sessions.state.context import SessionContext
from interpreter.sessions.state.index import SessionIndex


class MemoryAccount:
    """An awake session's part of its project's quota, and of what the host has promised."""

    def __init__(
        self, context: SessionContext, index: SessionIndex[Any], projects: Projects, admission: Admission
    ) -> None:
        self._record, self._coordinator = context.record, context.coordinator
        self._index, self._projects, self._admission = index, projects, admission

    def require_room(self, limits: Limits) -> None:
        """Refuse more memory than the project's quota or the host allows."""
        record = self._record
        record.require_open()
        if (extra_mb := limits.memory_mb - record.limits.memory_mb) > 0:
            total_mb = self._index.usage[record.project_id].memory_mb + extra_mb
            self._projects.get(record.project_id).require_quota("total_memory_mb", lambda: total_mb)
            self._admission.require_room_to_grow(extra_mb)

    async def set_limits(
        self, limits: Limits, reservation: Reservation | None, *, is_undo: bool = False
    ) -> None:
        """Put new limits in the record, and count them. The room is checked, unless this undoes a change."""
        record = self._record
        if not is_undo:
            self.require_room(limits)
        if extra_mb := limits.memory_mb - record.limits.memory_mb:
            await self._coordinator.count_memory(record, limits.memory_mb)
        record.require_open()
        self._index.count(record.project_id, 0, extra_mb)
        record.limits = limits
        if reservation:
            reservation.promised_mb = limits.memory_mb
