"""Usage, through the API, the metrics and the CSV."""

import csv
import io
import time
from datetime import UTC, datetime

import pytest

from interpreter.common.limits import MIB
from tests.support.client import SMALL
from tests.support.tenants import new_tenant

in_memory = pytest.mark.in_memory
HOUR = 3600


def now(ahead_s=0):
    return datetime.fromtimestamp(time.time() + ahead_s, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


async def usage(api, query=""):
    return (await api.request("GET", f"/v1/usage?{query}")).expect(200)["items"]


async def executions(api, query=""):
    return [item["executions"] for item in await usage(api, query) if item["executions"]]


async def test_the_host_measures_cpu_memory_storage_and_egress_whatever_code_says(tenant, plain):
    await tenant.allow(plain.place)
    box, admin = await tenant.box(), await tenant.client("admin")
    await box.text("import os, time; kept = os.urandom(64 * 2**20)")
    [before], began = await usage(admin), time.time()
    # A process that the kernel never waits for is in none of its own counts.
    spin = "import os, time\nif os.fork() == 0:\n while time.process_time() < 0.6: pass"
    await box.command("python3", "-c", spin + "\nelse: time.sleep(1.2)")
    await box.command("curl", "-so", "/dev/null", f"{plain.url}/big?2")
    await box.post("/hibernate")
    [after], passed_s = await usage(admin), time.time() - began
    assert 0.2 < after["cpu_seconds"] - before["cpu_seconds"] < passed_s * 4
    assert 64 < after["memory_mb_seconds"] - before["memory_mb_seconds"] < (passed_s + 1) * 1024
    assert (after["executions"], after["egress_bytes"] // 10**6, before["saved_bytes"]) == (3, 2, 0)
    assert after["saved_bytes"] > 64 * MIB

    metrics = (await admin.request("GET", "/metrics")).body.decode()
    assert f'cellblock_usage_executions_total{{project="{tenant.id}",user=""}} 3.0' in metrics
    (await box.request("DELETE")).expect(204)
    [ended] = await usage(admin)
    assert (ended["saved_bytes"], ended["executions"]) == (0, 3)


@in_memory
async def test_any_period_is_counted_and_outlasts_its_sessions_and_project(api, clock):
    times = [now(-1)]
    async with new_tenant(api) as tenant:
        for count in (1, 2, 4):
            box = await tenant.box()
            for _ in range(count):
                await box.text("1")
            (await box.request("DELETE")).expect(204)
            clock.leap(12 * HOUR)
            times.append(now(-HOUR))
    (await api.request("DELETE", tenant.path)).expect(204)
    await api.server.restart()
    await clock.advance(61)
    assert [await executions(api, f"since={since}") for since in times] == [[7], [6], [4], []]
    assert await executions(api, f"since={times[1]}&until={times[2]}&project_id={tenant.id}") == [2]
    assert await executions(api, f"since={now(-37 * HOUR)}&interval=Day") == [3, 4]
    for query, words in (
        ("since=yesterday", "since"),
        (f"since={times[1]}&until={times[0]}", "until"),
        ("interval=day", "since"),
        ("since=2001-01-01&interval=hour", "800 intervals"),
        ("group_by=colour", "group_by"),
    ):
        refused = await api.request("GET", f"/v1/usage?{query}")
        assert (refused.status, words in refused.message) == (400, True), refused.message


@in_memory
async def test_a_project_sees_only_its_own_and_a_crash_counts_nothing_twice(api, tenant, clock):
    await (await api.create()).text("1")
    began = time.time()
    box = await (await tenant.client(name="etl")).create(limits=SMALL)
    await box.text("1")
    await clock.advance(20)
    await api.server.crash()
    clock.leap(30)
    await api.server.start()
    await box.text("2")
    admin = await tenant.client("admin")
    [item] = await usage(admin, "group_by=user")
    assert (item["project_id"], item["user"], item["executions"]) == (tenant.id, "etl", 2)
    memory_mb = api.server.sandbox_of(box.id).memory_mb
    assert 50 <= item["memory_mb_seconds"] / memory_mb <= time.time() - began
    assert (await admin.request("GET", "/v1/usage?project_id=default")).status == 404
    assert sorted(await executions(api)) == [1, 2]


@in_memory
async def test_names_in_the_csv_stay_text(api, tenant):
    names = ["=1+1", "+1", "-1", "@SUM(A1)", 'a;=1,"b"', "007", "Zoë"]
    for name in names:
        await (await (await tenant.client(name=name)).create(limits=SMALL)).text("1")
    reply = await api.request("GET", "/v1/usage/export?group_by=user")
    assert reply.body.startswith(b"\xef\xbb\xbf") and "usage.csv" in reply.headers["Content-Disposition"]
    rows = list(csv.DictReader(io.StringIO(reply.body.decode("utf-8-sig")), quoting=csv.QUOTE_NONNUMERIC))
    assert {row["user"] for row in rows} == {"'=1+1", "'+1", "'-1", "'@SUM(A1)", 'a;=1,"b"', "'007", "Zoë"}
    assert {row["executions"] for row in rows} == {1}


@in_memory
async def test_sessions_are_filtered_by_metadata_in_every_state(api):
    awake, asleep, closed = [
        await api.create(limits=SMALL, metadata={"team": "a&b", "run.id": str(number)}) for number in range(3)
    ]
    await api.create(limits=SMALL, metadata={"team": "c"})
    await asleep.post("/hibernate")
    (await closed.request("DELETE")).expect(204)

    async def found(query):
        return [
            item["id"] for item in (await api.request("GET", f"/v1/sessions?{query}")).expect(200)["items"]
        ]

    assert await found("metadata.team=a%26b") == [awake.id, asleep.id]
    assert await found("metadata%5Bteam%5D=a%26b&metadata.run.id=1") == [asleep.id]
    assert await found("metadata.team=a%26b&limit=1") == [awake.id]
    assert await found("metadata.team=a") == await found("metadata.other=") == []
