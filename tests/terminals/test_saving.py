"""A terminal through freezing, checkpoints, losses and the server's death."""

import signal

import pytest

from tests.support.client import SMALL, eventually
from tests.terminals.screen import attached, shell


async def test_a_terminal_outlasts_hibernation_and_is_copied_by_a_fork(box):
    async with shell(box, name="work", rows=31) as screen:
        await screen.type("x=7; sh -c 'echo $((6 * 7)); exec sleep 600'\r")
        await screen.shows(r"42\r\n")
        seen, fork = screen.position, await box.fork()
        await box.post("/hibernate")
        async with attached(box, screen.terminal, wake=False) as watcher:
            assert [terminal["name"] for terminal in (await box.get("/terminals"))["items"]] == ["work"]
            assert (await box.get())["state"] == "hibernated"
            await screen.type("\x03")
            await screen.shows(r"\$ ")
            assert await screen.run("echo $? $x; stty size") == "130 7\n31 80"
            await watcher.shows("(?s)42.*<<130 7")
        assert screen.text.count("x=7") == 1

    copied = await fork.get("/terminals/work")
    assert (copied["id"], copied["session_id"]) == (screen.terminal["id"], fork.id)
    async with attached(fork, copied, seen) as copy:
        await copy.type("\x03")
        await copy.shows(r"\$ ")
        assert await copy.run("echo $((x + 1))") == "8"
        (await fork.request("DELETE")).expect(204)
        assert (await copy.next("error"))["error"]["code"] == "session_closed"
        assert (await copy.socket.receive()).data == 1000


@pytest.mark.any_runsc
async def test_a_terminal_outlasts_the_server_and_its_files_outlast_the_sandbox(own_server):
    api = await own_server(autosave_after_s=0.5, freeze_after_s=0.2)
    box = await api.create(limits=SMALL)
    brief = await box.post(
        "/terminals", argv=["sh", "-c", "until [ -e /tmp/go ]; do sleep .05; done; exit 5"]
    )
    async with shell(box) as before:
        await before.type("x=7; echo $((6 * 7)); touch /tmp/go\r")
        await before.shows(r"42\r\n")
        api.server.kill()
    api.server.start()

    async with attached(box, before.terminal, before.position) as screen:
        assert await screen.run("echo $x") == "7"
        assert "x=7" not in screen.text
        # A shell that waits at its prompt is no work.
        await box.becomes(frozen=True)
        assert (await box.get(f"/terminals/{brief['id']}"))["exit_code"] == 5
        await eventually(lambda: api.server.record(box.id)["unsaved_since"] is None)
        revision = api.server.record(box.id)["revision"]

        await screen.run("echo typed > file")
        await eventually(
            lambda: (r := api.server.record(box.id))["revision"] > revision and not r["unsaved_since"]
        )
        api.server.signal_sandbox(box.id, signal.SIGKILL)
        assert await screen.next("ended") == {
            "type": "ended",
            "end_reason": "sandbox_lost",
            "exit_code": None,
        }
    assert await box.download("file") == b"typed\n"
    assert api.server.errors() == []


@pytest.mark.thorough
async def test_typing_drops_the_saved_memory_and_a_shutdown_saves_the_terminal(own_server):
    api = await own_server()
    box = await api.create(limits=SMALL)
    async with shell(box) as before:
        await before.type("x=7; echo $((6 * 7))\r")
        await before.shows(r"42\r\n")
        api.server.process.send_signal(signal.SIGTERM)
        assert (await before.next("error"))["error"]["code"] == "shutting_down"
        assert (await before.socket.receive()).data == 1012
    api.server.stop()
    api.server.start()
    async with attached(box, before.terminal) as screen:
        await screen.shows("42")
        assert api.server.record(box.id)["saved"]["memory"]
        assert await screen.run("echo $x") == "7"
        assert not api.server.record(box.id)["saved"]["memory"]
    assert api.server.errors() == []


@pytest.mark.thorough
async def test_a_terminal_goes_on_through_a_dry_run_a_rollback_and_a_snapshot(api, box):
    async with shell(box) as screen:
        await screen.type("x=7\r")
        await box.run("!pkill -KILL -x bash", dry_run=True)
        assert (await box.run("1 / 0", rollback_on_error=True))["rolled_back"]
        assert await screen.run("echo $x") == "7"
    snapshot = await box.post("/snapshots")
    restored = await api.create(snapshot_id=snapshot["id"])
    async with attached(restored, screen.terminal, screen.position) as copy:
        assert await copy.run("echo $((x + 1))") == "8"
    (await api.request("DELETE", f"/v1/snapshots/{snapshot['id']}")).expect(204)


@pytest.mark.thorough
@pytest.mark.every_backend
async def test_a_backend_that_saves_only_files_ends_its_terminals(box):
    async with shell(box) as screen:
        await box.post("/hibernate")
        await box.post("/resume")
        if box.session["saves_memory"]:
            assert await screen.run("echo still") == "still"
        else:
            assert (await screen.next("ended"))["end_reason"] == "sandbox_lost"
