"""The pages of the files in a series of tar archives, as they would lie in a sandbox's memory.

A sandbox's files are in its memory, so a saved memory refers to these pages by number instead of holding
them again. The numbering is therefore part of that format. Archives come from a sandbox: a malformed one
just ends early.
"""

import hashlib
from collections.abc import Iterable, Iterator
from typing import BinaryIO

PAGE = 4096
_BLOCK = 512
_SIZE_FIELD = slice(124, 136)
_BATCH = 64 * PAGE

FileIndex = dict[bytes, int]
"""The number of each page, by its digest."""


def digest(page: bytes) -> bytes:
    return hashlib.sha256(page).digest()[:16]


def pages_of(archive: BinaryIO) -> Iterator[bytes]:
    """Yield the contents of each member, page by page. A member's last page is filled up with zeros."""
    while len(header := archive.read(_BLOCK)) == _BLOCK:
        size = header[_SIZE_FIELD].strip(b"\0 ")
        if not size or size.strip(b"01234567"):
            return
        # A member is padded with zeros to a whole number of blocks.
        bytes_left = -(-int(size, 8) // _BLOCK) * _BLOCK
        while bytes_left and (batch := archive.read(min(bytes_left, _BATCH))):
            bytes_left -= len(batch)
            for at in range(0, len(batch), PAGE):
                yield batch[at : at + PAGE].ljust(PAGE, b"\0")


def index_of(pages: Iterable[bytes]) -> FileIndex:
    return {digest(page): number for number, page in enumerate(pages)}
