"""Harbor's own command runs a task, in an image that the server pulls from a real registry."""

import asyncio
import hashlib
import json
import shutil
import sys
from pathlib import Path

import pytest

from interpreter.client.task_images import name_for
from interpreter.sandbox import host_tools
from tests.support import foreign_images
from tests.support.container_images import ContainerImage
from tests.support.registry import Registry
from tests.support.server import ASSETS, TOKEN, environment

HERE = Path(__file__).with_name("harbor")


def install():
    """Harbor needs a newer Python than the server does, so it has an environment of its own."""
    digest = hashlib.sha256((HERE / "requirements.txt").read_bytes()).hexdigest()[:16]
    folder, uv = ASSETS / "test-peers" / f"harbor-{digest}", Path(sys.executable).with_name("uv")
    with host_tools.locked_scratch(folder.parent / "harbor-build", print):
        if not (folder / ".installed").exists():
            create = ["micromamba", "create", "--quiet", "--yes", "--channel=conda-forge", "--prefix", folder]
            host_tools.run("obtain Python 3.13", [*create, "python=3.13"])
            pip = [uv, "pip", "install", "--python", folder / "bin/python", "--no-deps"]
            host_tools.run("install Harbor", [*pip, "--requirement", HERE / "requirements.txt"])
            (folder / ".installed").touch()
    return folder / "bin/harbor"


def write_task(folder, image, *changes):
    shutil.copytree(HERE / "task", folder)
    for name, old, new in (("task.toml", "IMAGE", image), *changes):
        (folder / name).write_text((folder / name).read_text().replace(old, new))


async def run_harbor(server, folder):
    """Run the reference solution of each task in a folder, and return the trials' results by task."""
    env = environment() | {
        "CELLBLOCK_URL": server.url,
        "CELLBLOCK_TOKEN": TOKEN,
        "PYTHONPATH": str(HERE.parents[2]),
        "HOME": str(folder),
        # Or each would call its maker.
        "HARBOR_TELEMETRY": "off",
        "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    }
    argv = [
        await asyncio.to_thread(install),
        "run",
        "--path",
        folder / "tasks",
        "--jobs-dir",
        folder / "jobs",
    ]
    argv += ["--agent", "oracle", "--env", "interpreter.client.harbor_environment:CellblockEnvironment"]
    await asyncio.to_thread(host_tools.run, "run Harbor", argv, env=env, cwd=folder)
    trials = {path.parent: json.loads(path.read_text()) for path in folder.glob("jobs/*/*/result.json")}
    return {result["task_name"]: result | {"folder": path} for path, result in trials.items()}


@pytest.mark.thorough
@pytest.mark.timeout(600)
async def test_the_right_solution_passes_and_a_wrong_one_fails(own_server, tmp_path):
    with Registry() as registry:
        source = registry.push(
            "tasks/shop:1", ContainerImage([foreign_images.busybox()], workdir="/srv/shop")
        )
        api = await own_server(image_registries=registry.host, use_templates=False)
        write_task(tmp_path / "tasks/right", source)
        write_task(tmp_path / "tasks/wrong", source, ("solution/solve.sh", "$3", "$2"))
        write_task(tmp_path / "tasks/unknown", f"{source}0")
        trials = await run_harbor(api.server, tmp_path)

    for name, reward, printed in (("right", 1, "42 EUR"), ("wrong", 0, "9 EUR")):
        assert trials[name]["exception_info"] is None
        assert trials[name]["verifier_result"]["rewards"] == {"reward": reward}
        said = (trials[name]["folder"] / "verifier/test-stdout.txt").read_text()
        assert said == f"In /srv/shop, the report printed: {printed}\n"
    assert "shop:10" in trials["unknown"]["exception_info"]["exception_message"]
    assert (await api.request("GET", "/v1/sessions")).json["items"] == []
    (await api.request("DELETE", f"/v1/images/{name_for(source)}")).expect(204)
