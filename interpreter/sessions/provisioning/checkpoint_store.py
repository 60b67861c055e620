"""Saved memory and files: turns checkpoints into blobs and back, and removes the blobs that nothing needs."""

import asyncio
import errno
import logging
import secrets
from collections import Counter, defaultdict
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, asynccontextmanager, closing, contextmanager, nullcontext
from functools import partial

from interpreter.common.limits import KIB
from interpreter.common.tasks import Background, in_thread
from interpreter.errors import Unavailable
from interpreter.sandbox.contract import Backend, Checkpoint, SandboxError
from interpreter.sessions.provisioning import memory_blobs
from interpreter.sessions.provisioning.memory_blobs import StagedTemplate
from interpreter.sessions.provisioning.shared_checkpoint import SharedCheckpoint
from interpreter.sessions.provisioning.slots import MOST_AT_ONCE, host_turns
from interpreter.sessions.provisioning.storage_quota import Allowance, StorageQuota
from interpreter.sessions.state.coordinator import Coordinator
from interpreter.sessions.state.log import SessionLog
from interpreter.sessions.state.saved import Layer, SandboxIdentity, SavedState
from interpreter.store.blobs import Blobs, BlobWriter
from interpreter.store.database import disk_full
from interpreter.store.encryption import Damaged, NewerFormat
from interpreter.store.keys import KeyMissing

logger = logging.getLogger(__name__)


def new_blob_name(kind: str) -> str:
    return f"{kind}-{secrets.token_hex(12)}"


class CheckpointStore:
    """Stores sandboxes' memory and workspaces as encrypted blobs, and loads them again."""

    def __init__(
        self,
        blobs: Blobs,
        quota: StorageQuota,
        backend: Backend,
        background: Background,
        coordinator: Coordinator,
    ) -> None:
        self.find_template, self.share_template = coordinator.find_template, coordinator.share_template
        self._blobs, self.quota, self._backend, self._background = blobs, quota, backend, background
        # A save or a load stages a whole copy of a sandbox in memory. No kind waits for another.
        self.save_turns, self.autosave_turns = host_turns("being saved"), host_turns("being saved")
        self.load_turns = host_turns("being loaded")
        # With a thread for every slot, long saves use up no thread that anything else needs.
        self.in_thread = partial(in_thread, threads=ThreadPoolExecutor(3 * MOST_AT_ONCE + 1, "blobs"))
        self.key_id = blobs.keyring.current.id.hex()
        self._pins: Counter[str] = Counter()
        self._bases: dict[str, StagedTemplate] = {}
        self._loading: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        self.may_hold_garbage = asyncio.Event()
        """Set when a blob may have lost its last reference, to have `collect` run soon."""

    def shared(self, checkpoint: Checkpoint, identity: SandboxIdentity) -> SharedCheckpoint:
        """Wrap a staged checkpoint, so that it is discarded when its last holder is done."""
        return SharedCheckpoint(checkpoint, identity, self._background)

    def find_staged(self, checkpoint_id: str, identity: SandboxIdentity) -> SharedCheckpoint | None:
        """Take over a checkpoint that an earlier server staged, if it is still there."""
        checkpoint = self._backend.find_staged(checkpoint_id)
        return self.shared(checkpoint, identity) if checkpoint else None

    @contextmanager
    def pinned(self, *names: str | None) -> Iterator[None]:
        """Keep blobs from being collected while they are written or read."""
        held = Counter(filter(None, names))
        self._pins += held
        try:
            yield
        finally:
            self._pins -= held

    @contextmanager
    def keeping(self, state: SharedCheckpoint | SavedState) -> Iterator[None]:
        """Keep all that a restore from this state needs, for as long as the block lasts."""
        with (
            state.share() if isinstance(state, SharedCheckpoint) else nullcontext(),
            self.pinned(*state.blobs),
        ):
            yield

    @contextmanager
    def pinned_until_stored(
        self, log: SessionLog, *names: str | None, then_collect: bool = True
    ) -> Iterator[None]:
        """Pin blobs for the block, and then until a session's changes are stored.

        Until then, the stored record may name blobs that the one in memory no longer does. Without
        `then_collect`, any that turn out to be garbage wait for the collector's next regular round.
        """

        async def unpin() -> None:
            with pin:
                await log.commit(retry_forever=True)
            if then_collect:
                self.may_hold_garbage.set()

        pin = ExitStack()
        pin.enter_context(self.pinned(*names))
        try:
            yield
        finally:
            self._background.spawn(unpin())

    def names(self, prefix: str) -> list[str]:
        return self._blobs.names(prefix)

    @asynccontextmanager
    async def writing(self, name: str, allowance: Allowance | None) -> AsyncIterator[BlobWriter]:
        """Yield the writer of a new blob, and turn the disk's failures into errors for a client."""
        try:
            with closing(self._blobs.create(name, allowance.charge if allowance else None)) as writer:
                yield writer
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT):
                raise disk_full() from None
            if isinstance(error, TimeoutError):
                raise
            raise SandboxError(f"it could not be written: {error.strerror}") from error

    async def store_memory(
        self,
        name: str,
        checkpoint: Checkpoint,
        template: str | None = None,
        layers: Sequence[Layer] = (),
        allowance: Allowance | None = None,
    ) -> tuple[int, str | None]:
        """Store a checkpoint, as a difference from `layers`, and from its template if that can be read.

        Return the blob's size, and the name of the template that it needs, if any.
        """
        base = None
        if template and self._blobs.exists(template):
            try:
                base = await self._base(template, checkpoint.origin)
            except (Damaged, Unavailable) as error:
                logger.warning("saving without a template", extra={"template": template, "why": str(error)})
        async with self.writing(name, allowance) as writer:
            size = await self.in_thread(memory_blobs.encode, checkpoint, base, self._blobs, layers, writer)
        return size, template if base else None

    async def load_memory(self, saved: SavedState) -> Checkpoint:
        """Stage a save's memory. The caller must discard it."""
        memory = saved.memory
        assert memory is not None
        base = await self._base(template, memory.origin) if (template := memory.identity.template) else None
        return await self._load(memory.blob, memory.origin, base, saved.layers[: memory.layers])

    async def load_template(self, name: str, origin: str) -> Checkpoint:
        """Stage a template. It stays staged for as long as its blob is pinned."""
        return (await self._base(name, origin)).checkpoint

    async def _base(self, name: str, origin: str) -> StagedTemplate:
        async with self._loading[name]:
            if name not in self._bases or self._backend.find_staged(self._bases[name].checkpoint.id) is None:
                checkpoint = await self._load(name, origin, None, ())
                self._bases[name] = StagedTemplate(checkpoint, sum(checkpoint.parts().values()))
            return self._bases[name]

    async def _load(
        self, name: str, origin: str, base: StagedTemplate | None, layers: Sequence[Layer]
    ) -> Checkpoint:
        with _reading():
            checkpoint = self._backend.stage(origin)
            try:
                await self.in_thread(memory_blobs.decode, name, base, self._blobs, layers, checkpoint)
            except BaseException:
                await checkpoint.discard()
                raise
        return checkpoint

    async def read_files(self, name: str) -> AsyncGenerator[bytes, None]:
        with _reading(), self._blobs.open(name) as source:
            while chunk := await self.in_thread(source.read, 256 * KIB):
                yield chunk

    def staged_bytes(self) -> int:
        """Return how much memory the staged templates take."""
        return sum(base.size for base in self._bases.values())

    async def collect(self, referenced: Callable[[list[str]], Collection[str | None]]) -> None:
        """Delete the blobs that are neither pinned nor among those that `referenced` picks from a list."""
        self.may_hold_garbage.clear()
        # Listed first, so that none of these was made after the references were taken.
        names = await in_thread(self._blobs.names)
        for name in {*names} - {*referenced(names), *self._pins}:
            await in_thread(self._blobs.delete, name)
        for name in list(self._bases):
            if name not in self._pins:
                self._loading.pop(name, None)
                await self._bases.pop(name).checkpoint.discard()


@contextmanager
def _reading() -> Iterator[None]:
    """Classify failures to read a blob. Only `Damaged` is final: the others can be put right."""
    try:
        yield
    except (KeyMissing, NewerFormat) as error:
        message = f"What was saved cannot be read: {error}. Nothing is lost; tell the server's operator."
        raise Unavailable("saved_state_unreadable", message, retry_after_s=60) from None
    except OSError as error:
        if error.errno == errno.EIO:
            raise Damaged("the disk cannot read it") from error
        why = "there is no room to stage it (staging_dir)" if error.errno == errno.ENOSPC else error.strerror
        raise SandboxError(f"what was saved could not be loaded: {why}") from error
