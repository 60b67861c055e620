"""Gives a model only pictures that its API accepts. One bad picture would have a whole request refused."""

import base64
import binascii
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from interpreter.api.tools import image_headers
from interpreter.common import limits
from interpreter.models import ToolImage
from interpreter.sessions.files import Files, NotScaled
from interpreter.sessions.messages import Json
from interpreter.sessions.results.displays import image_type
from interpreter.sessions.results.terminal import strip_codes

MAX_BYTES = limits.MAX_TOOL_IMAGE_CHARS // 4 * 3
_EMBEDDED = re.compile(r"""(?:src=["']|\]\()data:image/(?:png|jpeg|gif|webp);base64, ?([A-Za-z0-9+/=\n]+)""")


@dataclass
class Gallery:
    """The pictures of one tool result, and what to say of those that were changed or left out."""

    files: Files
    shown: list[ToolImage] = field(default_factory=list)
    _changes: list[str] = field(default_factory=list)
    _reasons: list[str] = field(default_factory=list)
    _scalings: int = 0

    @property
    def notices(self) -> list[str]:
        reasons = " ".join(list(dict.fromkeys(self._reasons))[:4])
        left_out = [f"Images not shown: {len(self._reasons)}. {reasons}"] if reasons else []
        return [*dict.fromkeys(self._changes), *left_out]

    async def add_outputs(self, outputs: Iterable[Json]) -> None:
        """Add the pictures among a cell's outputs."""
        for encoded in _encoded_pictures(outputs):
            try:
                data = binascii.a2b_base64(encoded) if len(self.shown) < limits.MAX_TOOL_IMAGES else b""
            except ValueError:
                data = b""
            await self.add(data)

    async def add(self, data: bytes, path: str | None = None, size: int | None = None) -> None:
        """Add a picture. With a `path` and its `size`, `data` may be only the start of that file."""
        if max(len(self.shown), self._scalings) >= limits.MAX_TOOL_IMAGES:
            self._reasons.append(f"A call shows up to {limits.MAX_TOOL_IMAGES}: draw several in one figure.")
            return
        if image_headers.mime_type_of(data) is None:
            self._reasons.append("Only PNG, JPEG, GIF and WebP can be shown.")
            return
        header = image_headers.read(data)
        fits = (size or len(data)) <= MAX_BYTES and _fits(header)
        if not (fits and header and header.is_plain):
            try:
                data = await self._scale(data, path, header)
            except NotScaled as error:
                if not fits:
                    self._reasons.append(_explain(header, strip_codes(str(error))))
                    return
        mime_type = image_headers.mime_type_of(data)
        assert mime_type is not None
        self.shown.append(ToolImage(mime_type=mime_type, data=base64.b64encode(data).decode()))

    async def _scale(self, data: bytes, path: str | None, old: image_headers.Header | None) -> bytes:
        self._scalings += 1
        scaled = await self.files.scale_picture(path or data, limits.MAX_TOOL_IMAGE_SIDE, MAX_BYTES)
        new = image_headers.read(scaled)
        if new is None or len(scaled) > MAX_BYTES or not _fits(new):
            raise NotScaled("the sandbox gave back no usable picture")
        if old and max(old[:2]) > max(new[:2]):
            self._changes.append(f"Shown at {new.width}x{new.height}, scaled from {old.width}x{old.height}")
        return scaled


def _fits(header: image_headers.Header | None) -> bool:
    return bool(
        header and header.is_whole and 0 < min(header[:2]) <= max(header[:2]) <= limits.MAX_TOOL_IMAGE_SIDE
    )


def _explain(header: image_headers.Header | None, reason: str) -> str:
    size = f" of {header.width}x{header.height}" if header else ""
    return (
        f"One{size} could not be converted, as {reason}. A whole picture of up to "
        f"{limits.MAX_TOOL_IMAGE_SIDE:,} pixels a side and {MAX_BYTES:,} bytes is shown as it is."
    )


def _encoded_pictures(outputs: Iterable[Json]) -> Iterator[str]:
    """Yield each picture as base64, or as nothing if its format is not one that can be shown."""
    for data in (output.get("data", {}) for output in outputs):
        if image_type(data):
            yield next((data[kind] for kind in image_headers.MIME_TYPES if kind in data), "")
        elif "<script" not in (markup := data.get("text/markdown") or data.get("text/html", "")):
            yield from _EMBEDDED.findall(markup)[: limits.RESULT_OUTPUTS]
