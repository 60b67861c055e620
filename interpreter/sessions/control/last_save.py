"""Keeps a session's newest save until another replaces it, and knows how far the sandbox has moved on."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import datetime

from interpreter.common.clock import now
from interpreter.errors import RequestError
from interpreter.sessions.provisioning.checkpoint_store import CheckpointStore
from interpreter.sessions.provisioning.shared_checkpoint import SharedCheckpoint
from interpreter.sessions.state.context import SessionContext
from interpreter.sessions.state.losses import Loss
from interpreter.sessions.state.saved import SavedState


class LastSave:
    """Owns the record's `saved` and `unsaved_since`.

    A save keeps its memory only while no code has run since, so that a loss never winds variables back.
    """

    def __init__(self, context: SessionContext, checkpoints: CheckpointStore) -> None:
        self._record, self._log, self._checkpoints = context.record, context.log, checkpoints
        if self._record.saved and self._record.saved.saved_at is None:
            self._record.saved = self._record.saved.changed(saved_at=self._record.saved_at)
        self._confirmed_at = self._record.saved_at
        self._disk_may_name_memory = self.has_memory
        self.changes = 0
        """How often the sandbox may have changed. While this stays the same, only background work has run."""

    @property
    def confirmed_at(self) -> datetime | None:
        """The time of the newest save that would survive a power cut. No other is shown to clients."""
        return self._confirmed_at if self._record.saved else None

    @property
    def has_memory(self) -> bool:
        return bool(self._record.saved and self._record.saved.memory)

    def replace(self, saved: SavedState | None) -> None:
        """Put another save in the record. The old one's blobs stay until that is stored."""
        record = self._record
        dropped = {*(record.saved.blobs if record.saved else ())} - {*(saved.blobs if saved else ()), None}
        with self._checkpoints.pinned_until_stored(self._log, *dropped, then_collect=bool(dropped)):
            record.saved = saved
            self._disk_may_name_memory |= self.has_memory
            self._log.save()

    def discard(self) -> None:
        """Drop the save, as the session is closing."""
        if self._record.saved:
            self._checkpoints.may_hold_garbage.set()
        self._record.saved = None

    async def make_durable(self) -> None:
        """Store the record, and wait until its save would survive a power cut, and in a cluster the node."""
        saved_at = self._record.saved_at
        await self._sync()
        await self._log.coordinator.publish(self._record)
        self._confirmed_at = saved_at

    async def _sync(self) -> None:
        had_memory = self.has_memory
        await self._log.commit_durably()
        self._disk_may_name_memory = had_memory or self.has_memory

    async def try_to_sync(self) -> None:
        """Store the record on this node's disk. One that is full is no reason to keep a session waiting."""
        with suppress(RequestError):
            await self._sync()

    def note_copied(self, source: SharedCheckpoint | SavedState, loss: Loss | None) -> None:
        """Note what a new session has started from. If that is a save, its files are this session's too."""
        is_damaged = loss is not None and loss.view.restored == "nothing"
        if isinstance(source, SavedState) and not (is_damaged or self._record.is_ephemeral):
            # The memory is that of the session that was saved, and would wake as that one.
            self.replace(source.changed(memory=None, saved_at=now(), is_backup=False))
        else:
            self.note_change()

    def note_restored(self, loss: Loss | None) -> None:
        """Note that a new sandbox is as the save has it, and drop what could not be restored from that."""
        if saved := self._record.saved:
            saved = saved.changed(is_backup=False, memory=None if loss else saved.memory)
            self.replace(None if loss and loss.view.restored == "nothing" else saved)
        self.set_unsaved_since(None)

    def note_change(self) -> None:
        """Note that the sandbox may now differ from the save."""
        self.changes += 1
        if self._record.unsaved_since is None:
            self.set_unsaved_since(now())

    @contextmanager
    def changing(self) -> Iterator[None]:
        """Note a change at both ends of the block, as an autosave may come in between."""
        self.note_change()
        try:
            yield
        finally:
            self.note_change()

    def set_unsaved_since(self, since: datetime | None) -> None:
        if self._record.unsaved_since != since:
            self._record.unsaved_since = since
            self._log.save()

    def note_code_runs(self) -> None:
        """Note a change, and drop the saved memory, which is out of date from now on."""
        self.note_change()
        if self._record.saved and self.has_memory:
            self.replace(self._record.saved.changed(memory=None))

    async def before_code_runs(self) -> None:
        """Do as `note_code_runs`, and make sure that no crash can bring the dropped memory back."""
        await self._log.coordinator.before_code_runs(self._record)
        self.note_code_runs()
        if self._disk_may_name_memory:
            await self._log.commit()
            await self.try_to_sync()
