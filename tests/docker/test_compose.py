import json
import os
import socket
from types import SimpleNamespace

import pytest

from tests.support import docker
from tests.support.client import connect
from tests.support.jupyter import channels
from tests.support.main_job import analyse_the_penguins
from tests.support.server import ASSETS
from tests.support.volumes import new_volume

pytestmark = [pytest.mark.docker, pytest.mark.timeout(600)]
OVERRIDES = ("docker-compose.yml", "tests/docker/compose.override.yml", "tests/docker/compose.assets.yml")


def test_every_port_is_on_loopback_and_only_the_default_server_starts():
    def services(*options):
        return json.loads(docker.run("docker-compose", *options, "config", "--format=json"))["services"]

    assert list(services()) == ["cellblock"]
    everything = services("--profile=*")
    addresses = [port["host_ip"] for one in everything.values() for port in one.get("ports", ())]
    assert addresses == ["127.0.0.1"] * 5
    privileged = {name for name, one in everything.items() if one.get("privileged") or one.get("cap_add")}
    assert privileged == {"cellblock", "node-1", "node-2"}


@pytest.fixture
def compose(server_image):
    with socket.create_server(("127.0.0.1", 0)) as free, socket.create_server(("127.0.0.1", 0)) as other:
        port, lab_port = free.getsockname()[1], other.getsockname()[1]
    chosen = {"CELLBLOCK_PORT": str(port), "CELLBLOCK_LAB_PORT": str(lab_port), "ASSETS": str(ASSETS)}
    chosen["CELLBLOCK_BASE_IMAGE"] = docker.BASE
    files = [f"--file={name}" for name in OVERRIDES]

    def run(*arguments):
        project = f"--project-name=cellblock-test-{port}"
        return docker.run("docker-compose", project, *files, *arguments, env=os.environ | chosen)

    run.server = SimpleNamespace(url=f"http://127.0.0.1:{port}")
    run.lab = SimpleNamespace(url=f"http://127.0.0.1:{lab_port}")
    yield run
    print(run("--profile=lab", "logs"))
    run("--profile=lab", "down", "--volumes")


@pytest.mark.thorough
async def test_compose_up_serves_the_main_job_and_a_new_container_wakes_its_sessions(compose):
    compose("up", "--wait")
    token = compose("exec", "cellblock", "cat", "/data/operator-token").strip()
    assert token in compose("logs")
    async with connect(compose.server, token) as api:
        await analyse_the_penguins(api)
        box = await (volume := await new_volume(api)).box()
        await box.text(f"kept = 7; file = open('{volume.mounted_at}/log', 'wb', buffering=0)")
        compose("up", "--wait", "--force-recreate")
        assert await box.text("file.write(b'1'); kept") == "7"
        assert await volume.download("log") == b"1"
        await box.request("DELETE")


@pytest.mark.thorough
async def test_the_lab_profile_serves_a_session_with_the_examples_under_a_token_of_its_own(compose):
    compose("build", "lab")
    compose("--profile=lab", "up", "--wait")
    operator_token = compose("exec", "cellblock", "cat", "/data/operator-token").strip()
    lab_token = compose("exec", "lab", "cat", ".lab-token").strip()
    async with connect(compose.lab, lab_token) as lab, connect(compose.server, operator_token) as api:
        page = await lab.request("GET", "/lab")
        assert page.status == 200 and operator_token.encode() not in page.body
        assert (await lab.request("GET", "/lab/extensions/cellblock/static/plugins.js")).status == 200
        start = await lab.request("GET", "/", allow_redirects=False)
        assert start.headers["Location"].startswith("/lab/tree/notebooks")
        listing = (await lab.request("GET", "/api/contents/notebooks")).expect(200)["content"]
        assert [item["name"] for item in listing] == ["examples"]
        started = await lab.request("POST", "/api/kernels", {"path": "notebooks/examples"})
        kernel_id = started.expect(201)["id"]
        async with channels(lab, kernel_id) as kernel:
            await kernel.run("import shutil; kept = 7; shutil.move('limits.ipynb', '../mine.ipynb')")
        assert (await api.request("GET", "/v1/volumes/notebooks/files/mine.ipynb")).status == 200

        compose("--profile=lab", "up", "--wait", "--force-recreate")
        assert (await lab.request("GET", "/api/contents/notebooks/examples/limits.ipynb")).status == 404
        async with channels(lab, kernel_id) as kernel:
            assert (await kernel.run("kept")).value == "7"

        (await api.request("DELETE", "/v1/sessions/lab")).expect(204)
        compose("--profile=lab", "up", "--wait", "--force-recreate")
        assert (await lab.request("GET", "/api/contents/notebooks/mine.ipynb")).status == 200
