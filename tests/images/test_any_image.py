"""Images with no Python, an old one, or no bash run on real sandboxes."""

from contextlib import asynccontextmanager

import pytest

from tests.images.helpers import upload
from tests.support import foreign_images
from tests.support.client import SMALL
from tests.support.container_images import LINK, ContainerImage, oci_layout

pytestmark = pytest.mark.timeout(400)


@asynccontextmanager
async def uploaded(api, *layers, **config):
    image = ContainerImage(list(layers), compression=None, **config)
    try:
        yield (await upload(api, oci_layout(image), "foreign")).expect(200, 201)
    finally:
        await api.request("DELETE", "/v1/images/foreign")


async def output(box, *argv, **fields):
    result = await box.command(*argv, **fields)
    assert (result["exit_code"], result["stderr"]) == (0, "")
    return result["stdout"].strip()


@pytest.mark.every_backend
@pytest.mark.thorough(on="docker")
async def test_an_image_with_musl_and_no_python_or_bash_has_commands_files_and_a_bash_kernel(
    api, backend_name
):
    if backend_name == "kubernetes":
        assert (await upload(api, b"", "foreign")).refusal == (409, "unsupported_by_backend")
        return
    env = {"PATH": "/app/bin:/bin", "GREETING": "two words", "PYTHONHOME": "/none", "LD_LIBRARY_PATH": "/app"}
    app = {"app/bin/hello": b'#!/bin/sh\necho "$GREETING in $PWD"\n', "app/libc.so.6": b"no library"}
    async with uploaded(api, foreign_images.busybox(), app, env=env, workdir="/app") as image:
        assert (image["languages"], image["workdir"]) == (["bash"], "/app")
        box = await api.create(image="foreign", limits=SMALL)
    assert box.session["workdir"] == "/app"
    assert (
        await output(box, "hello") == await box.text("hello; kept=7", language="bash") == "two words in /app"
    )
    assert await output(box, "hello", cwd="/tmp") == "two words in /tmp"
    assert await output(box, "id", "-u") == "1000"
    assert (await output(box, "ls", "/lib")).startswith("ld-musl-")
    assert "Read-only file system" in (await box.command("touch", "/var/probe/x"))["stderr"]
    await box.upload("notes/a.txt", b"a needle\n")
    assert "notes/a.txt" in (await box.post("/tools/search_files", pattern="needle"))["text"]
    refused = await box.request("POST", "/executions", {"code": "1"})
    assert (refused.refusal, "no Python 3 on its PATH" in refused.message) == (
        (400, "unknown_language"),
        True,
    )
    described = str((await box.get("/tools"))["items"])
    assert "Python cannot run here" in described and "Bash command in /app" in described

    await box.post("/hibernate")
    assert await box.download("notes/a.txt") == b"a needle\n"
    kept = (await box.text("echo ${kept:-0}", language="bash")).splitlines()[0]
    assert kept == ("7" if backend_name == "runsc" else "0")


async def test_a_python_without_ipykernel_runs_cells_with_its_packages_in_the_files_of_its_workspace(api):
    files = {
        "usr/lib/python3/dist-packages/own_package.py": b"NAME = 'the image\\'s'",
        "workspace/repo/kept.py": b"VALUE = 7",
        "workspace/repo/removed.py": b"",
        "etc/passwd": b"root:x:0:0::/root:/bin/sh\nagent:x:1000:1000::/home/agent:/bin/sh\n",
        "home/agent/.profile": b"",
        "mnt": (LINK, "/srv/mnt"),
        # Each of these names a library of the image's, for every program to load.
        "etc/ld.so.preload": b"libbz2.so.1\n",
        "usr/lib/ssl/openssl.cnf": b"openssl_conf=a\n[a]\nproviders=b\n[b]\nlegacy=c\n[c]\nactivate=1\n",
    }
    async with uploaded(api, foreign_images.debian_python(), files, workdir="/workspace/repo") as image:
        assert (image["languages"], image["python_problem"]) == (["bash", "python"], None)
        box = await api.create(image="foreign", limits=SMALL, root=True)
    code = (
        "import kept, os, own_package, sys; print(sys.executable, own_package.NAME, kept.VALUE, os.getcwd())"
    )
    assert await box.text(code) == "/usr/bin/python3 the image's 7 /workspace/repo"
    assert await output(box, "sh", "-c", "touch ~/own; echo $HOME", user="agent") == "/home/agent"
    assert "Read-only" in (await box.command("touch", "/.cellblock/python/bin/bash"))["stderr"]
    mapped = {
        line.split()[-1] for line in (await output(box, "cat", "/proc/1/maps")).splitlines() if "/" in line
    }
    assert "/.cellblock/python/lib/libcrypto.so.3" in mapped
    assert [path for path in mapped if not path.startswith("/.cellblock/python/")] == []

    # Another disk_mb needs a new sandbox, which starts with the image's files again.
    await box.text("os.remove('removed.py'); open('new.txt', 'w').close()")
    (await box.request("PATCH", "", {"limits": {"disk_mb": 40}, "allow_loss": True})).expect(200)
    assert (await output(box, "ls")).split() == ["__pycache__", "kept.py", "new.txt"]


@pytest.mark.thorough
@pytest.mark.parametrize("version", ["2.7", "3.7", "3.11"])
async def test_another_version_of_python_runs_as_a_command_and_from_3_11_as_a_kernel(api, version):
    root = foreign_images.conda_python(version)
    async with uploaded(api, root, env={"PATH": "/opt/conda/bin:/usr/bin"}) as image:
        box = await api.create(image="foreign")
    say_version = "import sys; print('%d.%d' % sys.version_info[:2])"
    assert await output(box, "python", "-c", say_version) == version
    assert await box.text(f'python -c "{say_version}"', language="bash") == version
    if version == "3.7":
        assert "Python 3.7, at /opt/conda/bin/python3, and a kernel needs 3.11" in image["python_problem"]
    if version == "3.11":
        assert await box.text(say_version) == version
