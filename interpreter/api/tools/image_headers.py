"""Reads a picture's format and size from its header. The server never decodes one: it is outside gVisor."""

import re
import struct
from typing import NamedTuple

_SIGNATURES = {
    "image/png": rb"\x89PNG\r\n\x1a\n.{4}IHDR.{8}",
    "image/jpeg": rb"\xff\xd8\xff",
    "image/gif": rb"GIF8[79]a.{4}",
    "image/webp": rb"RIFF.{4}WEBP",
}
MIME_TYPES = tuple(_SIGNATURES)
# EXIF's orientation, in either byte order, with any value but "upright".
_TURNED = re.compile(rb"\x01\x12\0\x03\0\0\0\x01\0[\x02-\x08]|\x12\x01\x03\0\x01\0\0\0[\x02-\x08]\0")
_JPEG_FRAMES = set(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
_MAX_JPEG_SEGMENTS = 500
_MAX_GIF_STEPS = 20_000


class Header(NamedTuple):
    """What a picture says of itself."""

    width: int
    height: int
    is_plain: bool
    """Whether it is one upright frame, in RGB or grey, of up to 8 bits a channel."""
    is_whole: bool = True
    """Whether it has the end that its format requires."""


def mime_type_of(data: bytes) -> str | None:
    """Return the MIME type that an image's first bytes show, or None if it is no supported image."""
    return next((kind for kind, start in _SIGNATURES.items() if re.match(start, data, re.DOTALL)), None)


def read(data: bytes) -> Header | None:
    """Read a picture's header. Return None if it is damaged, or of no supported format."""
    readers = {"image/png": _png, "image/jpeg": _jpeg, "image/gif": _gif, "image/webp": _webp}
    try:
        return readers[kind](data) if (kind := mime_type_of(data)) else None
    except struct.error:
        return None


def _png(data: bytes) -> Header:
    width, height, depth = struct.unpack_from(">IIB", data, 16)
    return Header(width, height, depth <= 8, is_whole=data.rfind(b"IEND") > 0)


def _gif(data: bytes) -> Header:
    def palette_bytes(flags: int) -> int:
        return 6 << (flags & 7) if flags & 0x80 else 0

    width, height, flags = struct.unpack_from("<HHB", data, 6)
    position, frames, is_in_block = 13 + palette_bytes(flags), 0, False
    for _ in range(_MAX_GIF_STEPS):
        if position >= len(data) or frames > 1 or (not is_in_block and data[position] == ord(";")):
            return Header(width, height, frames == 1, is_whole=position < len(data))
        if is_in_block:
            position, is_in_block = position + 1 + data[position], bool(data[position])
        elif data[position] == ord(","):
            [flags] = struct.unpack_from("B", data, position + 9)
            position, frames, is_in_block = position + 11 + palette_bytes(flags), frames + 1, True
        else:
            position, is_in_block = position + 2, True
    return Header(width, height, is_plain=False)


def _jpeg(data: bytes) -> Header | None:
    position, is_turned = 2, False
    for _ in range(_MAX_JPEG_SEGMENTS):
        start, marker, length = struct.unpack_from(">BBH", data, position)
        if start != 0xFF:
            break
        if marker in _JPEG_FRAMES:
            depth, height, width, channels = struct.unpack_from(">BHHB", data, position + 4)
            is_plain = depth == 8 and channels in (1, 3) and not is_turned
            return Header(width, height, is_plain, is_whole=data.rfind(b"\xff\xd9") > position)
        is_turned |= marker == 0xE1 and bool(_TURNED.search(data, position, position + length))
        position += 1 if marker == 0xFF else 2 + length
    return None


def _webp(data: bytes) -> Header | None:
    size, kind = struct.unpack_from("<I4x4s", data, 4)
    is_whole = len(data) >= size + 8
    if kind == b"VP8 ":
        width, height = struct.unpack_from("<HH", data, 26)
        return Header(width & 0x3FFF, height & 0x3FFF, True, is_whole)
    if kind == b"VP8L":
        [bits] = struct.unpack_from("<I", data, 21)
        return Header((bits & 0x3FFF) + 1, (bits >> 14 & 0x3FFF) + 1, True, is_whole)
    if kind == b"VP8X":
        flags, *sides = struct.unpack_from("<B3x3s3s", data, 20)
        width, height = (int.from_bytes(side, "little") + 1 for side in sides)
        is_animated, has_exif = flags & 0x02, flags & 0x08
        return Header(width, height, not is_animated and not (has_exif and _TURNED.search(data)), is_whole)
    return None
