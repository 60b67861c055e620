"""Templates and the pool."""

import asyncio
import json
import os
import signal

import psutil
import pytest

from tests.sandbox.test_current_gvisor import AS_PLAIN_USER
from tests.support.client import SMALL, ending, eventually
from tests.support.server import Footprint

IS_WARM = "import sys; 'pandas' in sys.modules"
FINGERPRINT = """
import json, multiprocessing, os, random, ssl, subprocess, tempfile, ipykernel, numpy
kernel = get_ipython().kernel
print(json.dumps({
    'random': random.random(),
    'numpy': numpy.random.random(),
    'openssl': ssl.RAND_bytes(8).hex(),
    'temporary name': tempfile.mktemp(),
    'multiprocessing': multiprocessing.current_process().authkey.hex(),
    'jupyter key': kernel.session.key.decode(),
    'connection file': json.load(open(ipykernel.get_connection_file()))['key'],
    'marker': kernel.iopub_socket.marker.hex(),
    'env': [os.environ.get('OWN'), subprocess.getoutput('echo $OWN')],
}))"""


async def test_a_warm_kernel_looks_like_a_new_one(api):
    look = "import sys; print(dir(), In[:-1], Out, repr(_), __import__('os').listdir())"
    warm, cold = await api.create(), await api.create(limits={"disk_mb": 33})
    results = [await box.run(look) for box in (warm, cold)]
    assert results[0]["text"] == results[1]["text"]
    assert results[0]["execution_count"] == 1
    assert await cold.text(IS_WARM) == "False"
    assert await warm.text("{'numpy', 'pandas', 'matplotlib.pyplot'} <= sys.modules.keys()") == "True"
    assert await warm.text("'scipy.stats' in sys.modules") == "True"
    assert await warm.text("import matplotlib.pyplot as plt; plt.get_fignums(), plt.figure().number;") == (
        "<Figure size 640x480 with 0 Axes>"
    )


async def test_copies_of_a_template_share_no_random_state_key_or_environment(server, api):
    await asyncio.to_thread(server.wait_for_stock)
    # More than the pool holds, so that some come straight from the template.
    boxes = await asyncio.gather(*(api.create(env={"OWN": f"own {n}"}, limits=SMALL) for n in range(3)))
    found = [json.loads(await box.text(FINGERPRINT)) for box in boxes]
    for n, (box, own) in enumerate(zip(boxes, found, strict=True)):
        assert await box.text(f"{IS_WARM}, 'scipy.stats' in sys.modules") == "(True, False)"
        assert own["env"] == [f"own {n}"] * 2
        assert own["jupyter key"] == own["connection file"]
        assert (await box.command("printenv", "OWN"))["stdout"] == f"own {n}\n"
    assert [name for name in found[0] if len({str(own[name]) for own in found}) < 3] == []


async def test_a_variable_that_python_reads_at_start_gets_a_cold_start(api):
    box = await api.create(env={"TZ": "Asia/Tokyo", "PYTHONPATH": "/workspace/lib"})
    assert await box.text("import sys, time; time.tzname[0], '/workspace/lib' in sys.path") == "('JST', True)"


@pytest.mark.timeout(300)
async def test_the_pool_waits_frozen_replaces_its_dead_and_reuses_nothing(own_server):
    api = await own_server(pool_size=1)
    server = api.server

    async def pooled():
        await asyncio.to_thread(server.wait_for_stock, ready=1)
        [sandbox] = await eventually(lambda: len(server.sandboxes()) == 1 and server.sandboxes())
        return sandbox

    doomed = await pooled()
    sentry = psutil.Process(int(doomed.sentry_pid.read_text()))
    await eventually(lambda: sentry.status() == psutil.STATUS_STOPPED)
    os.kill(sentry.pid, signal.SIGKILL)
    box = await api.create()
    assert ending(await box.run("open('mine', 'w').close()")) == ("ok", None, False)
    used = server.sandbox_of(box.id)
    assert used.id != doomed.id
    await box.request("DELETE")
    await eventually(lambda: not used.path.exists() and not doomed.path.exists())

    waiting = await pooled()
    box = await api.create()
    assert server.sandbox_of(box.id).id == waiting.id
    assert await box.text("import os; os.listdir()") == "[]"

    await asyncio.to_thread(server.wait_for_stock, ready=1)
    unused = Footprint().note(sandbox for sandbox in server.sandboxes() if sandbox.id != waiting.id)
    assert unused.processes()
    server.kill()
    await eventually(lambda: not unused.processes())
    assert Footprint().note([waiting]).processes()


@pytest.mark.parametrize(
    "host",
    [{}, pytest.param({"wrapper": AS_PLAIN_USER, "allow_uncapped": True}, marks=pytest.mark.thorough)],
    ids=["as it is", "as a plain user with no cgroups"],
)
async def test_a_spare_runsc_serves_one_restore_is_replaced_and_ends_with_its_server(own_server, host):
    api = await own_server(keep_spare_runsc=True, **host)
    server = api.server

    async def spare():
        return await asyncio.to_thread(server.wait_for_spare)

    first, box = await spare(), await api.create()
    assert server.sandbox_of(box.id).id == first.id
    await box.text("kept = 7")
    await box.post("/hibernate")
    second, other = await spare(), await api.create(limits={"memory_mb": 600})
    assert await other.text("import psutil; psutil.virtual_memory().total >> 20") == "600"
    assert (await box.text("kept"), server.sandbox_of(box.id).id) == ("7", second.id)

    doomed = await spare()
    os.kill(int(doomed.launcher_pid.read_text()), signal.SIGKILL)
    await eventually(lambda: not doomed.path.exists())
    last = await spare()
    unused = Footprint().note([last])
    assert unused.processes()
    server.kill()
    await eventually(lambda: not unused.processes())
    await asyncio.to_thread(server.start)
    assert (await box.text("kept"), last.path.exists(), server.errors()) == ("7", False, [])


@pytest.mark.thorough
async def test_a_damaged_template_costs_a_cold_start_and_is_built_again(own_server):
    api = await own_server(before_start=damage_templates)
    [damaged] = await eventually(lambda: len(found := api.server.blobs("template")) == 1 and found)
    assert await (await api.create()).text(IS_WARM) == "False"
    await eventually(lambda: not damaged.exists(), within_s=100)
    assert await (await api.create()).text(IS_WARM) == "True"
    assert api.server.errors() == []


def damage_templates(server):
    for path in server.blobs("template"):
        os.truncate(path, path.stat().st_size // 2)


@pytest.mark.thorough
async def test_without_templates_sessions_share_no_hash_seed_or_address(own_server):
    api = await own_server(use_templates=False, pool_size=1)
    boxes = [await api.create() for _ in range(2)]
    seen = [(await box.text("print(hash('a'), id(object()))")).split() for box in boxes]
    assert all(first != second for first, second in zip(*seen, strict=True))
    assert api.server.blobs("template") == []
