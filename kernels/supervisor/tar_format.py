"""The headers of a workspace's tar archives: ustar, with pax records for what does not fit in that.

tarfile takes ten times as long for each, which shows with many small files.
"""

import os
import struct
import zlib
from typing import NamedTuple

BLOCK = 512
END = bytes(2 * BLOCK)
FILE, HARD_LINK, SYMLINK, FOLDER, PAX = b"0", b"1", b"2", b"5", b"x"
INCREMENT = "/cellblock/increment/1"
"""The name of an increment's first member. No file can have it, as their paths are relative."""

_NAME_SIZE = 100
_NUMBER_LIMIT = 8**11
# The name; the mode, owner, group, size and time; the checksum; the type; the link's target; the format.
_WRITTEN = struct.Struct("100s48s8sc100s8s247x")
_READ = struct.Struct("100s8s16x12s12s8sc100s")
_MAGIC = b"ustar\x0000"
_BLANK_CHECKSUM = b" " * 8


class Member(NamedTuple):
    """What a header says."""

    path: str
    kind: bytes
    mode: int = 0o644
    size: int = 0
    modified_s: int = 0
    target: str = ""


def padding(size: int) -> int:
    return -size % BLOCK


def _sum(data: bytes) -> int:
    # The low half of an Adler-32 is one more than the sum of the bytes, for up to 256 of them.
    return (zlib.adler32(data) & 0xFFFF) - 1


_FIXED_SUM = _sum(_BLANK_CHECKSUM + _MAGIC)


def _block(name: bytes, kind: bytes, mode: int, size: int, modified_s: int, target: bytes) -> bytes:
    numbers = b"%07o\x000000000\x000000000\0%011o\0%011o\0" % (mode, size, modified_s)
    checksum = _FIXED_SUM + _sum(name + numbers + kind + target)
    return _WRITTEN.pack(name, numbers, b"%06o\0 " % checksum, kind, target, _MAGIC)


def _pax_record(key: bytes, value: bytes) -> bytes:
    rest = b" %s=%s\n" % (key, value)
    # The length counts its own digits.
    length = len(rest) + len(str(len(rest) + len(str(len(rest)))))
    return b"%d%s" % (length, rest)


def header(path: str, kind: bytes, mode: int, size: int, modified_s: int, target: str = "") -> bytes:
    """Return a member's header. Names are kept as the bytes that they are, whether or not those are text."""
    name, link = os.fsencode(path), os.fsencode(target) if target else b""
    records = b""
    if len(name) > _NAME_SIZE:
        records, name = records + _pax_record(b"path", name), name[:_NAME_SIZE]
    if len(link) > _NAME_SIZE:
        records, link = records + _pax_record(b"linkpath", link), link[:_NAME_SIZE]
    if size >= _NUMBER_LIMIT:
        records, size = records + _pax_record(b"size", b"%d" % size), 0
    if not 0 <= modified_s < _NUMBER_LIMIT:
        records, modified_s = records + _pax_record(b"mtime", b"%d" % modified_s), 0
    block = _block(name, kind, mode, size, modified_s, link)
    if not records:
        return block
    return (
        _block(b"@PaxHeader", PAX, 0, len(records), 0, b"") + records + bytes(padding(len(records))) + block
    )


def parse_pax(data: bytes) -> dict[bytes, bytes]:
    """Return the records of a pax header, or raise `ValueError`."""
    records = {}
    while data:
        digits = data[: data.index(b" ")]
        if not len(digits) < (length := int(digits)) <= len(data):
            raise ValueError("a pax record has a wrong length")
        key, _, value = data[len(digits) + 1 : length - 1].partition(b"=")
        records[key], data = value, data[length:]
    return records


def parse_header(block: bytes, records: dict[bytes, bytes]) -> Member:
    """Return what a header block says, with the pax records that came before it, or raise `ValueError`."""
    name, mode, size, modified, checksum, kind, target = _READ.unpack_from(block)
    if _octal(checksum) != _sum(block[:256]) + _sum(block[256:]) - _sum(checksum) + _sum(_BLANK_CHECKSUM):
        raise ValueError("a header has a wrong checksum")
    member = Member(
        os.fsdecode(records.get(b"path") or name.partition(b"\0")[0]).removesuffix("/"),
        kind,
        _octal(mode) & 0o7777,
        int(records[b"size"]) if b"size" in records else _octal(size),
        int(records[b"mtime"].partition(b".")[0]) if b"mtime" in records else _octal(modified),
        os.fsdecode(records.get(b"linkpath") or target.partition(b"\0")[0]),
    )
    if member.size < 0:
        raise ValueError("a member has a negative size")
    return member


def _octal(field: bytes) -> int:
    return int(field.rstrip(b"\0 "), 8)
