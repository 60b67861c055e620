"""A session whose sandbox is lost goes on from its last save, and says so."""

import os
import signal

import pytest

from tests.support.client import SMALL, Box, ending, eventually
from tests.support.jupyter import channels

FAST = {"autosave_after_s": 0.2}


async def lose(box):
    """Kill a session's sandbox, and return the loss that it then shows."""
    server, earlier = box.api.server, (await box.get())["last_loss"]
    if hasattr(server, "backend"):
        server.sandbox_of(box.id).kill()
    else:
        server.signal_sandbox(box.id, signal.SIGKILL)

    async def new_loss():
        loss = (await box.get())["last_loss"]
        return loss != earlier and loss

    return await eventually(new_loss)


async def autosaved(box):
    """Wait until all changes so far are saved, and return the save's time."""

    async def is_saved():
        record = box.api.server.record(box.id)
        is_current = record["saved"] and record["unsaved_since"] is None
        return is_current and (await box.get())["saved_at"] == record["saved"]["saved_at"]

    await box.command("true")
    await eventually(is_saved)
    return (await box.get())["saved_at"]


async def names(box):
    return [entry["name"] for entry in (await box.get("/files"))["items"]]


async def test_looking_does_not_cost_the_saved_memory(box):
    await box.text("k = 7; open('kept', 'w').write('x')")
    saved_at = (await box.post("/hibernate"))["saved_at"]
    assert await names(box) == ["kept"]
    await box.get("/variables")

    loss = await lose(box)
    assert (loss["restored"], loss["restored_from"]) == ("memory", saved_at)
    assert await box.download("kept") == b"x"
    result = await box.run("k")
    assert ending(result) == ("ok", None, False)
    assert result["text"].startswith("7\n")
    assert "sandbox was lost" in result["text"]
    assert await box.text("k") == "7"


async def test_older_memory_is_never_resumed_once_code_has_run(box):
    await box.text("k = 7; open('kept', 'w').write('x')")
    saved_at = (await box.post("/hibernate"))["saved_at"]
    await box.text("k = 8")

    loss = await lose(box)
    assert (loss["restored"], loss["restored_from"]) == ("files", saved_at)
    result = await box.run("'k' in dir(), open('kept').read()")
    assert ending(result) == ("ok", None, True)
    assert result["text"].startswith("(False, 'x')\n")
    assert f"save of {saved_at[:19].replace('T', ' ')} UTC" in result["text"]
    assert "s earlier" in result["text"]


@pytest.mark.every_backend
async def test_changed_files_are_saved_in_increments_and_come_back(own_server):
    api = await own_server(**FAST)
    box, large = await api.create(limits=SMALL), os.urandom(3 << 20)
    await box.upload("large", large)
    await box.text("import os; os.makedirs('a/b'); open('a/b/old', 'w').write('1')")
    await autosaved(box)
    await box.text("os.remove('a/b/old'); open('a/new', 'w').write('2')")
    saved_at = await autosaved(box)
    sizes = sorted(layer["stored_bytes"] for layer in api.server.record(box.id)["saved"]["layers"])
    assert 0 < sum(sizes[:-1]) < 10_000 < len(large) < sizes[-1]

    assert (await lose(box))["restored_from"] == saved_at
    assert await box.download("large") == large
    result = await box.run("import os; sorted(os.listdir('a')), os.listdir('a/b')")
    assert result["text"].startswith("(['b', 'new'], [])\n")
    assert "later changes" not in result["text"]


async def test_a_long_cell_and_background_work_are_saved_as_they_go(own_server):
    api = await own_server(**FAST)
    box = await api.create(limits=SMALL)
    wait = "import os, time\nwhile not os.path.exists('/tmp/go'): time.sleep(0.02)\n"
    cell = await box.begin(f"open('by-cell', 'w').close()\n{wait}")
    began_at = (await box.get())["saved_at"] or ""

    async def saved_after(time):
        return (saved_at := (await box.get())["saved_at"] or "") > time and saved_at

    second = await eventually(lambda: saved_after(began_at))
    await eventually(lambda: saved_after(second))
    assert "later changes" in (await lose(box))["note"]
    assert ending(await box.wait(cell)) == ("killed", "sandbox_lost", True)
    assert await names(box) == ["by-cell"]

    await box.text("import threading; threading.Timer(1.5, lambda: open('by-thread', 'w').close()).start()")
    await eventually(lambda: api.server.record(box.id)["unsaved_since"] is None)
    await lose(box)
    assert await names(box) == ["by-cell", "by-thread"]


async def test_after_the_hosts_loss_each_session_goes_on_from_its_save(own_server):
    api = await own_server(**FAST)
    server, looked_at, worked_in = api.server, await api.create(), await api.create()
    for box in (looked_at, worked_in):
        await box.text("k = 7")
    await looked_at.post("/hibernate")
    for box in (looked_at, worked_in):
        await box.upload("uploaded", b"x")
    await eventually(lambda: all(not server.record(b.id)["unsaved_since"] for b in (looked_at, worked_in)))

    server.kill()
    for box in (looked_at, worked_in):
        server.signal_sandbox(box.id, signal.SIGKILL)
    server.start()
    restored = [(await box.get())["last_loss"]["restored"] for box in (looked_at, worked_in)]
    assert restored == ["memory", "files"]
    code = "globals().get('k'), open('uploaded').read()"
    assert (await looked_at.run(code))["text"].startswith("(7, 'x')\n")
    assert (await worked_in.run(code))["text"].startswith("(None, 'x')\n")


@pytest.mark.any_runsc
async def test_files_are_stored_once(server, api):
    box, size = await api.create(), 24 << 20
    await box.upload("noise", noise := os.urandom(size // 2))
    await box.text("import os\nfor n in range(1500): open(f'small-{n}', 'wb').write(os.urandom(8192))")
    snapshot = await box.post("/snapshots")
    await api.request("DELETE", f"/v1/snapshots/{snapshot['id']}")
    assert 0.95 * size < snapshot["size"] < 1.3 * size
    digest = "import hashlib; hashlib.sha256(b''.join(open(f'small-{n}', 'rb').read() for n in range(1500)))"
    before = await box.text(f"{digest}.hexdigest()")
    await box.post("/hibernate")
    assert await box.text(f"{digest}.hexdigest()") == before
    assert await box.download("noise") == noise


@pytest.mark.any_runsc
async def test_a_notebook_is_told_even_of_a_loss_that_cost_nothing(api, box):
    async with channels(api, box.id) as notebook:
        await notebook.run("k = 7")
        await box.post("/hibernate")
        await box.post("/resume")
        await lose(box)
        assert "sandbox was lost" in str(await notebook.run("k"))


@pytest.mark.in_memory
@pytest.mark.parametrize(
    ("method", "path"),
    [
        ("GET", "/files"),
        ("GET", "/files/a"),
        ("DELETE", "/files/a"),
        ("POST", "/snapshots"),
        ("POST", "/fork"),
    ],
)
async def test_each_kind_of_request_tells_of_a_loss_once(box, method, path):
    await box.upload("a", b"saved")
    await box.post("/hibernate")
    await box.text("open('b', 'w').close()")
    note = (await lose(box))["note"]
    # The console looks without waking, and an upload replaces what was there anyway.
    await box.get("/files?wake=false")
    await box.upload("c", b"")

    body = {} if method == "POST" else None
    refused = await box.request(method, path, body)
    assert (refused.refusal, refused.message.startswith(note)) == ((409, "sandbox_lost"), True)
    assert (await box.request(method, path, body)).status < 300
    assert note[1:] in (await box.run("1"))["text"]
    assert "had a loss" in (await box.file("GET", "b")).message


@pytest.mark.in_memory
async def test_a_loss_that_a_cell_has_told_refuses_nothing(box):
    await box.upload("a", b"")
    assert (await lose(box))["restored_from"] is None
    assert "all variables and files are gone" in (await box.run("1"))["text"]
    assert await names(box) == []
    await box.fork()


@pytest.mark.in_memory
async def test_lost_files_are_still_told_after_a_restart_of_the_kernel_and_a_second_loss(box, clock):
    await box.upload("a", b"")
    await lose(box)
    await box.request("POST", "/restart")
    await clock.advance(40)
    assert (await lose(box))["restored"] == "files"
    assert "all variables and files are gone" in (await box.run("1"))["text"]


@pytest.mark.in_memory
@pytest.mark.parametrize(
    ("path", "body"),
    [("/commands", {"argv": ["true"]}), ("/restart", None), ("/executions", {"code": "1", "dry_run": True})],
)
async def test_what_counts_as_running_code(box, path, body):
    await box.post("/hibernate")
    (await box.request("POST", path, body)).expect(200, 204)
    assert (await lose(box))["restored"] == ("memory" if "dry_run" in (body or {}) else "files")


@pytest.mark.in_memory
async def test_an_upload_that_is_autosaved_during_a_dry_run_is_added_to_the_saved_memory(box, clock):
    await box.post("/hibernate")
    await box.upload("a", b"")
    await box.run("import time; time.sleep(40)", dry_run=True, wait=False)
    await clock.advance(45)
    assert ((await lose(box))["restored"], await names(box)) == ("memory", ["a"])


@pytest.mark.in_memory
async def test_a_lost_session_keeps_its_save_through_hibernation_and_is_told_once(server, box, clock):
    await box.upload("a", b"")
    await clock.advance(35)
    loss = await lose(box)
    await box.post("/hibernate")
    await server.restart()
    assert (await box.run("import os; os.listdir()"))["text"].count("goes on from its save") == 1
    assert (await names(box), (await box.get())["last_loss"]) == (["a"], loss)


@pytest.mark.in_memory
async def test_a_snapshot_is_a_save_of_its_session_and_of_those_that_start_from_it(api, box):
    await box.text("k = 7; open('a', 'w').close()")
    snapshot = await box.post("/snapshots")
    later = await api.create(snapshot_id=snapshot["id"])
    await api.request("DELETE", f"/v1/snapshots/{snapshot['id']}")
    assert [(await lose(each))["restored"] for each in (box, later)] == ["memory", "files"]
    assert await names(box) == await names(later) == ["a"]


@pytest.mark.in_memory
async def test_an_autosave_comes_on_time_delays_no_cell_and_is_not_use(server, api, box, clock):
    ephemeral = await api.create(ephemeral=True)
    for each in (box, ephemeral):
        await each.upload("a", b"")
    hold = server.backend.hold("pack")
    await clock.advance(28)
    assert not hold.is_reached
    await clock.advance(4)
    await hold.reached()
    await box.text("open('b', 'w').close()")
    assert (await box.get())["saved_at"] is None
    hold.release()
    last_activity = (await box.get())["last_activity"]

    await clock.advance(200)
    session = await box.get()
    assert (session["frozen"], session["last_activity"]) == (True, last_activity)
    assert len(server.backend.calls("pack")) == 2
    assert (await ephemeral.get())["saved_at"] is None
    await lose(box)
    assert await names(box) == ["a", "b"]


@pytest.mark.in_memory
async def test_an_autosave_gives_way_to_a_checkpoint_and_keeps_nothing_that_is_rolled_back(
    server, box, clock
):
    await box.upload("a", b"")
    hold = server.backend.hold("pack")
    await clock.advance(32)
    await hold.reached()
    code = "open('undone', 'w').close(); import time; time.sleep(100); 1 / 0"
    cell = await box.run(code, rollback_on_error=True, wait=False)
    await clock.advance(90)
    hold.release()
    assert ((await box.get())["saved_at"], len(server.backend.calls("checkpoint"))) == (None, 1)
    await clock.advance(50)
    assert (await box.wait(cell))["rolled_back"]
    await lose(box)
    assert await names(box) == ["a"]


@pytest.mark.in_memory
async def test_cells_that_may_be_rolled_back_do_not_put_autosave_off_for_ever(server, box, clock):
    cells = [
        await box.run(
            f"open('{name}', 'w').close(); import time; time.sleep(40)", rollback_on_error=True, wait=False
        )
        for name in "abc"
    ]
    await clock.advance(90)
    assert [(await box.wait(cell))["status"] for cell in cells[:2]] == ["ok", "ok"]
    assert (await box.get())["saved_at"]
    # The next autosave is due as soon as the last cell ends, and must not replace the one made between cells.
    hold = server.backend.hold("pack")
    await clock.advance(45)
    await hold.reached()
    assert (await box.wait(cells[2]))["status"] == "ok"
    assert (await lose(box))["restored"] == "files"
    (await box.request("GET", "/files")).expect(409)
    assert await names(box) == ["a", "b"]


@pytest.mark.in_memory
async def test_layers_are_merged_when_they_are_many_or_mostly_out_of_date(own_server, clock):
    api = await own_server(autosave_after_s=0.1)
    box = await api.create()

    async def layers_after(change):
        await change
        await clock.advance(1)
        return api.server.record(box.id)["saved"]["layers"]

    await layers_after(box.upload("large", os.urandom(2 << 20)))
    counts = [len(await layers_after(box.upload(f"small-{n}", b"x"))) for n in range(66)]
    assert (max(counts), counts[-1] < 5) == (64, True)
    [layer] = await layers_after(box.file("DELETE", "large"))
    assert layer["stored_bytes"] < 10_000
    await api.server.assert_tidy(sandboxes=1)


@pytest.mark.in_memory
async def test_a_failed_autosave_keeps_the_last_save_and_is_tried_again(api, tenant, clock):
    box = await tenant.box()
    await box.upload("a", b"")
    await clock.advance(35)
    saved_at = (await box.get())["saved_at"]
    await tenant.set_policy(max_saved_mb=1)
    await box.upload("large", os.urandom(2 << 20))
    await clock.advance(35)
    assert (await box.get())["saved_at"] == saved_at
    await tenant.set_policy()
    await clock.advance(65)
    await lose(Box(api, box.session))
    assert await names(box) == ["a", "large"]
