"""Unpacking an untrusted root filesystem. Nothing is ever read or written outside its folder."""

import lzma
import os
import shutil
import tarfile
import zlib
from pathlib import Path, PurePosixPath
from typing import BinaryIO

from interpreter.common import limits
from interpreter.errors import SetupError

_MAX_LINKS = 40
_MAX_DEPTH = 200
_MAX_HEADER_BYTES = limits.MIB


def resolve_in_root(root: Path, name: str | PurePosixPath) -> Path:
    """Return the host path at which the sandbox would find `name`, following links within `root`."""
    path, pending, links = root, list(reversed(PurePosixPath(name).parts)), 0
    while pending:
        part = pending.pop()
        if part.startswith("/"):
            path = root
        elif part == "..":
            path = path if path == root else path.parent
        elif not (path / part).is_symlink():
            path /= part
        elif (links := links + 1) > _MAX_LINKS:
            raise SetupError(f"In the image, {str(name)!r} leads through a loop of links.")
        else:
            pending += reversed((path / part).readlink().parts)
    return path


def clear_path(root: Path, name: str | PurePosixPath) -> Path:
    """Return the host path for a new entry, having made its folders and removed any file or link there."""
    name = PurePosixPath(name)
    folder = resolve_in_root(root, name.parent)
    if len(folder.parts) - len(root.parts) > _MAX_DEPTH:
        raise SetupError(f"In the image, {str(name)[:200]!r} is over {_MAX_DEPTH} folders deep.")
    _make_folder(folder)
    path = folder / name.name
    if path.is_symlink() or path.is_file():
        path.unlink()
    return path


def _make_folder(path: Path) -> None:
    if not path.exists():
        _make_folder(path.parent)
        path.mkdir()
        path.chmod(0o755)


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
        if member.type in b"xXgLK" and member.size > _MAX_HEADER_BYTES:
            raise tarfile.ReadError(f"a header has over {_MAX_HEADER_BYTES} bytes")
        return member


def unpack(source: BinaryIO, root: Path) -> None:
    """Extract a tar stream into a new folder, `root`.

    Every file becomes this user's, which a sandbox sees as root's. Devices and set-id bits are dropped.
    """
    root.mkdir()
    root.chmod(0o755)
    size = 0
    try:
        with tarfile.open(
            fileobj=source, mode="r|*", tarinfo=_StrictTarInfo, bufsize=64 * limits.KIB
        ) as archive:
            for count, member in enumerate(archive, 1):
                size += max(member.size, 0)
                if count > limits.MAX_IMAGE_ENTRIES or size > limits.MAX_IMAGE_BYTES:
                    raise SetupError(
                        f"An image may have {limits.MAX_IMAGE_ENTRIES:,} entries and "
                        f"{limits.MAX_IMAGE_BYTES >> 30} GB. This one has more."
                    )
                _extract(archive, member, root)
    except (tarfile.TarError, EOFError, RecursionError, zlib.error, lzma.LZMAError) as error:
        raise SetupError(
            f"It is not a whole tar archive, plain or compressed with gzip, bzip2 or xz: {error}."
        ) from None


def _extract(archive: tarfile.TarFile, member: tarfile.TarInfo, root: Path) -> None:
    name = PurePosixPath(member.name.lstrip("/"))
    if ".." in name.parts:
        raise SetupError(f"The archive's entry {member.name[:200]!r} leads out of it.")
    if not name.name or member.isdev():
        return
    try:
        path = clear_path(root, name)
        if member.issym():
            path.symlink_to(member.linkname)
        elif member.islnk():
            path.hardlink_to(resolve_in_root(root, member.linkname))
        elif member.isdir():
            path.mkdir(exist_ok=True)
            path.chmod(_mode(member) | 0o700)
        elif content := archive.extractfile(member):
            with path.open("xb") as file:
                shutil.copyfileobj(content, file)
            path.chmod(_mode(member) | 0o400)
            # Python's compiled files are matched to their sources by this.
            os.utime(path, (member.mtime, member.mtime))
    except (OSError, ValueError, OverflowError) as error:
        why = error.strerror if isinstance(error, OSError) else error
        raise SetupError(f"The archive's entry {member.name[:200]!r} cannot be unpacked: {why}.") from None


def _mode(member: tarfile.TarInfo) -> int:
    """Return an entry's mode, such that what a non-root owner could read stays readable once root owns it."""
    mode = member.mode & 0o1777
    return mode | (mode & 0o500) >> 6 if member.uid else mode
