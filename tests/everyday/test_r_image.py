"""The `r` recipe, built for real."""

import base64
import io

import pytest
from PIL import Image

from tests.conftest import SHARED
from tests.support.client import ending, eventually
from tests.support.server import Server

pytestmark = [pytest.mark.thorough, pytest.mark.timeout(400)]

PACKAGE = {
    "DESCRIPTION": "Package: tiny\nVersion: 1.0\nTitle: Tiny\nDescription: Tiny.\nLicense: MIT\n",
    "NAMESPACE": "useDynLib(tiny)\nexport(twice)\n",
    "R/twice.R": "twice <- function(n) .C('twice', as.integer(n), PACKAGE = 'tiny')[[1]]\n",
    "src/twice.c": "void twice(int *n) { *n *= 2; }\n",
}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """Its start builds the image, if that is missing or older than its recipe."""
    settings = {"default_image": "r", "pool_size": 0, "use_templates": False}
    with Server(tmp_path_factory.mktemp("r"), **SHARED, **settings) as running:
        yield running


async def r(box, code):
    return await box.text(code, language="r")


async def test_the_tidyverse_gives_tables_pictures_and_errors(api):
    box = await api.create()
    await box.upload("sales.csv", "city,amount\nKöln,1.5\n北京,2\nKöln,3\n".encode())
    await r(box, "library(tidyverse); sales <- read_csv('sales.csv', show_col_types = FALSE)")
    table = await r(box, "totals <- sales |> summarise(total = sum(amount), .by = city); totals")
    assert "| Köln | 4.5 |\n| 北京 | 2.0 |" in table

    plot = await box.run("ggplot(totals, aes(city, total)) + geom_col(fill = '#ff0000')", language="r")
    [output] = plot["outputs"]
    picture = Image.open(io.BytesIO(base64.b64decode(output["data"]["image/png"]))).convert("RGB")
    assert max(picture.getcolors(1 << 24))[1] == (255, 0, 0)
    assert plot["files"] == []

    failed = await box.run("stop('no such city')", language="r")
    assert (failed["status"], "no such city" in failed["error"]["evalue"]) == ("error", True)
    assert await r(box, "parallel::detectCores()") == "[1] 1"


async def test_an_installed_package_and_variables_last(api):
    box = await api.create()
    for name, text in PACKAGE.items():
        await box.upload(f"/tmp/tiny/{name}", text.encode())
    install = "install.packages('/tmp/tiny', repos = NULL, type = 'source'); k <- tiny::twice(21)"
    installed = await box.run(install, language="r")
    assert (installed["status"], installed["files"]) == ("ok", []), installed["text"]

    endless = await box.run("cat(file = '/tmp/begun'); repeat Sys.sleep(0.01)", language="r", wait=False)

    async def has_begun():
        return (await box.file("GET", "/tmp/begun")).status == 200

    await eventually(has_begun)
    await box.post("/interrupt")
    assert ending(await box.wait(endless)) == ("interrupted", None, False)

    await box.post("/hibernate")
    fork = await box.fork()
    assert await r(fork, "k <- k + 1; k") == "[1] 43"
    assert await r(box, "k") == "[1] 42"
    assert (await fork.command("Rscript", "-e", "cat(tiny::twice(4))"))["stdout"] == "8"
