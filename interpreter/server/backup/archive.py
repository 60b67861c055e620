"""A backup's format: a tar stream in one Zstandard frame, with a manifest first and an end mark last."""

import io
import os
import re
import shutil
import stat
import tarfile
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime
from decimal import Decimal
from pathlib import Path
from typing import Annotated, BinaryIO, Literal, cast

import zstandard
from pydantic import BaseModel, Field, ValidationError

from interpreter.common.limits import KIB, MIB
from interpreter.errors import SetupError
from interpreter.store.audit_archive import FILE_NAME
from interpreter.store.audit_archive import FOLDER as AUDIT

FORMAT = 1
DATABASE, TOKEN, BLOBS, KEYS, ASSETS = "cellblock.db", "operator-token", "saved", "keys", "assets"
DIGEST = "[0-9a-f]{64}"
ASSET = rf"(images|supervisors|runsc)/{DIGEST}|runsc/debian-[a-z]+"
"""The path, in the assets folder, of one image, supervisor or runsc."""
LINK = r"images/names/[a-z0-9][a-z0-9._-]*|runsc/current"

_MANIFEST, _END = "cellblock-backup.json", "end"
_MAX_HEADER_BYTES = 16 * MIB
_FILE = re.compile(rf"{re.escape(DATABASE)}|{TOKEN}|{BLOBS}/[^/]+|{KEYS}/[^/]+\.(?i:key)|{AUDIT}/{FILE_NAME}")
_IN_ASSET = re.compile(rf"{ASSETS}/(?P<asset>{ASSET})(?P<inside>/.+)?", re.DOTALL)


class _Version(BaseModel):
    """The fields that a manifest of any format has."""

    format: int
    release: str = Field(max_length=100)


class Manifest(BaseModel):
    """What a backup says of itself."""

    format: Literal[1] = 1
    release: str
    created_at: datetime
    key_ids: list[str]
    """The server's keys, whether or not the backup holds them."""
    assets: list[Annotated[str, Field(pattern=f"^({ASSET})$")]]
    """The assets that its sessions and snapshots need, and the named ones, whether or not it holds them."""
    links: dict[Annotated[str, Field(pattern=f"^({LINK})$")], Annotated[str, Field(pattern=f"^{DIGEST}$")]]
    """The digests that the names of images, and of the current runsc, stand for."""


class ArchiveWriter:
    """Adds files and trees to a backup. Owners are left out: all belongs to whoever restores it."""

    def __init__(self, tar: tarfile.TarFile) -> None:
        self._tar = tar

    def add_bytes(self, name: str, content: bytes) -> None:
        member = tarfile.TarInfo(name)
        member.size, member.mode = len(content), 0o600
        self._tar.addfile(member, io.BytesIO(content))

    def add_file(self, name: str, path: Path) -> None:
        with path.open("rb") as file:
            status = os.fstat(file.fileno())
            member = _member(name, status, tarfile.REGTYPE)
            member.size = status.st_size
            self._tar.addfile(member, file)

    def add_tree(self, name: str, path: Path) -> None:
        """Add a file, a link, or a folder with all that is in it. No link is followed."""
        status = path.lstat()
        if stat.S_ISREG(status.st_mode):
            self.add_file(name, path)
        elif stat.S_ISLNK(status.st_mode):
            member = _member(name, status, tarfile.SYMTYPE)
            member.linkname = os.readlink(path)  # noqa: PTH115 - a Path would tidy the target
            self._tar.addfile(member)
        elif stat.S_ISDIR(status.st_mode):
            self._tar.addfile(_member(name, status, tarfile.DIRTYPE))
            for child in sorted(path.iterdir()):
                self.add_tree(f"{name}/{child.name}", child)


def _member(name: str, status: os.stat_result, kind: bytes) -> tarfile.TarInfo:
    member = tarfile.TarInfo(name)
    member.type, member.mode = kind, stat.S_IMODE(status.st_mode)
    # gVisor restores memory only if an image's files have the same times, to the nanosecond.
    member.pax_headers = {"mtime": f"{Decimal(status.st_mtime_ns).scaleb(-9):f}"}
    return member


@contextmanager
def writing(target: BinaryIO, manifest: Manifest) -> Iterator[ArchiveWriter]:
    """Write a backup to a stream. If the block fails, it gets no end mark, and so cannot be restored."""
    compressor = zstandard.ZstdCompressor(level=1, write_checksum=True)
    with (
        compressor.stream_writer(target, closefd=False) as compressed,
        tarfile.open(fileobj=compressed, mode="w|", format=tarfile.PAX_FORMAT) as tar,
    ):
        writer = ArchiveWriter(tar)
        writer.add_bytes(_MANIFEST, manifest.model_dump_json(indent=2).encode())
        yield writer
        writer.add_bytes(_END, b"")


class _BoundedHeader(tarfile.TarInfo):
    """A tar header that refuses a huge extension, which tarfile would read whole."""

    @classmethod
    def frombuf(cls, buf: bytes | bytearray, encoding: str, errors: str) -> "_BoundedHeader":
        member = super().frombuf(buf, encoding, errors)
        if member.type in b"xXgLK" and member.size > _MAX_HEADER_BYTES:
            raise tarfile.ReadError("a header is too long")
        return member


class _Decompressor:
    """Reads one Zstandard frame. Unlike the library's reader, it does not take a cut for the frame's end."""

    def __init__(self, source: BinaryIO) -> None:
        self._source, self._frame = source, zstandard.ZstdDecompressor().decompressobj()
        self._pending = io.BytesIO()

    def read(self, size: int) -> bytes:
        while not (data := self._pending.read(size)) and not self._frame.eof:
            # Little at a time, as it may grow some 30,000 times.
            if not (compressed := self._source.read(4 * KIB)):
                raise ValueError("it is cut short")
            self._pending = io.BytesIO(self._frame.decompress(compressed))
        return data


def extract(source: BinaryIO, data: Path, assets: Path, *, unless_in: Path) -> Manifest:
    """Unpack a backup into two empty folders, or raise `SetupError` if it is foreign, damaged or unsafe.

    Assets that the folder `unless_in` already has are skipped.
    """
    problem = "This is not a backup that `cellblock backup` made, or its start is damaged"
    try:
        plain = _Decompressor(source)
        with tarfile.open(fileobj=cast(BinaryIO, plain), mode="r|", tarinfo=_BoundedHeader) as tar:
            manifest = _read_manifest(tar)
            problem = "The backup is damaged"
            _Extractor(tar, data, assets, unless_in).run()
            # The checksum is at the very end.
            while plain.read(MIB):
                pass
    except (tarfile.TarError, zstandard.ZstdError, ValueError, ArithmeticError, RecursionError) as error:
        why = "its manifest is wrong" if isinstance(error, ValidationError) else error
        raise SetupError(f"{problem}: {why}. Nothing was restored.") from None
    return manifest


def _read_manifest(tar: tarfile.TarFile) -> Manifest:
    member = tar.next()
    if not (member and member.name == _MANIFEST and member.isreg() and member.size <= _MAX_HEADER_BYTES):
        raise ValueError(f"it does not start with {_MANIFEST}")
    content = tar.extractfile(member)
    assert content is not None
    text = content.read()
    if (version := _Version.model_validate_json(text)).format != FORMAT:
        raise SetupError(
            f"The backup has format {version.format}, from Cellblock {version.release}, and this release "
            f"reads only {FORMAT}. Upgrade."
        )
    return Manifest.model_validate_json(text)


class _Extractor:
    """Makes each entry anew, in a folder that it has made itself. So no link or name can lead outside."""

    def __init__(self, tar: tarfile.TarFile, data: Path, assets: Path, unless_in: Path) -> None:
        self._tar, self._data, self._assets, self._unless_in = tar, data, assets, unless_in
        self._folders: dict[Path, tarfile.TarInfo | None] = {data: None}
        for folder in (data / BLOBS, data / KEYS):
            self._make_folder(folder, None)
        for kind in ("images", "supervisors", "runsc"):
            self._make_folder(assets / kind, None)

    def _make_folder(self, path: Path, member: tarfile.TarInfo | None) -> None:
        path.mkdir(mode=0o700)
        self._folders[path] = member

    def run(self) -> None:
        while (member := self._tar.next()) and member.name != _END:
            try:
                self._extract(member)
            except FileExistsError:
                raise ValueError(f"it has {member.name[:200]!r} twice") from None
        if member is None or not (self._data / DATABASE).exists():
            raise ValueError("it is cut short")
        for path, folder in self._folders.items():
            if folder:
                _set_attributes(path, folder)

    def _extract(self, member: tarfile.TarInfo) -> None:
        name, unsafe = member.name, ValueError(f"its entry {member.name[:200]!r} does not belong in a backup")
        if {"", ".", ".."} & {*name.split("/")} or member.issparse():
            raise unsafe
        if _FILE.fullmatch(name) and member.isreg():
            if name.startswith(AUDIT):
                (self._data / AUDIT).mkdir(mode=0o700, exist_ok=True)
            self._write(self._data / name, member)
            return
        if not (found := _IN_ASSET.fullmatch(name)):
            raise unsafe
        if (self._unless_in / found["asset"]).exists():
            return
        path = self._assets / name.removeprefix(f"{ASSETS}/")
        if path.parent not in self._folders:
            raise unsafe
        if member.isdir():
            self._make_folder(path, member)
            return
        if member.isreg():
            self._write(path, member)
        elif (
            member.issym()
            and name.startswith(f"{ASSETS}/images/")
            and (found["inside"] or "").startswith("/root/")
        ):
            path.symlink_to(member.linkname)
        else:
            raise unsafe
        _set_attributes(path, member)

    def _write(self, path: Path, member: tarfile.TarInfo) -> None:
        content = self._tar.extractfile(member)
        assert content is not None
        with os.fdopen(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
            shutil.copyfileobj(content, file)


def _set_attributes(path: Path, member: tarfile.TarInfo) -> None:
    """Give an asset's entry its time and its mode, without set-id bits, and still its owner's to remove."""
    if not member.issym():
        path.chmod(member.mode & 0o1777 | (0o700 if member.isdir() else 0))
    time_ns = int(Decimal(member.pax_headers.get("mtime", member.mtime)).scaleb(9))
    os.utime(path, ns=(time_ns, time_ns), follow_symlinks=False)
