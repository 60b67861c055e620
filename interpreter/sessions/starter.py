"""Admits a new session's record, under the project's quotas and the host's ceilings, and starts it."""

import asyncio
from contextlib import ExitStack

from interpreter.common.clock import now
from interpreter.errors import RequestError, TooMany
from interpreter.models import Limits
from interpreter.policy.projects import Projects
from interpreter.policy.roles import Principal
from interpreter.sessions.assembly import SessionAssembler
from interpreter.sessions.loader import SessionLoader
from interpreter.sessions.provisioning.admission import Admission, Reservation
from interpreter.sessions.provisioning.restore import RestoreSource
from interpreter.sessions.session import Session
from interpreter.sessions.state.coordinator import Elsewhere, Search
from interpreter.sessions.state.index import SessionIndex
from interpreter.sessions.state.record import SessionRecord
from interpreter.sessions.state.saved import SavedState
from interpreter.store.rows import Alias, ProjectUsage


class SessionStarter:
    """Starts sessions, at most one for each name. A retry's hidden name counts like any other."""

    def __init__(
        self,
        index: SessionIndex[Session],
        loader: SessionLoader,
        assembler: SessionAssembler,
        admission: Admission,
        projects: Projects,
        max_open_sessions: int,
    ) -> None:
        self._index, self._loader, self._assembler, self._admission = index, loader, assembler, admission
        self._projects, self._max_open_sessions = projects, max_open_sessions
        self._coordinator = assembler.coordinator

    async def has_named(self, project_id: str, *names: str | None) -> bool:
        """Whether an open session has one of these names, even if it is still starting."""
        if await self._loader.named(project_id, *names):
            return True
        return await self._coordinator.has_name(project_id, list(filter(None, names)))

    async def _named(self, project_id: str, *names: str | None) -> Session | None:
        if (session := await self._loader.named(project_id, *names)) is None and any(names):
            await self._loader.bring(Search(project_id, tuple(Alias("name", name) for name in names if name)))
            session = self._index.named(project_id, *names)
        if session:
            session.log.require_staying()
        return session

    async def find_started_here(self, project_id: str, name: str | None) -> Session | None:
        """Do as `find_started`, but have a session that another node holds moved to this one."""
        try:
            return await self.find_started(project_id, name)
        except Elsewhere as elsewhere:
            await self._coordinator.pull(elsewhere)
        return await self.find_started(project_id, name)

    async def find_started(self, project_id: str, *names: str | None) -> Session | None:
        """Return the session that has one of these names, once it has started. One that fails is skipped."""
        while session := await self._named(project_id, *names):
            await session.has_started.wait()
            if session.record.close_reason != "start_failed":
                return session
        return None

    async def find_or_start(
        self, principal: Principal, record: SessionRecord, source: RestoreSource | None = None
    ) -> tuple[Session, bool]:
        """Return the session that has one of the record's names, or else start it. Also say if it is new."""
        principal.require("run")
        project_id, names = record.project_id, record.names
        if principal.session_id:
            own = await self._named(project_id, *names)
            if own is None or not own.record.is_open_to(principal):
                principal.require_unbound("make or reach another sandbox")
        with self._index.watching(project_id, *names):
            while not (existing := await self.find_started(project_id, *names)):
                principal.require_unbound("make another sandbox")
                # A fork's checkpoint is on this node.
                self._coordinator.place(must_stay=bool(source and not isinstance(source.state, SavedState)))
                reservation = await self._reserve(record, source)
                if reservation and (session := await self._start(principal, record, source, reservation)):
                    return session, True
        return existing, False

    async def _reserve(self, record: SessionRecord, source: RestoreSource | None) -> Reservation | None:
        """Wait for room on the host. Return None if another request takes the record's name meanwhile."""

        def is_taken() -> bool:
            return self._index.named(record.project_id, *record.names) is not None

        self.require_quota(record.project_id, record.limits)
        expected_bytes = source.state.memory_bytes if source else 0
        reservation = await self._admission.admit(record, expected_bytes, unless=is_taken)
        try:
            self._admission.require_serving()
            if not is_taken():
                # Others may have been admitted meanwhile.
                self.require_quota(record.project_id, record.limits)
                return reservation
        except RequestError:
            reservation.release()
            raise
        reservation.release()
        return None

    async def _start(
        self,
        principal: Principal,
        record: SessionRecord,
        source: RestoreSource | None,
        reservation: Reservation,
    ) -> Session | None:
        """Start a session that has its place. Return None if another node has just taken its name."""
        # Lists are in order of age, and a session must not appear behind a cursor that was given out.
        admitted_at = now()
        record = record.model_copy(update={"created_at": admitted_at, "last_activity": admitted_at})
        session = self._assembler.build(record)
        with ExitStack() as undo:
            undo.callback(reservation.release)
            if not await self._coordinator.register(record):
                return None
            undo.pop_all()
        self._index.add(session)
        facts = {"image": record.image.name, "limits": record.limits, "ephemeral": record.is_ephemeral}
        facts |= {"root": True} if record.image.has_root else {}
        facts |= {"volumes": record.volumes} if record.volumes else {}
        facts |= {"batch_id": record.batch_id} if record.batch_id else {}
        session.log.audit("session_created", actor=principal.actor, copy_of=record.copy_of, **facts)
        starting = session.start(reservation, source)
        # If the client leaves, a session that it could never find again is not worth finishing.
        await (asyncio.shield(starting) if record.name else starting)
        return session

    def require_quota(self, project_id: str, limits: Limits) -> None:
        """Refuse a session that would pass its project's quotas, or the server's count of open sessions."""
        self._admission.require_serving()
        project, usage = self._projects.get(project_id), self._index.usage
        own = usage.get(project_id, ProjectUsage())
        project.require_quota("max_sessions", lambda: own.sessions + 1)
        project.require_quota("total_memory_mb", lambda: own.memory_mb + limits.memory_mb)
        require_room_to_open(sum(each.sessions for each in usage.values()), self._max_open_sessions)


def require_room_to_open(open_sessions: int, maximum: int) -> None:
    if open_sessions >= maximum:
        message = f"The server has its maximum of {maximum} sessions, hibernated ones included. Delete some."
        raise TooMany("too_many_sessions", message, retry_after_s=60)
