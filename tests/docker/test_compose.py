import json
import os
import socket
from types import SimpleNamespace

import pytest

from tests.support import docker
from tests.support.client import connect
from tests.support.main_job import analyse_the_penguins
from tests.support.server import ASSETS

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
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    chosen = {"CELLBLOCK_PORT": str(port), "ASSETS": str(ASSETS)}
    files = [f"--file={name}" for name in OVERRIDES]

    def run(*arguments):
        project = f"--project-name=cellblock-test-{port}"
        return docker.run("docker-compose", project, *files, *arguments, env=os.environ | chosen)

    run.server = SimpleNamespace(url=f"http://127.0.0.1:{port}")
    yield run
    print(run("logs"))
    run("down", "--volumes")


async def test_compose_up_serves_the_main_job_and_a_new_container_wakes_its_sessions(compose):
    compose("up", "--wait")
    token = compose("exec", "cellblock", "cat", "/data/operator-token").strip()
    assert token in compose("logs")
    async with connect(compose.server, token) as api:
        await analyse_the_penguins(api)
        box = await api.create()
        await box.text("kept = 7")
        compose("up", "--wait", "--force-recreate")
        assert await box.text("kept") == "7"
        await box.request("DELETE")
