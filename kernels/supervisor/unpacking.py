"""Applying a layer to the workspace. It came from a sandbox, so this is done with the user's rights."""

import asyncio
import os
import stat
from contextlib import closing, suppress

from ..link.channels import Channel
from . import tar_format
from .base import CallError
from .labels import Labels
from .mappable_files import MappableFiles
from .slices import LONG_SLICE_S, Steps, run_in_slices
from .tar_format import BLOCK, Member
from .workspace import FolderCache, Status, join, opened_folder, split

_CHUNK = 256 * 1024
_ZEROS = bytes(_CHUNK)
_MAX_PAX_SIZE = 1 << 20
_MAX_REMOVED_SIZE = 1 << 30
# The state after the last layer that was applied, whether or not the host named it.
_LAST_UNPACKED = ""


class _Source:
    """The bytes of a layer, as they arrive on a channel."""

    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._buffer = bytearray()
        self._wanted = 0

    def read(self, size: int) -> Steps[bytes]:
        self._wanted = size
        while len(self._buffer) < size:
            yield True
        data, self._wanted = bytes(self._buffer[:size]), 0
        del self._buffer[:size]
        return data

    def read_padded(self, size: int, limit: int) -> Steps[bytes]:
        if size > limit:
            raise ValueError(f"a header has {size} bytes, where the limit is {limit}")
        return (yield from self.read(size + tar_format.padding(size)))[:size]

    async def pause(self) -> None:
        """Receive what `read` is waiting for, if anything."""
        await asyncio.sleep(0)
        while len(self._buffer) < self._wanted:
            if not (data := await self._channel.read()):
                raise ValueError("it is cut short")
            self._buffer += data


def _checked(path: str) -> str:
    if not {"", ".", ".."}.isdisjoint(path.split("/")):
        raise ValueError(f"{path[:200]!r} is no path inside the workspace")
    return path


class _Extractor:
    """The changes that one layer makes to the files."""

    def __init__(self, root: str, source: _Source, mappable: set[int]) -> None:
        self._root, self._source = root, source
        self._cache = FolderCache(root)
        self._entered: dict[str, tuple[int, int]] = {}
        """The folders that are kept writable until the end, with the mode and time that each then gets."""
        os.umask(umask := os.umask(0o022))
        self._not_created = umask | ~0o777
        """The bits of a mode that a file does not get by being created with it."""
        self._mappable = mappable
        self._kept_in_place: set[str] = set()
        self.applied: dict[str, int | None] = {}
        """The time that each path was given, in seconds, or None if it was removed."""

    def run(self, replaced: list[str]) -> Steps[None]:
        records: dict[bytes, bytes] = {}
        with closing(self._cache):
            while (block := (yield from self._source.read(BLOCK))) != tar_format.END[:BLOCK]:
                member, records = tar_format.parse_header(block, records), {}
                if member.kind == tar_format.PAX:
                    records = tar_format.parse_pax(
                        (yield from self._source.read_padded(member.size, _MAX_PAX_SIZE))
                    )
                elif member.path == tar_format.INCREMENT:
                    yield from self._remove_all(
                        (yield from self._source.read_padded(member.size, _MAX_REMOVED_SIZE))
                    )
                else:
                    yield from self._add(member)
                yield None
            for path in self._kept_in_place | ({*replaced} - self.applied.keys()):
                yield from self._remove(path)
            yield from self._restore_folders()

    def _locate(self, path: str) -> tuple[int, str]:
        """Return a path's open folder and name. The folders above are made writable, and none is a link."""
        folder, unentered = split(path)[0], []
        while folder not in self._entered:
            unentered.append(folder)
            if not folder:
                break
            folder = split(folder)[0]
        for folder in reversed(unentered):
            self._enter(folder)
        return self._cache.locate(path)

    def _enter(self, path: str) -> None:
        parent, name = self._cache.locate(path) if path else (None, self._root)
        found = os.lstat(name, dir_fd=parent)
        if not stat.S_ISDIR(found.st_mode):
            raise NotADirectoryError(f"{path[:200]!r} is not a folder")
        if found.st_mode & stat.S_IRWXU != stat.S_IRWXU:
            os.chmod(name, stat.S_IRWXU, dir_fd=parent)
        self._entered[path] = (stat.S_IMODE(found.st_mode), found.st_mtime_ns // 10**9)

    def _restore_folders(self) -> Steps[None]:
        for path in sorted(self._entered, reverse=True):
            mode, modified_s = self._entered[path]
            parent, name = self._cache.locate(path) if path else (None, self._root)
            os.chmod(name, mode, dir_fd=parent)
            if path:
                os.utime(name, (modified_s, modified_s), dir_fd=parent, follow_symlinks=False)
                self.applied[path] = modified_s
            yield None

    def _find(self, path: str) -> os.stat_result | None:
        try:
            folder, name = self._locate(path)
            return os.lstat(name, dir_fd=folder)
        except (FileNotFoundError, NotADirectoryError):
            return None

    def _remove_all(self, listed: bytes) -> Steps[None]:
        for path in sorted(map(_checked, os.fsdecode(listed).split("\0")[:-1])):
            # In a sandbox that was restored from memory, a process would go on using the removed file.
            if self._mappable and (found := self._find(path)) and found.st_ino in self._mappable:
                self._kept_in_place.add(path)
            else:
                yield from self._remove(path)

    def _remove(self, top: str) -> Steps[None]:
        """Remove whatever is at a path, with all that is in it."""
        paths = [top]
        while paths:
            if (found := self._find(path := paths.pop())) is None:
                continue
            self.applied[path] = None
            if not stat.S_ISDIR(found.st_mode):
                folder, name = self._cache.locate(path)
                os.unlink(name, dir_fd=folder)
            elif names := os.listdir(self._locate(f"{path}/")[0]):
                paths += [path, *(join(path, name) for name in names)]
            else:
                folder, name = self._cache.locate(path)
                os.rmdir(name, dir_fd=folder)
                del self._entered[path]
            yield None

    def _add(self, member: Member) -> Steps[None]:
        path = _checked(member.path)
        if member.kind == tar_format.FILE:
            yield from self._add_file(member)
        elif member.kind == tar_format.FOLDER:
            if not ((found := self._find(path)) and stat.S_ISDIR(found.st_mode)):
                yield from self._remove(path)
                folder, name = self._locate(path)
                os.mkdir(name, stat.S_IRWXU, dir_fd=folder)
            self._enter(path)
            self._entered[path] = (member.mode, member.modified_s)
        elif member.kind in (tar_format.SYMLINK, tar_format.HARD_LINK):
            yield from self._remove(path)
            self._add_link(member)
        else:
            raise ValueError(f"a member has the unknown type {member.kind!r}")
        self._kept_in_place.discard(path)
        is_hard_link = member.kind == tar_format.HARD_LINK
        self.applied[path] = self.applied.get(member.target) if is_hard_link else member.modified_s

    def _add_link(self, member: Member) -> None:
        if member.kind == tar_format.SYMLINK:
            folder, name = self._locate(member.path)
            os.symlink(member.target, name, dir_fd=folder)
            os.utime(name, (member.modified_s, member.modified_s), dir_fd=folder, follow_symlinks=False)
            return
        _, target = self._locate(_checked(member.target))
        folder, name = self._locate(member.path)
        with opened_folder(self._root, split(member.target)[0]) as source:
            os.link(target, name, src_dir_fd=source, dst_dir_fd=folder, follow_symlinks=False)

    def _create(self, path: str, mode: int) -> int:
        folder, name = self._locate(path)
        if path in self._kept_in_place:
            with suppress(OSError):
                return os.open(name, os.O_WRONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=folder)
        return os.open(name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode, dir_fd=folder)

    def _add_file(self, member: Member) -> Steps[None]:
        try:
            descriptor = self._create(member.path, member.mode)
        except FileExistsError:
            yield from self._remove(member.path)
            descriptor = self._create(member.path, member.mode)
        try:
            is_new = member.path not in self._kept_in_place
            if member.size >= _CHUNK or not is_new:
                os.ftruncate(descriptor, member.size)
            for start in range(0, member.size, _CHUNK):
                data = yield from self._source.read_padded(min(_CHUNK, member.size - start), _CHUNK)
                # A hole stays a hole, or a sparse file might not fit where it came from.
                if data != _ZEROS or not is_new:
                    _write_at(descriptor, data, start)
            if member.mode & self._not_created or not is_new:
                os.fchmod(descriptor, member.mode)
            os.utime(descriptor, (member.modified_s, member.modified_s))
        finally:
            os.close(descriptor)


def _write_at(descriptor: int, data: bytes, start: int) -> None:
    while data:
        written = os.pwrite(descriptor, data, start)
        data, start = data[written:], start + written


async def unpack(
    channel: Channel, labels: Labels, mappable_files: MappableFiles, label: str, *, replaces: bool
) -> None:
    """Apply the layer that comes on a channel, and give the resulting state a label.

    If it `replaces` what is there, the files that it lacks are removed.
    """
    index, source = labels.index, _Source(channel)
    await index.refresh()
    if labels.newest() is None:
        with labels.new_state(_LAST_UNPACKED):
            for folder, entries in index.folders.items():
                for name, packed in entries.items():
                    labels.on_change(join(folder, name), None, packed)
    extractor = _Extractor(index.root, source, await mappable_files.find())
    replaced = (
        [join(folder, name) for folder, names in index.folders.items() for name in names] if replaces else []
    )
    channel.send_record({"result": {}})
    try:
        await run_in_slices(extractor.run(replaced), source.pause, LONG_SLICE_S)
    except (OSError, ValueError, OverflowError) as error:
        raise CallError("not_unpacked", f"the archive could not be applied: {error}"[:1000]) from None
    while await channel.read():
        pass
    await index.refresh()
    _label_result(labels, label, extractor.applied)


def _label_result(labels: Labels, label: str, applied: dict[str, int | None]) -> None:
    """Name the state that the chain holds. What running code has changed meanwhile is not part of it."""
    if (before := labels.newest()) is None:
        return
    changed = labels.changed_since(before)
    with labels.new_state(label or _LAST_UNPACKED) as state:
        state.left_out = before.left_out - applied.keys()
        for path in changed:
            packed = labels.index.get(path)
            if path not in applied or applied[path] != (Status.unpack(packed).modified_s if packed else None):
                labels.on_change(path, packed, packed)
