"""The background loops that remove what is no longer needed: old history, blobs and shared assets."""

import asyncio
import time

from interpreter.common.tasks import Background, in_thread
from interpreter.sandbox.contract import Backend
from interpreter.sessions.provisioning.checkpoint_store import CheckpointStore
from interpreter.sessions.provisioning.provisioner import Provisioner
from interpreter.sessions.session import Session
from interpreter.sessions.snapshots import Snapshots
from interpreter.sessions.state.index import SessionIndex
from interpreter.sessions.state.log import Stores
from interpreter.sessions.state.record import SessionRecord
from interpreter.settings import Settings
from interpreter.store.queries import Store

_EVERY_S = 60
# Streams that were open when a session was deleted get this long to read its last events.
KEEP_DELETED_S = 30
_GATHER_GARBAGE_S = 1


def start_retention(settings: Settings, stores: Stores, background: Background) -> asyncio.Task[None]:
    """Start the loop that deletes old events, jobs and closed sessions. Cancel the task to stop it."""

    async def sweep() -> None:
        closed_before = time.time() - KEEP_DELETED_S
        await stores.in_memory.drop_histories(closed_before, time.time() - settings.ephemeral_idle_timeout_s)
        for store in (stores.in_memory, stores.on_disk):
            await store.sweep(time.time() - settings.log_retention_s, closed_before)

    return background.repeat("retention", sweep, every_s=min(_EVERY_S, settings.log_retention_s / 2))


class GarbageCollector:
    """Deletes the blobs, images and runtimes that no session, snapshot or template refers to."""

    def __init__(
        self,
        sessions: SessionIndex[Session],
        snapshots: Snapshots,
        store: Store,
        provisioner: Provisioner,
        checkpoints: CheckpointStore,
        backend: Backend,
    ) -> None:
        self._sessions, self._snapshots, self._store = sessions, snapshots, store
        self._provisioner, self._checkpoints, self._backend = provisioner, checkpoints, backend

    def start(self, settings: Settings, background: Background) -> list[asyncio.Task[None]]:
        """Start the loops. Cancel the tasks to stop them."""
        return [
            background.repeat(
                "asset_collection", self._follow_images, every_s=min(_EVERY_S, settings.collect_after_s / 2)
            ),
            background.repeat(
                "blob_collection",
                self._collect_blobs,
                every_s=_EVERY_S,
                or_when=self._checkpoints.may_hold_garbage,
                delay_s=_GATHER_GARBAGE_S,
            ),
        ]

    async def _follow_images(self) -> None:
        """Replace the pools of images that were rebuilt, and collect the old images."""
        self._provisioner.drop_outdated()
        await self.collect_assets()

    async def collect_assets(self) -> None:
        """Tell other servers which shared assets this data folder needs, and remove those that none does."""
        examples = await self._store.hibernated.one_for_each_assets()
        records = [*map(SessionRecord.from_row, examples), *(session.record for session in self._sessions)]
        images = [*(record.image for record in records), *(s.clone_spec.image for s in self._snapshots)]
        saves = [*(record.saved for record in records), *(snapshot.saved for snapshot in self._snapshots)]
        await self._backend.collect({saved.origin for saved in saves if saved and saved.origin}, images)

    async def _collect_blobs(self) -> None:
        """Delete the blobs that nothing in memory needs, and no row could name even after a power cut."""
        wanted = self._checkpoints.may_hold_garbage
        wanted.clear()
        names = await in_thread(self._checkpoints.names, "")
        unreferenced = await self._store.references.unreferenced(names)
        if unreferenced - self._needed_in_memory(names):
            await self._store.flush()
        else:
            unreferenced.clear()
        was_asked_meanwhile = wanted.is_set()
        await self._checkpoints.collect(lambda found: {*found} - unreferenced | self._needed_in_memory(found))
        if was_asked_meanwhile:
            wanted.set()

    def _needed_in_memory(self, names: list[str]) -> set[str | None]:
        """Return the blobs of loaded sessions and of snapshots in use, and each kind's newest template."""
        records = [session.record for session in self._sessions]
        saves = [*(record.saved for record in records), *(s.saved for s in self._snapshots.lately_used())]
        needed = {record.template for record in records}
        needed.update(name for saved in saves if saved for name in saved.blobs)
        for prefix in self._provisioner.template_prefixes():
            needed.add(max((name for name in names if name.startswith(prefix)), default=None))
        return needed
