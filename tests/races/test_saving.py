"""Saves and wakes, each held at every step while something else happens to the session."""

import asyncio

import pytest

from interpreter.sandbox.contract import SandboxError
from tests.fakes.holds import Refusal
from tests.support.client import ending

pytestmark = pytest.mark.in_memory

OK = ("ok", None, False)
COPY_STEPS = ["before_save", "checkpoint", "after checkpoint"]
SAVE_STEPS = ["pack", *COPY_STEPS]
WAKE_STEPS = ["restore", "after restore", "bind"]


async def changes(box):
    return [event["change"] for event in await box.events() if "change" in event]


@pytest.mark.parametrize("step", SAVE_STEPS)
async def test_work_sent_during_hibernation_waits_for_it_and_runs_once(server, box, clock, step):
    await box.text("n = 0")
    hold = server.backend.hold(step)
    hibernating = await hold.reached_by(box.post("/hibernate"))
    work = asyncio.gather(box.run("n += 1"), box.run("n += 1"), box.upload("f", b"x"))
    await clock.settle()
    assert [cell["status"] for cell in (await box.get("/executions"))["items"]] == ["ok", "queued", "queued"]
    assert server.backend.calls("write_file") == []

    hold.release()
    await hibernating
    assert list(map(ending, (await work)[:2])) == [OK, OK]
    assert await box.text("n, open('f').read()") == "(2, 'x')"
    assert await changes(box) == ["started", "hibernated", "resumed"]


async def test_hibernation_asked_for_during_a_cell_comes_after_it(server, box, clock):
    cell = await box.begin("import time; time.sleep(8); n = 1")
    hibernating = asyncio.create_task(box.post("/hibernate"))
    await clock.settle()
    assert server.backend.calls("pack") == []
    await clock.advance(8)
    assert (await hibernating)["state"] == "hibernated"
    assert ending(await box.wait(cell)) == OK
    assert await box.text("n") == "1"


@pytest.mark.parametrize("step", WAKE_STEPS)
async def test_wakes_that_overlap_make_one_sandbox(server, box, clock, step):
    await box.text("n = 0; open('f', 'w').write('x')")
    await box.post("/hibernate")
    hold = server.backend.hold(step)
    first = await hold.reached_by(box.post("/resume"))
    others = asyncio.gather(box.post("/resume"), box.run("n += 1"), box.download("f"))
    await clock.settle()
    hold.release()
    resumed, cell, file = await others
    assert ((await first)["state"], resumed["state"], ending(cell), file) == ("running", "running", OK, b"x")
    assert await box.text("n") == "1"
    assert len(server.backend.calls("restore")) == 1
    assert await changes(box) == ["started", "hibernated", "resumed"]


@pytest.mark.parametrize(
    ("path", "step"),
    [
        *(("/hibernate", step) for step in SAVE_STEPS),
        *(("/snapshots", step) for step in SAVE_STEPS[:3]),
        *(("/fork", step) for step in COPY_STEPS[:2]),
        *(("/resume", step) for step in WAKE_STEPS),
    ],
)
async def test_deleting_in_mid_save_or_mid_wake_refuses_it_and_leaves_nothing(server, api, box, path, step):
    if path == "/resume":
        await box.post("/hibernate")
    hold = server.backend.hold(step)
    pending = await hold.reached_by(box.request("POST", path))
    (await box.request("DELETE")).expect(204)
    hold.release()
    assert (await pending).refusal == (410, "session_closed")
    for kind in ("sessions", "snapshots"):
        assert (await api.request("GET", f"/v1/{kind}")).json["items"] == []
    await server.assert_tidy()


@pytest.mark.parametrize("step", ["after checkpoint", *WAKE_STEPS[:2], "rebind"])
async def test_deleting_a_parent_once_it_has_been_copied_gives_a_whole_fork(server, api, box, step):
    await box.text("k = 7")
    hold = server.backend.hold(step)
    forking = await hold.reached_by(box.fork())
    (await box.request("DELETE")).expect(204)
    hold.release()
    assert await (await forking).text("k") == "7"
    await server.assert_tidy(sandboxes=1)


async def test_deleting_a_session_once_it_has_been_copied_gives_a_whole_snapshot(server, api, box):
    await box.text("k = 7")
    hold = server.backend.hold("after checkpoint")
    saving = await hold.reached_by(box.post("/snapshots", name="last"))
    (await box.request("DELETE")).expect(204)
    hold.release()
    await saving
    assert await (await api.create(snapshot_id="last")).text("k") == "7"
    (await api.request("DELETE", "/v1/snapshots/last")).expect(204)
    await server.assert_tidy(sandboxes=1)


@pytest.mark.parametrize(
    ("step", "error"),
    [
        ("pack", Refusal("EIO", "no luck")),
        ("before_save", Refusal("not_restorable", "no luck")),
        ("checkpoint", SandboxError("no luck")),
    ],
    ids=["pack", "before_save", "checkpoint"],
)
async def test_a_cell_that_waits_for_a_save_that_fails_runs_in_the_same_sandbox(server, box, step, error):
    await box.text("k = 7")
    hold, sandbox = server.backend.hold(step), server.sandbox_of(box.id)
    hibernating = await hold.reached_by(box.request("POST", "/hibernate"))
    cell = await box.run("k", wait=False)
    hold.fail(error)
    refused = await hibernating
    assert (refused.refusal, "no luck. It goes on running" in refused.message) == ((503, "save_failed"), True)
    assert (await box.wait(cell))["text"] == "7"
    assert server.sandboxes() == [sandbox]
    await server.assert_tidy(sandboxes=1)


@pytest.mark.parametrize("step", SAVE_STEPS[:3])
async def test_a_sandbox_that_dies_in_mid_save_is_reported_as_lost(server, box, step):
    await box.text("k = 7")
    hold = server.backend.hold(step)
    hibernating = await hold.reached_by(box.request("POST", "/hibernate"))
    server.sandbox_of(box.id).kill()
    hold.release()
    refused = await hibernating
    assert (refused.refusal, "Its sandbox was lost" in refused.message) == ((503, "save_failed"), True)
    assert ending(await box.run("1")) == ("ok", None, True)
    await server.assert_tidy(sandboxes=1)


async def test_a_cell_that_comes_while_idleness_is_checked_keeps_its_session_from_freezing(
    server, box, clock
):
    hold = server.backend.hold("after is_quiet")
    await clock.advance(3)
    await hold.reached()
    cell = await box.begin("import time; time.sleep(60)")
    hold.release()
    await clock.settle()
    assert not server.sandbox_of(box.id).is_frozen
    await clock.advance(60)
    assert ending(await box.wait(cell)) == OK


async def test_an_upload_before_a_guarded_cell_is_kept_and_one_during_it_waits(server, box, clock):
    hold = server.backend.hold("write_file")
    before = await hold.reached_by(box.upload("before", b""))
    code = "import time; open('undone', 'w').close(); time.sleep(30); 1/0"
    guarded = await box.run(code, rollback_on_error=True, wait=False)
    await clock.settle()
    assert server.backend.calls("checkpoint") == []

    rolling_back = server.backend.hold("restore")
    hold.release()
    await before
    await clock.settle()
    during = asyncio.create_task(box.upload("during", b""))
    await clock.advance(31)
    await rolling_back.reached()
    assert not during.done()
    rolling_back.release()
    assert (await box.wait(guarded))["rolled_back"]
    await during
    assert [file["name"] for file in (await box.get("/files"))["items"]] == ["before", "during"]
