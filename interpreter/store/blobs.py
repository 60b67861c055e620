"""Immutable files, compressed and encrypted. One appears whole or not at all. All calls here block."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, cast

import zstandard

from interpreter.common.durable_files import sync_folder
from interpreter.common.limits import MIB
from interpreter.errors import StorageFull
from interpreter.store.keys import Keyring
from interpreter.store.sealing import CHUNK, Damaged, Sealer, Unsealer

_UNFINISHED = ".unfinished-"
_COMPRESSION_LEVEL = 1


class BlobWriter:
    def __init__(self, blobs: "Blobs", name: str) -> None:
        self._blobs, self._name = blobs, name
        self._scratch = blobs.folder / f"{_UNFINISHED}{name}"
        self._size = 0
        self._is_finished = False
        self._file = os.fdopen(os.open(self._scratch, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb")
        self._compressor = zstandard.ZstdCompressor(_COMPRESSION_LEVEL).compressobj()
        self._sealer: Sealer | None = None

    def _put(self, sealed: bytes) -> None:
        self._blobs.charge(len(sealed))
        self._size += len(sealed)
        self._file.write(sealed)

    def _seal(self, compressed: bytes) -> Sealer:
        self._sealer = self._sealer or Sealer(self._put, self._blobs.keyring.current, self._name)
        self._sealer.write(compressed)
        return self._sealer

    def write(self, data: bytes) -> None:
        self._seal(self._compressor.compress(data))

    def finish(self) -> int:
        """Returns its size on the disk."""
        self._seal(self._compressor.flush()).finish()
        self._file.flush()
        os.fsync(self._file.fileno())
        self._scratch.rename(self._blobs.folder / self._name)
        self._is_finished = True
        sync_folder(self._blobs.folder)
        return self._size

    def close(self) -> None:
        with suppress(OSError):
            self._file.close()
        if not self._is_finished:
            self._scratch.unlink(missing_ok=True)
            self._blobs.charge(-self._size)


class Blobs:
    def __init__(self, folder: Path, keyring: Keyring, limit_mb: int) -> None:
        self.folder, self.keyring, self._limit_mb = folder, keyring, limit_mb
        folder.mkdir(mode=0o700, exist_ok=True)
        for abandoned in folder.glob(f"{_UNFINISHED}*"):
            abandoned.unlink()
        self._size = sum(path.stat().st_size for path in folder.iterdir())
        self._accounting = threading.Lock()

    def charge(self, size: int) -> None:
        with self._accounting:
            if size > 0 and self._size + size > self._limit_mb * MIB:
                raise StorageFull(
                    "saved_storage_full",
                    f"Saved sessions and snapshots may take {self._limit_mb} MB in all (max_saved_mb). "
                    "Delete some.",
                )
            self._size += size

    def names(self, prefix: str = "") -> list[str]:
        found = (path.name for path in self.folder.iterdir())
        return sorted(name for name in found if name.startswith(prefix) and not name.startswith(_UNFINISHED))

    def exists(self, name: str) -> bool:
        return (self.folder / name).exists()

    def create(self, name: str) -> BlobWriter:
        return BlobWriter(self, name)

    @contextmanager
    def open(self, name: str) -> Iterator[BinaryIO]:
        """Raises `Damaged`, now or on reading, or else `KeyMissing` or `NewerFormat`."""
        path = self.folder / name
        if not path.exists():
            raise Damaged("it is missing")
        with path.open("rb") as file:
            plain = cast(BinaryIO, Unsealer(file, self.keyring.find, name))
            yield zstandard.ZstdDecompressor().stream_reader(plain, CHUNK, read_across_frames=True)

    def delete(self, name: str) -> None:
        with suppress(FileNotFoundError):
            size = (self.folder / name).stat().st_size
            (self.folder / name).unlink()
            self.charge(-size)
