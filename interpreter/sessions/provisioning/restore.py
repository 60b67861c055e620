"""Makes a sandbox from a checkpoint or a saved state: with its memory, or else with its files alone."""

import logging
from collections.abc import Sequence
from contextlib import AsyncExitStack, aclosing, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from interpreter.policy.projects import Projects
from interpreter.sandbox.contract import CannotRestore, Checkpoint
from interpreter.sandbox.supervisor import LinkLost, Rebinding, Refused
from interpreter.sessions import notes
from interpreter.sessions.provisioning.admission import Admission
from interpreter.sessions.provisioning.checkpoint_store import CheckpointStore
from interpreter.sessions.provisioning.connected_sandbox import ConnectedSandbox
from interpreter.sessions.provisioning.launcher import Launcher
from interpreter.sessions.provisioning.provisioner import Provisioner
from interpreter.sessions.provisioning.shared_checkpoint import SharedCheckpoint
from interpreter.sessions.provisioning.slots import LONGEST_WAIT_S
from interpreter.sessions.state import losses
from interpreter.sessions.state.coordinator import Coordinator
from interpreter.sessions.state.losses import Loss
from interpreter.sessions.state.record import SessionRecord
from interpreter.sessions.state.saved import Layer, SandboxIdentity, SavedState
from interpreter.store.encryption import Damaged
from interpreter.volumes.mounter import MountPlan
from interpreter.volumes.removed_files import RemovedFiles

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
    loss: Loss | None = None
    """What could not be restored."""
    notes: Sequence[str] = ()
    """What has become of its volumes meanwhile."""


class Restorer:
    """Restores sandboxes for wakes, forks, snapshots, dry runs and rollbacks."""

    def __init__(
        self,
        launcher: Launcher,
        provisioner: Provisioner,
        admission: Admission,
        checkpoints: CheckpointStore,
        coordinator: Coordinator,
        projects: Projects,
    ) -> None:
        self._projects = projects
        self._launcher, self._provisioner, self._coordinator = launcher, provisioner, coordinator
        self._admission, self._checkpoints = admission, checkpoints
        self._removed_files = RemovedFiles()

    async def restore(self, record: SessionRecord, source: RestoreSource, plan: MountPlan) -> NewSandbox:
        """Restore as much as can be. If this raises, a later attempt may succeed.

        After a few attempts that ran out of time, the memory is given up.
        """
        state = source.state
        if isinstance(state, SharedCheckpoint):
            return await self._from_checkpoint(record, source, plan, state.checkpoint, state.identity)
        if (memory := state.memory) is None:
            told = record.last_loss
            is_told = told and (told.restored, told.restored_from) == ("files", state.saved_at)
            return await self._from_files(record, state, plan, None if is_told else notes.FILES_ONLY)
        try:
            if record.restore_timeouts >= _MAX_TIMEOUTS:
                raise CannotRestore(f"it did not answer in {_MAX_TIMEOUTS} attempts")
            async with self._checkpoints.load_turns.slot(record.project_id, LONGEST_WAIT_S):
                checkpoint = await self._checkpoints.load_memory(state)
            with self._checkpoints.shared(checkpoint, memory.identity):
                uploads = state.layers[memory.layers :]
                attempt = partial(
                    self._from_checkpoint, record, source, plan, checkpoint, memory.identity, uploads
                )
                # Variables are too valuable to give up on one death, which the host may have caused.
                with suppress(LinkLost):
                    return await attempt()
                return await attempt()
        except (Damaged, CannotRestore, LinkLost) as error:
            logger.warning("memory could not be restored", extra={"session": record.id, "why": str(error)})
            refused = "gVisor refused it, as it does on a CPU with fewer features"
            refused += ", or when a file that it was using in a volume has gone" * bool(record.volumes)
            why = refused if isinstance(error, LinkLost) else str(error)
            # No node could read a damaged blob, and a snapshot keeps its memory whatever a copy does.
            if state is record.saved and not isinstance(error, Damaged) and not record.allows_memory_loss:
                self._coordinator.refuse_to_drop_memory(record, why)
        return await self._from_files(record, state, plan, notes.memory_not_restored(why))

    async def _from_checkpoint(
        self,
        record: SessionRecord,
        source: RestoreSource,
        plan: MountPlan,
        checkpoint: Checkpoint,
        identity: SandboxIdentity,
        newer_layers: Sequence[Layer] = (),
    ) -> NewSandbox:
        async with AsyncExitStack() as stack:
            await stack.enter_async_context(self._admission.start_slot(record.project_id))
            async with self._removed_files.standing_in(plan, identity.paths_in_use):
                is_traced = self._projects.get(record.project_id).policy.needs_trace
                restoring = self._launcher.restore(
                    checkpoint, identity, record.limits, mounts=plan.mounts, is_traced=is_traced
                )
                connected = await stack.enter_async_context(restoring)
            # A session that wakes goes on as itself, and may be in the middle of a cell.
            if isinstance(source.state, SharedCheckpoint) or identity.session != record.id:
                changes = {"kernels": source.kernels, "env": source.env, "reseed": source.reseed}
                await connected.rebind(Rebinding.model_validate({"session": record.id, **changes}))
        with connected.destroyed_on_error():
            try:
                await self._unpack(connected, newer_layers, is_new=False)
            except Refused as refusal:
                raise CannotRestore(f"later uploads could not be added to it ({refusal.message})") from None
        return NewSandbox(connected, identity.journal_position)

    async def _unpack(self, connected: ConnectedSandbox, layers: Sequence[Layer], *, is_new: bool) -> None:
        for layer in layers:
            async with aclosing(self._checkpoints.read_files(layer.blob)) as chunks:
                await connected.supervisor.unpack_workspace(
                    chunks, layer.blob, is_first=is_new and layer is layers[0]
                )

    async def _from_files(
        self, record: SessionRecord, saved: SavedState, plan: MountPlan, cause: str | None
    ) -> NewSandbox:
        """Unpack the saved workspace into an empty sandbox.

        `cause` says why the memory is not used. It is None if the session has been told that already.
        """
        if successor := self._provisioner.successor_if_gone(record.image):
            record.switch_image(successor)
        with (await self._provisioner.obtain(record, plan.mounts)).destroyed_on_error() as connected:
            try:
                await self._unpack(connected, saved.layers, is_new=True)
            except (Damaged, Refused) as error:
                return NewSandbox(connected, loss=losses.save_lost(cause or notes.SAVE_UNUSABLE, str(error)))
        return NewSandbox(connected, loss=losses.memory_lost(saved, cause) if cause else None)
