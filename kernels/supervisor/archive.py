"""Packing and unpacking of the workspace as a tar stream, which depends on no runtime, image or CPU."""

import os
import stat
import tarfile
from collections.abc import Iterator
from contextlib import suppress

from ..link.channels import Channel
from ..link.pipe import write_all
from .base import WORKSPACE, CallError
from .file_changes import UPLOAD_PREFIX
from .processes import Launcher
from .user import as_user

_CHUNK = 256 * 1024
_TYPES = {stat.S_IFREG: tarfile.REGTYPE, stat.S_IFDIR: tarfile.DIRTYPE, stat.S_IFLNK: tarfile.SYMTYPE}


class _Packer:
    """A generator of the workspace's tar archive, within a size limit."""

    def __init__(self, max_bytes: int) -> None:
        self._bytes_left = max_bytes - 2 * tarfile.BLOCKSIZE
        self._names_by_inode: dict[int, str] = {}
        self.skipped = 0
        """The count of entries that the user cannot read or that do not fit, like a huge sparse file."""

    def pieces(self) -> Iterator[bytes]:
        folders = [WORKSPACE]
        for folder in folders:
            try:
                names = os.listdir(folder)
            except OSError:
                self.skipped += 1
                continue
            for path in (f"{folder}/{name}" for name in names if not name.startswith(UPLOAD_PREFIX)):
                try:
                    yield from self._member(path, folders)
                except OSError:
                    self.skipped += 1
        yield bytes(2 * tarfile.BLOCKSIZE)

    def _member(self, path: str, folders: list[str]) -> Iterator[bytes]:
        """Yield one file's header and contents. Any error is raised before the first piece."""
        status = os.lstat(path)
        if (kind := _TYPES.get(stat.S_IFMT(status.st_mode))) is None:
            return
        member = tarfile.TarInfo(path[len(WORKSPACE) + 1 :])
        member.type, member.mode, member.mtime = kind, stat.S_IMODE(status.st_mode), int(status.st_mtime)
        if member.issym():
            member.linkname = os.readlink(path)
        elif member.isdir():
            folders.append(path)
        elif status.st_ino in self._names_by_inode:
            member.type, member.linkname = tarfile.LNKTYPE, self._names_by_inode[status.st_ino]
        else:
            member.size = status.st_size
        header = member.tobuf(tarfile.PAX_FORMAT, "utf-8")
        padding = -member.size % tarfile.BLOCKSIZE
        if (size := len(header) + member.size + padding) > self._bytes_left:
            raise OSError("no room")
        if not member.isreg():
            self._bytes_left -= size
            yield header
            return
        # A running process may have put a link or a FIFO in its place.
        descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
        try:
            self._bytes_left -= size
            if status.st_nlink > 1:
                self._names_by_inode[status.st_ino] = member.name
            yield header
            for start in range(0, member.size, _CHUNK):
                length, data = min(_CHUNK, member.size - start), b""
                with suppress(OSError):
                    data = os.pread(descriptor, length, start)
                yield data.ljust(length, b"\0")
            yield bytes(padding)
        finally:
            os.close(descriptor)


async def pack(channel: Channel, max_bytes: int) -> None:
    """Send the workspace's archive in replies that each hold a part, until one says that it is the last."""
    packer = _Packer(max_bytes)
    pieces = packer.pieces()
    is_last = False
    while not is_last:
        batch = bytearray()
        with as_user():
            for piece in pieces:
                batch += piece
                if len(batch) >= _CHUNK:
                    break
            else:
                is_last = True
        channel.send_record({"result": {"is_last": is_last, "left_out": packer.skipped}}, [bytes(batch)])
        await channel.write(b"")


async def unpack(channel: Channel, launcher: Launcher) -> None:
    """Extract an archive into the workspace. tar runs as the user, since the archive came from a sandbox."""
    reading, writing = os.pipe()
    os.set_blocking(writing, False)
    try:
        devnull = (os.open(os.devnull, os.O_WRONLY), os.open(os.devnull, os.O_WRONLY))
        argv = [
            "/usr/bin/tar",
            "--extract",
            "--preserve-permissions",
            "--delay-directory-restore",
            "--file=-",
        ]
        tar = launcher.start(argv, {"TAR_OPTIONS": ""}, WORKSPACE, (reading, *devnull))
        channel.send_record({"result": {}})
        with suppress(BrokenPipeError):
            while data := await channel.read():
                await write_all(writing, data)
    except OSError as error:
        raise CallError("not_unpacked", f"tar could not be run: {error.strerror}") from None
    finally:
        os.close(writing)
    await tar.exited.wait()
    if tar.exit_code:
        raise CallError("not_unpacked", f"tar ended with code {tar.exit_code}")
