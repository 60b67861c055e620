"""Writes the blobs of one save: a layer of files on top of the last save's, and perhaps the memory."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from interpreter.common.clock import now
from interpreter.common.limits import MIB
from interpreter.models import Limits
from interpreter.sessions.provisioning.checkpoint_store import CheckpointStore, new_blob_name
from interpreter.sessions.provisioning.connected_sandbox import ConnectedSandbox
from interpreter.sessions.provisioning.shared_checkpoint import SharedCheckpoint
from interpreter.sessions.provisioning.storage_quota import Allowance, past_quota
from interpreter.sessions.state.context import SessionContext
from interpreter.sessions.state.saved import Layer, SavedMemory, SavedState

# Room for the tar headers of some 200,000 files, beyond what the workspace can hold.
_ARCHIVE_HEADERS = 256 * MIB
_MAX_LAYERS = 64
# The layers are replaced by a single one when less than this part of them is still in the workspace.
_LEAST_IN_USE = 2 / 3
_SMALL_WORKSPACE = MIB
# An autosave gives way to jobs, and may take this many times as long.
_AUTOSAVE_SLOWDOWN = 10


def largest_archive(limits: Limits) -> int:
    """Return the most bytes that a sandbox may send as its workspace."""
    return limits.disk_mb * MIB + _ARCHIVE_HEADERS


class SaveWriter:
    """One save of a session. Its blobs are kept until the session's record has been stored."""

    def __init__(
        self,
        context: SessionContext,
        checkpoints: CheckpointStore,
        allowance: Allowance,
        *,
        is_autosave: bool,
    ) -> None:
        self._record, self._checkpoints, self._allowance = context.record, checkpoints, allowance
        self._earlier, self._is_autosave = context.record.saved, is_autosave
        self._coordinator = context.coordinator
        self._files_blob, self._memory_blob = new_blob_name("files"), new_blob_name("memory")

    @classmethod
    @asynccontextmanager
    async def begin(
        cls, context: SessionContext, checkpoints: CheckpointStore, *, is_autosave: bool = False
    ) -> AsyncIterator["SaveWriter"]:
        """Yield a writer. The caller records the save within the block."""
        record, move = context.record, context.log.move
        replaced_bytes = record.saved.stored_bytes if record.saved else 0
        # A session that stayed behind would end with its node, through no act of its project's.
        is_exempt = move is not None and move.is_drain
        async with checkpoints.quota.allowance(
            record.project_id, replaced_bytes, is_exempt=is_exempt
        ) as allowance:
            writer = cls(context, checkpoints, allowance, is_autosave=is_autosave)
            blobs = (writer._files_blob, writer._memory_blob, *(record.saved.blobs if record.saved else ()))
            # Autosaves are frequent, and a round of the collector reads the names of all blobs.
            with checkpoints.pinned_until_stored(
                context.log, record.template, *blobs, then_collect=not is_autosave
            ):
                yield writer

    def _base(self, max_bytes: int) -> tuple[list[Layer], int]:
        """Return the layers to build on, and how many of their bytes must still be in use for that."""
        if self._earlier is None:
            return [], 0
        layers = self._earlier.layers
        size = sum(layer.archive_bytes for layer in layers)
        if len(layers) >= _MAX_LAYERS or size > 2 * max_bytes:
            return [], 0
        if size < _SMALL_WORKSPACE:
            # Only an increment can show that nothing has changed, which an autosave mostly finds.
            return layers if self._is_autosave else [], 0
        # Saved memory needs its layers.
        return layers, 0 if self._is_autosave and self._earlier.memory else int(size * _LEAST_IN_USE)

    async def add_files(self, connected: ConnectedSandbox) -> SavedState:
        """Store what has changed in the workspace, and return a save without memory."""
        max_bytes = largest_archive(self._record.limits)
        layers, min_kept_bytes = self._base(max_bytes)
        in_thread, saved_at, archive_bytes = self._checkpoints.in_thread, now(), 0
        # A sandbox that sends its files drop by drop must not keep its turn for good.
        within_s = connected.copy_timeout_s(max_bytes) * (_AUTOSAVE_SLOWDOWN if self._is_autosave else 1)
        async with (
            self._checkpoints.writing(self._files_blob, self._allowance) as writer,
            asyncio.timeout(within_s),
        ):

            async def write(data: bytes) -> None:
                nonlocal archive_bytes
                archive_bytes += len(data)
                await in_thread(writer.write, data)

            packed = await connected.supervisor.pack_workspace(
                max_bytes,
                write,
                label=self._files_blob,
                since=layers[-1].blob if layers else None,
                min_kept_bytes=min_kept_bytes,
                in_background=self._is_autosave,
            )
            layers = [] if packed.is_whole else [*layers]
            self._allowance.keep(sum(layer.stored_bytes for layer in layers))
            if not packed.is_empty:
                size = await in_thread(writer.finish)
                layers.append(Layer(blob=self._files_blob, stored_bytes=size, archive_bytes=archive_bytes))
        await self._count_on_all_nodes()
        return SavedState(saved_at=saved_at, layers=layers, files_left_out=packed.left_out)

    async def add_memory(self, files: SavedState, staged: SharedCheckpoint) -> SavedState:
        """Store a checkpoint that was taken after `add_files`, and return the whole save."""
        size, template = await self._checkpoints.store_memory(
            self._memory_blob, staged.checkpoint, staged.identity.template, files.layers, self._allowance
        )
        memory = SavedMemory(
            blob=self._memory_blob,
            stored_bytes=size,
            staged_bytes=staged.memory_bytes,
            origin=staged.checkpoint.origin,
            identity=staged.identity.model_copy(update={"template": template}),
            layers=len(files.layers),
        )
        await self._count_on_all_nodes()
        return files.changed(memory=memory)

    async def _count_on_all_nodes(self) -> None:
        """Hold what has been written to the project's quota once more. The allowance knows only this node."""
        quota_mb = self._allowance.quota_mb
        growth = self._allowance.charged_bytes - (self._earlier.stored_bytes if self._earlier else 0)
        if quota_mb is None or growth <= 0:
            return
        if not await self._coordinator.reserve_storage(self._record, growth, quota_mb * MIB):
            raise past_quota(quota_mb)
