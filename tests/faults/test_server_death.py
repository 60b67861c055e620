"""The server can be killed, stopped or starved of disk, and says what became of everything."""

import asyncio
import contextlib
import shutil
import signal
import sqlite3
import subprocess
from pathlib import Path

import aiohttp
import psutil
import pytest

from tests.support.client import ending, eventually, printed
from tests.support.server import COMMAND, Footprint, environment

WAIT_FOR_GO = "import os, time\nwhile not os.path.exists('go'): time.sleep(.01)\n"


@pytest.mark.quick
async def test_sessions_and_running_work_are_adopted_after_kill_9(own_server):
    api = await own_server()
    box, asking_box = await api.create(name="kept", env={"KEY": "value"}), await api.create()
    await box.upload("file", b"bytes")
    running = await box.begin(f"runs = globals().get('runs', 0) + 1\n{WAIT_FOR_GO}print('ended')")
    keyed = {"headers": {"Idempotency-Key": "once"}}
    body = {"code": "runs += 10; runs", "wait": False}
    queued = (await box.request("POST", "/executions", body, **keyed)).expect(202)
    command = await box.command("cat", keep_stdin_open=True, stdin="before ", wait=False)
    asking = await asking_box.run("input('city?')", allow_input=True)

    api.server.kill()
    api.server.start()

    assert (await api.create(name="kept")).id == box.id
    assert (await box.request("POST", "/executions", body, **keyed)).expect(202)["id"] == queued["id"]
    await box.upload("go", b"")
    result = await box.wait(running)
    assert (ending(result), printed(result["outputs"])) == (("ok", None, False), "begun\nended\n")
    assert (await box.wait(queued))["text"] == "11"
    (await box.request("POST", f"/commands/{command['id']}/stdin?close=true", data=b"after")).expect(204)
    assert (await box.wait(command))["stdout"] == "before after"
    answered = await asking_box.request("POST", f"/executions/{asking['id']}/input", {"value": "Oslo"})
    assert answered.expect(200)["text"] == "'Oslo'"
    assert await box.text("runs, open('file').read(), os.environ['KEY']") == "(11, 'bytes', 'value')"
    assert api.server.errors() == []


async def test_output_has_no_gap_or_repeat_across_kills_in_mid_stream(own_server):
    api = await own_server()
    box = await api.create()
    running = await box.begin("import time\nfor n in range(4000): print(n, 'x' * 2000); time.sleep(.001)")
    seen = []
    for _ in range(2):
        await asyncio.sleep(0.3)
        seen += await box.events(seen[-1]["seq"] if seen else 0)
        api.server.kill()
        api.server.start()
    assert (await box.wait(running))["status"] == "ok"
    seen += await box.events(seen[-1]["seq"])
    assert [event["seq"] for event in seen] == list(range(1, len(seen) + 1))
    assert printed(seen) == "begun\n" + "".join(f"{n} {'x' * 2000}\n" for n in range(4000))


async def test_what_happens_while_there_is_no_server_is_delivered(own_server):
    # On a busy host, a starved kernel can miss the default grace.
    api = await own_server(stop_grace_s=20)
    boxes = [await api.create() for _ in range(3)]
    codes = [
        ("time.sleep(1); print('done')", 60),
        ("time.sleep(600)", 3),
        ("time.sleep(1); os._exit(3)", 60),
    ]
    running = [
        await b.begin(f"import os, time; {code}", timeout_s=s)
        for b, (code, s) in zip(boxes, codes, strict=True)
    ]
    api.server.kill()
    await asyncio.sleep(3)
    api.server.start()
    results = [await box.wait(execution) for box, execution in zip(boxes, running, strict=True)]
    expected = [("ok", None, False), ("timeout", "timeout", False), ("killed", "kernel_exited", True)]
    assert list(map(ending, results)) == expected
    assert results[0]["text"] == "begun\ndone\n"


async def test_a_kill_in_mid_upload_keeps_the_old_file_and_the_link(own_server):
    api = await own_server()
    box = await api.create()
    await box.upload("file", b"old")

    async def chunks():
        for count in range(200):
            if count == 100:
                api.server.kill()
            yield bytes(range(256)) * 1000

    with contextlib.suppress(aiohttp.ClientError):
        await box.upload("file", chunks())
    api.server.start()
    assert await box.text("import os; os.listdir(), open('file').read()") == "(['file'], 'old')"


async def test_what_cannot_be_adopted_is_reported_and_removed(own_server):
    api = await own_server(unresponsive_s=2)
    dead, stuck = await api.create(), await api.create()
    running = await dead.begin("import time; time.sleep(600)")
    footprint = Footprint().note(api.server.sandboxes())
    api.server.kill()
    api.server.signal_sandbox(dead.id, signal.SIGKILL)
    # A new server would thaw the Sentry, but not the processes that run the sandbox's code.
    for stub in psutil.Process(int(api.server.sandbox_of(stuck.id).sentry_pid.read_text())).children(True):
        stub.suspend()
    api.server.start()

    result = await dead.wait(running)
    assert ending(result) == ("killed", "sandbox_lost", True)
    assert "could not be adopted" in result["text"]
    assert api.server.log.count("a sandbox was lost") == 2
    await eventually(lambda: not footprint.remaining())
    assert ending(await stuck.run("1")) == ("ok", None, True)


async def test_a_kill_during_creation_leaks_nothing(own_server):
    api = await own_server()
    footprint = Footprint()
    for delay_s in (0, 0.25):
        creating = asyncio.create_task(api.request("POST", "/v1/sessions", {"name": "n"}))
        await eventually(api.server.sandboxes)
        await asyncio.sleep(delay_s)
        api.server.kill()
        assert footprint.note(api.server.sandboxes()).folders()
        await asyncio.gather(creating, return_exceptions=True)
        api.server.start()
        for session in (await api.request("GET", "/v1/sessions")).json["items"]:
            await api.request("DELETE", f"/v1/sessions/{session['id']}")
        await eventually(lambda: not footprint.remaining(), within_s=10)
    assert await (await api.create(name="n")).text("1") == "1"


@pytest.mark.any_runsc
async def test_a_second_server_on_the_same_folder_is_refused(server, shared):
    argv = [*COMMAND, "serve", "--port", "0", "--data-dir", server.data_dir]
    second = subprocess.run(argv, env=environment(), capture_output=True, text=True, check=False)
    assert second.returncode == 2
    assert f"Another server (process {server.process.pid}) is using" in second.stderr
    assert await shared.text("1") == "1"


async def test_a_full_host_disk_gives_clear_errors_and_loses_nothing(own_server, tmp_path):
    data_dir = tmp_path / "data"
    data_dir.mkdir()
    small_disk = [
        "unshare",
        "-Urm",
        "sh",
        "-c",
        f'mount -t tmpfs -o size=32m none {data_dir} && exec "$@"',
        "sh",
    ]
    api = await own_server(wrapper=small_disk, unresponsive_s=5, stop_grace_s=3, use_templates=False)
    inside = Path(f"/proc/{api.server.process.pid}/root{data_dir}")
    box, doomed = await api.create(), await api.create()
    code = f"k = 7\n{WAIT_FOR_GO}for n in range(3000): print(n, 'x' * 2000)"
    running = await box.begin(code)
    timing_out = await box.begin("sleep 600", language="bash", timeout_s=2)
    with contextlib.suppress(OSError):
        (inside / "filler").write_bytes(bytes(32 << 20))
    await box.upload("go", b"")
    assert (await doomed.request("POST", "/hibernate")).refusal == (507, "host_disk_full")

    waited = await box.request("GET", f"/executions/{running['id']}?wait=true")
    assert waited.refusal == (507, "host_disk_full")
    assert running["id"] in waited.message
    retry = ("POST", "/executions", {"code": "k += 1; k"})
    assert (await box.request(*retry, headers={"Idempotency-Key": "k"})).refusal == (507, "host_disk_full")
    assert (await api.request("POST", "/v1/sessions", {})).refusal == (507, "host_disk_full")
    assert await box.download("go") == b""
    await asyncio.sleep(9)

    (inside / "filler").unlink()

    async def has_recovered():
        return (await box.request("GET", f"/executions/{running['id']}?wait=true")).status == 200

    await eventually(has_recovered)
    assert ending(await box.wait(running)) == ("ok", None, False)
    assert ending(await box.wait(timing_out)) == ("timeout", "timeout", False)
    events = [event for event in await box.events() if event["execution_id"] == running["id"]]
    assert printed(events) == "begun\n" + "".join(f"{n} {'x' * 2000}\n" for n in range(3000))
    assert (await box.request(*retry, headers={"Idempotency-Key": "k"})).expect(200)["text"] == "8"
    audited = (await api.request("GET", f"/v1/audit?session_id={box.id}")).json["items"]
    assert [record["type"] for record in audited if "path" in record] == ["file_uploaded", "file_downloaded"]
    assert (await doomed.request("DELETE")).status == 204
    for path in inside.glob("cellblock.db*"):
        shutil.copy(path, tmp_path)
    with contextlib.closing(sqlite3.connect(tmp_path / "cellblock.db")) as database:
        assert database.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
