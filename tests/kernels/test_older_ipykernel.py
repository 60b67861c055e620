"""The built-in kernels on each ipykernel that an image may bring, from the oldest that the docs promise."""

import asyncio
import re
import subprocess
import sys
from pathlib import Path

import pytest
from uv import find_uv_bin

from tests.support.client import SMALL, eventually, printed

OLDEST = "7.0.0"
LATE_OUTPUT = """
import asyncio, concurrent.futures, threading
go, done = threading.Event(), threading.Event()
def late():
    go.wait(); print('late'); display('shown late'); done.set()
threading.Thread(target=late).start()
pool = concurrent.futures.ThreadPoolExecutor(1); pool.submit(abs, 1).result()
"""
# What the supervisor asks before a session is frozen, or hibernated for being idle.
AWAIT_IDLE = """
import threading, time
def await_idle():
    while get_ipython().kernel.activity()['has_work']:
        time.sleep(0.1)
    open('idle', 'w').close()
threading.Thread(target=await_idle).start()
"""


def test_the_oldest_that_is_tested_is_the_one_that_is_promised():
    promised = re.search(
        r"ipykernel ([\d.]+) or later",
        (Path(__file__).parents[2] / "docs/reference/imported-images.md").read_text(),
    )
    assert f"{promised[1]}.0.0".startswith(OLDEST)


@pytest.mark.parametrize(
    "version",
    [OLDEST, *(pytest.param(v, marks=pytest.mark.thorough) for v in ("7.0.1", "7.1.0", "7.2.0", "7.3.0"))],
)
async def test_cells_and_their_threads_work(api, tmp_path, version):
    """It is put before the image's own on the path, which takes seconds where an image would take minutes."""
    options = ["--quiet", "--python", sys.executable, "--no-deps", "--target", tmp_path]
    await asyncio.to_thread(
        subprocess.run, [find_uv_bin(), "pip", "install", *options, f"ipykernel=={version}"], check=True
    )
    archive = subprocess.run(["tar", "-cC", tmp_path, "."], check=True, capture_output=True).stdout
    box = await api.create(limits=SMALL, env={"PYTHONPATH": "/tmp/older"})
    await box.upload("older.tar", archive)
    assert (await box.command("bash", "-c", "mkdir /tmp/older; tar -xf older.tar -C /tmp/older"))[
        "exit_code"
    ] == 0
    (await box.request("POST", "/restart")).expect(200)
    assert await box.text("import ipykernel; print(ipykernel.__version__)") == version

    async def is_idle():
        return (await box.file("GET", "idle")).status == 200

    await box.text(AWAIT_IDLE)
    await eventually(is_idle)

    assert await box.text(LATE_OUTPUT) == "1"
    cursor = (await box.events())[-1]["seq"]
    result = await box.run("go.set(); await asyncio.to_thread(done.wait); print('next')")
    assert (printed(result["outputs"]), printed(result["background_outputs"])) == ("next\n", "late\n")
    unowned = [event for event in await box.events(cursor) if event["execution_id"] is None]
    assert (printed(unowned), unowned[-1]["output"]["data"]) == ("late\n", {"text/plain": "'shown late'"})
    assert await box.text("with pool: pool.submit(print, 'mine'); pool.submit(display, 7)") == "mine\n7"
    with_comm = "with concurrent.futures.ThreadPoolExecutor() as pool: pool.submit(comm.create_comm).result()"
    assert await box.text(f"import comm\n{with_comm}\n1") == "1"

    assert (await box.run("1 / 0"))["error"]["ename"] == "ZeroDivisionError"
    stopped = await box.run("while True: pass", timeout_s=0.5)
    assert (stopped["status"], stopped["state_lost"]) == ("timeout", False)
    assert "go" in [variable["name"] for variable in (await box.get("/variables"))["items"]]
    assert await box.text("echo $((6 * 7))", language="bash") == "42"
    await box.post("/hibernate")
    assert await (await box.fork()).text("done.is_set()") == "True"
