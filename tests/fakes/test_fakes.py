"""The fakes themselves. Where a real sandbox can do the same, the test runs on both."""

import asyncio
import time
from datetime import UTC, datetime

import pytest

from interpreter.sandbox.contract import SandboxError
from tests.fakes.holds import Refusal
from tests.support.client import ending, eventually

in_memory = pytest.mark.in_memory
on_both = pytest.mark.parametrize("backend_name", ["runsc", pytest.param("memory", marks=in_memory)])
STUBBORN = "import signal, time; signal.signal(signal.SIGINT, signal.SIG_IGN)\ntime.sleep(600)"


@pytest.mark.quick
@on_both
async def test_cells_commands_and_files_behave_as_real_ones(box):
    made = await box.run("import os, time; k = 7; open('f', 'w').write('hi'); print('out'); k")
    assert [output["output_type"] for output in made["outputs"]] == ["stream", "execute_result"]
    assert (made["execution_count"], made["files"]) == (1, [{"path": "f", "size": 2, "change": "created"}])
    assert (await box.run("1/0"))["error"]["ename"] == "ZeroDivisionError"
    assert (await box.run("input()"))["error"]["ename"] == "StdinNotImplementedError"
    asking = await box.run("int(input('n? ')) + k", allow_input=True)
    assert asking["input_request"] == {"prompt": "n? ", "password": False}
    assert (await box.post(f"/executions/{asking['id']}/input", value="1"))["text"].endswith("8")
    assert ending(await box.run("time.sleep(600)", timeout_s=0.5)) == ("timeout", "timeout", False)
    assert {"name": "k", "type": "int", "preview": "7"} in (await box.get("/variables"))["items"]

    await box.upload("in/g", b"!")
    assert [file["name"] for file in (await box.get("/files"))["items"]] == ["f", "in"]
    assert (await box.file("GET", "missing")).refusal == (404, "file_not_found")
    ran = await box.command("sh", "-c", "cat f in/g; echo no >&2; exit 3")
    assert (ran["stdout"], ran["stderr"], ran["exit_code"]) == ("hi!", "no\n", 3)
    assert (await box.command("sleep", "600", timeout_s=0.2))["status"] == "timeout"
    fed = await box.command("cat", keep_stdin_open=True, stdin="a", wait=False)
    (await box.request("POST", f"/commands/{fed['id']}/stdin?close=true", data=b"b")).expect(204)
    assert (await box.wait(fed))["stdout"] == "ab"
    assert await box.text("echo bash", language="bash") == "bash"

    await box.post("/hibernate")
    assert await (await box.fork()).text("k, sorted(os.listdir())") == "(7, ['f', 'in'])"
    assert await box.download("f") == b"hi"
    assert ending(await box.run("os._exit(3)")) == ("killed", "kernel_exited", True)
    assert await box.text("'k' in dir()") == "False"


async def test_slow_work_takes_no_time_while_the_clock_is_moved(clock):
    date, monotonic = time.time(), time.monotonic()
    slow = asyncio.create_task(asyncio.to_thread(time.sleep, 1))
    await clock.advance(2)
    assert slow.done()
    assert (time.time() - date, time.monotonic() - monotonic) == pytest.approx((2, 2), abs=0.9)


async def test_the_clock_moves_dates_the_monotonic_clock_and_timers_together(clock):
    def readings():
        return time.time(), time.monotonic(), datetime.now(UTC).timestamp(), asyncio.get_running_loop().time()

    before = readings()
    sooner, later = (asyncio.create_task(asyncio.sleep(seconds)) for seconds in (86_000, 90_000))
    await clock.advance(86_400)
    assert [now - then for now, then in zip(readings(), before, strict=True)] == [
        pytest.approx(86_400, abs=5)
    ] * 4
    assert (sooner.done(), later.done()) == (True, False)
    later.cancel()


@in_memory
async def test_the_clock_ends_sleeps_deadlines_and_the_grace(box, clock):
    for code, outcome in (
        ("import time; time.sleep(50)", ("ok", None, False)),
        ("import time; time.sleep(600)", ("timeout", "timeout", False)),
        (STUBBORN, ("timeout", "timeout", True)),
    ):
        cell = await box.begin(code, timeout_s=100)
        await clock.advance(120)
        assert ending(await box.get(f"/executions/{cell['id']}")) == outcome


@in_memory
async def test_an_operation_can_be_held_or_made_to_fail(server, box, clock):
    saving = server.backend.hold("checkpoint")
    hibernating = await saving.reached_by(box.request("POST", "/hibernate"))
    await clock.settle()
    assert not hibernating.done()
    saving.fail(SandboxError("no room"))
    assert (await hibernating).refusal == (503, "save_failed")
    server.backend.fail("kernel_launch", Refusal("kernel_start_failed", "It did not answer."))
    assert "It did not answer" in (await box.run("true", language="bash"))["text"]


@in_memory
@pytest.mark.parametrize("mishap", ["kill", "hang", "break_protocol"])
async def test_a_sandbox_can_be_lost(server, box, clock, mishap):
    cell = await box.begin("import time; time.sleep(600)")
    getattr(server.sandbox_of(box.id), mishap)()
    await clock.advance(600)
    assert ending(await box.wait(cell))[1:] == ("sandbox_lost", True)
    assert await box.text("1") != ""


@in_memory
@pytest.mark.parametrize(("way", "adopted"), [("stop", 0), ("crash", 1)])
async def test_a_cell_goes_on_after_a_restart(server, box, clock, way, adopted):
    cell = await box.begin("import time; time.sleep(30); 'done'")
    await getattr(server, way)()
    await server.start()
    assert len(server.backend.calls("adopt")) == adopted
    await clock.advance(31)
    assert (await box.wait(cell))["text"] == "begun\n'done'"


@in_memory
async def test_there_can_be_a_pool_and_templates(own_server):
    api = await own_server(pool_size=1, use_templates=True)
    await eventually(lambda: any(sandbox.is_frozen for sandbox in api.server.sandboxes()))
    box = await api.create(env={"A": "a"})
    await box.post("/hibernate")
    assert await box.text("import os; os.environ['A']") == "'a'"
    assert len(api.server.backend.calls("start")) == 1


@in_memory
async def test_a_backend_that_saves_no_memory_keeps_files(own_server):
    box = await (await own_server(saves_memory=False)).create()
    await box.upload("in/f", b"kept")
    await box.post("/hibernate")
    assert await box.download("in/f") == b"kept"
