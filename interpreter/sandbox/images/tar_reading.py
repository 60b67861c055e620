"""Reading an untrusted tar stream, plain or compressed, in bounded memory."""

import bz2
import gzip
import hashlib
import io
import lzma
import tarfile
import zlib
from collections.abc import Callable, Iterator
from pathlib import PurePosixPath
from typing import Any, BinaryIO, Literal, NamedTuple

import zstandard

from interpreter.common import limits
from interpreter.sandbox.images.tracking import ImportFailed, Tracker

CHUNK_BYTES = 256 * limits.KIB
_MAX_HEADER_BYTES = limits.MIB
_MAX_PADDING_BYTES = 16 * limits.MIB
_MAX_NAME_CHARS = 4096
_DECOMPRESSORS: dict[bytes, Callable[[Any], Any]] = {
    b"\x1f\x8b": gzip.open,
    **{b"BZh%d1AY&SY" % level: bz2.open for level in range(1, 10)},
    b"\xfd7zXZ\0": lzma.open,
    b"\x28\xb5\x2f\xfd": lambda file: zstandard.ZstdDecompressor().stream_reader(
        file, read_across_frames=True
    ),
}
_DAMAGE = (tarfile.TarError, EOFError, RecursionError, zlib.error, lzma.LZMAError, zstandard.ZstdError)


class Entry(NamedTuple):
    """A member of an archive. Its path is relative, and has no `..`."""

    kind: Literal["file", "folder", "symlink", "hardlink", "device"]
    path: str
    mode: int = 0
    target: str = ""
    """What a link leads to."""


class Member(NamedTuple):
    """An entry as it is read. A file's content can be read only until the next member is."""

    entry: Entry
    mtime: float
    content: Iterator[bytes]


class _StrictTarInfo(tarfile.TarInfo):
    """A tar header that is parsed strictly."""

    @classmethod
    def frombuf(cls, buf: bytes | bytearray, encoding: str, errors: str) -> "_StrictTarInfo":
        """Parse a header, rejecting a huge, bad or missing one.

        tarfile reads extended headers whole, and takes a bad or missing header for the end.
        """
        try:
            member = super().frombuf(buf, encoding, errors)
        except tarfile.HeaderError as error:
            if buf == bytes(tarfile.BLOCKSIZE):
                raise
            raise tarfile.ReadError(error) from None
        if member.size < 0 or (member.type in b"xXgLK" and member.size > _MAX_HEADER_BYTES):
            raise tarfile.ReadError(f"a header has over {_MAX_HEADER_BYTES} bytes")
        return member


class _Reader(io.RawIOBase):
    """A readable file over a function that reads."""

    def __init__(self, read: Callable[[int], bytes]) -> None:
        self._read = read

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._read(len(buffer))
        buffer[: len(data)] = data
        return len(data)


def _not_an_archive(why: object) -> ImportFailed:
    return ImportFailed(
        "invalid_image",
        f"It is not a whole tar archive, plain or compressed with gzip, bzip2, xz or zstd: {why}.",
    )


class TarStream:
    """One pass over an archive. Its members count against the tracker's limits before they are read."""

    def __init__(self, source: BinaryIO, tracker: Tracker, *, needs_end_mark: bool = True) -> None:
        """Some builders leave the end mark off a layer, whose digest shows anyway that it is whole."""
        self._source, self._tracker = source, tracker
        self._missing_end = b"" if needs_end_mark else bytes(2 * tarfile.BLOCKSIZE)
        self._hash = hashlib.sha256()
        self._allowance = _MAX_PADDING_BYTES
        """How much more may be read. It keeps headers and padding from being a way around the limits."""
        self._head = source.read(10)
        decompress = next((d for magic, d in _DECOMPRESSORS.items() if self._head.startswith(magic)), None)
        raw = io.BufferedReader(_Reader(self._read_source), CHUNK_BYTES)
        self._plain = decompress(raw) if decompress else raw

    @property
    def digest(self) -> str:
        """The digest of the uncompressed archive, once all members have been read."""
        return f"sha256:{self._hash.hexdigest()}"

    def _read_source(self, size: int) -> bytes:
        data, self._head = self._head or self._source.read(size), b""
        self._tracker.advance(len(data))
        return data

    def _read_plain(self, size: int) -> bytes:
        self._tracker.check()
        try:
            data: bytes = self._plain.read(size)
        except _DAMAGE as error:
            raise _not_an_archive(error) from None
        except OSError as error:
            # That is how gzip and bz2 report damage.
            raise error if error.errno else _not_an_archive(error) from None
        self._hash.update(data)
        self._allowance -= len(data)
        if self._allowance < 0:
            raise _not_an_archive("it has too much that belongs to no file")
        if not data:
            data, self._missing_end = self._missing_end, b""
        return data

    def __iter__(self) -> Iterator[Member]:
        try:
            with tarfile.open(
                fileobj=_Reader(self._read_plain), mode="r|", tarinfo=_StrictTarInfo, bufsize=64 * limits.KIB
            ) as archive:
                while member := archive.next():
                    # tarfile would keep them all.
                    archive.members.clear()  # type: ignore[attr-defined]
                    size = max(member.size, 0)
                    self._tracker.count(tarfile.BLOCKSIZE + size, entries=1)
                    self._allowance = _MAX_PADDING_BYTES + size
                    if (entry := _entry(member)).path:
                        yield Member(entry, member.mtime, _content(archive, member))
        except (*_DAMAGE, ValueError) as error:
            raise _not_an_archive(error) from None
        # The digest covers the padding, and a compressor's checksum comes last.
        while self._read_plain(CHUNK_BYTES):
            pass


def _content(archive: tarfile.TarFile, member: tarfile.TarInfo) -> Iterator[bytes]:
    try:
        if file := archive.extractfile(member):
            while chunk := file.read(CHUNK_BYTES):
                yield chunk
    except _DAMAGE as error:
        raise _not_an_archive(error) from None


def _entry(member: tarfile.TarInfo) -> Entry:
    if max(len(member.name), len(member.linkname)) > _MAX_NAME_CHARS:
        raise ImportFailed(
            "invalid_image",
            f"The archive's entry {member.name[:200]!r} has a path of over {_MAX_NAME_CHARS} characters.",
        )
    parts = PurePosixPath(member.name.lstrip("/")).parts
    if ".." in parts:
        raise ImportFailed("invalid_image", f"The archive's entry {member.name[:200]!r} leads out of it.")
    path = "/".join(parts)
    if member.issym() or member.islnk():
        return Entry("symlink" if member.issym() else "hardlink", path, target=member.linkname)
    if member.isdir():
        return Entry("folder", path, _mode(member) | 0o700)
    return Entry("device", path) if member.isdev() else Entry("file", path, _mode(member) | 0o400)


def _mode(member: tarfile.TarInfo) -> int:
    """Return an entry's mode, such that what a non-root owner could read stays readable once root owns it."""
    mode = member.mode & 0o1777
    return mode | (mode & 0o500) >> 6 if member.uid else mode
