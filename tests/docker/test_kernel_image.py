"""An image from the Dockerfile is imported, and used on both backends."""

import asyncio
import os
import signal
import tempfile
from pathlib import Path

import pytest

from interpreter.sandbox.images import recipe
from interpreter.sandbox.images.library import ImageLibrary
from interpreter.sandbox.runsc import binary
from tests.sandbox.test_images import image_command
from tests.support import docker
from tests.support.client import connect, ending, eventually
from tests.support.server import ASSETS, Server

pytestmark = [pytest.mark.docker, pytest.mark.timeout(600)]
# As people's own images have them.
QUIRKS = """FROM cellblock-test-kernel
RUN python3 -m venv --without-pip --system-site-packages /app/env && chmod u+s /bin/sleep \
    && mkdir -p /home/user && echo theirs > /home/user/notes
ENV PATH=/app/env/bin:$PATH GREETING=hello HOME=/nowhere
VOLUME /var/probe
USER nobody
ENTRYPOINT ["false"]
"""


@pytest.fixture
def assets(base_image, once, tmp_path_factory):
    def build_and_import():
        options = ["--network=host", f"--build-arg=BASE={base_image}", "--build-arg=RECIPE=slim"]
        docker.run(
            "docker", "build", *options, "--file=images/kernel.Dockerfile", "--tag=cellblock-test-kernel", "."
        )
        docker.run("docker", "build", "--network=none", "--tag=team/slim:1", "-", input=QUIRKS)
        folder = tmp_path_factory.mktemp("assets")
        importing = image_command(folder, "import", "team/slim:1")
        said = importing.communicate()[1]
        assert importing.returncode == 0, said
        assert "/home/user.image" in said
        return folder

    return Path(once("imported", build_and_import))


@pytest.mark.first
async def test_it_has_the_recipes_pins_and_runs_on_runsc(assets, base_image, tmp_path):
    library = ImageLibrary(assets / "images")
    packages = library.manifest(library.find("slim").digest).packages
    assert {f"{name}=={version}" for name, version in packages.items()} == set(
        recipe.builtin("slim").pins.split()
    )
    again, said = image_command(assets, "import", "team/slim:1").communicate()
    assert (again.split(), said) == (["slim", f"sha256:{library.find('slim').digest}"], "")
    assert "has no Python 3" in image_command(assets, "import", base_image).communicate()[1]

    runsc = binary.obtain(None, ASSETS / "runsc", print).path
    with Server(
        tmp_path,
        command=None,
        assets_dir=assets,
        default_image="slim",
        runsc_path=runsc,
        pool_size=0,
        use_templates=False,
    ) as server:
        async with connect(server) as api:
            box = await api.create()
            await box.text("import sys; kept = sys.prefix")
            await box.post("/hibernate")
            assert await box.text("kept") == "'/app/env'"
            script = "echo $GREETING; which python3; cd; pwd -P; cat /home/user.image/notes; whoami"
            script += "; find /bin/ -perm /6000"
            seen = (await box.command("bash", "-c", script))["stdout"].split()
            assert seen == ["hello", "/app/env/bin/python3", "/workspace", "theirs", "user"]
            assert "Read-only" in (await box.command("touch", "/var/probe/x"))["stderr"]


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
    settings = {"assets_dir": assets, "default_image": "slim", "pool_size": 0, "collect_after_s": 1}
    with Server(tmp_path, command=None, backend="docker", docker_host=host, **settings) as server:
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
