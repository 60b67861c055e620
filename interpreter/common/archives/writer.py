"""Turns the items of a folder into the bytes of a zip. It does no I/O, but takes CPU: use it in a thread."""

import io
import itertools
import stat
import struct
import time
import zipfile
import zlib
from collections.abc import Callable
from typing import IO, Any, NamedTuple

from interpreter.common.archives import items, names
from interpreter.common.archives.items import BadItems, Batch
from interpreter.common.limits import KIB

REPORT_NAME = "CELLBLOCK-REPORT.txt"
_REPORT_HEAD = "These entries of the folder are missing from this archive, or differ in it.\n\n"
_LEFT_OUT: dict[items.Reason, str] = {
    "unreadable": "left out, as it could not be read",
    "gone": "left out, as it was deleted or replaced meanwhile",
    "special": "left out, as it is a FIFO, a socket or a device",
    "mount": "left out, as another file system is mounted there",
    "upload": "left out, as it is an unfinished upload",
}
_CHANGED = "changed while it was read, so this copy may be incomplete"
_FIRST_DOS_TIME, _LAST_DOS_TIME = 315_532_800, 4_354_819_198
_UNIX_TIME_FIELD = struct.Struct("<HHBI")
_DOS_FOLDER = 0x10
_SAMPLE_BYTES = 32 * KIB


class _Output(io.RawIOBase):
    """Collects what `zipfile` writes. As it cannot seek, sizes are written after each file's data."""

    def __init__(self) -> None:
        self.buffer = bytearray()

    def write(self, data: Any) -> int:
        self.buffer += data
        return len(data)


class _Path(NamedTuple):
    """An entry's path in the folder, and in the archive."""

    real: str
    stored: str


def _header(path: str, kind: int, mode: int, modified_s: int) -> zipfile.ZipInfo:
    header = zipfile.ZipInfo(path, time.gmtime(min(max(modified_s, _FIRST_DOS_TIME), _LAST_DOS_TIME))[:6])
    # No set-id bit of the sandbox's choosing reaches whoever unpacks this.
    header.external_attr = (kind | mode & 0o777) << 16 | (_DOS_FOLDER if kind == stat.S_IFDIR else 0)
    # The extended timestamp has the exact second in UTC, also before 1980.
    header.extra = _UNIX_TIME_FIELD.pack(0x5455, 5, 1, min(max(modified_s, -(2**31)), 2**32 - 1) % 2**32)
    return header


def _is_worth_compressing(start: bytes) -> bool:
    sample = start[:_SAMPLE_BYTES]
    return len(sample) < _SAMPLE_BYTES or len(zlib.compress(sample, 1)) < 0.95 * len(sample)


class ZipWriter:
    """Writes one archive. `add` and `finish` return its next bytes, or raise `BadItems`."""

    def __init__(self) -> None:
        self._output = _Output()
        self._zip = zipfile.ZipFile(self._output, "w")
        self._folders: list[_Path] = []
        self._taken: set[str] = set()
        self._suffixes = itertools.count(2)
        self._links: list[tuple[zipfile.ZipInfo, bytes]] = []
        self._report: list[tuple[str, str]] = []
        self._entries = self._size = self._paths_bytes = 0
        self._file: tuple[_Path, zipfile.ZipInfo] | None = None
        self._contents: IO[bytes] | None = None
        self._bytes_due = 0

    def add(self, batch: Batch) -> bytearray:
        start = 0
        for item in batch.items:
            if isinstance(item, items.Data):
                self._add_data(batch.data[start : start + item.size], item.size)
                start += item.size
            elif isinstance(item, items.Changed):
                self._end_file(has_changed=True)
            else:
                self._end_file()
                self._add_named(item)
        return self._take_output()

    def finish(self) -> bytearray:
        """Write the links, the report if there is anything to report, and the zip's directory."""
        self._end_file()
        # After every folder and file, so that none is unpacked through a link where case is ignored.
        for header, target in self._links:
            self._zip.writestr(header, target)
        if self._report:
            self._write_report()
        self._zip.close()
        return self._take_output()

    def close(self) -> None:
        """Free what an unfinished archive holds. What that writes is never returned."""
        if self._contents:
            self._contents.close()
        self._zip.filelist.clear()
        self._zip.close()

    def _take_output(self) -> bytearray:
        output, self._output.buffer = self._output.buffer, bytearray()
        return output

    def _add_named(self, item: items.Directory | items.File | items.Symlink | items.LeftOut) -> None:
        folder, name = self._place(item)
        if isinstance(item, items.LeftOut):
            self._report.append((folder.real + name, _LEFT_OUT[item.why]))
        elif isinstance(item, items.Symlink):
            self._add_link(item, folder, name)
        elif isinstance(item, items.Directory):
            real, stored = self._claim(folder, name)
            self._folders.append(_Path(f"{real}/", f"{stored}/"))
            header = _header(f"{stored}/", stat.S_IFDIR, item.mode, item.modified_s)
            header.CRC = 0
            self._zip.mkdir(header)
        else:
            self._size += item.size
            if self._size > items.MAX_BYTES:
                raise BadItems(f"more than {items.MAX_BYTES:,} bytes")
            path = self._claim(folder, name)
            header = _header(path.stored, stat.S_IFREG, item.mode, item.modified_s)
            # By this size, zipfile knows whether the file needs zip64.
            header.file_size = self._bytes_due = item.size
            self._file = path, header

    def _place(self, item: items.Named) -> tuple[_Path, str]:
        """Check and count an item. Return its folder's path, ready for a name to be added, and its name."""
        name = bytes.fromhex(item.name)
        if item.depth > len(self._folders) or name in (b".", b"..") or b"/" in name or b"\0" in name:
            raise BadItems("a name that no folder can hold")
        self._entries += 1
        if self._entries > items.MAX_ENTRIES:
            raise BadItems(f"more than {items.MAX_ENTRIES:,} entries")
        del self._folders[item.depth :]
        folder = self._folders[-1] if self._folders else _Path("", "")
        self._count_path(len(folder.real.encode(errors="surrogateescape")) + len(name))
        return folder, names.as_text(name)

    def _count_path(self, size: int) -> None:
        self._paths_bytes += size
        if size > items.MAX_PATH_BYTES or self._paths_bytes > items.MAX_ALL_PATHS_BYTES:
            raise BadItems("paths that are too long")

    def _claim(self, folder: _Path, name: str) -> _Path:
        """Give a name a safe path in the archive that nothing else has, and report it if that differs."""
        safe = folder.stored + names.safe_name(name, is_at_top=not folder.stored)
        stored = self._unused(safe, lambda number: f"{safe}~{number}")
        self._paths_bytes += max(len(stored) - len(folder.real + name), 0)
        if stored != folder.stored + name:
            self._report.append((folder.real + name, f"renamed to {stored[len(folder.stored) :]!r}"))
        return _Path(folder.real + name, stored)

    def _unused(self, path: str, numbered: Callable[[int], str]) -> str:
        while path in self._taken:
            path = numbered(next(self._suffixes))
        self._taken.add(path)
        return path

    def _add_link(self, item: items.Symlink, folder: _Path, name: str) -> None:
        self._count_path(len(target := bytes.fromhex(item.target)))
        if names.stays_inside(text := names.as_text(target), item.depth):
            header = _header(self._claim(folder, name).stored, stat.S_IFLNK, 0o777, item.modified_s)
            header.compress_type = zipfile.ZIP_DEFLATED
            self._links.append((header, target))
        else:
            why = f"left out, as it is a link to {text!r}, which may lead out of the folder"
            self._report.append((folder.real + name, why))

    def _add_data(self, data: bytes, size: int) -> None:
        if self._file is None or len(data) != size or size > self._bytes_due:
            raise BadItems("other data than it announced")
        self._bytes_due -= size
        self._contents = self._contents or self._open(self._file[1], data)
        self._contents.write(data)

    def _open(self, header: zipfile.ZipInfo, start: bytes) -> IO[bytes]:
        # Always deflated, if only at level 0: some readers cannot find the end of a stored file in a stream.
        header.compress_type = zipfile.ZIP_DEFLATED
        # Before Python 3.13 the level has no public name.
        header._compresslevel = int(_is_worth_compressing(start))  # type: ignore[attr-defined]
        return self._zip.open(header, "w")

    def _end_file(self, *, has_changed: bool = False) -> None:
        if self._file is None:
            if has_changed:
                raise BadItems("a change of no file")
            return
        path, header = self._file
        (self._contents or self._open(header, b"")).close()
        self._file = self._contents = None
        if has_changed or self._bytes_due:
            self._report.append((path.real, _CHANGED))

    def _write_report(self) -> None:
        name = self._unused(REPORT_NAME, lambda number: REPORT_NAME.replace(".", f"~{number}."))
        with self._open(_header(name, stat.S_IFREG, 0o644, int(time.time())), b"") as report:
            report.write(_REPORT_HEAD.encode())
            for path, what in self._report:
                report.write(f"{path!r}: {what}\n".encode())
        comment = f"Entries that are missing from this archive, or differ in it: {len(self._report):,}."
        self._zip.comment = f"{comment} See {name} in it.".encode()
