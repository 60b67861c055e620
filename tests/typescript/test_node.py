"""The packed SDK in Node.js. The scenarios are in consumer/."""

import asyncio
import base64
import io
import json
import zipfile

import pytest
from PIL import Image

import interpreter
from interpreter.client import tool_formats
from interpreter.models import Tool, ToolResult
from tests.support.client import SMALL
from tests.support.main_job import PENGUINS
from tests.typescript.project import scenarios

# Building the project takes too long for `make test`.
pytestmark = [pytest.mark.slow, pytest.mark.any_runsc]


def test_the_package_is_small_and_depends_on_nothing(project):
    installed = project.folder / "node_modules"
    assert [path.name for path in installed.iterdir() if not path.name.startswith(".")] == ["cellblock"]
    manifest = json.loads((installed / "cellblock/package.json").read_text())
    assert manifest["version"] == interpreter.__version__
    assert not {"dependencies", "peerDependencies", "optionalDependencies"} & manifest.keys()
    assert {path.name for path in (installed / "cellblock").iterdir()} == {
        "LICENSE",
        "README.md",
        "dist",
        "package.json",
    }


async def test_the_main_job(project, api):
    made = await project.run(api.server, "main-job", "analyseThePenguins", PENGUINS=PENGUINS)
    plot = Image.open(io.BytesIO(base64.b64decode(made["plot"])))
    assert (plot.format, plot.width > 300) == ("PNG", True)
    with zipfile.ZipFile(io.BytesIO(base64.b64decode(made["zip"]))) as archive:
        assert archive.read("penguins.csv") == PENGUINS.read_bytes()


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.root] * (name == "volumes")) for name in scenarios("tour")]
)
async def test_the_tour(project, api, name):
    await project.run(api.server, "tour", name)


@pytest.mark.parametrize("name", scenarios("node-only"))
async def test_what_only_node_can_do(project, api, name):
    await project.run(api.server, "node-only", name)


async def test_terminals_with_the_websocket_of_node_itself(project, api):
    """It is there by default from Node.js 22."""
    await project.run(api.server, "tour", "terminals", NODE_OPTIONS="--experimental-websocket")


@pytest.mark.in_memory
@pytest.mark.parametrize("name", scenarios("faults"))
async def test_faults_between_client_and_server(project, server, name):
    await project.run(server, "faults", name)


@pytest.mark.parametrize("name", scenarios("units"))
async def test_with_no_server(project, name):
    await project.run(None, "units", name)


@pytest.mark.parametrize("how", ["kill", pytest.param("stop", marks=pytest.mark.thorough)])
async def test_a_restart_in_mid_cell_goes_unnoticed(project, own_server, how):
    server = (await own_server(limits_profiles=json.dumps([SMALL]))).server
    steps = {"stop": getattr(server, how), "start": server.start}
    await project.run(server, "restart", "inMidCell", lambda step: asyncio.to_thread(steps[step]))


@pytest.mark.thorough
@pytest.mark.root
@pytest.mark.timeout(500)
@pytest.mark.parametrize("name", scenarios("long"))
async def test_at_length(project, own_server, name):
    await project.run((await own_server()).server, "long", name)


async def test_tools_and_results_have_the_python_sdks_formats(project):
    tool = Tool(name="run_code", description="Runs.", input_schema={"type": "object"}, is_read_only=False)
    picture = {"mime_type": "image/png", "data": "AAAA"}
    results = [
        ToolResult(text="drawn", images=[picture], is_error=True),
        ToolResult(text=" \n"),
        ToolResult(text="failed", is_error=True),
    ]
    given = {"tool": tool.model_dump(), "results": [result.model_dump() for result in results]}
    made = await project.run(None, "formats", "inEachFormat", GIVEN=json.dumps(given))
    assert len(made) == 3
    for vendor, (definitions, messages) in made.items():
        outcomes = [(tool_formats.ToolCall(vendor, f"{at}", "", {}), each) for at, each in enumerate(results)]
        assert definitions == [tool_formats.definition(tool, vendor)]
        assert messages == tool_formats.messages(outcomes)


async def test_the_examples_in_the_docs(project, api):
    examples = sorted(project.folder.glob("example-*.js"))
    assert examples
    for example in examples:
        process = await project.start(api.server, example)
        await process.communicate()
        assert process.returncode == 0, example.read_text()
