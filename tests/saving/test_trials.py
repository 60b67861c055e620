"""Dry runs, and cells that are rolled back."""

import asyncio
import signal

import pytest

from tests.support.client import ending, eventually
from tests.support.jupyter import channels

SET_UP = "import os, time; items = [1]; open('old', 'w').write('old'); open('gone', 'w').close()"
MEDDLE = "items.append(2); open('old', 'w').write('new!'); open('new', 'w').close(); os.remove('gone')\n"
STATE = "items, sorted(os.listdir()), open('old').read()"
UNTOUCHED = "([1], ['gone', 'old'], 'old')"


async def assert_untouched(box):
    result = await box.run(STATE)
    assert (ending(result), result["text"]) == (("ok", None, False), UNTOUCHED)


@pytest.mark.quick
async def test_a_dry_run_shows_outputs_and_changes_and_leaves_no_trace(server, api, box):
    await box.run(SET_UP, wait=False)
    async with channels(api, box.id) as notebook:
        result = await box.run(f"{MEDDLE}print('dry'); items", dry_run=True)
        assert (ending(result), result["dry_run"]) == (("ok", None, False), True)
        assert result["text"].startswith("dry\n[1, 2]\n[Files that would change: ")
        changes = {file["path"]: file["change"] for file in result["files"]}
        assert changes == {"old": "modified", "new": "created", "gone": "deleted"}
        assert (await notebook.run("1")).reply["execution_count"] == 2
        assert [m for m in notebook.received if m["parent_header"].get("msg_id") == result["id"]] == []
    await assert_untouched(box)

    asking = await box.run(f"{MEDDLE}os._exit(int(input()))", dry_run=True, allow_input=True)
    await box.upload("/tmp/meanwhile", b"")
    died = await box.post(f"/executions/{asking['id']}/input", value="3")
    assert ending(died) == ("killed", "kernel_exited", False)
    assert "are gone" not in died["text"]
    await assert_untouched(box)
    assert len((await box.get("/notebook"))["cells"]) == 4
    await eventually(lambda: server.leftovers() == [])


@pytest.mark.parametrize(
    ("code", "timeout_s", "status", "cause"),
    [
        ("1/0", 60, "error", None),
        ("time.sleep(600)", 3, "timeout", "timeout"),
        ("block = b'x' * 10**9", 60, "killed", "out_of_memory"),
    ],
)
async def test_a_failed_cell_is_rolled_back(box, code, timeout_s, status, cause):
    await box.text(SET_UP)
    result = await box.run(f"print('so far'); {MEDDLE}{code}", timeout_s=timeout_s, rollback_on_error=True)
    assert (ending(result), result["rolled_back"], result["files"]) == ((status, cause, False), True, [])
    assert result["text"].startswith("so far\n")
    assert result["text"].endswith("[Rolled back: variables and files are as they were before this cell.]")
    assert "are gone" not in result["text"]
    await assert_untouched(box)


async def test_a_guarded_cell_has_the_session_to_itself_so_no_upload_is_undone(server, box):
    await box.text(SET_UP)
    guarded = await box.begin(f"{MEDDLE}time.sleep(600)", rollback_on_error=True)
    upload = asyncio.create_task(box.upload("/tmp/theirs", b"kept"))
    others = [await box.run("k=7", language="bash", wait=False), await box.command("true", wait=False)]
    await asyncio.sleep(0.5)
    assert not upload.done()
    assert [job["status"] for job in others] == ["queued"] * 2

    server.signal_sandbox(box.id, signal.SIGKILL)
    result = await box.wait(guarded)
    assert (ending(result), result["rolled_back"]) == (("killed", "sandbox_lost", False), True)
    await upload
    assert [ending(await box.wait(job)) for job in others] == [("ok", None, False)] * 2
    assert await box.download("/tmp/theirs") == b"kept"
    await assert_untouched(box)

    kept = await box.run(MEDDLE, rollback_on_error=True)
    assert (kept["status"], kept["rolled_back"], len(kept["files"])) == ("ok", False, 3)
    assert await box.text(STATE) == "([1, 2], ['new', 'old'], 'new!')"

    await box.command("sleep", "600", wait=False)
    refused = await box.run("items.clear()", rollback_on_error=True, timeout_s=0.3)
    assert (refused["status"], "Nothing was run" in refused["text"]) == ("cancelled", True)


async def test_a_killed_server_neither_makes_a_dry_run_real_nor_forgets_a_rollback(own_server):
    api = await own_server()
    dry, guarded = await api.create(), await api.create()
    cells = []
    for box, trial in ((dry, "dry_run"), (guarded, "rollback_on_error")):
        await box.text(SET_UP)
        cells.append(await box.begin(f"{MEDDLE}time.sleep(600)", **{trial: True}))
    api.server.kill()
    api.server.start()

    assert ending(await dry.wait(cells[0])) == ("killed", "sandbox_lost", False)
    await guarded.post("/interrupt")
    result = await guarded.wait(cells[1])
    assert (ending(result), result["rolled_back"]) == (("interrupted", None, False), True)
    for box in (dry, guarded):
        await assert_untouched(box)
    await eventually(lambda: len(api.server.sandboxes()) == 2)
    assert api.server.errors() == []
