"""Delta encoding of a file, by pages: steps that copy from a base or from saved files, or carry new bytes.

Pages are matched by content, since a checkpoint's pages shift whenever memory is mapped or freed.
"""

import mmap
import os
import struct
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import BinaryIO

from interpreter.store.encryption import Damaged
from interpreter.store.file_pages import PAGE, FileIndex, digest

_BATCH = 256 * PAGE
# After so many new bytes in a row, as in a large array, only a sample of each batch is looked up.
_SAMPLE_AFTER, _SAMPLE_EVERY = 1024 * PAGE, 16 * PAGE
_STEP = struct.Struct(">qI")  # the offset in the base or one of the values below, and a length
_NEW, _END = -1, -2
_FIRST_FILE_PAGE = -3  # page n of the saved files is this less n

Base = bytes | mmap.mmap
Index = dict[int, int]


def index_of(base: Base) -> Index:
    """Return the offset of each of the base's pages, by its CRC-32."""
    return {zlib.crc32(base[at : at + PAGE]): at for at in range(0, len(base), PAGE)}


def _runs(batch: bytes, base: Base, index: Index, expected: int) -> list[list[int]]:
    """Return a batch as runs, each an offset in the base (or `_NEW`) and a length.

    Most pages follow the one before, and are found without being hashed.
    """
    runs: list[list[int]] = []
    for at in range(0, len(batch), PAGE):
        page, found = batch[at : at + PAGE], expected
        if base[found : found + PAGE] != page:
            found = index.get(zlib.crc32(page), _NEW)
            if found != _NEW and base[found : found + PAGE] != page:
                found = _NEW
        if runs and (
            runs[-1][0] == _NEW if found == _NEW else runs[-1][0] != _NEW and sum(runs[-1]) == found
        ):
            runs[-1][1] += len(page)
        else:
            runs.append([found, len(page)])
        expected = (expected if found == _NEW else found) + PAGE
    return runs


def _steps_outside_base(data: bytes, files: FileIndex) -> Iterator[bytes]:
    """Yield the steps for bytes that the base lacks. They carry only what the saved files lack too."""
    runs: list[list[int]] = [] if files else [[_NEW, len(data)]]
    for at in range(0, len(data) if files else 0, PAGE):
        page = data[at : at + PAGE]
        number = files.get(digest(page))
        found = _NEW if number is None else _FIRST_FILE_PAGE - number
        if runs and found == (_NEW if runs[-1][0] == _NEW else runs[-1][0] - runs[-1][1] // PAGE):
            runs[-1][1] += len(page)
        else:
            runs.append([found, len(page)])
    at = 0
    for offset, length in runs:
        yield _STEP.pack(offset, length)
        if offset == _NEW:
            yield data[at : at + length]
        at += length


def _seems_new(batch: bytes, index: Index, files: FileIndex) -> bool:
    """Return whether no page in a sample of a batch can be in the base or the files."""
    sample = (batch[at : at + PAGE] for at in range(0, len(batch), _SAMPLE_EVERY))
    return not any(zlib.crc32(page) in index or (files and digest(page) in files) for page in sample)


def encode(
    source: BinaryIO,
    base: Base,
    index: Index,
    write: Callable[[bytes], object],
    files: FileIndex | None = None,
) -> None:
    """Write `source` as a delta against `base` and `files`. With empty indexes, all of it is new."""
    expected = new_in_a_row = 0
    while batch := source.read(_BATCH):
        if new_in_a_row >= _SAMPLE_AFTER and _seems_new(batch, index, files or {}):
            write(_STEP.pack(_NEW, len(batch)))
            write(batch)
            expected += len(batch)
            continue
        pieces: list[bytes] = []
        at = 0
        for offset, length in _runs(batch, base, index, expected) if index else [[_NEW, len(batch)]]:
            if offset == _NEW:
                pieces += _steps_outside_base(batch[at : at + length], files or {})
            else:
                pieces.append(_STEP.pack(offset, length))
            at += length
            expected = (expected if offset == _NEW else offset) + length
        write(encoded := b"".join(pieces))
        is_all_new = encoded.startswith(_STEP.pack(_NEW, len(batch)))
        new_in_a_row = new_in_a_row + len(batch) if is_all_new else 0
    write(_STEP.pack(_END, 0))


def read_exactly(source: BinaryIO, size: int) -> bytes:
    """Read `size` bytes, or raise `Damaged`."""
    if len(data := source.read(size)) != size:
        raise Damaged("it ends too soon")
    return data


class Holes:
    """The places in decoded files that await pages of the saved files. Those can only be read in order."""

    def __init__(self) -> None:
        self._places: defaultdict[int, list[tuple[BinaryIO, int]]] = defaultdict(list)

    def leave(self, target: BinaryIO, first_page: int, length: int) -> None:
        """Skip `length` bytes of `target`, and note which pages belong there."""
        start = target.seek(length, os.SEEK_CUR) - length
        for number, at in enumerate(range(start, start + length, PAGE), first_page):
            self._places[number].append((target, at))

    def fill(self, pages: Iterable[bytes]) -> None:
        """Write each page to its places. With no holes, `pages` is not read."""
        numbered, end = enumerate(pages), None
        while self._places and (item := next(numbered, None)):
            for target, at in self._places.pop(item[0], ()):
                if (target, at) != end:
                    target.seek(at)
                target.write(item[1])
                end = target, at + PAGE
        if self._places:
            raise Damaged("it does not fit the saved files")


def decode(source: BinaryIO, base: Base, target: BinaryIO, holes: Holes | None = None) -> None:
    """Rebuild a file into `target`, from the delta in `source` and its base. Then fill its `holes`."""
    with memoryview(base) as pages:
        while True:
            offset, length = _STEP.unpack(read_exactly(source, _STEP.size))
            if offset == _END:
                return
            if offset == _NEW:
                target.write(read_exactly(source, length))
            elif offset <= _FIRST_FILE_PAGE and holes:
                holes.leave(target, _FIRST_FILE_PAGE - offset, length)
            elif 0 <= offset <= len(base) - length:
                with pages[offset : offset + length] as run:
                    target.write(run)
            else:
                raise Damaged("it does not fit its template")
