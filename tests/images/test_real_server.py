"""A pulled image in real sandboxes, on a server that is killed."""

import asyncio
import secrets

import psutil
import pytest

from interpreter.sandbox.images.library import ImageLibrary
from tests.images.helpers import large_image, names, pull
from tests.support import docker, foreign_images
from tests.support.client import SMALL, eventually
from tests.support.container_images import USABLE, ContainerImage, archive
from tests.support.server import ASSETS, COMMAND, environment

pytestmark = pytest.mark.any_runsc


@pytest.mark.every_backend
@pytest.mark.thorough(on="docker")
async def test_a_pulled_image_runs_and_outlasts_its_name(own_server, backend_name, registry):
    api = await own_server(image_registries=registry.host)
    layers = [foreign_images.busybox(), {"app/kept": b"1", "app/gone": b""}, {"app/.wh.gone": b""}]
    source = registry.push("real:1", ContainerImage(layers, env={"MODE": "test"}, workdir="/app"))
    reply = await pull(api, source)
    if backend_name == "kubernetes":
        assert reply.refusal == (409, "unsupported_by_backend")
        return
    assert "no Python 3" in reply.expect(201)["python_problem"]
    box = await api.create(image="task", limits=SMALL)
    snapshots = [await box.post("/snapshots")] if backend_name == "runsc" else []
    await box.post("/hibernate")
    (await api.request("DELETE", "/v1/images/task")).expect(204)
    assert (await api.request("POST", "/v1/sessions", {"image": "task"})).refusal == (400, "unknown_image")
    for survivor in [box, *[await api.create(snapshot_id=snapshot["id"]) for snapshot in snapshots]]:
        assert (await survivor.command("sh", "-c", "echo $MODE $PWD *"))["stdout"] == "test /app kept\n"


async def test_a_server_that_is_killed_in_a_pull_leaves_nothing(own_server, registry, slow_route):
    api = await own_server(image_registries=slow_route.host)
    registry.push("killed:1", large_image())
    waiting = asyncio.create_task(pull(api, f"{slow_route.host}/killed:1", "waited"))
    await eventually(slow_route.is_holding.is_set)
    [tool] = (
        child for child in psutil.Process(api.server.process.pid).children() if child.name() == "skopeo"
    )
    scratch = ASSETS / "images" / tool.cwd().split("/")[-2]
    assert scratch.exists()
    (await pull(api, f"{slow_route.host}/killed:1", "polled", wait=False)).expect(202)
    api.server.kill()
    await asyncio.gather(waiting, return_exceptions=True)

    def has_ended():
        try:
            return tool.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    await eventually(has_ended)
    api.server.start()
    assert not scratch.exists()
    assert not {"waited", "polled"} & {*await names(api)}
    assert (await api.request("GET", "/v1/images/waited")).status == 404
    assert (await api.request("GET", "/v1/images/polled")).json["error"]["code"] == "import_interrupted"


@pytest.mark.docker
@pytest.mark.thorough
def test_the_command_imports_a_docker_image_and_its_saved_archive_alike(tmp_path):
    (tmp_path / "root.tar").write_bytes(archive(USABLE))
    name = f"cellblock-test-{secrets.token_hex(4)}"
    docker.run(
        "docker", "import", "--change=WORKDIR /app", "--change=ENV MODE=test", tmp_path / "root.tar", name
    )
    docker.run("docker", "save", f"--output={tmp_path}/saved.tar", name)
    for source in (name, tmp_path / "saved.tar"):
        docker.run(*COMMAND, "image", "import", source, env=environment(assets_dir=tmp_path))
    docker.run("docker", "rmi", name)
    images = map(ImageLibrary(tmp_path / "images").find, (name, "saved"))
    assert [(image.workdir, image.env["MODE"]) for image in images] == [("/app", "test")] * 2
