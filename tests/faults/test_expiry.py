"""Idle tiers, lifetimes, admission and retention, on the movable clock and mostly with the default settings.

test_lifetimes.py and saving/test_idle_tiers.py try what is guaranteed on real sandboxes.
"""

import asyncio

import pytest

from interpreter.store.database import Database
from tests.fakes.holds import Hold
from tests.support.client import Box, ending, until
from tests.support.jupyter import channels

pytestmark = pytest.mark.in_memory

HOUR_S, DAY_S = 3600, 24 * 3600


async def tier(box):
    session = await box.get()
    return session["close_reason"] or ("frozen" if session["frozen"] else session["state"])


async def test_an_unused_session_freezes_hibernates_and_expires_in_turn(server, box, clock):
    await box.text("k = 7")
    await clock.advance(3)
    assert (await tier(box), server.sandbox_of(box.id).is_frozen) == ("frozen", True)
    await clock.advance(540)
    assert await tier(box) == "frozen"
    await clock.advance(70)
    assert (await tier(box), server.sandboxes()) == ("hibernated", [])
    await clock.advance(6.9 * DAY_S)
    assert await tier(box) == "hibernated"

    # Any use starts the count again.
    assert await box.text("k") == "7"
    await clock.advance(6.9 * DAY_S)
    assert await tier(box) == "hibernated"
    await clock.advance(0.2 * DAY_S)
    assert await tier(box) == "idle_timeout"
    assert (await box.request("POST", "/resume")).refusal == (410, "session_expired")
    await server.assert_tidy()


async def test_an_open_notebook_keeps_its_session_from_expiring(own_server, clock):
    api = await own_server(hibernate_after_s=5, idle_timeout_s=10)
    box = await api.create()
    async with channels(api, box.id) as kernel, box.socket() as events:
        await kernel.run("k = 7")
        await clock.advance(20)
        assert await tier(box) == "hibernated"
        assert (await kernel.run("k")).value == "7"
        changes = [(await until(events, "session"))[-1]["change"] for _ in range(3)]
        assert changes == ["started", "hibernated", "resumed"]
    await clock.advance(15)
    assert await tier(box) == "idle_timeout"


async def test_an_ephemeral_session_never_hibernates_and_expires_sooner(api, clock):
    box = await api.create(ephemeral=True)
    await clock.advance(0.9 * HOUR_S)
    assert await tier(box) == "frozen"
    await clock.advance(0.2 * HOUR_S)
    assert await tier(box) == "idle_timeout"


@pytest.mark.parametrize("kind", ["cell", "command"])
async def test_idleness_is_counted_from_the_end_of_work(own_server, clock, kind):
    box = await (await own_server(idle_timeout_s=1000)).create()
    options = {"timeout_s": 3000, "wait": False}
    job = await (
        box.run("import time; time.sleep(2000)", **options)
        if kind == "cell"
        else box.command("sleep", "2000", **options)
    )
    await clock.advance(1900)
    assert await tier(box) == "running"
    await clock.advance(900)
    assert ((await box.wait(job))["status"], await tier(box)) == ("ok", "hibernated")
    await clock.advance(300)
    assert await tier(box) == "idle_timeout"


async def test_a_lifetime_ends_when_the_work_that_it_had_taken_does(api, clock):
    working, idle = [await api.create(limits={"ttl_s": 100}) for _ in range(2)]
    running = await working.begin("import time; time.sleep(200)")
    queued = await working.run("'queued in time'", wait=False)
    await clock.advance(110)
    assert [await tier(working), await tier(idle)] == ["running", "ttl"]
    assert (await working.request("POST", "/executions", {"code": "1"})).refusal == (410, "session_expired")
    await clock.advance(100)
    assert [(await working.wait(cell))["status"] for cell in (running, queued)] == ["ok", "ok"]
    assert await tier(working) == "ttl"


@pytest.mark.parametrize(
    ("pauses", "end", "status"), [(False, "ttl", "killed"), (True, "hibernated", "cancelled")]
)
async def test_an_e2b_timeout_can_be_renewed_and_ends_running_work(api, clock, pauses, end, status):
    request = {"templateID": "base", "timeout": 100, "autoPause": pauses}
    box = Box(
        api, {"id": (await api.request("POST", "/e2b/api/v2/sandboxes", request)).expect(201)["sandboxID"]}
    )
    cell = await box.begin("import time; time.sleep(900)", timeout_s=1000)
    await clock.advance(50)
    (await api.request("POST", f"/e2b/api/sandboxes/{box.id}/timeout", {"timeout": 200})).expect(204)
    await clock.advance(150)
    assert await tier(box) == "running"
    await clock.advance(60)
    assert (await tier(box), (await box.wait(cell))["status"]) == (end, status)


async def test_a_request_past_the_ceiling_gets_the_first_free_place_or_429_in_time(own_server, clock):
    api = await own_server(max_sessions=1, admission_wait_s=100)
    first = await api.create()
    late = asyncio.create_task(api.request("POST", "/v1/sessions", {}))
    await clock.advance(60)
    lucky = asyncio.create_task(api.create())
    assert not late.done()
    await clock.advance(41)
    assert ((await late).refusal, lucky.done()) == ((429, "too_many_sessions"), False)
    await first.request("DELETE")
    assert await (await lucky).text("1") == "1"


async def test_admission_goes_by_memory_in_use_not_by_caps(own_server):
    api = await own_server(total_memory_mb=600, admission_wait_s=0)
    await api.create(ephemeral=True)
    [greedy] = api.server.sandboxes()
    await api.create(ephemeral=True)
    greedy.memory_mb = 450
    refused = await api.request("POST", "/v1/sessions", {})
    assert refused.refusal == (503, "memory_exhausted")
    assert refused.headers["Retry-After"]
    greedy.memory_mb = 100
    (await api.request("POST", "/v1/sessions", {"ephemeral": True})).expect(201)
    overcommitted = await api.request("POST", "/v1/sessions", {"limits": {"memory_mb": 8192}})
    assert overcommitted.refusal == (503, "memory_overcommitted")


async def test_under_memory_pressure_the_longest_unused_gives_way(own_server, clock):
    api = await own_server(total_memory_mb=520, admission_wait_s=60)
    oldest, newer = await api.create(), await api.create()
    for n, box in enumerate((oldest, newer)):
        await box.text(f"k = {n}")
        await clock.advance(5)
    api.server.sandbox_of(newer.id).memory_mb = 230
    saving = api.server.backend.hold("pack")
    creating = await saving.reached_by(api.create())
    assert saving.call["sandbox"] == api.server.sandbox_of(oldest.id).id
    # Work that begins meanwhile is not held up by the save.
    await newer.begin("import time; time.sleep(30)")
    saving.release()
    third = await creating
    assert [await tier(box) for box in (oldest, newer)] == ["hibernated", "running"]
    assert (await oldest.events())[-1]["reason"] == "memory_pressure"

    # With no request waiting, growth alone is pressure enough.
    await third.begin("import time; time.sleep(200)")
    await clock.advance(40)
    assert await tier(newer) == "frozen"
    api.server.sandbox_of(third.id).memory_mb = 350
    await clock.advance(1)
    assert await tier(newer) == "hibernated"
    result = await oldest.run("k")
    assert (ending(result), result["text"]) == (("ok", None, False), "0")


async def test_no_second_session_gives_way_while_the_first_is_being_recorded(own_server, clock, monkeypatch):
    flushing, flush = None, Database.flush

    async def held_flush(database):
        if flushing:
            await flushing.catch({})
        await flush(database)

    monkeypatch.setattr(Database, "flush", held_flush)
    api = await own_server(total_memory_mb=400, admission_wait_s=60)
    oldest, newer = await api.create(), await api.create()
    await clock.advance(5)
    flushing = Hold("flush")
    creating = await flushing.reached_by(api.create())
    await clock.advance(2)
    flushing.release()
    await creating
    assert [await tier(box) for box in (oldest, newer)] == ["hibernated", "frozen"]


async def test_retention_removes_old_history_and_closed_sessions(own_server, clock):
    api = await own_server(log_retention_s=HOUR_S, hibernate_after_s=DAY_S)
    box = await api.create()
    old = await box.run("k = 7")
    await api.request("POST", "/v1/run", {"code": "1"})
    counts = (
        "SELECT (SELECT count(*) FROM events), (SELECT count(*) FROM jobs), (SELECT count(*) FROM sessions)"
    )
    await clock.advance(0.9 * HOUR_S)
    assert api.server.query(counts)[0][1:] == (2, 2)
    await clock.advance(0.2 * HOUR_S)
    assert api.server.query(counts) == [(0, 0, 1)]
    assert (await box.request("GET", f"/executions/{old['id']}")).refusal == (404, "execution_not_found")
    assert [(event["type"], event["missing"]) for event in await box.events()] == [("gap", 3)]
    assert await box.text("k") == "7"
