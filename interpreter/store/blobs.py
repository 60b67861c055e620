"""Immutable files, compressed and encrypted. One appears whole or not at all. All calls here block."""

import fcntl
import os
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, cast

import zstandard

from interpreter.common.durable_files import sync_folder
from interpreter.common.limits import MIB
from interpreter.errors import StorageFull
from interpreter.store.encryption import CHUNK, Damaged, Decryptor, Encryptor
from interpreter.store.keys import Keyring

_UNFINISHED = ".unfinished-"
_COMPRESSION_LEVEL = 1
# What makes a blob large is mostly arrays. On floats this level is seven times as fast, and stores 6% more.
_LEVEL_WHEN_LARGE, _LARGE_BYTES = -1, 128 * MIB
_WRITE_BACK_BYTES = 32 * MIB


class BlobWriter:
    """A blob being written. It appears only on `finish`, and `close` without that discards it."""

    def __init__(self, blobs: "Blobs", name: str, on_growth: Callable[[int], None] | None) -> None:
        self._blobs, self._name, self._on_growth = blobs, name, on_growth
        self._scratch = blobs.folder / f"{_UNFINISHED}{name}"
        self._size = self._plain_size = self._written_back = 0
        self._is_finished = False
        self._file = os.fdopen(os.open(self._scratch, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb")
        self._compressor = zstandard.ZstdCompressor(_COMPRESSION_LEVEL).compressobj()
        self._encryptor: Encryptor | None = None

    def _write_encrypted(self, encrypted: bytes) -> None:
        if self._on_growth:
            self._on_growth(len(encrypted))
        self._blobs.charge(len(encrypted))
        self._size += len(encrypted)
        self._file.write(encrypted)
        if (waiting := self._size - self._written_back) >= _WRITE_BACK_BYTES:
            # This starts the disk's work, which would otherwise all be left for the `fsync`.
            os.posix_fadvise(self._file.fileno(), self._written_back, waiting, os.POSIX_FADV_DONTNEED)
            self._written_back = self._size

    def _encrypt(self, compressed: bytes) -> Encryptor:
        self._encryptor = self._encryptor or Encryptor(
            self._write_encrypted, self._blobs.keyring.current, self._name
        )
        self._encryptor.write(compressed)
        return self._encryptor

    def write(self, data: bytes) -> None:
        self._encrypt(self._compressor.compress(data))
        self._plain_size += len(data)
        if self._plain_size - len(data) < _LARGE_BYTES <= self._plain_size:
            self._encrypt(self._compressor.flush())
            self._compressor = zstandard.ZstdCompressor(_LEVEL_WHEN_LARGE).compressobj()

    def finish(self, *, is_durable: bool = True) -> int:
        """Make the blob visible, and return its size on the disk. One for an upload need not be durable."""
        self._encrypt(self._compressor.flush()).finish()
        self._file.flush()
        if is_durable:
            os.fsync(self._file.fileno())
        self._scratch.rename(self._blobs.folder / self._name)
        self._is_finished = True
        if is_durable:
            sync_folder(self._blobs.folder)
        return self._size

    def close(self) -> None:
        with suppress(OSError):
            self._file.close()
        if not self._is_finished:
            self._scratch.unlink(missing_ok=True)
            self._blobs.charge(-self._size)


class Blobs:
    """The folder of blobs, with a limit on their total size."""

    def __init__(self, folder: Path, keyring: Keyring, limit_mb: int) -> None:
        self.folder, self.keyring, self._limit_mb = folder, keyring, limit_mb
        folder.mkdir(mode=0o700, exist_ok=True)
        self._size = 0
        for entry in list(os.scandir(folder)):
            if entry.name.startswith(_UNFINISHED):
                Path(entry).unlink()
            else:
                self._size += entry.stat().st_size
        self._size_lock = threading.Lock()

    @property
    def size(self) -> int:
        """The bytes that all blobs take, those being written included."""
        return self._size

    @property
    def limit_bytes(self) -> int:
        return self._limit_mb * MIB

    def charge(self, size: int) -> None:
        """Add `size`, which may be negative, to the total. Raise `StorageFull` if that passes the limit."""
        with self._size_lock:
            if size > 0 and self._size + size > self.limit_bytes:
                raise StorageFull(
                    "saved_storage_full",
                    f"Saved sessions and snapshots may take {self._limit_mb} MB in all (max_saved_mb). "
                    "Delete some.",
                )
            self._size += size

    def names(self, prefix: str = "") -> list[str]:
        return names_in(self.folder, prefix)

    def exists(self, name: str) -> bool:
        return (self.folder / name).exists()

    def create(self, name: str, on_growth: Callable[[int], None] | None = None) -> BlobWriter:
        """Begin a blob. `on_growth` is told the size of each write to the disk first, and may refuse it."""
        return BlobWriter(self, name, on_growth)

    @contextmanager
    def receiving(self, name: str) -> Iterator[BinaryIO]:
        """Yield a file for a blob that is already encrypted. `keep` it, or it goes when the block ends."""
        with tempfile.NamedTemporaryFile(dir=self.folder, prefix=f"{_UNFINISHED}{name}-") as file:
            yield cast(BinaryIO, file)

    def keep(self, file: BinaryIO, name: str) -> None:
        """Make a file from `receiving` durable and visible."""
        file.flush()
        os.fsync(file.fileno())
        self.charge(file.tell())
        (self.folder / name).hardlink_to(file.name)

    @contextmanager
    def open(self, name: str) -> Iterator[BinaryIO]:
        """Yield a blob's plain contents as a stream.

        Raises `Damaged`, now or on reading, or else `KeyMissing` or `NewerFormat`.
        """
        path = self.folder / name
        if not path.exists():
            raise Damaged("it is missing")
        with path.open("rb") as file:
            yield self.decode(file, name)

    def decode(self, file: BinaryIO, name: str) -> BinaryIO:
        """Return the plain contents of a file that holds a blob, as a stream."""
        plain = cast(BinaryIO, Decryptor(file, self.keyring.find, name))
        return zstandard.ZstdDecompressor().stream_reader(plain, CHUNK, read_across_frames=True)

    def delete(self, name: str) -> None:
        """Delete a blob, unless a backup is being made. The collector then comes back for it."""
        with _descriptor(self.folder) as folder, suppress(FileNotFoundError, BlockingIOError):
            fcntl.flock(folder, fcntl.LOCK_SH | fcntl.LOCK_NB)
            size = (self.folder / name).stat().st_size
            (self.folder / name).unlink()
            self.charge(-size)


def names_in(folder: Path, prefix: str = "") -> list[str]:
    """List the finished blobs in a folder."""
    found = os.listdir(folder)  # noqa: PTH208 - there may be too many to make a Path of each
    return sorted(name for name in found if name.startswith(prefix) and not name.startswith(_UNFINISHED))


@contextmanager
def keeping_all(folder: Path, on_wait: Callable[[], None]) -> Iterator[None]:
    """Keep every process from deleting a blob during the block. The lock ends with its holder."""
    with _descriptor(folder) as descriptor:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            on_wait()
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield


@contextmanager
def _descriptor(folder: Path) -> Iterator[int]:
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)
