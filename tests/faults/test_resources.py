"""Running out of something costs as little as it can, and is explained."""

import asyncio
import os
import re
import signal
import time

import pytest

from tests.support.client import SMALL, ending, eventually, printed

HOG = "blocks = [b'x' * 10**7 for _ in range(200)]"


async def session_change(box, change):
    async def logged():
        return [event for event in await box.events() if event.get("change") == change]

    return (await eventually(logged))[0]


@pytest.mark.parametrize(
    "hog",
    [
        HOG,
        "block = b'x' * 2 * 10**9",
        "import mmap\nshared = mmap.mmap(-1, 2 * 10**9)\nfor _ in range(200): shared.write(b'x' * 10**7)",
        "import os\nhidden = os.memfd_create('m')\nfor _ in range(200): os.write(hidden, b'x' * 10**7)",
    ],
    ids=["gradual", "at once", "shared mapping", "memfd"],
)
async def test_out_of_memory_costs_the_kernel_and_not_the_workspace(box, hog):
    result = await box.run(f"with open('saved', 'w') as f: f.write('safe')\n{hog}")
    assert ending(result) == ("killed", "out_of_memory", True)
    assert int(re.search(r"peaked at (\d+) MB against a limit of 512 MB", result["text"])[1]) >= 512
    assert result["usage"]["peak_memory_mb"] >= 512
    assert await box.text("open('saved').read()") == "'safe'"


# A page here and there in a large mapping, as in a sparse array, slows gVisor's count of the memory in use.
SPARSE = (
    "import mmap; sparse = mmap.mmap(-1, 24 << 30, flags=mmap.MAP_PRIVATE); sparse[:: 2 << 20] = bytes(12288)"
)


async def test_the_guard_is_in_time_even_when_gvisor_counts_memory_slowly(api):
    # With small mounts, the host's cap is not far above the limit.
    box = await api.create(limits={"memory_mb": 512, "disk_mb": 8, "pids": 32})
    await box.upload("saved", b"safe")
    assert ending(await box.run(f"{SPARSE}\n{HOG}")) == ("killed", "out_of_memory", True)
    assert await box.download("saved") == b"safe"


async def test_the_guard_is_in_time_even_when_files_have_filled_the_memory_that_the_sandbox_shows(api):
    box = await api.create(limits={"memory_mb": 256, "disk_mb": 90, "pids": 128})
    await box.run("!for d in /workspace /tmp /dev/shm; do head -c 90M /dev/zero > $d/fill; done")
    assert ending(await box.run(f"{SPARSE}\n{HOG}")) == ("killed", "out_of_memory", True)
    assert await box.text("import os; os.path.getsize('fill') >> 20") == "90"


async def test_memory_that_is_freed_and_taken_again_is_not_counted_twice(box):
    await box.text(f"{SPARSE}\nfor _ in range(5): block = b'x' * (330 << 20); del block")


@pytest.mark.timeout(400)
@pytest.mark.thorough
async def test_a_long_freeze_costs_nothing_and_the_guard_goes_on(own_server):
    """gVisor suspects a thread that has not moved for 30 s, and its watchdog one after 180 s."""
    box = await (await own_server()).create(limits=SMALL)
    await box.text("import time; k = 7")
    await box.becomes(frozen=True)
    await asyncio.sleep(250)
    assert await box.text("k") == "7"
    before = time.time()
    assert before - 1 < float(await box.text("time.time()")) < time.time() + 1
    await box.post("/hibernate")
    assert ending(await box.command("python", "-c", HOG)) == ("killed", "out_of_memory", False)
    assert await box.text("k") == "7"


async def test_a_greedy_child_dies_alone_even_if_the_kernel_is_larger(box):
    await box.text("big = b'x' * 300 * 10**6")
    result = await box.run(f"import subprocess; subprocess.call(['python', '-c', {HOG!r}])")
    assert ending(result) == ("ok", "out_of_memory", False)
    assert result["text"].startswith("-9\n")
    assert ending(await box.command("python", "-c", HOG)) == ("killed", "out_of_memory", False)
    assert await box.text("len(big)") == "300000000"


async def test_full_mounts_leave_the_whole_memory_budget_and_its_guard(api):
    box = await api.create(limits={"memory_mb": 256, "disk_mb": 150})
    await box.run("!for d in /workspace /tmp /dev/shm; do head -c 160M /dev/zero > $d/fill; done")
    assert await box.text("len(b'x' * 150 * 10**6)") == "150000000"
    assert ending(await box.run(HOG)) == ("killed", "out_of_memory", True)
    assert await box.text("import os; os.path.getsize('fill') >> 20") == "150"
    await box.request("DELETE")


async def test_a_loss_between_cells_is_told_by_the_next_result(box):
    await box.text(f"import threading; threading.Timer(.2, exec, [{HOG!r}]).start()")
    assert (await session_change(box, "out_of_memory"))["state_lost"]
    result = await box.run("1 + 1")
    assert ending(result) == ("ok", None, True)
    assert "Since the last result: out of memory" in result["text"]
    assert (await box.run("1 + 1"))["text"] == "2"


async def test_a_background_process_that_is_killed_is_told_too(box):
    await box.text(
        f"import subprocess; subprocess.Popen(['python', '-c', {'import time; time.sleep(.3); ' + HOG!r}]);"
    )
    await session_change(box, "out_of_memory")
    result = await box.run("subprocess.__name__")
    assert ending(result) == ("ok", None, False)
    assert "the process 'python' was killed" in result["text"]


@pytest.mark.parametrize(
    ("code", "told"),
    [("os._exit(3)", "exited with code 3"), ("import ctypes; ctypes.string_at(0)", "SIGSEGV")],
)
async def test_a_kernel_that_exits_is_reported_with_its_last_words(box, code, told):
    result = await box.run(f"import os; sum(range(10**7)); print('last words', end=''); {code}")
    assert result["usage"]["cpu_ms"] > 0
    assert ending(result) == ("killed", "kernel_exited", True)
    assert printed(result["outputs"]) == "last words"
    assert told in result["text"]
    assert await box.text("1 + 1") == "2"


@pytest.mark.parametrize("code", ["exit(1)", "import sys; sys.exit(2)"])
async def test_exit_ends_the_cell_and_not_the_kernel(shared, code):
    result = await shared.run(f"k = 7; {code}; k = 8")
    assert (result["error"]["ename"], result["state_lost"]) == ("SystemExit", False)
    assert await shared.text("import time; time.sleep(.2); k") == "7"


async def test_workspace_files_cannot_keep_a_kernel_from_restarting(box):
    await box.run(
        "for name in 'zmq', 'random', 'asyncio': open(f'{name}.py', 'w').write('1/0')\nimport os; os._exit(1)"
    )
    assert await box.text("1 + 1") == "2"


async def test_a_kernel_that_cannot_start_is_explained(api):
    refused = await api.request("POST", "/v1/sessions", {"env": {"PYTHONHOME": "/nowhere"}})
    assert refused.refusal == (503, "kernel_start_failed")
    assert "encodings" in refused.message


async def test_too_many_processes_is_a_catchable_error(box):
    code = """
import subprocess
sleepers = []
try:
    for _ in range(100): sleepers.append(subprocess.Popen(['sleep', '600']))
except BlockingIOError:
    print(len(sleepers))"""
    assert 40 < int(await box.text(code)) < 64
    assert (await box.command("echo", "alive"))["stdout"] == "alive\n"
    assert ending(await box.run("import os; os._exit(1)"))[1] == "kernel_exited"
    assert await box.text("import os; os.system('true')") == "0"


async def test_full_disks_give_enospc_and_keep_variables(box):
    await box.text("k = 7")
    for folder in ("/tmp", "/workspace", "/dev/shm"):
        result = await box.run(f"with open('{folder}/fill', 'wb') as f: f.write(bytes(40 << 20))")
        assert "No space left on device" in result["error"]["evalue"]
    assert await box.text("k") == "7"
    (await box.request("POST", "/restart")).expect(200)
    assert await box.text("echo $((1 + 1))", language="bash") == "2"


@pytest.mark.quick
async def test_a_dead_sandbox_is_reported_and_replaced(server, box):
    await box.text("k=7", language="bash")
    running = await box.begin("open('gone', 'w').close(); import time; time.sleep(600)")
    queued, command = (
        await box.run("import os; os.listdir()", wait=False),
        await box.command("sleep", "600", wait=False),
    )
    dead = server.sandbox_of(box.id)
    server.signal_sandbox(box.id, signal.SIGKILL)

    result = await box.wait(running)
    assert ending(result) == ending(await box.wait(command)) == ("killed", "sandbox_lost", True)
    assert result["text"].startswith("begun\n")
    assert "all variables and files are gone" in result["text"]
    assert (await box.wait(queued))["text"] == "[]"
    assert ending(await box.run("echo $k", language="bash")) == ("ok", None, True)
    await eventually(lambda: not dead.path.exists())


@pytest.mark.thorough
async def test_reaching_the_hosts_cap_is_a_lost_sandbox(server, api):
    # gVisor's own memory for each file is invisible from inside, so only the host's cap bounds it.
    # With less memory, current gVisor would run out of inodes first.
    box = await api.create(limits={"memory_mb": 4096, "disk_mb": 1, "pids": 32, "cpus": 2})
    # A lower cap is reached in the same way, and much sooner.
    cgroup = server.sandbox_of(box.id).read_metadata().cgroup
    for name in ["memory.limit_in_bytes", "memory.memsw.limit_in_bytes", "memory.max"]:
        if (path := cgroup.folders["memory"] / name).exists():
            path.write_text(str(200 << 20))
    code = "import os\nfor n in range(10**6): os.mkdir(f'/tmp/{n:250}')"
    result = await box.run(code, timeout_s=100)
    assert ending(result) == ("killed", "sandbox_lost", True)
    assert "host's memory cap" in result["text"]
    assert await box.text("1 + 1") == "2"
    await box.request("DELETE")


async def test_a_sandbox_that_breaks_the_protocol_is_closed_alone(server, box, shared):
    await shared.text("untouched = 7")
    running = await box.begin("import time; time.sleep(600)")
    broken = server.sandbox_of(box.id)
    link = os.open(broken.stdout, os.O_WRONLY)
    os.write(link, b"what a compromised supervisor might send")
    os.close(link)
    result = await box.wait(running)
    assert ending(result) == ("killed", "sandbox_lost", True)
    assert "protocol" in result["text"]
    await eventually(lambda: not broken.path.exists())
    assert await shared.text("untouched") == "7"


async def test_user_code_cannot_kill_the_supervisor_or_write_to_the_link(box):
    attack = """
import contextlib, ctypes, glob, os, signal, threading
reached, stop = set(), threading.Event()
def attack():
    while not stop.is_set():
        for number in signal.SIGKILL, signal.SIGSTOP, signal.SIGTERM:
            with contextlib.suppress(PermissionError): os.kill(1, number); reached.add(number)
        if ctypes.CDLL(None).ptrace(16, 1, 0, 0) == 0: reached.add('ptrace')
        with contextlib.suppress(OSError): open('/proc/1/mem', 'r+b'); reached.add('memory')
        for path in [f'/proc/1/{task}fd/{n}' for n in range(32) for task in ('', 'task/1/')]:
            with contextlib.suppress(OSError):
                descriptor = os.open(path, os.O_WRONLY | os.O_NONBLOCK)
                status = os.fstat(descriptor)
                if status.st_uid == 0 and status.st_mode >> 12 != 2: reached.add(path)
                os.close(descriptor)
thread = threading.Thread(target=attack); thread.start()"""
    await box.text(attack)
    # The supervisor takes on the user's id for each file operation, which would be the moment to strike.
    for _ in range(30):
        await box.upload("file", b"x" * 300_000)
    assert await box.text("stop.set(); thread.join(); reached") == "set()"

    await box.run(
        "for n in range(64):\n    with contextlib.suppress(OSError): os.write(n, os.urandom(99))", timeout_s=5
    )
    await box.run("import os; os.kill(-1, 9); os.kill(os.getpid(), 9)", timeout_s=5)
    assert await box.text("import os; os.listdir()") == "['file']"
