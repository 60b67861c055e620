"""Selection of the images that a model's API accepts. One bad image would have a whole request refused."""

import base64
import binascii
import re
import struct
from collections.abc import Iterable

from interpreter.common import limits
from interpreter.models import ToolImage
from interpreter.sessions.messages import Json

_SIGNATURES = {
    "image/png": rb"\x89PNG\r\n\x1a\n.{4}IHDR.{8}",
    "image/jpeg": rb"\xff\xd8\xff",
    "image/gif": rb"GIF8[79]a.{4}",
    "image/webp": rb"RIFF.{4}WEBP",
}
MAX_BYTES = limits.MAX_TOOL_IMAGE_CHARS // 4 * 3
LIMITS_NOTICE = (
    f"Up to {limits.MAX_TOOL_IMAGES} are shown, as PNG, JPEG, GIF or WebP, each of up to "
    f"{MAX_BYTES:,} bytes and {limits.MAX_TOOL_IMAGE_SIDE:,} pixels a side."
)


def mime_type_of(data: bytes) -> str | None:
    """Return the MIME type that an image's first bytes show, or None if it is no supported image."""
    return next((kind for kind, start in _SIGNATURES.items() if re.match(start, data, re.DOTALL)), None)


def _dimensions(kind: str, data: bytes) -> tuple[int, ...]:
    """Return the width and height of a PNG or GIF. Other formats are not measured."""
    if kind == "image/png":
        return struct.unpack_from(">II", data, 16)
    return struct.unpack_from("<HH", data, 6) if kind == "image/gif" else ()


def as_tool_image(data: bytes) -> ToolImage | None:
    """Encode an image for a model, or return None if its format or size is not accepted."""
    if (kind := mime_type_of(data)) is None or len(data) > MAX_BYTES:
        return None
    if not all(0 < side <= limits.MAX_TOOL_IMAGE_SIDE for side in _dimensions(kind, data)):
        return None
    return ToolImage(mime_type=kind, data=base64.b64encode(data).decode())


def select_from_outputs(outputs: Iterable[Json]) -> tuple[list[ToolImage], int]:
    """Return the images to show from a cell's outputs, and the number that were left out."""
    shown: list[ToolImage] = []
    left_out = 0
    for data in (output.get("data", {}) for output in outputs):
        # SymPy and the like add a picture of what their text already says.
        if "text/latex" in data or not any(kind.startswith("image/") for kind in data):
            continue
        if len(shown) < limits.MAX_TOOL_IMAGES and (image := _decode_image(data)):
            shown.append(image)
        else:
            left_out += 1
    return shown, left_out


def _decode_image(data: Json) -> ToolImage | None:
    encoded = next((data[kind] for kind in _SIGNATURES if kind in data), "")
    try:
        return as_tool_image(binascii.a2b_base64(encoded))
    except ValueError:
        return None
