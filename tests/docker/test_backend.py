"""What is particular to the docker backend. The conformance suite has the rest."""

import asyncio
import shutil
import subprocess
from pathlib import Path

import pytest

from interpreter.models import Limits
from interpreter.sandbox.confinement import HostCaps
from interpreter.sandbox.runsc.cgroups import Cgroup
from tests.support import docker
from tests.support.client import ending, eventually, printed
from tests.support.jupyter import channels
from tests.support.server import COMMAND, environment

pytestmark = [pytest.mark.docker, pytest.mark.timeout(400)]
WAIT_FOR_GO = "import os, time\nwhile not os.path.exists('go'): time.sleep(.01)\n"


async def test_a_container_is_confined_and_its_caps_are_in_a_cgroup(server, shared, tmp_path):
    container = server.container_of(shared.id).attrs
    config = container["HostConfig"]
    assert (config["Runtime"], config["NetworkMode"], config["LogConfig"]["Type"]) == (
        docker.RUNTIME,
        "none",
        "none",
    )
    assert (config["CapDrop"], len(config["CapAdd"]), container["Mounts"]) == (["ALL"], 3, [])
    assert shared.id not in str(container)

    shutil.copy(f"/proc/{container['State']['Pid']}/cgroup", tmp_path)
    shutil.copy("/proc/self/mountinfo", tmp_path)
    cgroup, caps = Cgroup.of_this_process(Path(tmp_path)), HostCaps.from_limits(Limits())
    assert cgroup.memory_ceiling() == caps.memory_bytes
    assert int((cgroup.folders["pids"] / "pids.max").read_text()) == caps.tasks


async def test_what_needs_a_copy_of_memory_is_refused_and_nothing_runs(shared):
    for path, body in (
        ("/fork", {}),
        ("/snapshots", {}),
        ("/executions", {"code": "refused = 1", "dry_run": True}),
        ("/executions", {"code": "refused = 1", "rollback_on_error": True}),
    ):
        response = await shared.request("POST", path, body)
        assert response.refusal == (409, "unsupported_by_backend")
        assert response.message.startswith("This backend cannot")
    assert await shared.text("'refused' in dir()") == "False"
    with_root = await shared.api.request("POST", "/v1/sessions", {"root": True})
    assert with_root.refusal == (409, "unsupported_by_backend")


async def test_hibernation_keeps_files_only_and_says_so(server, api, box):
    await box.text("kept = 1\n!mkdir d; echo é > d/f; chmod 700 d/f; ln -s d/f link")
    container = server.container_of(box.id)
    async with channels(api, box.id) as notebook:
        await notebook.run("1")
        asleep = await box.post("/hibernate")
        assert (asleep["state"], asleep["saves_memory"]) == ("hibernated", False)
        assert (await box.events())[-1]["saves_memory"] is False
        await eventually(lambda: container not in docker.containers_of(server))

        woken = await notebook.run("'kept' in dir()")
        assert (woken.value, "saves files only" in woken.printed("stderr")) == ("False", True)
    result = await box.run("!cat link; stat -c %a d/f")
    assert (ending(result), printed(result["outputs"])) == (("ok", None, True), "é\n700\n")
    assert "The workspace's files are back" in result["text"]


async def test_a_client_that_leaves_during_creation_leaks_no_container(server, api):
    async def containers():
        return {found.id for found in await asyncio.to_thread(docker.containers_of, server)}

    async def has_more():
        return await containers() - before

    async def has_no_more():
        return not await has_more()

    before = await containers()
    creating = asyncio.create_task(api.request("POST", "/v1/sessions", {}))
    await eventually(has_more)
    creating.cancel()
    await eventually(has_no_more)


async def test_after_a_kill_sessions_are_adopted_and_the_rest_is_removed(own_server, shared):
    api = await own_server(pool_size=1)
    server = api.server
    await asyncio.to_thread(server.wait_for_stock, ready=1)
    [waiting] = docker.containers_of(server)
    box = await api.create()
    assert server.container_of(box.id) == waiting
    running = await box.begin(f"import sys; print('pandas' in sys.modules)\n{WAIT_FOR_GO}print('ended')")
    await api.create(ephemeral=True, limits={"pids": 64})

    server.kill()
    # A kill may catch the pool's next member before it is marked to end with the server.
    await eventually(
        lambda: (
            not any(found.attrs["HostConfig"]["PidsLimit"] < 1000 for found in docker.containers_of(server))
        )
    )
    labels = waiting.labels | {"cellblock.sandbox": "orphan"}
    docker.client().containers.create(waiting.image, "true", name="cellblock-orphan", labels=labels)
    server.overrides["pool_size"] = 0
    await asyncio.to_thread(server.start)

    await eventually(lambda: docker.containers_of(server) == [waiting])
    await box.upload("go", b"")
    result = await box.wait(running)
    assert (ending(result), printed(result["outputs"])) == (("ok", None, False), "begun\nTrue\nended\n")
    assert await shared.text("'another server is left alone'")
    assert server.errors() == []


@pytest.mark.thorough
async def test_a_restart_keeps_variables_or_else_files_which_runsc_can_wake_too(own_server):
    api = await own_server()
    server, boxes = api.server, await asyncio.gather(api.create(), api.create())
    for box in boxes:
        await box.text("kept = 7; open('file', 'w').write('bytes')")
    survivor, casualty = boxes
    cut_off = await casualty.begin(WAIT_FOR_GO)
    await asyncio.to_thread(server.stop)
    server.container_of(casualty.id).remove(force=True)
    await asyncio.to_thread(server.start)

    assert await survivor.text("kept") == "7"
    assert ending(await casualty.wait(cut_off)) == ("killed", "sandbox_lost", True)
    assert await casualty.download("file") == b"bytes"
    await casualty.request("DELETE")

    def only_the_survivors_save_is_left():
        layers = server.record(survivor.id)["saved"]["layers"]
        return {blob.name for blob in server.blobs("files")} == {layer["blob"] for layer in layers}

    await eventually(only_the_survivors_save_is_left)

    await survivor.post("/hibernate")
    for backend in ("runsc", "docker"):
        await asyncio.to_thread(server.stop)
        server.overrides |= {"backend": backend, "use_templates": False}
        await asyncio.to_thread(server.start)
        result = await survivor.run("print(open('file').read())")
        assert (printed(result["outputs"]), result["state_lost"]) == ("bytes\n", True)
    assert "docker backend, which restores files only" in result["text"]
    assert server.errors() == []


@pytest.mark.parametrize(
    ("setting", "words"),
    [
        ({"docker_runtime": "absent"}, "sudo runsc install --runtime absent"),
        ({"docker_runtime": "runc"}, "runtime is not gVisor"),
        ({"docker_host": "unix:///no/such.sock"}, "Cannot reach a Docker engine at unix:///no/such.sock"),
    ],
)
def test_without_gvisor_it_refuses_to_start(server, tmp_path, setting, words):
    argv = [*COMMAND, "serve", "--backend", "docker", "--port", "0", "--data-dir", tmp_path]
    refused = subprocess.run(argv, env=environment(**setting), capture_output=True, text=True, check=False)
    assert (refused.returncode, "Traceback" in refused.stderr) == (2, False)
    assert words in refused.stderr
