"""One image is built and used, with a user's packages and a kernel that shares no code with ours."""

import asyncio
import signal

import pytest

from interpreter.sandbox.images.library import ImageLibrary
from interpreter.sandbox.runsc import binary
from tests.sandbox.test_images import image_command
from tests.support.client import Box, connect, ending
from tests.support.jupyter import channels
from tests.support.server import ASSETS, Server


def interrupt_builds(assets):
    images = assets / "images"
    for number in (signal.SIGINT, signal.SIGKILL):
        with image_command(assets, "build", "javascript") as build:
            next(line for line in build.stderr if "step 2" in line)
            build.send_signal(number)
        assert ImageLibrary(images).names() == []
        assert number == signal.SIGKILL or [path.name for path in images.iterdir()] == [".lock"]


def build_from_lists(assets, folder):
    (folder / "pip.txt").write_bytes("# Tables\r\nTabulate\r\nPygments\r\n".encode("utf-8-sig"))
    (folder / "apt.txt").write_bytes(b"JQ\r\ntree\r\n")
    lists = ["--pip", folder / "pip.txt", "--apt", folder / "apt.txt", "--preload", "tabulate"]
    build = image_command(assets, "build", "mine", "--base", "javascript", *lists)
    output, errors = build.communicate()
    assert build.returncode == 0, errors
    digest = output.split("sha256:")[1].strip()
    assert {path.name for path in (assets / "images").iterdir()} == {".lock", "names", digest}
    assert digest[:12] in image_command(assets, "list").communicate()[0]
    software = ImageLibrary(assets / "images").software(digest)
    assert (list(software.packages), software.programs) == (["pygments", "tabulate"], ["deno", "jq", "tree"])
    assert software.debian_packages == []
    return digest


async def use_deno(box):
    async with channels(box.api, box.id, v1=True) as kernel:
        assert (await kernel.ask("kernel_info_request")).reply["language_info"]["name"] == "typescript"
        assert (await kernel.run("const k = 7; console.log('é')")).printed() == "é\n"
        completions = await kernel.ask("complete_request", {"code": "Mat", "cursor_pos": 3})
        assert "Math" in completions.reply["matches"]
        assert (await kernel.run("throw new RangeError('no')")).reply["ename"] == "RangeError"

        await box.post("/hibernate")
        result = await box.run("await Deno.writeTextFile('n', `${k * 6}`); k", language="javascript")
        assert (result["text"].splitlines()[0], result["files"][0]["path"]) == ("7", "n")
        stopped = await box.run("while (true) {}", language="js", timeout_s=1)
        assert ending(stopped)[:2] == ("timeout", "timeout")
        assert (await kernel.run("console.log(await Deno.readTextFile('n'))")).printed() == "42\n"


@pytest.mark.first
@pytest.mark.timeout(600)
@pytest.mark.thorough
async def test_after_interrupted_builds_an_image_has_its_packages_and_runs_javascript(tmp_path):
    runsc, assets = binary.obtain(None, ASSETS / "runsc", print), tmp_path / "assets"
    interrupt_builds(assets)
    digest = build_from_lists(assets, tmp_path)
    (assets / "images/names/twin").symlink_to(f"../{digest}")

    with Server(
        tmp_path, assets_dir=assets, default_image="mine", runsc_path=runsc.path, pool_size=0
    ) as server:
        async with connect(server) as api:
            listed = (await api.request("GET", "/api/kernelspecs")).json["kernelspecs"]
            assert {
                name: kernel["spec"]["display_name"] for name, kernel in listed.items() if "deno" in name
            } == {"deno": "Deno", "deno-twin": "Deno (twin)"}
            box = Box(api, (await api.request("POST", "/api/kernels", {"name": "deno-twin"})).expect(201))
            assert (await box.get())["image"] == "twin"
            await use_deno(box)
            await asyncio.to_thread(server.wait_for_stock)
            assert await (await api.create()).text("import sys; 'tabulate' in sys.modules") == "True"
            assert await box.text("import tabulate\n!jq '. + 1' n; echo 8 | tabulate -f plain") == "43\n8"
            assert (await box.run("import numpy"))["error"]["ename"] == "ModuleNotFoundError"
