"""The `full` recipe, built for real, within a session's default limits and with no network."""

import base64
import io
import os
import tarfile

import pytest
from PIL import Image
from playwright.async_api import expect

from tests.conftest import SHARED
from tests.console.page import Console
from tests.support.browser import browser_page
from tests.support.origin import origin
from tests.support.server import Server

pytestmark = [pytest.mark.thorough, pytest.mark.timeout(600)]

EXTENSION = {
    "pyproject.toml": """
[build-system]
requires = ["setuptools"]
build-backend = "setuptools.build_meta"
[project]
name = "twice"
version = "1.0"
[tool.setuptools]
ext-modules = [{ name = "twice", sources = ["twice.c"] }]
""",
    "twice.c": """
#include <Python.h>
static PyObject *of(PyObject *self, PyObject *number) { return PyNumber_Add(number, number); }
static PyMethodDef methods[] = {{"of", of, METH_O}, {0}};
static PyModuleDef module = {PyModuleDef_HEAD_INIT, "twice", 0, -1, methods};
PyMODINIT_FUNC PyInit_twice(void) { return PyModule_Create(&module); }
""",
}
# The image's own setuptools, as the wheel that pip fetches to build in isolation.
PACK_SETUPTOOLS = """
import importlib.metadata, zipfile
setuptools = importlib.metadata.distribution('setuptools')
with zipfile.ZipFile('/tmp/setuptools.whl', 'w') as wheel:
    for path in setuptools.files:
        if path.locate().is_file(): wheel.write(path.locate(), path)
print(setuptools.version)
"""


@pytest.fixture(scope="module")
def index():
    with origin(named="localhost") as running:
        yield running


@pytest.fixture(scope="module")
def server(tmp_path_factory, index):
    """Its start builds the image, if that is missing or older than its recipe."""
    folder = tmp_path_factory.mktemp("full")
    settings = {"default_image": "full", "pool_size": 0, "use_templates": False, "allow_package_index": True}
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("PIP_")]:
            patch.delenv(name)
        patch.setenv("PIP_CONFIG_FILE", os.devnull)
        patch.setenv("PIP_INDEX_URL", f"{index.url}/simple")
        with Server(folder, **SHARED, **settings) as running:
            yield running


async def run(box, code, *made):
    """Run a cell, which must reach for no network and leave just these files."""
    result = await box.run(code)
    assert (result["status"], result["notes"]) == ("ok", []), result["text"]
    assert sorted(file["path"] for file in result["files"]) == sorted(made)
    return result


async def printed(box, code, *made):
    outputs = (await run(box, code, *made))["outputs"]
    return "".join(output["text"] for output in outputs if output.get("name") == "stdout").strip()


def is_mostly_red(png):
    """Whether red is the commonest colour after the background's."""
    colours = sorted(Image.open(io.BytesIO(png)).convert("RGB").getcolors(1 << 24))
    return (255, 0, 0) in [colour for _, colour in colours[-2:]]


async def test_office_files_become_pdfs_whose_pictures_can_be_read(shared):
    make = """
import docx, openpyxl, pptx
document = docx.Document(); document.add_heading('Invoice 2041'); document.add_paragraph('面积')
document.save('a.docx')
book = openpyxl.Workbook(); book.active.append([6, 7, '=A1*B1']); book.save('b.xlsx')
deck = pptx.Presentation(); deck.slides.add_slide(deck.slide_layouts[0]).shapes.title.text = 'Plan'
deck.save('c.pptx')
!soffice --headless --convert-to pdf a.docx b.xlsx c.pptx
"""
    await run(shared, make, "a.docx", "b.xlsx", "c.pptx", "a.pdf", "b.pdf", "c.pdf")
    words = (await printed(shared, "!for name in a b c; do pdftotext -layout $name.pdf -; done")).split()
    assert words == ["Invoice", "2041", "面积", "6", "7", "42", "Plan"]
    read = "print(pytesseract.image_to_string(pdf2image.convert_from_path('a.pdf')[0]))"
    assert (await printed(shared, f"import pdf2image, pytesseract; {read}")).startswith("Invoice 2041")
    assert await printed(shared, "!pandoc a.docx --to gfm") == "# Invoice 2041\n\n面积"


async def test_pip_builds_a_c_extension_from_an_index(shared, index):
    source = io.BytesIO()
    with tarfile.open(fileobj=source, mode="w:gz") as archive:
        for name, text in EXTENSION.items():
            member = tarfile.TarInfo(f"twice-1.0/{name}")
            member.size, member.mtime = len(text), 10**9
            archive.addfile(member, io.BytesIO(text.encode()))
    wheel = f"setuptools-{await printed(shared, PACK_SETUPTOOLS)}-py3-none-any.whl"
    for name, data in [
        ("twice-1.0.tar.gz", source.getvalue()),
        (wheel, await shared.download("/tmp/setuptools.whl")),
    ]:
        page = f"/simple/{name.partition('-')[0]}/"
        index.pages |= {page: f'<a href="{name}">{name}</a>'.encode(), page + name: data}
    assert (await printed(shared, "%pip install -q twice\nimport twice; print(twice.of(21))")).endswith("42")
    assert f"/simple/setuptools/{wheel}" in [seen.path for seen in index.seen]


async def test_plotly_exports_and_shows_a_picture(shared):
    figure = "fig = px.bar(y=[1, 1], color_discrete_sequence=['red'], title='$x^2$')"
    await run(shared, f"import plotly.express as px; {figure}; fig.write_image('plotly.png')", "plotly.png")
    assert is_mostly_red(await shared.download("plotly.png"))
    [shown] = (await run(shared, "fig.show()"))["outputs"]
    assert shown["data"]["application/vnd.plotly.v1+json"]["data"][0]["type"] == "bar"
    assert is_mostly_red(base64.b64decode(shown["data"]["image/png"]))
    assert await printed(shared, "print(b'data-mml-node=\"msup\"' in fig.to_image('svg'))") == "True"


async def test_altair_exports_and_shows_a_picture(shared):
    chart = "alt.Chart(pd.DataFrame({'a': ['x'], 'b': [1]})).mark_bar(color='red').encode(x='a', y='b')"
    await run(
        shared, f"import altair as alt, pandas as pd; chart = {chart}; chart.save('alt.png')", "alt.png"
    )
    assert is_mostly_red(await shared.download("alt.png"))
    [shown] = (await run(shared, "chart"))["outputs"]
    assert shown["data"]["application/vnd.vegalite.v5+json"]["mark"]["type"] == "bar"
    assert is_mostly_red(base64.b64decode(shown["data"]["image/png"]))


async def test_a_chart_that_cannot_be_drawn_is_still_shown(shared):
    code = (
        "import os, unittest.mock, plotly.express as px\n"
        "with unittest.mock.patch.dict(os.environ, BROWSER_PATH='/none'): px.bar(y=[1]).show()"
    )
    result = await run(shared, code)
    assert "could not be drawn as a picture" in result["text"]
    assert list(result["outputs"][-1]["data"]) == ["application/vnd.plotly.v1+json"]


USES = {
    "make and g++": (
        "%%bash\ncd $(mktemp -d); printf '#include <iostream>\\nint main() { std::cout << 42; }' > a.cc\n"
        "make -s a; ./a",
        "42",
    ),
    "node": ("!node -p 'os.totalmem() / 2 ** 20 + \" \" + os.availableParallelism()'", "2048 1"),
    "npm": (
        "!mkdir /tmp/tiny; cd /tmp/tiny; echo 'exports.n = `42`' > index.js; npm init -y >&2; npm pack >&2; "
        "cd $(mktemp -d); npm install --no-audit /tmp/tiny/*.tgz >&2; node -p 'require(\"tiny\").n'",
        "42",
    ),
    "ffmpeg and OpenCV": (
        "!ffmpeg -v error -f lavfi -i color=white:64x48:5:1 -c:v libx264 /tmp/v.mp4\n"
        "import cv2; video = cv2.VideoCapture('/tmp/v.mp4')\n"
        "print(video.get(cv2.CAP_PROP_FRAME_COUNT), video.read()[1].shape)",
        "5.0 (48, 64, 3)",
    ),
    "graphviz": (
        "import graphviz; print(graphviz.Source('digraph {a -> b}').pipe('svg').count(b'<ellipse'))",
        "2",
    ),
    "xgboost": (
        "import xgboost; model = xgboost.XGBClassifier().fit([[n] for n in range(40)], [0] * 20 + [1] * 20)\n"
        "print(model.predict([[3], [33]]))",
        "[0 1]",
    ),
    "geopandas": (
        "import geopandas as gp; gp.GeoSeries.from_xy([180], [0], crs=4326).to_file('/tmp/p.gpkg')\n"
        "print(round(gp.read_file('/tmp/p.gpkg').to_crs(3857).geometry.x[0]))",
        "20037508",
    ),
    "polars": ("import polars as pl; print(pl.Series([1, 2]).sum(), pl.thread_pool_size())", "3 1"),
    "bokeh": (
        "from bokeh import embed, plotting; plot = plotting.figure(title='Rise'); plot.line([1, 2], [3, 4])\n"
        "print('Rise' in embed.file_html(plot, 'inline'))",
        "True",
    ),
}


@pytest.mark.parametrize("name", USES)
async def test_each_tool_works_and_leaves_nothing_in_the_workspace(shared, name):
    code, expected = USES[name]
    assert await printed(shared, code) == expected


async def test_the_console_draws_this_images_altair_and_bokeh(api):
    box = await api.create(image="full")
    await box.text(
        "import altair as alt, pandas as pd; from bokeh import io, plotting\n"
        "display(alt.Chart(pd.DataFrame({'a': ['x'], 'b': [1]})).mark_bar().encode(x='a', y='b'))\n"
        "plot = plotting.figure(height=200, tooltips='y is @y'); plot.scatter([1], [763], size=150)\n"
        "io.output_notebook(); io.show(plot)"
    )
    async with browser_page() as page:
        with Console(page) as console:
            await console.open(box)
            await expect(console.frame(0, 0).get_by_label("a: x; b: 1")).to_be_visible()
            await console.frame(0, 1).locator(".bk-events").hover()
            await expect(console.frame(0, 1).locator(".bk-tooltip-content")).to_contain_text("y is 763")
