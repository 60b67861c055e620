"""Kernels, Jupyter's sessions, and the prefixes."""

import asyncio
import uuid
from datetime import datetime

import pytest

from tests.support.client import Box, connect
from tests.support.jupyter import channels

pytestmark = [pytest.mark.every_backend, pytest.mark.thorough(on="docker")]


async def test_a_kernel_is_a_session_and_ends_with_it(api):
    env = {"KERNEL_USERNAME": "u", "KERNEL_WORKING_DIR": "/on/the/client"}
    response = await api.request("POST", "/api/kernels", {"name": "bash", "env": env, "path": None})
    model, path = response.expect(201), response.headers["Location"]
    assert (model["name"], model["execution_state"], model["connections"]) == ("bash", "idle", 0)
    datetime.strptime(model["last_activity"], "%Y-%m-%dT%H:%M:%S.%fZ")
    assert model in (await api.request("GET", "/api/kernels?1700000000")).json
    assert (await api.request("GET", "/api/status")).json["kernels"] >= 1
    box = Box(api, model)
    assert await box.text("echo $KERNEL_USERNAME $KERNEL_WORKING_DIR $PWD", language="bash") == "u /workspace"
    assert (await api.request("DELETE", f"/s/{box.id}{path}")).status == 204
    assert (await api.request("POST", f"{path}/restart", {})).expect(200)["id"] == box.id
    assert (await api.request("DELETE", path)).status == 204
    assert (await box.request("GET")).status == (await api.request("GET", path)).status == 404


async def test_a_pinned_url_makes_one_session_and_never_destroys_it(api, shared):
    prefix = "/s/chat%20%C3%A9"
    assert (await api.request("GET", f"{prefix}/api/kernels")).json == []
    started = await asyncio.gather(*(api.request("POST", f"{prefix}/api/kernels") for _ in range(3)))
    box = await api.create(name="chat é")
    assert {response.expect(201)["id"] for response in started} == {box.id}
    assert [kernel["id"] for kernel in (await api.request("GET", f"{prefix}/api/kernels")).json] == [box.id]
    assert (await api.request("GET", f"{prefix}/api/kernels/{shared.id}")).status == 404

    await box.text("k = 7")
    tie = (await api.request("POST", f"{prefix}/api/sessions", {"path": "a.ipynb"})).expect(201)
    assert tie["kernel"]["id"] == box.id
    assert tie["id"] not in str((await api.request("GET", "/api/sessions")).json)
    async with channels(api, box.id, prefix) as kernel:
        assert (await kernel.ask("shutdown_request", channel="control")).reply["restart"] is False
    for path in (
        f"{prefix}/api/sessions/{tie['id']}",
        f"{prefix}/api/kernels/{box.id}",
        f"/api/kernels/{box.id}",
    ):
        assert (await api.request("DELETE", path)).status == 204
    assert await box.text("k") == "7"

    (await api.request("POST", f"{prefix}/api/kernels/{box.id}/restart")).expect(200)
    told = await box.run("1")
    assert told["state_lost"]
    assert "asked for a restart" in told["text"]
    await box.request("DELETE")


async def test_one_path_has_one_session_whose_kernel_can_be_changed(api, shared):
    body = {"path": "one.ipynb", "name": "one", "type": "notebook", "kernel": {"name": "python3"}}
    first, second = await asyncio.gather(*(api.request("POST", "/api/sessions", body) for _ in range(2)))
    tie, path = first.expect(201), first.headers["Location"]
    assert second.expect(201)["id"] == tie["id"]
    renamed = (await api.request("PATCH", path, {"path": "two.ipynb"})).expect(200)
    assert (renamed["path"], renamed["name"], renamed["kernel"]["id"]) == (
        "two.ipynb",
        "one",
        tie["kernel"]["id"],
    )
    changed = (await api.request("PATCH", path, {"kernel": {"id": shared.id}})).expect(200)
    assert (changed["id"], changed["kernel"]["id"]) == (tie["id"], shared.id)
    assert (await api.request("GET", f"/api/kernels/{tie['kernel']['id']}")).status == 404
    assert (await api.request("DELETE", path)).status == 204
    assert (await api.request("GET", path)).status == 404
    assert await shared.text("7") == "7"


async def test_kernelspecs_and_their_logos(api):
    listed = (await api.request("GET", "/api/kernelspecs?user=u")).json
    python = listed["kernelspecs"][listed["default"]]
    assert python == (await api.request("GET", "/api/kernelspecs/python3/")).json
    assert (python["spec"]["language"], type(python["spec"]["argv"])) == ("python", list)
    assert (await api.request("GET", python["resources"]["logo-64x64"])).body.startswith(b"\x89PNG")
    assert set((await api.request("GET", "/s/unmade/api/kernelspecs")).json["kernelspecs"]) == {
        "python3",
        "bash",
    }


@pytest.mark.parametrize(
    ("method", "path", "body", "status", "words"),
    [
        ("POST", "/api/kernels", {"name": "cobol"}, 400, "python3"),
        ("POST", "/api/kernels", {"env": {"A": 1}}, 400, "env.A"),
        ("POST", "/api/kernels", [], 400, "object"),
        ("POST", "/api/sessions", {}, 400, "path"),
        ("POST", "/api/sessions", {"path": "p", "kernel": {"id": "none"}}, 404, "none"),
        ("POST", f"/s/{uuid.UUID(int=1)}/api/kernels", None, 404, "UUID"),
        ("POST", "/api/kernels/none/interrupt", None, 404, "none"),
        ("GET", "/api/kernelspecs/cobol", None, 404, "cobol"),
        ("GET", "/kernelspecs/python3/..%2Fkernel.json", None, 404, "logo"),
        ("GET", "/api/terminals", None, 404, "/s/"),
        ("GET", "/api/nbconvert", None, 404, "kernels"),
        ("GET", "/api/contents/a", None, 404, "/s/"),
        ("PUT", "/api/kernels", None, 405, "method"),
    ],
)
async def test_errors_have_jupyters_shape(api, method, path, body, status, words):
    error = (await api.request(method, path, body)).expect(status)
    assert set(error) == {"message", "reason"}
    assert words in error["message"]


async def test_vs_codes_probe_finds_no_password_page(server):
    async with connect(server, token=None) as stranger:
        assert (await stranger.request("GET", "/tree")).status == 404
