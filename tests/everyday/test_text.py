"""What a model reads of real cells and commands, through the tools."""

import base64
import io
import re
import struct
import urllib.request
import zlib

import pytest
from PIL import Image

from tests.support.client import SMALL


async def call(box, tool, **arguments):
    return (await box.request("POST", f"/tools/{tool}", arguments)).expect(200)


async def text_of(box, code, **arguments):
    return (await call(box, "run_code", code=code, **arguments))["text"]


def opened(image):
    return Image.open(io.BytesIO(base64.b64decode(image["data"])))


async def test_tables_and_formulas(shared):
    await shared.text(
        "import pandas as pd; from IPython.display import *\n"
        "sales = pd.DataFrame({'k': ['a', 'a'], 'j': ['x|y', 'z'], 'v': [1.25, None]}).set_index(['k', 'j'])"
    )
    head = "| k | j | v |\n| --- | --- | --- |\n"
    assert await shared.text("sales") == head + "| a | x\\|y | 1.25 |\n| a | z | NaN |"
    styled = await shared.text("sales.style.format(precision=1, na_rep='')")
    assert styled == head + "| a | x\\|y | 1.2 |\n| a | z |  |"
    cut = await shared.text("pd.DataFrame(0, range(1000), range(30))")
    assert cut.endswith("|\n\n1000 rows × 30 columns")
    shown = await shared.text(
        r"display(Markdown('# *T*'), Latex(r'$\alpha_1$'), Math('x^2'), "
        "JSON({'a': 'é'}), HTML('<h2>a_b</h2>'))"
    )
    assert shown == '# *T*\n$\\alpha_1$\n$\\displaystyle x^2$\n{"a":"é"}\n## a_b'


async def test_warnings_never_push_out_answers(shared):
    result = await shared.run(
        """
import warnings
with warnings.catch_warnings(action='always'):
    for n in range(4000):
        warnings.warn(f'Glyph {n} is missing. ' + 'Try another font. ' * 20)
        if n % 1000 == 500: print('answer', n)"""
    )
    assert result["truncated"]
    assert re.findall(r"answer (\d+)", result["text"]) == ["500", "1500", "2500", "3500"]
    assert "[Left out 3,999 more like: UserWarning: Glyph 0 is missing" in result["text"]
    assert len(result["text"]) < 1000

    flood = "yes 'same old' | head -100000"
    assert (await call(shared, "run_command", command=f"{flood}; echo 42; {flood}"))["text"] == (
        "same old\n[The line above came 100,000 times in a row]\n42\n"
        "same old\n[The line above came 100,000 times in a row]\n"
    )


@pytest.mark.parametrize(("tool", "argument"), [("run_code", "code"), ("run_command", "command")])
async def test_read_output_goes_on_where_text_with_repeats_was_cut(shared, tool, argument):
    script = "printf 'same old\\n%.0s' {1..20000}; seq 0 5999"
    arguments = {argument: script} | ({"language": "bash"} if tool == "run_code" else {})
    text = (await call(shared, tool, **arguments))["text"]
    job_id, offset = re.search(r'read_output with id "(.+)" and offset (\d+)', text).groups()
    whole = text[: int(offset)]
    while offset:
        page = await call(shared, "read_output", id=job_id, offset=int(offset))
        piece, _, remark = page["text"].rpartition("\n[")
        whole, offset = whole + piece, re.match(r"(?:To go on, use offset )?(\d*)", remark)[1]
    assert whole.splitlines() == [
        "same old",
        "[The line above came 20,000 times in a row]",
        *map(str, range(6000)),
    ]


async def test_tracebacks_have_the_users_lines_and_none_of_ours(shared):
    result = await shared.run("import json\ndef load(text):\n    return json.loads(text)\nload('{')")
    assert re.fullmatch(
        r"Traceback \(most recent call last\):\n"
        r"  Cell In\[\d+\], line 4\n    load\('\{'\)\n"
        r"  Cell In\[\d+\], line 3, in load\(text\)\n    return json.loads\(text\)\n"
        r"  \[2 library frames\]\n  File .*/json/decoder.py:\d+, in .*\n    .*\nJSONDecodeError: .*",
        result["text"],
    ), result["text"]
    assert "\x1b[" in "".join(result["error"]["traceback"])
    for code, message in [
        ("input()", "StdinNotImplementedError"),
        ("import sys; sys.stdout.write(5)", "TypeError"),
        ("raise ExceptionGroup('both', [KeyError('k'), OSError('o')])", "OSError: o"),
    ]:
        text = (await shared.run(code))["text"]
        assert code in text and message in text
        assert not re.search(r"/opt/cellblock|-packages/(IPython|ipykernel)", text), text


async def test_hints_name_the_sandbox_only_where_it_is_the_cause(api):
    box = await api.create(limits=SMALL)
    for code, language, hint in [
        ("import fitz", "python", "The package fitz is not in this image, but Python has pypdf"),
        ("!python3 -c 'import xlwt'", "python", "Python has openpyxl and xlsxwriter. `%pip install` cannot"),
        (
            "import subprocess; subprocess.run(['ffmpeg'])",
            "python",
            "The program ffmpeg is not in",
        ),
        ("open('/usr/out.txt', 'w')", "python", "Only /workspace, /tmp and /dev/shm can be written"),
        ("open('/outputs/out.txt', 'w')", "python", "Only /workspace, /tmp and /dev/shm can be written"),
        ("import socket; socket.gethostbyname('host.invalid')", "python", "no network of its own"),
        ("mkdir /data", "bash", "Only /workspace, /tmp and /dev/shm can be written"),
        ("head -c 40M /dev/zero > /tmp/big; rm /tmp/big", "bash", "32 MB each (disk_mb)"),
    ]:
        assert hint in await text_of(box, code, language=language)
    assert "The program tesseract" in (await call(box, "run_command", command="tesseract | cat"))["text"]
    assert "The program pandoc" in (await box.command("pandoc"))["notes"][0]

    await box.upload(
        "old.log", b"bash: foo: command not found\nOSError: [Errno 28] No space left on device\n"
    )
    for code in ("import my_helpers", "print(open('old.log').read())", "!cat old.log", "open('missing')"):
        assert (await box.run(code))["notes"] == []


async def test_links_go_to_what_the_user_asked_for(box):
    script = (
        "git init -q . && mkdir -p node_modules/a out/final && touch node_modules/a/{1..1100}.js && "
        "touch chart{1..12}.png out/final/report.pdf"
    )
    result = await call(box, "run_command", command=script)
    paths = [link["path"] for link in result["links"]]
    assert paths[0] == "out/final/report.pdf"
    assert len(paths) == 10 and all(path.startswith("chart") for path in paths[1:])
    assert result["text"].startswith("[Files: created out/final/report.pdf (0 bytes); created chart1.png")
    assert re.search(r"; \d+ in node_modules/", result["text"])
    assert result["text"].endswith("[Files with no link here: 3. Zip them for one link]")


async def test_a_figure_that_needs_a_browser_gives_a_link_and_advice(shared):
    code = "import plotly.graph_objects as go; go.Figure(go.Bar(x=['apples'], y=[3])).show()"
    result = await call(shared, "run_code", code=code)
    assert "draw it with matplotlib" in result["text"] and "fig.write_html" in result["text"]
    with urllib.request.urlopen(result["links"][0]["url"]) as response:
        page = response.read().decode()
    assert "Plotly.newPlot" in page and '"apples"' in page


PICTURES = """
from PIL import Image
import os
turned = Image.Exif(); turned[274] = 6
Image.new('RGB', (9000, 600), 'red').save('wide.jpg')
Image.new('RGB', (40, 20), 'red').save('turned.jpg', exif=turned)
Image.new('CMYK', (40, 20), (0, 255, 255, 0)).save('cmyk.jpg')
Image.new('I;16', (3000, 30), 40000).save('deep.png')
Image.new('RGBA', (30, 3000), (255, 0, 0, 128)).save('clear.webp', lossless=True)
Image.new('RGB', (2500, 50), 'red').save('wide.gif')
Image.frombytes('RGB', (1200, 1200), os.urandom(3 * 1200**2)).save('noise.png', compress_level=0)
Image.new('RGB', (4000, 100), 'red')"""


async def test_pictures_are_made_to_fit_and_outputs_keep_the_original(box):
    result = await call(box, "run_code", code=PICTURES)
    assert opened(result["images"][0]).size == (2000, 50)
    assert "[Shown at 2000x50, scaled from 4000x100]" in result["text"]
    # A file in the workspace must not get to run when a picture is only looked at.
    site = await box.text("import site; print(site.getusersitepackages())")
    await box.upload(f"{site}/usercustomize.py", b"raise SystemExit(3)")
    for path, size, mode, pixel in [
        ("wide.jpg", (2000, 133), "RGB", (255, 0, 0)),
        ("turned.jpg", (20, 40), "RGB", (255, 0, 0)),
        ("cmyk.jpg", (40, 20), "RGB", (255, 0, 0)),
        ("deep.png", (2000, 20), "L", 255),
        ("clear.webp", (20, 2000), "RGBA", (255, 0, 0, 128)),
        ("wide.gif", (2000, 40), "RGB", (255, 0, 0)),
        ("noise.png", (1200, 1200), "RGB", None),
    ]:
        [image] = (await call(box, "read_file", path=path))["images"]
        picture = opened(image)
        assert (picture.size, picture.mode) == (size, mode), path
        assert len(image["data"]) <= 5_000_000 and Image.MIME[picture.format] == image["mime_type"]
        assert pixel is None or picture.getpixel((5, 5)) == pytest.approx(pixel, abs=3), path

    [cell, _] = (await box.get("/executions"))["items"]
    assert opened({"data": cell["outputs"][0]["data"]["image/png"]}).size == (4000, 100)
    assert (await box.get("/commands"))["items"] == []

    noise = await box.download("noise.png")
    header = b"IHDR" + struct.pack(">II", 60_000, 60_000) + noise[24:29]
    await box.upload("vast.png", noise[:12] + header + struct.pack(">I", zlib.crc32(header)) + noise[33:])
    await box.upload("cut.png", noise[:9999])
    for path, reason in [("vast.png", "too little free memory"), ("cut.png", "truncated")]:
        result = await call(box, "read_file", path=path)
        assert (result["images"], reason in result["text"]) == ([], True), result["text"]
    assert await box.text("turned[274]") == "6"
