"""Whatever the code does, it can be stopped, and the result says what that cost."""

import asyncio
import signal

import pytest

from tests.support.client import ending, eventually, printed

GENTLY_STOPPED = {
    "sleep": "import time; time.sleep(600)",
    "loop": "while True: pass",
    "await": "import asyncio; await asyncio.Event().wait()",
    "loop after await": "import asyncio; await asyncio.sleep(0)\nwhile True: pass",
    "loop in a task": "import asyncio\nasync def spin():\n    while True: pass\nawait asyncio.gather(spin())",
    "shell escape": "!sleep 600",
    "cell magic": "get_ipython().run_cell_magic('bash', '', 'sleep 600')",
    "loop around system": "import os\nwhile True: os.system('sleep 600')",
    "deaf child": "import os; os.system('trap \"\" INT TERM; sleep 600')",
    "child in its own session": "import os; os.system('setsid --wait sleep 600')",
    "stopped child": "import os; os.system('sleep 600 & kill -STOP $!; wait')",
}


@pytest.mark.parametrize("code", GENTLY_STOPPED.values(), ids=GENTLY_STOPPED)
async def test_an_interrupt_keeps_variables_and_leaves_no_child(api, code):
    box = await api.create(name="interrupted")
    running = await box.begin(f"k = 7\n{code}")
    await asyncio.sleep(0.3)
    (await box.request("POST", "/interrupt")).expect(200)
    result = await box.get(f"/executions/{running['id']}")
    assert ending(result) == ("interrupted", None, False)
    assert "Variables and files are intact" in result["text"]
    assert await box.text("k") == "7"
    assert (await box.command("pgrep", "--runstates", "R,S,D,T", "-x", "sleep"))["stdout"] == ""


async def test_an_interrupt_of_a_process_pool_keeps_variables(box):
    await box.text(
        "import multiprocessing, time; k = 7; pool = multiprocessing.Pool(2); pool.map(abs, range(9));"
    )
    result = await box.run("pool.map(time.sleep, [600, 600])", timeout_s=1)
    assert ending(result) == ("timeout", "timeout", False)
    # On a busy host, the workers' tracebacks may come this late.
    assert "k is 7\n" in printed((await box.run("print(f'k is {k}')"))["outputs"])


async def test_a_stopped_cells_child_prints_nothing_into_the_next_result(box):
    chatter = "trap '' INT; while :; do echo more; done"
    await box.run(
        f"import subprocess, time; subprocess.Popen({chatter!r}, shell=True); time.sleep(600)", timeout_s=0.5
    )
    assert await box.text("1") == "1"


async def test_an_interrupt_at_any_moment_ends_the_cell_and_spares_the_next(box):
    """This race is inside the real kernel, so it is swept. The server's own are in tests/races."""
    await box.text("import time; k = 7")
    for delay_ms in range(0, 30, 2):
        sleeps = delay_ms % 4
        running = await box.run("time.sleep(600)" if sleeps else "pass", wait=False)
        await asyncio.sleep(delay_ms / 1000)
        (await box.request("POST", "/interrupt")).expect(200)
        result = await box.wait(running)
        assert not result["state_lost"]
        assert result["status"] == "interrupted" or not sleeps
        assert await box.text("time.sleep(.01); k") == "7"


@pytest.mark.parametrize("code", ["1 + 1", "await asyncio.sleep(0)"])
@pytest.mark.thorough
async def test_no_moment_is_fatal_for_an_interrupt_to_arrive(box, code):
    pid = await box.text("import asyncio, os; os.getpid()")
    hail = f"import os, time\nfor _ in range(3000): os.kill({pid}, 2); time.sleep(.05)"
    await box.command("python", "-c", hail, wait=False)
    hits = 0
    for _ in range(2000):
        result = await box.run(code, timeout_s=20)
        assert ending(result)[1:] == (None, False)
        if (hits := hits + (result["status"] == "error")) == 20:
            break
    assert hits == 20


async def test_a_timeout_keeps_variables_and_output(shared):
    result = await shared.run("k = 7; print('so far')\nimport time; time.sleep(600)", timeout_s=2.5)
    assert ending(result) == ("timeout", "timeout", False)
    assert result["text"].startswith("so far\n")
    assert "time limit of 2.5 s" in result["text"]
    assert await shared.text("k") == "7"


@pytest.mark.parametrize(
    "code",
    [
        "sum(range(10**13))",
        "import signal, time; signal.signal(signal.SIGINT, signal.SIG_IGN); time.sleep(600)",
        "import os, signal; os.kill(os.getpid(), signal.SIGSTOP)",
    ],
)
async def test_code_that_will_not_stop_costs_variables_but_not_files(box, code):
    result = await box.run(f"k = 7; open('saved', 'w').close(); print('before')\n{code}", timeout_s=2)
    assert ending(result) == ("timeout", "timeout", True)
    assert printed(result["outputs"]) == "before\n"
    assert "variables and imports are gone. Files are intact" in result["text"]
    following = await box.run("import os; os.listdir(), 'k' in dir()")
    assert (following["text"], following["state_lost"]) == ("(['saved'], False)", False)


async def test_a_sandbox_that_stops_answering_is_replaced(own_server):
    api = await own_server(unresponsive_s=2, stop_grace_s=0.5)
    box = await api.create()
    running = await box.begin("import time; time.sleep(600)", timeout_s=2)
    frozen = api.server.sandbox_of(box.id)
    api.server.signal_sandbox(box.id, signal.SIGSTOP)
    assert (await box.request("GET", "/files")).refusal[0] == 503
    result = await box.wait(running)
    assert ending(result) == ("timeout", "sandbox_lost", True)
    assert "stopped answering" in result["text"]
    assert await box.text("1 + 1") == "2"
    await eventually(lambda: not frozen.path.exists())


async def test_parallel_calls_run_in_order_and_a_failure_aborts_no_other(box):
    await box.text("n = 0")
    codes = ["n += 1; print(n)"] * 10 + ["1/0"] + ["n += 1; print(n)"] * 10
    results = await asyncio.gather(*map(box.run, codes))
    assert [result["status"] for result in results] == ["ok"] * 10 + ["error"] + ["ok"] * 10
    in_order_of_arrival = sorted(results, key=lambda result: result["created_at"])
    assert [r["text"] for r in in_order_of_arrival if r["status"] == "ok"] == [f"{n}\n" for n in range(1, 21)]


@pytest.mark.quick
async def test_queued_and_running_executions_can_be_cancelled(box):
    running = await box.begin("import time; time.sleep(600)")
    doomed, spared = [await box.run(code, wait=False) for code in ("ran = True", "'ran' in dir()")]
    assert doomed["status"] == "queued"
    cancelled = (await box.request("POST", f"/executions/{doomed['id']}/cancel")).expect(200)
    assert (cancelled["status"], cancelled["started_at"]) == ("cancelled", None)
    assert (await box.request("POST", f"/executions/{running['id']}/cancel")).expect(200)[
        "status"
    ] == "cancelled"
    assert (await box.wait(spared))["text"] == "False"
    assert (await box.request("POST", f"/executions/{spared['id']}/cancel")).expect(200)["status"] == "ok"


@pytest.mark.in_memory
async def test_a_full_queue_is_refused_at_once(box):
    await box.begin("import time; time.sleep(600)")
    for _ in range(31):
        await box.run("#" * 10**6, wait=False)
    refused = await box.request("POST", "/executions", {"code": "#" * 10**6})
    assert refused.refusal == (429, "queue_full")
    assert refused.headers["Retry-After"]


async def test_control_answers_while_children_hog_the_cpu(box):
    code = (
        "import subprocess\nhogs = [subprocess.Popen(['sh', '-c', 'while :; do :; done']) for _ in range(6)]"
    )
    await box.text(code)
    running = await box.begin("hogs[0].wait()")
    assert (await box.get())["busy"]
    assert (await box.get("/files"))["items"] == []
    (await box.request("POST", "/interrupt")).expect(200)
    assert ending(await box.wait(running)) == ("interrupted", None, False)


async def test_restart_ends_what_runs_and_keeps_files(box):
    running = await box.begin("k = 7; open('saved', 'w').close(); import time; time.sleep(600)")
    queued = await box.run("k", wait=False)
    (await box.request("POST", "/restart")).expect(200)
    assert ending(await box.wait(running)) == ("interrupted", None, True)
    assert (await box.wait(queued))["status"] == "cancelled"
    result = await box.run("import os; os.listdir(), 'k' in dir()")
    assert (result["text"], result["execution_count"], result["state_lost"]) == (
        "(['saved'], False)",
        1,
        False,
    )


async def test_deleting_a_session_ends_those_who_wait(box):
    running = await box.begin("import time; time.sleep(600)")
    async with box.socket() as socket:
        waiting = asyncio.create_task(box.run("'queued'"))

        async def both_listed():
            return len((await box.get("/executions"))["items"]) == 2

        await eventually(both_listed)
        assert (await box.request("DELETE")).status == 204
        events = [message.json() async for message in socket]
    assert (await waiting)["status"] == "cancelled"
    [ended] = [e for e in events if e["type"] == "finished" and e["execution_id"] == running["id"]]
    assert ended["status"] == "killed"
    assert (events[-1]["state"], socket.close_code) == ("closed", 1000)


async def test_bash_is_interrupted_and_keeps_its_variables(box):
    await box.text("k=7", language="bash")
    for code in (
        "sleep 600",
        "while :; do :; done",
        "f() { while :; do sleep 1; done; }; f; echo unreachable",
    ):
        result = await box.run(code, language="bash", timeout_s=1)
        assert ending(result) == ("timeout", "timeout", False)
        assert "unreachable" not in result["text"]
        assert await box.text("echo $k", language="bash") == "7"


async def test_deleting_a_kernel_right_after_sending_it_a_cell_ends_both(box):
    """tests/sessions/test_surprises.py holds the exact moment. Here the real supervisor has to agree."""
    for _ in range(3):
        kernel = await box.post("/kernels", language="python")
        cell = await box.run("import time; time.sleep(600)", kernel_id=kernel["id"], wait=False)
        (await box.request("DELETE", f"/kernels/{kernel['id']}")).expect(204)
        assert (await box.wait(cell))["status"] == "interrupted"
        assert not (await box.get())["busy"]
    assert await box.text("1 + 1") == "2"
