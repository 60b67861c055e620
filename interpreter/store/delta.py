"""Delta encoding of a file against a base, by pages: steps that copy a run of the base, or carry new bytes.

Pages are matched by content, since a checkpoint's pages shift whenever memory is mapped or freed.
"""

import mmap
import struct
import zlib
from collections.abc import Callable
from typing import BinaryIO

from interpreter.store.encryption import Damaged

PAGE = 4096
_BATCH = 256 * PAGE
_STEP = struct.Struct(">qI")  # the offset in the base or one of the two below, and a length
_NEW, _END = -1, -2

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


def encode(source: BinaryIO, base: Base, index: Index, write: Callable[[bytes], object]) -> None:
    """Write `source` as a delta against `base`. With an empty index, all of it is written as new."""
    expected = 0
    while batch := source.read(_BATCH):
        pieces, at = [], 0
        for offset, length in _runs(batch, base, index, expected) if index else [[_NEW, len(batch)]]:
            pieces += [_STEP.pack(offset, length), batch[at : at + length] if offset == _NEW else b""]
            at += length
            expected = (expected if offset == _NEW else offset) + length
        write(b"".join(pieces))
    write(_STEP.pack(_END, 0))


def read_exactly(source: BinaryIO, size: int) -> bytes:
    """Read `size` bytes, or raise `Damaged`."""
    if len(data := source.read(size)) != size:
        raise Damaged("it ends too soon")
    return data


def decode(source: BinaryIO, base: Base, target: BinaryIO) -> None:
    """Rebuild a file into `target`, from the delta in `source` and its base."""
    with memoryview(base) as pages:
        while True:
            offset, length = _STEP.unpack(read_exactly(source, _STEP.size))
            if offset == _END:
                return
            if offset == _NEW:
                target.write(read_exactly(source, length))
            elif 0 <= offset <= len(base) - length:
                with pages[offset : offset + length] as run:
                    target.write(run)
            else:
                raise Damaged("it does not fit its template")
