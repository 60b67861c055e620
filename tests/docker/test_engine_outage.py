"""The Docker backend, when its engine dies and comes back."""

import asyncio
import os
import signal
import tempfile
from pathlib import Path

import pytest

from interpreter import settings
from interpreter.sandbox.provision import image_library
from tests.support import docker
from tests.support.client import connect, ending, eventually
from tests.support.server import ASSETS, Server

pytestmark = [pytest.mark.docker, pytest.mark.timeout(600)]


@pytest.fixture
def assets():
    """Assets with only the default image, so that the server collects nothing that other tests need."""
    digest = image_library(settings.load()).ensure("default", print).digest
    with tempfile.TemporaryDirectory(dir=ASSETS) as folder:
        (images := Path(folder, "images")).joinpath("names").mkdir(parents=True)
        # Hard links would change the files' times, and fail the tar of another test that is reading them.
        (images / digest).symlink_to(ASSETS / "images" / digest)
        (images / "names/default").symlink_to(f"../{digest}")
        yield Path(folder)


@pytest.fixture
def own_engine():
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        try:
            docker.run(".ci/engine", "start", folder)
            yield Path(folder)
        finally:
            docker.run(".ci/engine", "stop", folder)


async def test_when_the_engine_goes_away_sandboxes_are_lost_and_all_recovers(assets, own_engine, tmp_path):
    host = f"unix://{own_engine}/docker.sock"
    chosen = {"assets_dir": assets, "pool_size": 0, "collect_after_s": 1}
    with Server(tmp_path, command=None, backend="docker", docker_host=host, **chosen) as server:
        async with connect(server) as api:
            box, sleeper = await asyncio.gather(api.create(), api.create())
            await sleeper.upload("file", b"bytes")
            await sleeper.post("/hibernate")
            running = await box.begin("import time; time.sleep(600)")
            lost = server.container_of(box.id)

            os.kill(int((own_engine / "docker.pid").read_text()), signal.SIGKILL)
            assert ending(await box.wait(running)) == ("killed", "sandbox_lost", True)
            refused = await box.run("1")
            assert ending(refused)[:2] == ("killed", "sandbox_lost")
            assert "Docker engine does not answer" in refused["text"]
            for response in (
                await api.request("POST", "/v1/sessions", {}),
                await sleeper.file("GET", "file"),
            ):
                assert response.refusal == (503, "sandbox_start_failed")

            await asyncio.to_thread(docker.run, ".ci/engine", "start", own_engine)
            await eventually(lambda: lost not in docker.containers_of(server))
            engine = docker.client(host)
            [with_supervisor] = engine.images.list("cellblock-sandbox")
            with_supervisor.remove()
            assert await box.text("1 + 1") == "2"
            assert await sleeper.download("file") == b"bytes"

            [root] = engine.images.list("cellblock-root")
            root.tag("cellblock-root", "0" * 64)
            await eventually(lambda: engine.images.get(root.id).tags == root.tags)
