"""Sessions move between nodes with all that they have."""

import asyncio

import aiohttp

from interpreter import AsyncClient
from interpreter.sandbox.contract import CannotRestore
from tests.cluster.helpers import KEYED, drain, is_unavailable, listed, through
from tests.support.client import eventually
from tests.support.jupyter import channels
from tests.support.server import TOKEN


async def test_a_drain_loses_no_variable_file_or_event_and_running_and_queued_cells_go_on(a, b):
    box = await a.api.create(name="busy", env={"A": "a"})
    await box.text("import os; runs = []; open('f', 'w').write('kept')")
    asking = await box.run("runs.append(1)\nanswer = input()\nprint(answer)", allow_input=True)
    queued = asyncio.create_task(
        box.request("POST", "/executions", {"code": "runs.append(2)"}, headers=KEYED)
    )
    idle, asleep = await a.api.create(), await a.api.create()
    for each in (idle, asleep):
        await each.text("k = 7")
    await asleep.post("/hibernate")
    before = await box.events()

    drained = await drain(b, "a")
    assert (drained["state"], drained["sessions"], a.backend.sandboxes) == ("draining", 0, {})
    assert (await a.api.request("GET", "/readyz")).json["failing"] == ["draining"]
    await box.post(f"/executions/{asking['id']}/input", value="yes")
    assert (await box.wait(asking))["text"].endswith("yes\n")
    assert (await queued).json["status"] == "ok"
    assert await box.text("runs, os.environ['A'], open('f').read()") == "([1, 2], 'a', 'kept')"
    assert [await each.text("k") for each in (idle, asleep)] == ["7", "7"]
    after = await box.events()
    assert after[: len(before)] == before
    assert [event["seq"] for event in after] == list(range(1, len(after) + 1))
    assert {(s["node"], s["last_loss"]) for s in await listed(a)} == {("b", None)}
    assert (await a.api.create()).session["node"] == "b"

    assert (await a.api.request("POST", "/v1/nodes/b/drain")).refusal == (409, "last_node")
    assert (await a.api.request("POST", "/v1/nodes/c/drain")).refusal == (404, "node_not_found")
    assert (await b.api.request("DELETE", "/v1/nodes/a/drain")).json["state"] == "serving"
    await drain(a, "b")
    assert (await box.text("runs"), (await box.get())["node"]) == ("[1, 2]", "a")
    assert len((await box.get("/executions"))["items"]) == 5


async def test_the_sdk_does_not_notice_a_node_stopping_under_its_cell_and_its_stream(a, b):
    async with AsyncClient(b.url, TOKEN) as client:
        box = await a.api.create(name="n")
        session = await client.session("n")
        await session.run("runs = 0")
        ending = a.backend.hold("job_end")
        running = await ending.reached_by(session.run("runs += 1; print('before'); runs"))
        cell = await session.start("print('queued')")

        async def follow():
            return [event.type async for event in cell.events()]

        following = asyncio.create_task(follow())
        saving = a.backend.hold("before_save")
        stopping = await saving.reached_by(a.stop())
        meanwhile = asyncio.create_task(session.run("runs"))
        ending.release()
        saving.release()
        await stopping
        assert ((await running).text, (await meanwhile).text) == ("before\n1", "1")
        assert (await following)[-1] == "finished"
        assert [(node.name, node.state) for node in await client.admin.nodes()] == [
            ("a", "stopped"),
            ("b", "serving"),
        ]
    assert (await through(b, box).get())["last_loss"] is None


async def test_a_notebook_that_reconnects_misses_no_message(a, b):
    box = await a.api.create()
    saving = a.backend.hold("before_save")
    async with channels(b.api, box.id, client="lab") as notebook:
        ending = a.backend.hold("job_end")
        running = await notebook.begin("1 + 1")
        draining = asyncio.create_task(drain(b, "a"))
        while (frame := await notebook.socket.receive()).type is aiohttp.WSMsgType.TEXT:
            notebook.received.append(frame.json())
        assert frame.data == 1012
    # Its reply comes while no one is connected, and before the save.
    await saving.reached()
    ending.release()
    await eventually(lambda: a.query("SELECT count(*) FROM jobs WHERE finished_at IS NOT NULL") == [(1,)])
    saving.release()
    async with channels(b.api, box.id, client="lab") as again:
        again.received = notebook.received
        assert ((done := await again.finish(running)).value, done.reply["status"]) == ("2", "ok")
        assert done.printed() == "begun\n"
    await draining


async def test_a_session_that_cannot_be_published_goes_on_where_it_is(cluster, a):
    c = await cluster.add("c", lease_s=6)
    box = await c.api.create()
    await box.text("runs = 0")
    asking = await box.run("runs += 1\ninput()", allow_input=True)
    c.links.objects.refuse()
    assert is_unavailable(await c.api.request("POST", "/v1/nodes/c/drain"))
    await box.post(f"/executions/{asking['id']}/input", value="")
    assert (await box.text("runs"), (await box.get())["node"]) == ("1", "c")
    c.links.mend()
    await drain(a, "c")
    assert (await box.text("runs"), (await box.get())["node"]) == ("1", "a")


async def test_a_node_that_cannot_restore_a_session_passes_it_on_and_none_drops_its_memory(cluster, a, b):
    box = await a.api.create()
    await box.text("k = 7; open('f', 'w').write('kept')")
    await box.post("/hibernate")
    a.backend.fail("restore", CannotRestore("this CPU lacks a feature"))
    assert (await box.text("k"), (await box.get())["node"]) == ("7", "b")

    async def fail_everywhere(path):
        await box.post("/hibernate")
        holds = [node.backend.fail("restore", CannotRestore("this CPU lacks a feature")) for node in (a, b)]
        response = await box.request("POST", path)
        for hold in holds:
            hold.call = hold.call or {}
        return response

    refused = await fail_everywhere("/resume")
    assert (refused.refusal, "lacks a feature" in refused.message) == ((503, "cannot_restore"), True)
    assert (await box.text("k"), (await box.get())["last_loss"]) == ("7", None)
    assert (await fail_everywhere("/resume?allow_loss=true")).json["last_loss"]["restored"] == "files"
    assert (await box.run("open('f').read()"))["text"].startswith("'kept'")


async def test_an_idle_session_ends_up_on_no_node_and_its_objects_go_when_it_does(cluster):
    a = await cluster.add("a", lease_s=6, collect_after_s=1)
    box, brief = await a.api.create(), await a.api.create(limits={"ttl_s": 10})
    for each in (box, brief):
        await each.text("k = 7; open('f', 'w').write('kept')")
        await each.post("/hibernate")
    await eventually(
        lambda: a.query("SELECT id FROM sessions") == [] and a.blobs("memory") + a.blobs("files") == []
    )
    assert (await listed(a))[0]["node"] is None
    [expired] = await eventually(lambda: listed(a, "/v1/sessions?state=closed"))
    assert (expired["id"], expired["close_reason"]) == (brief.id, "ttl")
    assert len((await brief.get("/executions"))["items"]) == 1

    assert await box.text("k, open('f').read()") == "(7, 'kept')"
    for each in (box, brief):
        (await each.request("DELETE")).expect(204)
    await eventually(lambda: not any(map(cluster.objects, ("memory", "files", "history"))))
    assert cluster.sql("SELECT sessions FROM project_usage; SELECT * FROM saved_bytes") == [["0"]]


async def test_a_long_history_moves_whole_though_each_save_uploads_only_a_part(cluster, a, b):
    box = await a.api.create()
    for prints in (600, 150, 1, 1):
        await box.text(f"import sys\nfor n in range({prints}): print(n); print(n, file=sys.stderr)")
        await box.post("/hibernate")
    [[segments]] = cluster.sql("SELECT json_array_length(bundle::json -> 'history') FROM sessions")
    assert int(segments) > 1
    before = await box.events(), await box.get("/executions")
    await drain(a, "a")
    assert (await box.events(), await box.get("/executions")) == before


async def test_without_saved_memory_a_drain_waits_for_a_cell_and_keeps_the_files(cluster):
    a, b = [await cluster.add(name, saves_memory=False) for name in "ab"]
    box = await a.api.create()
    ending = a.backend.hold("job_end")
    running = await ending.reached_by(box.run("open('f', 'w').write('kept')"))
    draining = asyncio.create_task(drain(b, "a"))

    async def is_draining():
        return (await a.api.request("GET", "/readyz")).status == 503

    await eventually(is_draining)
    ending.release()
    assert (await running)["status"] == "ok"
    await draining
    result = await box.run("open('f').read()")
    assert (result["text"][:6], result["state_lost"]) == ("'kept'", True)
