"""Packing the workspace as a tar stream, which depends on no runtime, image or CPU.

A layer has the names that the index held as the pack began. What changes later is in the next increment.
"""

import asyncio
import os
import stat
import time
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from typing import NamedTuple, TypeVar

from ..link.channels import Channel
from . import tar_format
from .labels import Labels, State
from .layer_writer import CHUNK, LayerWriter, digest_of, is_archived
from .mappable_files import MappableFiles
from .slices import LONG_SLICE_S, SHORT_SLICE_S, Steps, run_in_slices
from .workspace import Status, inode_of, join, pack_status, split, walk

Result = TypeVar("Result")

_GIVE_WAY_S = 0.01
# The host waits only so long for each reply.
_MAX_SILENCE_S = 1.0
_SEARCHES_FOR_MOVED_FILES = 3


class Request(NamedTuple):
    """The arguments of `pack`."""

    max_bytes: int
    label: str
    since: str | None
    min_kept_bytes: int
    in_background: bool


class _Increment(NamedTuple):
    """The plan of an increment."""

    removed: bytes
    """The paths to remove first, each ended by a zero byte."""
    paths: set[str]
    kept_bytes: int


class _Pack:
    """One call of `pack`."""

    def __init__(self, channel: Channel, labels: Labels, should_give_way: Callable[[], bool]) -> None:
        self._channel, self._labels, self._index = channel, labels, labels.index
        self._should_give_way = should_give_way
        self._writer: LayerWriter | None = None
        self._folders: dict[str, dict[str, bytes]] = {}
        self._unlistable: set[str] = set()
        self._is_whole = True
        self._slice_s = SHORT_SLICE_S
        self._sent_at = time.monotonic()

    async def run(self, request: Request, mappable_files: MappableFiles) -> None:
        index, labels = self._index, self._labels
        self._slice_s = SHORT_SLICE_S if request.in_background else LONG_SLICE_S
        index.retry_unlistable()
        await index.refresh()
        if labels.find(request.since):
            await self._do(index.find_missed_changes())
        # In this order, since a file that is closed in between then has an event.
        mappable = await mappable_files.find()
        await index.refresh()
        with labels.new_state(request.label or None) as state:
            self._folders = {folder: entries.copy() for folder, entries in index.folders.items()}
            self._unlistable, is_indexed = set(index.unlistable), index.is_complete
            increment = None
            if since := labels.find(request.since):
                labels.forget_before(since)
                changed = set(labels.changed_since(since))
                increment = await self._do(self._plan(request, since, changed, mappable, state))
            self._is_whole = increment is None
            max_bytes = request.max_bytes - (increment.kept_bytes if increment else 0)
            with closing(writer := LayerWriter(index.root, max_bytes, mappable)):
                self._writer = writer
                if increment:
                    await self._do(writer.begin_increment(increment.removed))
                    await self._do(writer.add(self._entries_at(increment.paths)))
                else:
                    await self._do(writer.add(self._all_entries() if is_indexed else self._walk(writer)))
                await self._add_moved_files(writer)
            state.left_out = writer.left_out
            state.digests.update(writer.digests)
        writer.buffer += tar_format.END
        is_empty = bool(increment and not increment.removed and not writer.members)
        # A folder that could not be listed counts as one file.
        left_out = len(writer.left_out | self._unlistable)
        await self._send(writer, is_last=True, is_empty=is_empty, left_out=left_out)

    # Choosing what to pack

    def _plan(
        self, request: Request, since: State, changed: set[str], mappable: set[int], state: State
    ) -> Steps[_Increment | None]:
        """Return the plan of an increment, or None if the layer must be whole."""
        kept_bytes, seen = 0, set[int]()
        for folder, entries in self._folders.items():
            for name, packed in entries.items():
                path, status = join(folder, name), Status.unpack(packed)
                if path in changed or path in since.left_out or not is_archived(status):
                    continue
                if status.inode in mappable and not (
                    yield from self._is_as_saved(path, status, since, state)
                ):
                    changed.add(path)
                elif stat.S_ISREG(status.mode) and status.inode not in seen:
                    kept_bytes += tar_format.BLOCK + status.size + tar_format.padding(status.size)
                else:
                    kept_bytes += tar_format.BLOCK
                if status.has_other_names:
                    seen.add(status.inode)
                yield None
        removed = bytearray()
        for path in changed:
            # A file that is replaced goes too: that makes room, and leaves no old copy if it is left out.
            status_now = self._status(path)
            if split(path)[0] in self._folders and not (status_now and status_now.is_folder):
                removed += os.fsencode(path) + b"\0"
            yield None
        is_too_large = kept_bytes + len(removed) + 4 * tar_format.BLOCK > request.max_bytes
        if kept_bytes < request.min_kept_bytes or is_too_large:
            state.digests.clear()
            return None
        return _Increment(bytes(removed), changed | since.left_out, kept_bytes)

    def _is_as_saved(self, path: str, status: Status, since: State, state: State) -> Steps[bool]:
        """Return whether a mappable file has the contents that the chain holds, alike for all its names."""
        if (saved := since.digests.get(status.inode)) is None:
            return False
        if status.inode not in state.digests:
            state.digests[status.inode] = (yield from digest_of(f"{self._index.root}/{path}")) or b""
        return state.digests[status.inode] == saved

    def _status(self, path: str) -> Status | None:
        folder, name = split(path)
        packed = self._folders[folder].get(name) if folder in self._folders else None
        return Status.unpack(packed) if packed else None

    def _entries_at(self, paths: set[str]) -> Iterator[tuple[str, str, Status]]:
        return ((path, path, status) for path in sorted(paths) if (status := self._status(path)))

    def _all_entries(self) -> Iterator[tuple[str, str, Status]]:
        for folder, entries in self._folders.items():
            for name, packed in entries.items():
                yield (path := join(folder, name)), path, Status.unpack(packed)

    def _walk(self, writer: LayerWriter) -> Iterator[tuple[str, str, Status]]:
        """Yield the entries of a workspace that is too large for the index."""
        for path, entry in walk(self._index.root, self._unlistable):
            with suppress(OSError):
                yield path, path, Status.unpack(pack_status(entry.stat(follow_symlinks=False)))
                continue
            writer.left_out.add(path)

    async def _add_moved_files(self, writer: LayerWriter) -> None:
        """Pack, under their old names, the files that were moved before their turn came.

        Otherwise a layer could lack a file that existed all along. One that was replaced stands for itself.
        """
        for _ in range(_SEARCHES_FOR_MOVED_FILES):
            if not writer.missing:
                return
            await self._index.refresh()
            if not self._index.is_complete:
                break
            missing, writer.missing = writer.missing, []
            paths = self._index.paths_of({status.inode for _, status in missing})
            places = {inode_of(packed): path for path in paths if (packed := self._index.get(path))}
            moved = [(path, places[old.inode], old) for path, old in missing if old.inode in places]
            replaced = [
                (path, path, new)
                for path, old in missing
                if old.inode not in places
                and (packed := self._index.get(path))
                and not (new := Status.unpack(packed)).is_folder
            ]
            await self._do(writer.add(moved))
            await self._do(writer.add(replaced, is_exact=False))
        writer.left_out.update(path for path, _ in writer.missing)

    # Sending

    async def _do(self, steps: Steps[Result]) -> Result:
        return await run_in_slices(steps, self._pause, self._slice_s)

    async def _pause(self) -> None:
        writer, is_overdue = self._writer, time.monotonic() - self._sent_at > _MAX_SILENCE_S
        if writer and writer.buffer and (len(writer.buffer) >= CHUNK or is_overdue):
            await self._send(writer)
        await asyncio.sleep(_GIVE_WAY_S if self._should_give_way() and not is_overdue else 0)

    async def _send(
        self, writer: LayerWriter, *, is_last: bool = False, is_empty: bool = False, left_out: int = 0
    ) -> None:
        result = {"is_last": is_last, "is_whole": self._is_whole, "is_empty": is_empty, "left_out": left_out}
        self._channel.send_record({"result": result}, [bytes(writer.buffer)])
        writer.buffer.clear()
        await self._channel.write(b"")
        self._sent_at = time.monotonic()


async def pack(
    channel: Channel,
    labels: Labels,
    mappable_files: MappableFiles,
    request: Request,
    should_give_way: Callable[[], bool],
) -> None:
    """Send a layer in replies that each hold a part, until one says that it is the last.

    The work is slowed down for as long as `should_give_way` returns true.
    """
    await _Pack(channel, labels, should_give_way).run(request, mappable_files)
