"""An image from the Dockerfile is imported and used."""

from pathlib import Path

import pytest

from interpreter.sandbox.images import recipe
from interpreter.sandbox.images.library import ImageLibrary
from interpreter.sandbox.runsc import binary
from tests.sandbox.test_images import image_command
from tests.support import docker
from tests.support.client import connect
from tests.support.server import ASSETS, Server

pytestmark = [pytest.mark.docker, pytest.mark.thorough, pytest.mark.timeout(600)]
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
