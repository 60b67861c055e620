"""What survives hibernation. The races around it are in tests/races."""

import asyncio
import signal

import pytest

from tests.support.client import ending, eventually, printed
from tests.support.server import Footprint

LIVELY = """
import os, socket, subprocess, threading
value, counter, log = 0, iter(range(99)), open('log', 'a', buffering=1)
squares = (n * n for n in range(99))
child = subprocess.Popen(['cat'], stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0)
listener = socket.create_server(('127.0.0.1', 0))
near = socket.create_connection(listener.getsockname()); far, _ = listener.accept()
open('/tmp/scratch', 'w').write('kept');"""


async def test_five_hibernations_keep_variables_generators_files_and_processes(server, box):
    await box.text(LIVELY)
    await box.text("k=7", language="bash")
    wakers = [
        lambda: box.post("/resume"),
        lambda: box.get("/files"),
        lambda: box.get("/variables"),
        lambda: box.command("true"),
        lambda: box.text("1"),
    ]
    for wake in wakers:
        await box.text("log.write('line\\n'); value += 1; next(squares)")
        footprint = Footprint().note([server.sandbox_of(box.id)])
        assert (await box.post("/hibernate"))["state"] == "hibernated"
        await eventually(lambda footprint=footprint: not footprint.remaining())
        await box.get("/executions")
        assert (await box.post("/hibernate"))["state"] == "hibernated"
        await wake()
        assert (await box.get())["state"] == "running"

    assert await box.download("log") == b"line\n" * 5
    echoes = "child.stdin.write(b'a'), child.stdout.read(1), near.send(b'b'), far.recv(1)"
    result = await box.run(f"value, next(squares), open('/tmp/scratch').read(), {echoes}")
    assert (ending(result), result["text"]) == (("ok", None, False), "(5, 25, 'kept', 1, b'a', 1, b'b')")
    assert await box.text("echo $k", language="bash") == "7"
    assert ending(await box.run("block = b'x' * 10**9")) == ("killed", "out_of_memory", True)


async def test_what_gvisor_could_not_restore_is_not_saved(box):
    await box.text(
        "import select, socket; listener = socket.create_server(('127.0.0.1', 0), backlog=1); callers = []\n"
        "# One at a time: a burst can all get in before the queue is seen to be full.\n"
        "for _ in range(5):\n"
        "    callers.append(socket.socket(type=socket.SOCK_STREAM | socket.SOCK_NONBLOCK))\n"
        "    callers[-1].connect_ex(listener.getsockname())\n"
        "    select.select([], callers[-1:], [], 0.5)"
    )
    refused = await box.request("POST", "/hibernate")
    assert (refused.refusal, "TCP connection" in refused.message) == ((503, "save_failed"), True)
    await box.text("for caller in callers: caller.close()")
    await box.post("/hibernate")
    assert await box.text("len(callers)") == "5"


@pytest.mark.thorough
async def test_a_session_near_all_its_limits_can_be_saved(server, api):
    box = await api.create(limits={"memory_mb": 600, "pids": 32, "disk_mb": 8})
    cgroup = server.sandbox_of(box.id).read_metadata().cgroup
    cap = cgroup.memory_ceiling()
    await box.text("block = b'x' * 500 * 2**20; open('full', 'wb').write(block[: 8 << 20])")
    await box.text("1", rollback_on_error=True)
    await eventually(lambda: cgroup.memory_ceiling() == cap)
    await box.post("/hibernate")
    assert await box.text("import os; len(block) >> 20, os.path.getsize('full') >> 20") == "(500, 8)"


async def test_a_clean_shutdown_hibernates_even_in_mid_cell_and_leaves_no_process(own_server):
    api = await own_server(busy_wait_s=0.2)
    server, idle, busy = api.server, await api.create(name="idle"), await api.create()
    await idle.text("k = 7")
    running = await busy.begin("import os, time\nwhile not os.path.exists('go'): time.sleep(.05)\nruns = 1")
    queued = await busy.run("runs += 1; runs", wait=False)
    command = await busy.command("cat", keep_stdin_open=True, stdin="before ", wait=False)
    for path in ("/hibernate", "/fork", "/snapshots"):
        refused = await busy.request("POST", path)
        assert (refused.refusal, running["id"] in refused.message) == ((409, "session_busy"), True)
    trial = await idle.begin("k = 8; import time; time.sleep(600)", rollback_on_error=True)

    footprint = Footprint().note(server.sandboxes())
    async with busy.stream("GET", f"/executions/{running['id']}") as stream:
        assert await asyncio.to_thread(server.stop) == 0
        assert b"shutting_down" in await stream.read()
    assert footprint.remaining() == server.sandboxes() == server.staged() == []

    server.start()
    assert (await idle.get())["state"] == "hibernated"
    assert (await idle.wait(trial))["rolled_back"]
    assert await (await api.create(name="idle")).text("k") == "7"
    await busy.upload("go", b"")
    result = await busy.wait(running)
    assert (ending(result), printed(result["outputs"])) == (("ok", None, False), "begun\n")
    assert (await busy.wait(queued))["text"] == "2"
    (await busy.request("POST", f"/commands/{command['id']}/stdin?close=true", data=b"after")).expect(204)
    assert (await busy.wait(command))["stdout"] == "before after"
    assert server.errors() == []


async def is_stopped_at(has_come, server, saving):
    """Whether the server could be stopped while this moment of the save lasted."""
    while not saving.done():
        if has_come():
            server.process.send_signal(signal.SIGSTOP)
            if has_come():
                return True
            server.process.send_signal(signal.SIGCONT)
        await asyncio.sleep(0.002)
    return False


async def test_a_kill_in_the_middle_of_a_save_loses_nothing_and_leaves_nothing(own_server):
    api = await own_server()
    server, box = api.server, await api.create()
    await box.text("import os; n, noise = 0, os.urandom(40 << 20)")
    saved = server.data_dir / "saved"
    moments = {
        "the checkpoint": lambda: any(not path.name.startswith("loaded") for path in server.staged()),
        "the blob": lambda: list(saved.glob(".unfinished-memory-*")),
    }
    for n, has_come in enumerate(moments.values(), 1):
        await box.text("n += 1")
        # A save that slips by unseen is made again, so the kill always lands in one.
        while True:
            saving = asyncio.create_task(box.request("POST", "/hibernate"))
            if await is_stopped_at(has_come, server, saving):
                break
            (await saving).expect(200)
            await box.post("/resume")
        server.kill()
        await asyncio.gather(saving, return_exceptions=True)
        server.start()
        result = await box.run("n, len(noise) >> 20")
        assert (ending(result), result["text"]) == (("ok", None, False), f"({n}, 40)")
        await eventually(lambda: server.leftovers() == [])
    assert len(server.sandboxes()) == 1
