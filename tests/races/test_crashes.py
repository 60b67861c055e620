"""The server dies at every step of a start, a cell, a save and a wake. The next one puts it right."""

import asyncio

import pytest

from tests.support.client import ending

pytestmark = pytest.mark.in_memory

OK = ("ok", None, False)


async def crash_at(server, step, request):
    pending = await server.backend.hold(step).reached_by(request)
    await server.crash()
    await asyncio.gather(pending, return_exceptions=True)
    server.backend.release_all()
    await server.start()


@pytest.mark.parametrize("step", ["start", "after start", "bind", "kernel_launch"])
async def test_a_crash_during_creation_leaks_nothing_and_frees_the_name(server, api, step):
    await crash_at(server, step, api.create(name="n"))
    assert server.sandboxes() == (await api.request("GET", "/v1/sessions")).json["items"] == []
    assert await (await api.create(name="n")).text("1") == "1"


@pytest.mark.parametrize("step", ["execute", "job_start", "job_end"])
async def test_a_cell_runs_once_wherever_a_crash_finds_it(server, box, step):
    def send():
        return box.request("POST", "/executions", {"code": "n += 1; n"}, headers={"Idempotency-Key": "k"})

    await box.text("n = 0")
    await crash_at(server, step, send())
    result = (await send()).expect(200)
    assert (ending(result), result["text"], await box.text("n")) == (OK, "1", "1")


@pytest.mark.parametrize(
    ("path", "step"),
    [
        *(
            ("/hibernate", step)
            for step in ("pack", "before_save", "checkpoint", "after checkpoint", "destroy")
        ),
        *(("/resume", step) for step in ("restore", "after restore", "bind")),
        *(("/fork", step) for step in ("after checkpoint", "after restore", "rebind")),
    ],
)
async def test_a_crash_in_mid_save_or_mid_wake_loses_nothing_and_leaves_nothing(server, box, path, step):
    await box.text("k = 7")
    if path == "/resume":
        await box.post("/hibernate")
    await crash_at(server, step, box.request("POST", path))
    result = await box.run("k")
    assert (ending(result), result["text"]) == (OK, "7")
    await server.assert_tidy(sandboxes=1)


async def test_a_crash_in_mid_rollback_is_followed_by_the_rollback(server, box):
    await box.text("k = 7")
    await crash_at(server, "after restore", box.run("k = 8; 1/0", rollback_on_error=True))
    result = await box.wait((await box.get("/executions"))["items"][-1])
    assert (result["status"], result["rolled_back"], await box.text("k")) == ("error", True, "7")
    await server.assert_tidy(sandboxes=1)


async def test_cells_that_end_while_there_is_no_server_are_delivered(server, api, clock):
    endings = {
        "time.sleep(10); print('done')": OK,
        "time.sleep(600)": ("timeout", "timeout", False),
        "time.sleep(10); os._exit(3)": ("killed", "kernel_exited", True),
    }
    boxes = [await api.create() for _ in endings]
    cells = [
        await b.begin(f"import os, time; {code}", timeout_s=30)
        for b, code in zip(boxes, endings, strict=True)
    ]
    await server.crash()
    await clock.advance(40)
    assert len(server.backend.calls("job_end")) == 3
    await server.start()
    results = [await box.wait(cell) for box, cell in zip(boxes, cells, strict=True)]
    assert list(map(ending, results)) == list(endings.values())
    assert results[0]["text"] == "begun\ndone\n"
