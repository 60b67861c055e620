"""No project's saves, sessions or saved data hold up or crowd out another's."""

import asyncio
import itertools
import os
from datetime import timedelta

import pytest
from hypothesis import given
from hypothesis import strategies as st

from interpreter.common.clock import now
from interpreter.common.turns import Turns
from interpreter.errors import TooMany
from interpreter.sandbox.contract import SandboxError
from interpreter.sessions.lifetime import idle as idle_module
from interpreter.sessions.provisioning.slots import MOST_AT_ONCE
from tests.support.client import SMALL, ending, eventually
from tests.support.tenants import new_tenant

in_memory = pytest.mark.in_memory


async def answer(clock, request, within_s=12):
    """Send a request, and let time pass until it is answered."""
    sending = asyncio.ensure_future(request)
    for _ in range(within_s * 4):
        if not sending.done():
            await clock.advance(0.25)
    assert sending.done()
    return sending.result()


async def states(*boxes):
    return [(await box.get())["state"] for box in boxes]


@given(
    st.lists(st.sampled_from("abc") | st.integers(0, 5), max_size=30), st.integers(1, 3), st.integers(0, 2)
)
def test_turns_keep_their_limits_waste_no_slot_and_favour_whoever_holds_least(script, slots, extra):
    """A letter is a request by that owner. A number ends or calls off a request."""

    async def play():
        turns, requests, holding = Turns(slots, ceiling=slots + extra, refusal=None), [], {}

        async def hold(owner):
            async with turns.slot(owner, None):
                holding[asyncio.current_task()] = owner
                await asyncio.Event().wait()

        for step in script:
            if isinstance(step, str):
                requests.append((asyncio.create_task(hold(step)), step))
            elif requests:
                task, _ = requests.pop(step % len(requests))
                task.cancel()
                holding.pop(task, None)
            before = dict(holding)
            for _ in range(4):
                await asyncio.sleep(0)
            held, waiting = [*holding.values()], {owner for task, owner in requests if task not in holding}
            assert len(held) <= slots + extra
            assert all(len(held) >= (slots if owner in held else slots + extra) for owner in waiting)
            for served in (holding[task] for task in holding.keys() - before.keys()):
                assert all(held.count(served) - 1 <= held.count(owner) for owner in waiting)

    asyncio.run(play())


async def test_a_wait_for_a_turn_is_bounded_and_equals_take_turns():
    turns, order = Turns(1, ceiling=1, refusal=lambda waited_s: TooMany("busy", f"{waited_s}")), []

    async def take(owner, within_s=None):
        async with turns.slot(owner, within_s):
            order.append(owner)

    async with turns.slot("first", None):
        with pytest.raises(TooMany, match=r"0\.01"):
            await take("late", 0.01)
        waiting = asyncio.gather(*map(take, "aaabb"))
        await asyncio.sleep(0)
    await waiting
    assert "".join(order) == "ababa"


@in_memory
@pytest.mark.parametrize(("point", "path"), [("pack", "/hibernate"), ("restore", "/resume")])
async def test_one_projects_saves_and_wakes_hold_up_no_other(server, box, tenant, clock, point, path):
    client = await tenant.client()
    crowd = [await client.create() for _ in range(MOST_AT_ONCE + 1)]
    for each in [box, *crowd] if path == "/resume" else [box]:
        await each.post("/hibernate")
    is_crowds_turn = True
    holds = [server.backend.hold(point, when=lambda call: is_crowds_turn) for _ in crowd]
    stuck = asyncio.gather(*(each.post(path) for each in crowd))
    await eventually(lambda: holds[0].is_reached)
    await clock.settle()
    is_crowds_turn = False

    await (await box.fork()).post("/hibernate")
    assert (await box.run("1 / 0", rollback_on_error=True))["rolled_back"]
    assert not stuck.done()
    server.backend.release_all()
    await stuck


@in_memory
async def test_room_is_made_from_a_small_session_and_past_a_slow_save(own_server, clock):
    api = await own_server(max_sessions=3)
    server, waking = api.server, await api.create()
    await waking.post("/hibernate")
    large, slow, quick = [await api.create() for _ in range(3)]
    server.sandbox_of(large.id).memory_mb = 600
    await clock.advance(5)
    hold = server.backend.hold("pack")
    (await answer(clock, waking.request("POST", "/resume"), within_s=3)).expect(200)
    assert await states(large, slow, quick) == ["running", "running", "hibernated"]
    hold.release()


@pytest.mark.any_runsc
async def test_a_project_cannot_take_every_place(own_server):
    api = await own_server(max_sessions=4, admission_wait_s=3)
    own = await api.create(limits=SMALL)
    await own.text("k = 7")
    await own.post("/hibernate")
    async with new_tenant(api) as tenant:
        client, request = await tenant.client(), {"ephemeral": True, "limits": SMALL}
        for _ in range(3):
            await client.create(**request)
        refused = await client.request("POST", "/v1/sessions", request)
        assert (refused.refusal, "kept for projects" in refused.message) == ((429, "too_many_sessions"), True)
        assert await own.text("k") == "7"


@in_memory
@pytest.mark.parametrize("ephemeral", [False, True])
async def test_a_project_over_its_share_gives_way_to_a_new_one(own_server, clock, ephemeral):
    api = await own_server(max_sessions=4)
    crowd = [await api.create(ephemeral=ephemeral) for _ in range(4)]
    working = await crowd[0].begin("import time; time.sleep(200)")
    await clock.advance(5)
    async with new_tenant(api) as tenant:
        client = await tenant.client()
        made = [await answer(clock, client.request("POST", "/v1/sessions", {})) for _ in range(3)]
        assert [response.status for response in made] == [201, 201, 429]
        gone = "closed" if ephemeral else "hibernated"
        assert await states(*crowd) == ["running", gone, gone, "running"]
        if ephemeral:
            assert "closed to make room" in (await crowd[1].request("GET", "/files")).message
    await clock.advance(200)
    assert ending(await crowd[0].wait(working)) == ("ok", None, False)


@in_memory
async def test_the_longest_unused_gives_way_even_if_the_server_stalls_while_it_chooses(
    own_server, clock, monkeypatch
):
    api = await own_server(max_sessions=3)
    await (waking := await api.create()).post("/hibernate")
    crowd = [await api.create() for _ in range(3)]
    await clock.advance(5)
    readings = itertools.count()
    monkeypatch.setattr(idle_module, "now", lambda: now() + timedelta(seconds=next(readings) / 10))
    (await answer(clock, waking.request("POST", "/resume"))).expect(200)
    assert await states(*crowd) == ["hibernated", "running", "running"]


@in_memory
async def test_a_free_place_goes_to_the_project_that_has_least(own_server, clock):
    api = await own_server(max_sessions=2)
    first, second = await api.create(), await api.create()
    for box in (first, second):
        await box.begin("import time; time.sleep(60)")
    async with new_tenant(api) as tenant:
        client = await tenant.client()
        earlier = [asyncio.create_task(api.request("POST", "/v1/sessions", {})) for _ in range(3)]
        await clock.advance(1)
        later = asyncio.create_task(client.request("POST", "/v1/sessions", {}))
        await clock.advance(1)
        await first.request("DELETE")
        await clock.advance(12)
        assert [(await request).status for request in (*earlier, later)] == [429, 429, 429, 201]


@in_memory
async def test_max_awake_sessions_makes_only_the_projects_own_give_way(box, tenant, clock):
    await tenant.set_policy(max_awake_sessions=2)
    client = await tenant.client()
    idle, busy = await client.create(), await client.create()
    await busy.begin("import time; time.sleep(200)")
    third = await answer(clock, client.create())
    assert await states(box, idle, busy) == ["running", "hibernated", "running"]
    assert (await third.run("1", dry_run=True))["status"] == "ok"

    await third.begin("import time; time.sleep(200)")
    refused = await answer(clock, idle.request("POST", "/resume"))
    assert (refused.refusal, "max_awake_sessions of 2" in refused.message) == ((429, "quota_exceeded"), True)
    assert await states(box, idle) == ["running", "hibernated"]


@in_memory
async def test_max_saved_mb_counts_what_is_stored_once_and_refuses_the_rest(box, tenant):
    await tenant.set_policy(max_saved_mb=5)
    first, second = await tenant.box(), await tenant.box()
    for each in (box, first, second):
        await each.upload("noise", os.urandom(3 << 20))
    await first.post("/snapshots")
    await first.post("/hibernate")
    refused = await second.request("POST", "/hibernate")
    assert (refused.refusal, "max_saved_mb of 5" in refused.message) == ((507, "quota_exceeded"), True)
    assert len(await second.download("noise")) == 3 << 20
    await box.post("/hibernate")

    await second.file("DELETE", "noise")
    await second.post("/hibernate")


@in_memory
async def test_saves_at_once_share_one_quota(tenant):
    await tenant.set_policy(max_saved_mb=5)
    boxes = [await tenant.box() for _ in range(4)]
    for each in boxes:
        await each.upload("noise", os.urandom(3 << 20))
    answers = await asyncio.gather(*(each.request("POST", "/hibernate") for each in boxes))
    assert sum(response.status == 200 for response in answers) <= 1


@in_memory
async def test_with_no_quota_a_project_still_leaves_storage_for_others(own_server):
    api = await own_server(max_saved_mb=20)
    async with new_tenant(api) as tenant:
        for _ in range(10):
            await (hog := await tenant.box()).upload("noise", os.urandom(2 << 20))
            if (response := await hog.request("POST", "/hibernate")).status != 200:
                break
        assert (response.refusal, "kept for other" in response.message) == ((507, "saved_storage_full"), True)
        await (own := await api.create()).upload("noise", os.urandom(4 << 20))
        await own.post("/hibernate")


@in_memory
async def test_a_burst_leaves_the_pools_last_member_to_another_project(own_server, clock):
    api = await own_server(pool_size=2, use_templates=True)
    server = api.server

    async def ready():
        return (await api.request("GET", "/v1/pool")).expect(200)["items"][0]["ready"]

    async with new_tenant(api) as tenant:
        client = await tenant.client()
        await client.create()
        await clock.advance(5)
        pooled, hold = {*server.backend.sandboxes}, server.backend.hold("warm_up")
        assert await ready() == 2
        burst = await asyncio.gather(*(api.create() for _ in range(3)))
        assert sum(server.sandbox_of(box.id).id in pooled for box in burst) == 1
        assert server.sandbox_of((await client.create()).id).id in pooled
        hold.release()


@in_memory
async def test_a_template_is_dropped_only_after_several_failures_in_a_row(own_server, clock):
    api = await own_server(use_templates=True)
    await clock.advance(2)
    [template] = api.server.blobs("template")
    for failures in (2, 2, 3):
        assert api.server.blobs("template") == [template]
        for _ in range(failures):
            api.server.backend.fail("restore", SandboxError("it failed"))
            await api.create()
        await api.create()
        await clock.advance(5)
    assert len(api.server.blobs("template")) == 2
