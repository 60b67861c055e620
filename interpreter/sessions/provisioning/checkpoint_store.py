"""Saved memory and files: turns checkpoints into blobs and back, and removes the blobs that nothing needs."""

import asyncio
import errno
import logging
import mmap
import os
import secrets
import struct
from collections import Counter, defaultdict
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Collection, Iterator
from contextlib import ExitStack, asynccontextmanager, closing, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial

from interpreter.common.limits import KIB, MIB
from interpreter.common.tasks import Background, in_thread
from interpreter.errors import Unavailable
from interpreter.sandbox.contract import Backend, Checkpoint, SandboxError
from interpreter.sandbox.supervisor import Supervisor
from interpreter.sessions.provisioning.shared_checkpoint import SharedCheckpoint
from interpreter.sessions.state.log import SessionLog
from interpreter.sessions.state.saved import SandboxIdentity, SavedState
from interpreter.store import delta
from interpreter.store.blobs import Blobs, BlobWriter
from interpreter.store.database import disk_full
from interpreter.store.encryption import Damaged, NewerFormat
from interpreter.store.keys import KeyMissing

logger = logging.getLogger(__name__)

_NAME_LENGTH = struct.Struct(">H")
# Room for the tar headers of some 200,000 files, beyond what the workspace can hold.
_ARCHIVE_HEADERS = 256 * MIB


@dataclass
class _StagedTemplate:
    """A template that is loaded on the staging tmpfs, with the indexes of its pages."""

    checkpoint: Checkpoint
    size: int
    indexes: dict[str, delta.Index] = field(default_factory=dict)


@contextmanager
def _pages(base: _StagedTemplate | None, part: str) -> Iterator[delta.Base]:
    """Map one part of a template into memory. With no such part, there are no pages."""
    if base is None or not base.checkpoint.parts().get(part):
        yield b""
        return
    with base.checkpoint.read(part) as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as pages:
        yield pages


def new_blob_name(kind: str) -> str:
    return f"{kind}-{secrets.token_hex(12)}"


class CheckpointStore:
    """Stores sandboxes' memory and workspaces as encrypted blobs, and loads them again."""

    def __init__(self, blobs: Blobs, backend: Backend, background: Background) -> None:
        self._blobs, self._backend, self._background = blobs, backend, background
        self.staging_slots = asyncio.Semaphore(len(os.sched_getaffinity(0)))
        """Limits saves and loads at once, as each stages a whole copy of a sandbox in memory."""
        self.key_id = blobs.keyring.current.id.hex()
        self._pins: Counter[str] = Counter()
        self._bases: dict[str, _StagedTemplate] = {}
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
    def pinned_until_stored(self, log: SessionLog, *names: str | None) -> Iterator[None]:
        """Pin blobs for the block, and then until a session's changes are stored.

        Until then, the stored record may name blobs that the one in memory no longer does.
        """

        async def unpin() -> None:
            with pin:
                await log.commit(retry_forever=True)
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
    async def _writing(self, name: str) -> AsyncIterator[BlobWriter]:
        try:
            with closing(self._blobs.create(name)) as writer:
                yield writer
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT):
                raise disk_full() from None
            if isinstance(error, TimeoutError):
                raise
            raise SandboxError(f"it could not be written: {error.strerror}") from error

    async def store_files(self, name: str, supervisor: Supervisor, disk_mb: int) -> tuple[int, int]:
        """Store a sandbox's workspace. Return the blob's size, and how many files it lacks."""
        async with self._writing(name) as writer:
            max_bytes = disk_mb * MIB + _ARCHIVE_HEADERS
            packed = await supervisor.pack_workspace(max_bytes, partial(in_thread, writer.write))
            return await in_thread(writer.finish), packed.left_out

    async def store_memory(
        self, name: str, checkpoint: Checkpoint, template: str | None
    ) -> tuple[int, str | None]:
        """Store a checkpoint, as a difference from its template where that can still be read.

        Return the blob's size, and the name of the template that it needs, if any.
        """
        base = None
        if template and self._blobs.exists(template):
            try:
                base = await self._base(template, checkpoint.origin)
            except (Damaged, Unavailable) as error:
                logger.warning("saving without a template", extra={"template": template, "why": str(error)})
        async with self._writing(name) as writer:
            return await in_thread(_encode, checkpoint, base, writer), template if base else None

    async def load_memory(self, name: str, origin: str, template: str | None) -> Checkpoint:
        """Stage a stored checkpoint. The caller must discard it."""
        return await self._load(name, origin, await self._base(template, origin) if template else None)

    async def load_template(self, name: str, origin: str) -> Checkpoint:
        """Stage a template. It stays staged for as long as its blob is pinned."""
        return (await self._base(name, origin)).checkpoint

    async def _base(self, name: str, origin: str) -> _StagedTemplate:
        async with self._loading[name]:
            if name not in self._bases or self._backend.find_staged(self._bases[name].checkpoint.id) is None:
                checkpoint = await self._load(name, origin, None)
                self._bases[name] = _StagedTemplate(checkpoint, sum(checkpoint.parts().values()))
            return self._bases[name]

    async def _load(self, name: str, origin: str, base: _StagedTemplate | None) -> Checkpoint:
        with _reading():
            checkpoint = self._backend.stage(origin)
            try:
                await in_thread(self._decode, name, base, checkpoint)
            except BaseException:
                await checkpoint.discard()
                raise
        return checkpoint

    def _decode(self, name: str, base: _StagedTemplate | None, checkpoint: Checkpoint) -> None:
        with self._blobs.open(name) as source:
            while length := _NAME_LENGTH.unpack(delta.read_exactly(source, _NAME_LENGTH.size))[0]:
                part = delta.read_exactly(source, length).decode()
                with _pages(base, part) as pages, checkpoint.write(part) as target:
                    delta.decode(source, pages, target)

    async def read_files(self, name: str) -> AsyncGenerator[bytes, None]:
        with _reading(), self._blobs.open(name) as source:
            while chunk := await in_thread(source.read, 256 * KIB):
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


def _encode(checkpoint: Checkpoint, base: _StagedTemplate | None, writer: BlobWriter) -> int:
    for part in checkpoint.parts():
        writer.write(_NAME_LENGTH.pack(len(part.encode())) + part.encode())
        with ExitStack() as opened:
            pages, source = (
                opened.enter_context(_pages(base, part)),
                opened.enter_context(checkpoint.read(part)),
            )
            if base and part not in base.indexes:
                base.indexes[part] = delta.index_of(pages)
            delta.encode(source, pages, base.indexes[part] if base else {}, writer.write)
    writer.write(_NAME_LENGTH.pack(0))
    return writer.finish()
