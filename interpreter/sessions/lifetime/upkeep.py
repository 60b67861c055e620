"""What a server does unasked: idle tiers, relief of memory pressure, retention, and collection."""

import asyncio
import itertools
import logging
import time
from contextlib import suppress

from interpreter.common.tasks import first_of
from interpreter.errors import RequestError, SetupError
from interpreter.sessions.directory import Directory
from interpreter.sessions.facilities import Facilities
from interpreter.sessions.record import Saved
from interpreter.sessions.saving.saver import Occasion
from interpreter.sessions.saving.snapshots import Snapshots

logger = logging.getLogger(__name__)

_TICK_S = 0.5
# Hibernated sessions are many, and have nothing to do but expire.
_TICKS_PER_FULL_ROUND = 4
_SWEEP_EVERY_S = 60
# Streams that were open when a session was deleted get this long to read its last events.
_KEEP_DELETED_S = 30
_GATHER_GARBAGE_S = 1
# Under pressure, one that is in steady use would only be woken again at once.
_MIN_IDLE_TO_GIVE_WAY_S = 2
# Where it would lose its variables, a newcomer's claim weighs less.
_MIN_IDLE_TO_LOSE_STATE_S = 300


class Upkeep:
    def __init__(self, facilities: Facilities, directory: Directory, snapshots: Snapshots) -> None:
        self._facilities, self._settings = facilities, facilities.settings
        self._sessions, self._snapshots = directory.open, snapshots
        self._chores: list[asyncio.Task[None]] = []

    def start(self) -> None:
        facilities = self._facilities
        facilities.admission.make_room = self._make_room
        facilities.supply.stock_default_image()
        chores = (
            self._watch_idleness(),
            self._sweep(),
            self._collect_blobs(),
            facilities.supply.keep_stocked(),
        )
        self._chores = list(map(facilities.background.spawn, chores))

    def stop(self) -> None:
        for chore in self._chores:
            chore.cancel()

    async def _watch_idleness(self) -> None:
        for tick in itertools.count():
            await asyncio.sleep(_TICK_S)
            is_full_round = tick % _TICKS_PER_FULL_ROUND == 0
            for session in [
                s for s in self._sessions.values() if is_full_round or s.record.state == "running"
            ]:
                is_attended = session.relays.has_connections or bool(session.approvals.pending())
                if reason := session.idleness.expiry(is_attended=is_attended):
                    session.close(reason)
                elif session.tenancy.is_over:
                    session.tenancy.end()
                elif not session.ports.connections:
                    session.idleness.freeze_if_due()
            if self._facilities.admission.spare_bytes() < 0:
                self._make_room()
            self._hibernate_one("idle", self._settings.hibernate_after_s)

    def _make_room(self) -> None:
        min_idle_s = _MIN_IDLE_TO_GIVE_WAY_S if self._facilities.saves_memory else _MIN_IDLE_TO_LOSE_STATE_S
        self._hibernate_one("memory_pressure", min_idle_s)

    def _hibernate_one(self, occasion: Occasion, min_idle_s: float) -> None:
        """The longest unused first, and those with background work last.

        One at a time: a session that waited in a queue of saves would keep its own user waiting too.
        """
        awake = [session for session in self._sessions.values() if session.record.state == "running"]
        if self._facilities.is_closing or any(session.idleness.is_hibernating for session in awake):
            return
        if idle := [session for session in awake if session.idleness.may_hibernate(min_idle_s)]:
            max(idle, key=lambda s: (s.is_frozen, s.idleness.idle_s)).idleness.hibernate(occasion)

    async def _sweep(self) -> None:
        facilities, settings = self._facilities, self._settings
        while True:
            closed_before = time.time() - _KEEP_DELETED_S
            with suppress(RequestError):
                forget_before = time.time() - settings.ephemeral_idle_timeout_s
                await facilities.ephemeral_store.drop_histories(closed_before, forget_before)
                for store in (facilities.ephemeral_store, facilities.store):
                    await store.sweep(time.time() - settings.log_retention_s, closed_before)
            facilities.supply.drop_outdated()
            await self.collect_assets()
            await asyncio.sleep(
                min(_SWEEP_EVERY_S, settings.log_retention_s / 2, settings.collect_after_s / 2)
            )

    async def collect_assets(self) -> None:
        """This also tells other servers which of the shared assets this data folder needs."""
        images = [session.record.image for session in self._sessions.values()]
        images += [snapshot.likeness.image for snapshot in self._snapshots.by_id.values()]
        try:
            origins = {saved.origin for saved in self._all_saved() if saved.origin}
            await self._facilities.backend.collect(origins, images)
        except (OSError, ValueError) as error:
            logger.warning("unused assets could not be collected", extra={"why": str(error)})

    def _all_saved(self) -> list[Saved]:
        of_sessions = (session.record.saved for session in self._sessions.values())
        return [*filter(None, of_sessions), *(snapshot.saved for snapshot in self._snapshots.by_id.values())]

    def _referenced(self, names: list[str]) -> set[str | None]:
        referenced = {session.record.template for session in self._sessions.values()}
        referenced.update(name for saved in self._all_saved() for name in saved.blobs)
        for prefix in self._facilities.supply.wanted_prefixes():
            referenced.add(max((name for name in names if name.startswith(prefix)), default=None))
        return referenced

    async def _collect_blobs(self) -> None:
        vault = self._facilities.vault
        while True:
            try:
                await vault.collect(self._referenced)
            except (OSError, SetupError) as error:
                logger.warning("unused blobs could not be collected", extra={"why": str(error)})
            await first_of(vault.may_hold_garbage, within_s=_SWEEP_EVERY_S)
            await asyncio.sleep(_GATHER_GARBAGE_S)
