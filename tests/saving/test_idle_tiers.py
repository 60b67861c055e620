"""Freezing and hibernation of real sandboxes. faults/test_expiry.py has their timing, in memory."""

import asyncio
import time

import psutil

from tests.support.client import eventually, until
from tests.support.jupyter import channels

# Each goes on until the file `done` appears, and then writes `seen`.
PREAMBLE = """
import asyncio, os, signal, subprocess, threading, time
def is_over():
    return os.path.exists('done') and not open('seen', 'w').close()
def poll():
    while not is_over(): time.sleep(.1)
async def wait():
    while not is_over(): await asyncio.sleep(.1)
def later():
    is_over() or asyncio.get_event_loop().call_later(.1, later)
signal.signal(signal.SIGALRM, lambda *_: is_over() or signal.setitimer(signal.ITIMER_REAL, .2));
"""
BACKGROUND = {
    "thread": "threading.Thread(target=poll).start()",
    "task": "task = asyncio.create_task(wait())",
    "callback": "later()",
    "alarm": "signal.setitimer(signal.ITIMER_REAL, .2)",
    "process": "os.system('(until [ -e done ]; do sleep .3; done; touch seen) &')",
}


def sentry_of(server, box):
    return psutil.Process(int(server.sandbox_of(box.id).sentry_pid.read_text()))


async def test_a_session_freezes_only_while_nothing_of_the_users_runs(own_server):
    api = await own_server(freeze_after_s=0.1)
    box = await api.create()
    await box.text(
        PREAMBLE + "import numpy, tqdm; numpy.ones((99, 99)) @ numpy.ones(99); list(tqdm.trange(3))"
    )
    await box.text("k=7", language="bash")
    await box.becomes(frozen=True, state="running")
    await eventually(lambda: sentry_of(api.server, box).status() == psutil.STATUS_STOPPED)

    for kind, code in BACKGROUND.items():
        await box.text(f"os.system('rm -f done seen'); {code}")
        await asyncio.sleep(1.5)
        assert not (await box.get())["frozen"], kind
        await box.upload("done", b"")
        await box.becomes(frozen=True)
        assert await box.download("seen") == b"", kind

    await box.becomes(frozen=True)
    api.server.kill()
    api.server.start()
    assert await box.text("echo $k", language="bash") == "7"
    assert abs(float(await box.text("time.time()")) - time.time()) < 30


async def test_an_idle_session_hibernates_under_its_open_sockets_and_background_work_goes_on(own_server):
    api = await own_server(hibernate_after_s=1)
    box = await api.create()
    async with channels(api, box.id) as kernel, box.socket() as events:
        await kernel.run(PREAMBLE + "k = 7; " + BACKGROUND["thread"])
        await box.becomes(state="hibernated")
        assert (await api.request("GET", f"/api/kernels/{box.id}")).json["connections"] == 1
        await eventually(lambda: not api.server.sandboxes())

        completions = await kernel.ask("complete_request", {"code": "%timei", "cursor_pos": 6})
        assert "%timeit" in completions.reply["matches"]
        assert (await kernel.run("open('done', 'w').close(); k")).value == "7"
        await eventually(lambda: has_file(box, "seen"))
        changes = [(await until(events, "session"))[-1]["change"] for _ in range(3)]
        assert changes == ["started", "hibernated", "resumed"]
        assert {"execution_state": "restarting"} not in [message["content"] for message in kernel.received]

    assert api.server.errors() == []


async def has_file(box, name):
    return (await box.file("GET", name)).status == 200
