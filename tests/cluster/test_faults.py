"""Nodes that die or are cut off, and stores that are away."""

import asyncio
from collections import Counter

import pytest

from interpreter import AsyncClient
from interpreter.common.tasks import Background
from interpreter.errors import Conflict
from tests.cluster.helpers import KEYED, drain, is_unavailable, listed, saved, through
from tests.support.client import ending, eventually
from tests.support.server import TOKEN


async def test_a_dead_nodes_hibernated_session_wakes_whole_and_its_awake_one_says_what_it_lost(cluster, b):
    c = await cluster.add("c", autosave_after_s=0.1)
    asleep, awake, unsaved, ephemeral = [
        await c.api.create(env={"A": "a"}, ephemeral=n == 3) for n in range(4)
    ]
    for box in (asleep, awake):
        await box.text("k = 7; open('f', 'w').write('kept')")
        await box.post("/hibernate")
    running = await awake.run("open('g', 'w').write('too'); input()", allow_input=True)
    queued = await awake.run("open('ran', 'w')", wait=False)
    await saved(awake)
    events, cursor = await asleep.events(), (await awake.get())["last_seq"]
    await c.lose_lease()
    assert (await awake.request("GET")).refusal == (503, "lease_lapsed")
    assert (await c.api.request("GET", "/readyz")).json["failing"] == ["lease"]
    assert [node["state"] for node in await listed(b, "/v1/nodes") if node["name"] == "c"] == ["dead"]

    asleep, awake, unsaved, ephemeral = (through(b, box) for box in (asleep, awake, unsaved, ephemeral))
    assert await asleep.events() == events
    assert (await asleep.text("k, open('f').read()"), (await asleep.get())["last_loss"]) == (
        "(7, 'kept')",
        None,
    )
    result = await awake.run("import os; sorted(os.listdir()), os.environ['A']")
    assert (result["text"].splitlines()[0], result["state_lost"]) == ("(['f', 'g'], 'a')", True)
    assert "its node, c, died or was cut off" in result["text"]
    for cell in (running, queued):
        assert ending(await awake.wait(cell)) == ("killed", "sandbox_lost", True)
    assert (await awake.events(cursor))[0]["type"] == "gap"
    assert (await unsaved.run("1"))["state_lost"]
    assert (await ephemeral.get())["close_reason"] == "shutdown"

    await c.come_back()
    assert (c.backend.sandboxes, c.query("SELECT id FROM sessions")) == ({}, [])
    assert await through(c, asleep).text("k") == "7"


async def test_a_cell_that_was_saved_in_mid_run_is_not_resumed_a_second_time(cluster, a, b):
    box = await a.api.create()
    asking = await box.run("input()\nopen('ran', 'a').write('x')", allow_input=True)
    await drain(a, "a")
    await a.api.request("DELETE", "/v1/nodes/a/drain")
    assert (await box.post(f"/executions/{asking['id']}/input", value=""))["status"] == "ok"
    await b.lose_lease()
    assert ending(await box.wait(asking)) == ("killed", "sandbox_lost", True)
    assert (await box.run("import os; os.listdir()"))["text"].startswith("[]")
    assert a.backend.calls("restore") == []


async def test_a_retry_of_what_a_dead_node_may_have_run_is_refused(a, b):
    boxes = [await a.api.create() for _ in range(3)]
    body = {"code": "input()", "allow_input": True}
    (await boxes[0].request("POST", "/executions", body, headers=KEYED)).expect(202)
    one_shot = {"code": "import time; time.sleep(600)", "wait": False}
    (await a.api.request("POST", "/v1/run", one_shot, headers=KEYED)).expect(202)
    async with AsyncClient(b.url, TOKEN) as client:
        session = await client.get_session(boxes[2].id)
        waiting = asyncio.create_task(session.run("import time; time.sleep(600)"))
        await boxes[2].becomes(busy=True)
        # This key cannot be noted.
        a.links.database.refuse()
        await a.notices_outage()
        (await boxes[1].request("POST", "/executions", body, headers=KEYED)).expect(202)
        await a.lose_lease()
        with pytest.raises(Conflict, match="may have run"):
            await waiting
        assert (await session.run("1")).state_lost
    # The first session's loss has been told by the time of its retry.
    assert (await through(b, boxes[0]).run("1"))["state_lost"]
    for box in boxes[:2] * 2:
        retried = await through(b, box).request("POST", "/executions", body, headers=KEYED)
        assert retried.refusal == (409, "sandbox_lost")
    assert (await b.api.request("POST", "/v1/run", one_shot, headers=KEYED)).refusal == (410, "result_gone")
    fresh = await through(b, boxes[1]).request(
        "POST", "/executions", {"code": "2"}, headers={"Idempotency-Key": "new"}
    )
    assert fresh.json["status"] == "ok"
    assert len(b.backend.calls("execute")) == 3


async def test_a_node_that_was_cut_off_goes_on_with_the_sessions_that_no_one_took(a, b):
    box = await a.api.create()
    await box.text("k = 7")
    asking = await box.run("input()", allow_input=True)
    await a.lose_lease()
    await a.come_back()
    await box.post(f"/executions/{asking['id']}/input", value="")
    assert (await through(b, box).text("k"), (await box.get())["last_loss"]) == ("7", None)


async def test_a_node_that_cannot_freeze_destroys_its_sandboxes_when_its_lease_lapses(cluster):
    a = await cluster.add("a", saves_memory=False)
    box = await a.api.create()
    await a.lose_lease()
    await eventually(lambda: a.backend.sandboxes == {})
    await a.come_back()
    assert "lost touch" in (await box.run("1"))["text"]


async def test_a_request_to_a_node_that_dies_does_not_hang(a, b):
    box = await a.api.create()
    reading = await a.backend.hold("list_files").reached_by(through(b, box).request("GET", "/files"))
    await a.lose_lease()
    assert is_unavailable(await reading)


@pytest.mark.parametrize("way", ["refuse", "cut"])
async def test_while_the_database_is_away_awake_sessions_go_on_and_the_rest_gets_a_503(a, b, way):
    box, asleep = await a.api.create(name="n"), await a.api.create()
    await asleep.text("k = 7")
    await asleep.post("/hibernate")
    for node in (a, b):
        getattr(node.links.database, way)()
    assert await box.text("k = 1; k") == "1"
    await asyncio.gather(a.notices_outage(), b.notices_outage())
    far = await b.api.request("POST", "/v1/sessions/n/executions", {"code": "k"}, headers=KEYED)
    assert far.json["text"] == "1"
    kernel = await box.post("/kernels")
    for path in ("/v1/sessions", f"{box.path}/hibernate", f"{asleep.path}/resume", "/v1/tokens"):
        assert is_unavailable(
            await a.api.request("POST", path, {"role": "runner"} if "tokens" in path else {})
        ), path
    assert is_unavailable(await b.api.request("GET", "/v1/sessions"))
    assert (await a.api.request("GET", "/readyz")).status == 200
    await asyncio.gather(a.come_back(), b.come_back())
    assert (await box.text("k"), await asleep.text("k")) == ("1", "7")

    async def is_found():
        return (await b.api.request("GET", f"/api/kernels/{kernel['id']}")).status == 200

    await eventually(is_found)


async def test_no_background_loop_takes_an_outage_of_the_stores_for_its_own_failure(cluster, monkeypatch):
    rounds, repeat = Counter(), Background.repeat

    def repeat_often(background, name, step, *, every_s, **options):
        async def counted():
            rounds[name] += 1
            await step()

        rounds[name] = 0
        return repeat(background, name, counted, every_s=min(every_s, 0.05), **options)

    monkeypatch.setattr(Background, "repeat", repeat_often)
    node = await cluster.add("a")
    await node.api.create()
    node.links.database.refuse()
    node.links.objects.refuse()
    await node.notices_outage()
    # These two wait within a round: for a batch, and for the lease to lapse.
    wanted = {name: count + 2 for name, count in rounds.items() if name not in ("batches", "fence")}
    assert {"volumes", "project_images", "batch_retention", "cluster_collection"} <= wanted.keys()
    await eventually(lambda: all(rounds[name] >= count for name, count in wanted.items()))
    assert {*(await node.api.request("GET", "/readyz")).json["failing"]} <= {"lease"}
    assert cluster.log.lines == []


async def test_while_the_object_store_is_away_nothing_is_lost(a, b):
    box, asleep = await a.api.create(), await b.api.create()
    for each in (box, asleep):
        await each.text("k = 7")
    await drain(a, "b")
    a.links.objects.refuse()
    assert (await through(b, box).text("k"), await (await a.api.create()).text("1")) == ("7", "1")
    assert is_unavailable(await box.request("POST", "/hibernate"))
    assert is_unavailable(await asleep.request("POST", "/resume"))
    assert ((await box.get())["state"], (await box.get())["saved_at"]) == ("running", None)
    assert (await a.api.request("GET", "/readyz")).status == 200
    a.links.mend()
    await box.post("/hibernate")
    assert [await each.text("k") for each in (box, asleep)] == ["7", "7"]
