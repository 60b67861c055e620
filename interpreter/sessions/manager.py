"""All sessions of a server: the front doors' way to them, their recovery at start, and saving at the end."""

import asyncio
import logging
from contextlib import suppress

from interpreter.errors import Conflict, RequestError
from interpreter.policy.roles import Principal
from interpreter.sessions.catalog import Catalog
from interpreter.sessions.creation import Creation
from interpreter.sessions.directory import Directory
from interpreter.sessions.facilities import Facilities
from interpreter.sessions.lifetime.upkeep import Upkeep
from interpreter.sessions.saving.snapshots import Snapshots
from interpreter.sessions.session import Session

logger = logging.getLogger(__name__)
_SHUTDOWN_WAIT_S = 20


class SessionManager:
    def __init__(self, facilities: Facilities) -> None:
        self._facilities, self._backend = facilities, facilities.backend
        self._background, self.admission = facilities.background, facilities.admission
        self._directory = Directory(facilities)
        self.find, self.lookup = self._directory.find, self._directory.lookup
        self.page, self.open_to = self._directory.page, self._directory.open_to
        self.authority = facilities.authority
        self.snapshots = Snapshots(facilities)
        self.catalog = Catalog(facilities)
        creation = Creation(facilities, self._directory, self.snapshots, self.catalog)
        self.create, self.create_for_jupyter = creation.create, creation.create_for_jupyter
        self.fork, self.run = creation.fork, creation.run
        self.stock = facilities.supply.stock
        self._upkeep = Upkeep(facilities, self._directory, self.snapshots)

    def _open_sessions(self) -> list[Session]:
        return list(self._directory.open.values())

    def reached_by(self, principal: Principal) -> list[Session]:
        """The open ones. For the operator, those of every project."""
        return self._open_sessions() if principal.is_operator else list(self.open_to(principal))

    def vouched_for(self, principal: Principal, session_id: str) -> Session | None:
        """An open session, for a signed credential that this principal was given."""
        session = self._directory.open.get(session_id)
        return session if session and principal.reaches(session.record.project_id, session.id) else None

    async def open(self) -> None:
        """Adopt what an earlier server left running, and remove whatever else it left."""
        await self._directory.load()
        await self.snapshots.load()
        for session in self._open_sessions():
            if session.record.state == "starting":
                session.close("start_failed")
        sessions = self._open_sessions()
        orphans = set(self._backend.existing()) - {session.record.sandbox_id for session in sessions}
        for orphan in orphans:
            logger.info("removing a sandbox that belongs to no session", extra={"sandbox": orphan})
        await asyncio.gather(*map(self._backend.remove, orphans), *(session.reload() for session in sessions))
        await self._backend.clear_staging({name for session in sessions for name in session.checkpoints()})
        for session in sessions:
            session.carry_on()
        self._upkeep.start()

    def turn_away(self) -> None:
        """The first step of a shutdown: take no more work, and answer all who wait."""
        if not self._facilities.is_closing:
            self._facilities.is_closing = True
            self._upkeep.stop()
            for session in self._open_sessions():
                session.turn_away()

    async def close(self) -> None:
        self.turn_away()
        await asyncio.gather(*(session.put_away() for session in self._open_sessions()))
        await self._upkeep.collect_assets()
        await self._background.finish(_SHUTDOWN_WAIT_S)
        await self._backend.clear_staging({name for s in self._open_sessions() for name in s.checkpoints()})

    async def delete_project(self, principal: Principal, project_id: str) -> None:
        def require_empty() -> None:
            if any(self._directory.of_project(project_id)) or self.snapshots.count(project_id):
                raise Conflict(
                    "project_conflict", "The project has sessions or snapshots. Delete those first."
                )

        await self.authority.delete_project(principal, project_id, require_empty)

    async def delete(self, principal: Principal, session: Session) -> None:
        """The sandbox goes even if the disk is too full to record it."""
        if session.record.state == "closed":
            session.log.audit("session_closed", reason="deleted", actor=principal.actor)
        session.close("deleted", principal)
        session.record.close_reason = "deleted"
        session.log.save()
        with suppress(RequestError):
            await session.log.commit()

    async def cancel(self, principal: Principal, key: str) -> None:
        """Stop what was started with this Idempotency-Key, for a client that never learnt its id."""
        keyed = [
            job
            for session in self.reached_by(principal)
            for job in session.unfinished()
            if job.books.idempotency_key == key
            # Another project may happen to use the operator's key.
            and (session.record.project_id == principal.project_id or job.books.actor == principal.actor)
        ]
        for job in keyed:
            job.stop("cancel")
        for job in keyed:
            await job.settled(until_end=True)
