"""Makes a sandbox from a checkpoint or a saved state: with its memory, or else with its files alone."""

import logging
from contextlib import aclosing, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from interpreter.sandbox.contract import CannotRestore, Checkpoint
from interpreter.sandbox.supervisor import LinkLost, Rebinding, Refused
from interpreter.sessions import notes
from interpreter.sessions.provisioning.admission import Admission
from interpreter.sessions.provisioning.checkpoint_store import CheckpointStore
from interpreter.sessions.provisioning.connected_sandbox import ConnectedSandbox
from interpreter.sessions.provisioning.launcher import Launcher
from interpreter.sessions.provisioning.provisioner import Provisioner
from interpreter.sessions.provisioning.shared_checkpoint import SharedCheckpoint
from interpreter.sessions.state.record import SessionRecord
from interpreter.sessions.state.saved import SandboxIdentity, SavedState
from interpreter.store.encryption import Damaged

logger = logging.getLogger(__name__)
_MAX_TIMEOUTS = 3


@dataclass(frozen=True)
class RestoreSource:
    """What a sandbox is restored from, and how it is to differ from the original."""

    state: SharedCheckpoint | SavedState
    kernels: dict[str, str] = field(default_factory=dict)
    """New kernel ids by old."""
    env: dict[str, str] = field(default_factory=dict)
    """Environment variables to add to the original's."""
    reseed: bool = False


class NewSandbox(NamedTuple):
    """A sandbox that is ready for a session to take over."""

    connected: ConnectedSandbox
    journal_position: int | None = None
    """Where to go on reading its journal. None means the end."""
    loss: str | None = None
    """A note on what could not be restored."""


class Restorer:
    """Restores sandboxes for wakes, forks, snapshots, dry runs and rollbacks."""

    def __init__(
        self, launcher: Launcher, provisioner: Provisioner, admission: Admission, checkpoints: CheckpointStore
    ) -> None:
        self._launcher, self._provisioner = launcher, provisioner
        self._admission, self._checkpoints = admission, checkpoints

    async def restore(self, record: SessionRecord, source: RestoreSource, timeouts: int = 0) -> NewSandbox:
        """Restore as much as can be. If this raises, a later attempt may succeed.

        `timeouts` is how many earlier attempts ran out of time. After a few, the memory is given up.
        """
        state = source.state
        if isinstance(state, SharedCheckpoint):
            return await self._from_checkpoint(record, source, state.checkpoint, state.identity)
        if not (state.memory and state.origin and state.identity):
            return await self._from_files(record, state, notes.FILES_ONLY)
        try:
            if timeouts >= _MAX_TIMEOUTS:
                raise CannotRestore(f"it did not answer in {_MAX_TIMEOUTS} attempts")
            async with self._checkpoints.staging_slots:
                checkpoint = await self._checkpoints.load_memory(
                    state.memory, state.origin, state.identity.template
                )
            with self._checkpoints.shared(checkpoint, state.identity):
                attempt = partial(self._from_checkpoint, record, source, checkpoint, state.identity)
                # Variables are too valuable to give up on one death, which the host may have caused.
                with suppress(LinkLost):
                    return await attempt()
                return await attempt()
        except (Damaged, CannotRestore, LinkLost) as error:
            logger.warning("memory could not be restored", extra={"session": record.id, "why": str(error)})
            refused = "gVisor refused it, as it does on a CPU with fewer features"
            why = refused if isinstance(error, LinkLost) else str(error)
        return await self._from_files(record, state, notes.memory_not_restored(why))

    async def _from_checkpoint(
        self, record: SessionRecord, source: RestoreSource, checkpoint: Checkpoint, identity: SandboxIdentity
    ) -> NewSandbox:
        async with (
            self._admission.start_slot(),
            self._launcher.restore(checkpoint, identity, record.limits) as connected,
        ):
            # A session that wakes goes on as itself, and may be in the middle of a cell.
            if isinstance(source.state, SharedCheckpoint) or identity.session != record.id:
                changes = {"kernels": source.kernels, "env": source.env, "reseed": source.reseed}
                await connected.rebind(Rebinding.model_validate({"session": record.id, **changes}))
        return NewSandbox(connected, identity.journal_position)

    async def _from_files(self, record: SessionRecord, saved: SavedState, cause: str) -> NewSandbox:
        """Unpack the saved workspace into an empty sandbox. `cause` says why the memory is not used."""
        if successor := self._provisioner.successor_if_gone(record.image):
            record.switch_image(successor)
        with (await self._provisioner.obtain(record)).destroyed_on_error() as connected:
            try:
                async with aclosing(self._checkpoints.read_files(saved.files)) as chunks:
                    await connected.supervisor.unpack_workspace(chunks)
            except (Damaged, Refused) as error:
                return NewSandbox(connected, loss=notes.nothing_restored(cause, str(error)))
        return NewSandbox(connected, loss=notes.only_files_restored(cause, saved.files_left_out))
