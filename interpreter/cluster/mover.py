"""Takes sessions off a node: the idle, those that it has lost or cannot restore, and all in a drain."""

import asyncio
import logging
import time
from collections.abc import Collection
from contextlib import suppress
from typing import Literal

from interpreter.cluster.audit_sealing import AuditSealer
from interpreter.cluster.holdings import Holding, Holdings
from interpreter.cluster.membership import Membership
from interpreter.cluster.peers import Peers
from interpreter.cluster.publisher import Publisher
from interpreter.errors import Conflict, RequestError
from interpreter.observability import telemetry
from interpreter.sessions.manager import SessionManager
from interpreter.sessions.session import Session
from interpreter.sessions.state.log import Move, Stores
from interpreter.settings import Settings

logger = logging.getLogger(__name__)
Reason = Literal["drain", "idle", "cannot_restore", "requested"]
_AT_ONCE, _CLAIM_S, _RETRY_S = 8, 30, 0.5
_SHORTEST_STAY_S, _LONGEST_STAY_S = 5, 30


class Mover:
    """Hands sessions over. One that fails to leave goes on here."""

    def __init__(
        self,
        settings: Settings,
        manager: SessionManager,
        local: Stores,
        membership: Membership,
        peers: Peers,
        holdings: Holdings,
        publisher: Publisher,
        audit: AuditSealer,
    ) -> None:
        self._manager, self._local, self._membership, self._peers = manager, local, membership, peers
        self._holdings, self._publisher, self._audit = holdings, publisher, audit
        self._patience_s = settings.lease_s
        self._stay_s = min(max(settings.lease_s, _SHORTEST_STAY_S), _LONGEST_STAY_S)
        self._turns = asyncio.Semaphore(_AT_ONCE)

    def _is_held(self, holding: Holding) -> bool:
        return self._holdings.get(holding.id) is holding

    async def hand_over(self, holding: Holding, reason: Reason, to: str | None = None) -> None:
        """Hibernate a session, publish it and give it up. The node `to`, or any, goes on with its jobs."""
        if holding.record.is_ephemeral and holding.record.state != "closed":
            raise Conflict(
                "ephemeral_session", "An ephemeral session is never written to disk, so it cannot move."
            )
        if session := await self._manager.loader.by_id(holding.id):
            await session.has_started.wait()
            await session.departure.wait_for_unsavable_jobs()
        async with self._turns:
            if holding.move:
                await holding.move.is_over.wait()
            elif self._is_held(holding) and not (reason == "idle" and session and not session.is_dormant):
                holding.move = move = Move(is_drain=reason == "drain")
                try:
                    await self._move(holding, session, move, to)
                finally:
                    holding.move = None
                    move.is_over.set()
                telemetry.MOVES.labels(reason).inc()

    async def _move(self, holding: Holding, session: Session | None, move: Move, to: str | None) -> None:
        try:
            unread = await session.departure.prepare(move) if session else []
            # Before another node can add to them, so that the session's records stay in order.
            await self._audit.seal()
            await self._publisher.release(holding, unread)
        except BaseException:
            if session and not move.has_left:
                await session.departure.call_off()
            holding.writes += 1
            self._publisher.catch_up_soon(holding)
            raise
        await self._remove(holding, session, move)
        other = self._membership.nodes.get(to) if to else self._membership.roomy_other()
        if other and (to or unread or (session and session.jobs)):
            # If that fails, some node soon finds it by itself.
            with suppress(RequestError):
                await self._peers.call(other, "claim", {"session_id": holding.id}, _CLAIM_S)

    async def _remove(self, holding: Holding, session: Session | None, move: Move) -> None:
        with self._manager.loader.leaving(holding.id):
            if session:
                await session.departure.finish(move)
            await self._local.of(holding.record).transfers.remove(holding.id)
            if self._is_held(holding):
                del self._holdings[holding.id]
        self._manager.may_hold_garbage.set()

    async def evict(self, holdings: Collection[Holding]) -> None:
        """Destroy what this node has of sessions that are no longer its own."""

        async def evict_one(holding: Holding) -> None:
            session = await self._manager.loader.by_id(holding.id)
            if self._is_held(holding):
                logger.warning("a session is no longer this node's", extra={"session": holding.id})
                holding.move = move = holding.move or Move()
                try:
                    await self._remove(holding, session, move)
                finally:
                    move.is_over.set()
            self._holdings.lost.discard(holding)

        await asyncio.gather(*map(evict_one, list(holdings)))

    async def make_wanted_moves(self) -> None:
        """Evict the sessions that turned out to be lost, and pass on those that cannot be restored here."""

        async def pass_on(holding: Holding, to: str, is_over: asyncio.Event) -> None:
            try:
                await self.hand_over(holding, "cannot_restore", to)
            finally:
                is_over.set()

        self._holdings.needs_moves.clear()
        while self._holdings.unrestorable:
            holding, (to, is_over) = self._holdings.unrestorable.popitem()
            self._manager.background.spawn(pass_on(holding, to, is_over))
        await self.evict(self._holdings.lost)

    def _is_idle(self, holding: Holding) -> bool:
        if holding.is_awake or holding.move or time.monotonic() - holding.used_at < self._stay_s:
            return False
        if (session := self._manager.loaded.by_id(holding.id)) is None:
            return True
        unneeded_s = self._manager.loaded.unneeded_s(session)
        return session.is_dormant and (unneeded_s is None or unneeded_s >= self._stay_s)

    async def release_idle(self) -> None:
        """Give up the hibernated and the closed sessions that have not been asked for lately."""
        if self._membership.lease.is_held:
            await self._hand_over_all(list(filter(self._is_idle, self._holdings.values())), "idle")

    async def _hand_over_all(self, holdings: list[Holding], reason: Reason) -> RequestError | None:
        """Hand sessions over, even if the caller leaves. Return why one of them stayed, if any did."""
        if not holdings:
            return None
        moves = [self._manager.background.spawn(self.hand_over(holding, reason)) for holding in holdings]
        await asyncio.wait(moves)
        failures = (move.exception() for move in moves if not move.cancelled())
        for failure in filter(None, failures):
            if not isinstance(failure, RequestError):
                raise failure
            return failure
        return None

    def _movable(self) -> list[Holding]:
        """List all holdings but the open ephemeral sessions, which stay until they close."""
        return [
            h
            for h in self._holdings.values()
            if h.is_registered and not (h.record.is_ephemeral and h.record.state != "closed")
        ]

    async def drain(self) -> None:
        """Move every session away. Raise why not, once no more have left for a lease's length."""
        deadline = time.monotonic() + self._patience_s
        while before := self._movable():
            failure = await self._hand_over_all(before, "drain")
            if not all(map(self._is_held, before)):
                deadline = time.monotonic() + self._patience_s
            elif time.monotonic() >= deadline and failure:
                raise failure
            else:
                await asyncio.sleep(_RETRY_S)
            if not self._membership.is_draining:
                return
