"""PATCH, and templates for any memory and CPUs."""

import asyncio

import pytest

from interpreter.sandbox.contract import SandboxError
from tests.support.client import SMALL, Box, ending
from tests.support.tenants import new_tenant

SHOWN = """
import os, pathlib, subprocess, numpy, psutil, threadpoolctl
child = subprocess.check_output('echo $(nproc) $OMP_NUM_THREADS', shell=True, text=True).split()
cpus = {os.cpu_count(), len(os.sched_getaffinity(0)), *map(int, child)}
cpus |= {pool['num_threads'] for pool in threadpoolctl.threadpool_info()}
int(pathlib.Path('/sys/fs/cgroup/memory.max').read_text()) >> 20, psutil.virtual_memory().total >> 20, *cpus
"""


async def patch(box, allow_loss=False, **limits):
    return await box.request("PATCH", body={"limits": limits, "allow_loss": allow_loss})


def host_caps(server, box):
    cgroup = server.sandbox_of(box.id).read_metadata().cgroup
    names = ("memory.limit_in_bytes", "cpu.cfs_quota_us", "cpu.cfs_period_us") if cgroup.version == 1 else ()
    if not names:
        quota, period = (cgroup.folders["cpu"] / "cpu.max").read_text().split()
        return int((cgroup.folders["memory"] / "memory.max").read_text()) >> 20, int(quota) / int(period)
    memory, quota, period = (int((cgroup.folders[name.split(".")[0]] / name).read_text()) for name in names)
    return memory >> 20, quota / period


async def test_memory_and_cpus_change_with_the_variables_kept(box, server):
    await box.text("x = 41")
    assert await box.text(SHOWN) == "(512, 512, 1)"
    assert (await patch(box, memory_mb=1536, cpus=2)).expect(200)["limits"]["memory_mb"] == 1536
    assert await box.text(SHOWN) == "(1536, 1536, 2)"
    assert await box.text("large = b'1' * (1000 << 20); x") == "41"

    refused = await patch(box, memory_mb=512, cpus=1)
    assert refused.refusal == (409, "memory_in_use")
    assert (await box.get())["limits"]["memory_mb"] == 1536
    await box.text("del large")
    await box.post("/hibernate")
    (await patch(box, memory_mb=400, cpus=0.5)).expect(200)
    assert await box.text(SHOWN) == "(400, 400, 1)"
    assert host_caps(server, box)[1] == 0.5
    assert await (await box.fork()).text(f"{SHOWN}, x".replace("\n,", ",")) == "(400, 400, 1, 41)"
    assert ending(await box.run("b'1' * (600 << 20) and __import__('time').sleep(20)")) == (
        "killed",
        "out_of_memory",
        True,
    )


async def test_a_running_cell_gets_more_memory_at_once(box, server):
    waiting = "import os, time\nwhile not os.path.exists('go'): time.sleep(.02)\n"
    cell = await box.begin(waiting + "large = b'1' * (1100 << 20); time.sleep(.5)")
    memory_before, _ = host_caps(server, box)
    (await patch(box, memory_mb=1536, cpus=1.5)).expect(200)
    memory, cpus = host_caps(server, box)
    assert memory >= memory_before + 1024
    assert cpus == 1.5
    await box.upload("go", b"")
    assert ending(await box.wait(cell)) == ("ok", None, False)


@pytest.mark.parametrize(("memory_mb", "cpus"), [(3000, 2), (300, 0.9)])
async def test_any_memory_and_cpus_start_from_a_template(api, server, memory_mb, cpus):
    box = await api.create(limits={"memory_mb": memory_mb, "cpus": cpus})
    assert server.record(box.id)["template"]
    assert await box.text(SHOWN) == f"({memory_mb}, {memory_mb}, {round(cpus)})"
    assert host_caps(server, box)[1] == cpus


@pytest.mark.thorough
async def test_a_small_session_gets_a_template_without_the_preloaded_libraries(own_server):
    api = await own_server()
    await api.create(limits={"memory_mb": 128})
    await asyncio.to_thread(api.server.wait_for_stock)
    box = await api.create(limits={"memory_mb": 200})
    assert api.server.record(box.id)["template"]
    assert await box.text("import sys; 'pandas' in sys.modules") == "False"
    assert await box.text(SHOWN) == "(200, 200, 1)"


@pytest.mark.every_backend
@pytest.mark.also_in_memory
async def test_more_disk_keeps_the_files_and_says_beforehand_that_it_costs_the_variables(box):
    await box.text("x = 41")
    await box.upload("a/kept", b"1" * 100)
    refused = await patch(box, disk_mb=64, execution_timeout_s=7)
    assert refused.refusal == (409, "would_lose_variables")
    assert "allow_loss" in refused.message
    assert (await box.get())["limits"] == box.session["limits"]
    assert await box.text("x") == "41"

    session = (await patch(box, disk_mb=64, allow_loss=True)).expect(200)
    assert (session["limits"]["disk_mb"], session["last_loss"]["restored"]) == (64, "files")
    assert await box.download("a/kept") == b"1" * 100
    result = await box.run("x")
    assert ending(result) == ("error", None, True)
    assert "a new sandbox for its new limits" in result["text"]
    await box.post("/hibernate")
    assert await box.download("a/kept") == b"1" * 100


async def test_the_new_disk_is_real_and_one_that_is_too_small_changes_nothing(api):
    box = await api.create(limits=SMALL, ephemeral=True)
    (await patch(box, disk_mb=64)).expect(200)
    await box.text("x = open('large', 'wb').write(b'1' * (48 << 20))")
    assert (await patch(box, disk_mb=32, allow_loss=True)).refusal == (409, "disk_in_use")
    assert await box.text("x >> 20") == "48"
    assert (await box.get())["limits"]["disk_mb"] == 64


@pytest.mark.in_memory
class TestInMemory:
    async def test_times_and_metadata_change_without_a_wake_and_outlast_a_restart(self, api, server):
        box = await api.create(metadata={"a": 1})
        await box.post("/hibernate")
        change = {"limits": {"execution_timeout_s": 7, "ttl_s": 1000}, "metadata": {"b": 2}}
        session = (await box.request("PATCH", body=change)).expect(200)
        assert (session["state"], session["metadata"]) == ("hibernated", {"b": 2})
        assert session["limits"] == box.session["limits"] | change["limits"]
        await server.restart()
        assert (await box.get())["limits"] == session["limits"]
        assert (await box.run("1"))["timeout_s"] == 7
        assert (await box.request("PATCH", body={})).expect(200)["metadata"] == {"b": 2}

    async def test_bad_requests_change_nothing(self, api, clock):
        box = await api.create()
        assert (await patch(box, memory_mb=10**6)).refusal == (400, "limit_exceeded")
        assert (await patch(box, memory_mb=1)).refusal == (400, "invalid_request")
        assert (await patch(box, ttl_s=1e-9)).refusal == (400, "invalid_request")
        assert (await box.request("PATCH", body={"image": "slim"})).refusal == (400, "invalid_request")
        assert (await box.get())["limits"] == box.session["limits"]

    async def test_growth_counts_in_the_projects_quota_and_is_audited(self, api):
        async with new_tenant(api, total_memory_mb=2048) as tenant:
            boxes = [await tenant.box(), await tenant.box()]
            answers = await asyncio.gather(*(patch(box, memory_mb=1536) for box in boxes))
            assert sorted(answer.status for answer in answers) == [200, 429]
            grown, other = boxes if answers[0].status == 200 else reversed(boxes)
            assert [r["limits"]["memory_mb"] for r in await tenant.audit("session_updated")] == [1536]
            await grown.request("DELETE")
            (await patch(other, memory_mb=2048)).expect(200)
            for outsider in (await tenant.client("viewer"), await tenant.client(session_id=other.id)):
                assert (await patch(Box(outsider, other.session), cpus=2)).refusal == (
                    403,
                    "permission_denied",
                )

    async def test_a_change_that_fails_leaves_the_session_and_the_quota_as_they_were(self, api, server):
        async with new_tenant(api, total_memory_mb=1024) as tenant:
            box = await tenant.box()
            await box.text("x = 41")
            server.backend.fail("start", SandboxError("no room"))
            assert (await patch(box, memory_mb=1024, pids=100, allow_loss=True)).status == 503
            server.expect_error("a sandbox could not start")
            assert await box.text("x") == "41"
            await tenant.box()
