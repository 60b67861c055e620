"""What one node does when another asks it to. Each method's name and arguments are part of the protocol."""

import asyncio
from dataclasses import dataclass
from typing import Any

from pydantic import TypeAdapter

from interpreter.cluster.audit_sealing import AuditSealer
from interpreter.cluster.holdings import Holdings
from interpreter.cluster.locator import Locator
from interpreter.cluster.mover import Mover
from interpreter.cluster.shared_registry import SharedRegistry
from interpreter.sessions.manager import SessionManager
from interpreter.sessions.room_making import min_idle_to_give_way_s
from interpreter.sessions.state.coordinator import SessionStatus
from interpreter.store.cluster.registry import Changes
from interpreter.store.rows import Alias

_CHANGES = TypeAdapter(Changes)


@dataclass(frozen=True)
class PeerCalls:
    """The calls. Their arguments come as JSON from a node that has proved itself."""

    manager: SessionManager
    registry: SharedRegistry
    holdings: Holdings
    locator: Locator
    mover: Mover
    audit: AuditSealer

    async def hear_changes(self, changes: Any) -> None:
        await self.registry.hear(_CHANGES.validate_python(changes))

    async def seal_audit(self) -> None:
        await self.audit.seal()

    async def find_held(self, project_id: str | None, aliases: list[list[str]]) -> tuple[str, str] | None:
        return self.locator.find_held(project_id, [Alias(*alias) for alias in aliases])

    async def statuses(self, session_ids: list[str]) -> list[SessionStatus]:
        return [
            session.status(with_usage=True)
            for session in filter(None, map(self.manager.loaded.by_id, session_ids))
        ]

    async def claim(self, session_id: str) -> None:
        await self.manager.loader.claim(session_id)

    async def hand_over(self, session_id: str, to: str) -> None:
        if holding := self.holdings.get(session_id):
            await asyncio.shield(
                self.manager.background.spawn(self.mover.hand_over(holding, "requested", to))
            )

    async def hibernate_one(self, project_id: str) -> bool:
        """Hibernate a project's longest unused session, so that another may wake. Return whether any did."""
        idle = [
            session
            for session in self.manager.loaded.of_project(project_id)
            if session.idle.is_idle
            and session.saver.may_hibernate_unasked
            and session.idle.idle_s >= min_idle_to_give_way_s(session.context.capabilities.saves_memory)
        ]
        if (session := min(idle, key=lambda session: session.record.last_activity, default=None)) is None:
            return False
        await asyncio.shield(
            self.manager.background.spawn(session.saver.hibernate_if_unused("memory_pressure"))
        )
        return session.record.state == "hibernated"
