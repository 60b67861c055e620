"""The format of a memory blob: each part of a checkpoint, as a delta against a template and saved files.

All calls here block.
"""

import io
import mmap
import struct
from collections.abc import Generator, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field
from typing import Any, BinaryIO, cast

from interpreter.common.limits import KIB
from interpreter.sandbox.contract import Checkpoint
from interpreter.sessions.state.saved import Layer
from interpreter.store import delta, file_pages
from interpreter.store.blobs import Blobs, BlobWriter

_NAME_LENGTH = struct.Struct(">H")
# Below this, looking for the files' pages would cost more time than the space is worth.
_FEW_FILES_BYTES = 64 * KIB


@dataclass
class StagedTemplate:
    """A template that is loaded on the staging tmpfs, with the indexes of its pages."""

    checkpoint: Checkpoint
    size: int
    indexes: dict[str, delta.Index] = field(default_factory=dict)


@contextmanager
def _template_pages(base: StagedTemplate | None, part: str) -> Iterator[delta.Base]:
    """Map one part of a template into memory. With no such part, there are no pages."""
    if base is None or not base.checkpoint.parts().get(part):
        yield b""
        return
    with base.checkpoint.read(part) as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as pages:
        yield pages


def _file_pages(blobs: Blobs, layers: Sequence[Layer]) -> Generator[bytes, None, None]:
    for layer in layers:
        with blobs.open(layer.blob) as archive:
            yield from file_pages.pages_of(cast(BinaryIO, io.BufferedReader(cast(Any, archive), 256 * KIB)))


def encode(
    checkpoint: Checkpoint,
    base: StagedTemplate | None,
    blobs: Blobs,
    layers: Sequence[Layer],
    writer: BlobWriter,
) -> int:
    """Write a checkpoint without the pages that `base` or `layers` hold. Return the blob's size."""
    has_many_files = sum(layer.archive_bytes for layer in layers) > _FEW_FILES_BYTES
    files = file_pages.index_of(_file_pages(blobs, layers)) if has_many_files else {}
    for part in checkpoint.parts():
        writer.write(_NAME_LENGTH.pack(len(part.encode())) + part.encode())
        with _template_pages(base, part) as pages, checkpoint.read(part) as source:
            if base and part not in base.indexes:
                base.indexes[part] = delta.index_of(pages)
            delta.encode(source, pages, base.indexes[part] if base else {}, writer.write, files)
    writer.write(_NAME_LENGTH.pack(0))
    return writer.finish()


def decode(
    name: str, base: StagedTemplate | None, blobs: Blobs, layers: Sequence[Layer], checkpoint: Checkpoint
) -> None:
    """Rebuild a checkpoint from a blob, and from the `base` and `layers` that it was encoded with."""
    holes = delta.Holes()
    with blobs.open(name) as source, ExitStack() as targets:
        while length := _NAME_LENGTH.unpack(delta.read_exactly(source, _NAME_LENGTH.size))[0]:
            part = delta.read_exactly(source, length).decode()
            with _template_pages(base, part) as pages:
                delta.decode(source, pages, targets.enter_context(checkpoint.write(part)), holes)
        with closing(_file_pages(blobs, layers)) as saved_pages:
            holes.fill(saved_pages)
