"""A kernel that shares no code with ours, from its makers' own kernelspec."""

import pytest

from interpreter.sandbox.images.library import ImageLibrary
from tests.support.client import Box, ending
from tests.support.jupyter import channels
from tests.support.server import ASSETS


@pytest.mark.timeout(600)
async def test_deno_through_both_front_doors(api):
    ImageLibrary(ASSETS / "images").ensure("javascript", print)
    listed = (await api.request("GET", "/api/kernelspecs")).json["kernelspecs"]
    assert listed["deno-javascript"]["spec"]["display_name"] == "Deno (javascript)"
    model = (await api.request("POST", "/api/kernels", {"name": "deno-javascript"})).expect(201)
    box = Box(api, model)
    async with channels(api, box.id, v1=True) as kernel:
        assert (await kernel.ask("kernel_info_request")).reply["language_info"]["name"] == "typescript"
        assert (await kernel.run("const k = 7; console.log('é')")).printed() == "é\n"
        assert (
            "Math"
            in (await kernel.ask("complete_request", {"code": "Mat", "cursor_pos": 3})).reply["matches"]
        )
        assert (await kernel.run("throw new RangeError('no')")).reply["ename"] == "RangeError"

        result = await box.run("await Deno.writeTextFile('n', `${k * 6}`); k", language="javascript")
        assert (result["text"].splitlines()[0], result["files"][0]["path"]) == ("7", "n")
        assert await box.text("open('n').read()") == "'42'"
        assert ending(await box.run("while (true) {}", language="js", timeout_s=1))[:2] == (
            "timeout",
            "timeout",
        )
        assert (await kernel.run("console.log(await Deno.readTextFile('n'))")).printed() == "42\n"
    await box.request("DELETE")
