"""Pictures are measured by their headers, and left out with a reason if the sandbox cannot scale them."""

import io
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from interpreter import kernels
from interpreter.api.tools import image_headers, images
from interpreter.sessions.files import NotScaled


def picture(kind, mode="RGB", size=(31, 17), **options):
    Image.new(mode, size).save(encoded := io.BytesIO(), kind, **options)
    return encoded.getvalue()


TURNED = Image.Exif()
TURNED[274] = 8
ANIMATED = {"save_all": True, "append_images": [Image.new("RGB", (31, 17), "red")]}
SAMPLES = [
    *((picture(kind), True) for kind in ("PNG", "JPEG", "GIF", "WEBP")),
    (picture("JPEG", progressive=True), True),
    (picture("WEBP", lossless=True), True),
    (picture("WEBP", "RGBA"), True),
    (picture("PNG", "I;16"), False),
    (picture("JPEG", "CMYK"), False),
    *((picture(kind, exif=TURNED), False) for kind in ("JPEG", "WEBP")),
    *((picture(kind, **ANIMATED), False) for kind in ("GIF", "WEBP")),
]


def test_headers_give_the_size_and_whether_a_picture_needs_converting():
    assert [image_headers.read(data) for data, _ in SAMPLES] == [
        (31, 17, plain, True) for _, plain in SAMPLES
    ]


@given(st.sampled_from(SAMPLES[:7]), st.integers(0, 999), st.binary(max_size=20))
def test_a_cut_picture_is_never_taken_for_whole_and_damage_never_raises(sample, position, noise):
    data = sample[0]
    position %= len(data) - 12
    header = image_headers.read(data[:position])
    assert header is None or not header.is_whole
    image_headers.read(data[:position] + noise + data[position:])


def test_the_scaler_says_when_there_is_no_pillow():
    script = Path(kernels.__file__).with_name("scale_picture.py")
    argv = [sys.executable, "-I", "-S", script, "10", "9999", str(2**30)]
    ended = subprocess.run(argv, input=picture("PNG"), capture_output=True)
    assert (ended.returncode, ended.stdout) == (1, b"this session's image has no Pillow\n")


class Sandbox:
    def __init__(self, answer):
        self.answer = answer

    async def scale_picture(self, *_):
        if isinstance(self.answer, Exception):
            raise self.answer
        return self.answer


@pytest.mark.parametrize(
    ("answer", "reason"),
    [
        (NotScaled("this session's image has no Pillow"), "has no Pillow"),
        (picture("PNG", "1", (2001, 1)), "no usable picture"),
    ],
    ids=["refuses", "lies"],
)
async def test_only_a_picture_that_fits_survives_a_failure_to_scale(answer, reason):
    gallery = images.Gallery(Sandbox(answer))
    await gallery.add(picture("PNG", "1", (1, 2001)))
    await gallery.add(picture("JPEG", exif=TURNED))
    assert [image.mime_type for image in gallery.shown] == ["image/jpeg"]
    [notice] = gallery.notices
    assert notice.startswith("Images not shown: 1. One of 1x2001") and reason in notice
