"""Rewrites a picture for a model's API: `python3 -I scale_picture.py SIDE BYTES MEMORY [PATH]`.

It runs as the user. The picture comes from the file, or else from stdin, and goes to stdout. On a failure,
stdout has the reason instead.
"""

import io
import resource
import sys
from typing import Any

_FORMATS = ("PNG", "JPEG", "GIF", "WEBP")
_JPEG_QUALITIES = (90, 75, 50)


def _load(source: Any, side: int) -> Any:
    """Decode the first frame: upright, at most `side` pixels a side, with 8 bits a channel."""
    from PIL import Image, ImageOps

    # The limit on memory bounds the pixels.
    Image.MAX_IMAGE_PIXELS = None
    picture: Any = Image.open(source, formats=_FORMATS)
    # A JPEG can be decoded at a half, a quarter or an eighth of its size.
    scale = min(1, side / max(picture.size))
    picture.draft(None, tuple(max(1, round(length * scale)) for length in picture.size))
    if picture.mode.startswith("I"):
        picture = picture.convert("I")
        # Many cameras and scanners use only the low bits.
        factor = 255 / max(255, picture.getextrema()[1])
        picture = picture.point(lambda value: value * factor).convert("L")
    elif "transparency" in picture.info or picture.mode not in ("L", "RGB", "RGBA"):
        has_alpha = "transparency" in picture.info or picture.mode.endswith("A")
        picture = picture.convert("RGBA" if has_alpha else "L" if picture.mode == "1" else "RGB")
    picture.thumbnail((side, side), Image.Resampling.LANCZOS)
    picture = ImageOps.exif_transpose(picture)
    picture.info.clear()
    return picture


def _encode(picture: Any, max_bytes: int, *, is_photo: bool) -> bytes:
    """Encode a picture as PNG, or as JPEG if it is a photograph or the PNG is too large."""
    from PIL import Image

    if not is_photo:
        picture.save(encoded := io.BytesIO(), "PNG", compress_level=3)
        if encoded.tell() <= max_bytes:
            return encoded.getvalue()
    if picture.mode == "RGBA":
        picture = Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture).convert("RGB")
    for quality in _JPEG_QUALITIES:
        picture.save(encoded := io.BytesIO(), "JPEG", quality=quality)
        if encoded.tell() <= max_bytes:
            break
    return encoded.getvalue()


def main() -> str | None:
    """Write the picture, or return why not."""
    side, max_bytes, memory = map(int, sys.argv[1:4])
    resource.setrlimit(resource.RLIMIT_AS, (memory, memory))
    try:
        with open(sys.argv[4], "rb") if sys.argv[4:] else io.BytesIO(sys.stdin.buffer.read()) as source:  # noqa: PTH123
            is_photo = source.read(2) == b"\xff\xd8"
            sys.stdout.buffer.write(_encode(_load(source, side), max_bytes, is_photo=is_photo))
    except ModuleNotFoundError:
        return "this session's image has no Pillow"
    except (MemoryError, ImportError):
        return "the session has too little free memory"
    except Exception as error:
        return f"it cannot be decoded ({str(error).partition(' <')[0][:100]})"
    return None


if __name__ == "__main__" and (reason := main()):
    print(reason)
    sys.exit(1)
