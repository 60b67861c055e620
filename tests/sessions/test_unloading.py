"""A hibernated session leaves memory, and every door, count and timer is as right as if it had stayed."""

import asyncio
import gc
import weakref
from collections import Counter

import pytest

from interpreter.sessions import directory, loader
from interpreter.sessions.assembly import SessionAssembler
from interpreter.sessions.provisioning.admission import Admission
from interpreter.sessions.state.saved import SavedState
from tests.support.client import Box, connect
from tests.support.jupyter import channels
from tests.support.tenants import new_tenant

pytestmark = pytest.mark.in_memory
E2B = "/e2b/api"


@pytest.fixture
def built(monkeypatch):
    """Weak references to every session object that is built."""
    references, build = [], SessionAssembler.build

    def noting_build(*arguments):
        references.append(weakref.ref(session := build(*arguments)))
        return session

    monkeypatch.setattr(SessionAssembler, "build", noting_build)
    return references


@pytest.fixture
def in_memory(built):
    """Counts the objects of each open session that are still there after a collection."""

    def count():
        gc.collect()
        alive = filter(None, (reference() for reference in built))
        return Counter(session.id for session in alive if session.record.state != "closed")

    return count


@pytest.fixture
def unload(clock, in_memory, monkeypatch):
    """Hibernates sessions, and waits until none is in memory."""
    monkeypatch.setattr(loader, "_KEPT_FOR_S", 0)

    async def unload(*boxes):
        for box in boxes:
            await box.post("/hibernate")
        await clock.advance(2.5)
        assert not {box.id for box in boxes} & in_memory().keys()

    return unload


async def listed(api, query="", path="/v1/sessions"):
    found, after = [], ""
    while after is not None:
        page = (await api.request("GET", f"{path}?{query}{after and f'&after={after}'}")).expect(200)
        found += page["items"]
        after = page["next"]
    return found


async def e2b_sandbox(api, **body):
    made = (await api.request("POST", f"{E2B}/v2/sandboxes", {"templateID": "base", **body})).expect(201)
    return Box(api, {"id": made["sandboxID"], **made})


async def test_it_leaves_after_a_minute_is_not_loaded_at_start_and_comes_back_whole(in_memory, api, clock):
    box = await api.create(name="kept", env={"WORD": "hello"})
    await box.text("x = 7")
    before = await box.post("/hibernate")
    await clock.advance(30)
    assert in_memory() == {box.id: 1}
    await clock.advance(40)
    assert in_memory() == {}
    await api.server.restart()
    assert await listed(api) == [before]
    assert in_memory() == {}
    assert await box.get() == before
    assert await box.text("import os; print(x, os.environ['WORD'])") == "7 hello"
    events = await box.events()
    assert [event["seq"] for event in events] == list(range(1, len(events) + 1))


async def test_only_so_many_are_kept_however_many_are_asked_for(built, api, clock, monkeypatch):
    monkeypatch.setattr(loader, "_MAX_DORMANT_KEPT", 2)
    boxes = [await api.create() for _ in range(6)]
    await api.server.restart()
    built.clear()
    for box in boxes:
        await box.get()
    await clock.advance(2)
    assert [reference().id for reference in built if reference()] == [box.id for box in boxes[-2:]]


async def test_requests_that_race_to_load_it_get_one_session(unload, in_memory, api):
    box = await api.create(name="raced")
    await box.text("x = 0")
    await unload(box)
    by_name = Box(api, {"id": "raced"})
    again, *_ = await asyncio.gather(
        api.create(name="raced"), *(each.text("x += 1") for each in (box, by_name) * 4)
    )
    assert (again.id, await box.text("x"), in_memory()) == (box.id, "8", {box.id: 1})


async def test_a_session_that_is_deleted_as_it_is_loaded_stays_deleted(unload, in_memory, api):
    box = await api.create(name="raced")
    await unload(box)
    paths = [box.path, "/v1/sessions/raced", "/v1/sessions", f"/api/kernels/{box.id}"] * 3
    await asyncio.gather(box.request("DELETE"), *(api.request("GET", path) for path in paths))
    assert ((await box.request("GET")).status, await listed(api), in_memory()) == (404, [], {})


async def test_whoever_holds_only_a_part_of_it_keeps_it_the_one(unload, built, in_memory, api, clock):
    box = await api.create()
    await box.post("/hibernate")
    access = built[0]().access
    await clock.advance(3)
    assert in_memory() == {box.id: 1}
    await access.wake()
    del access
    assert in_memory() == {box.id: 1}
    assert ((await box.get())["state"], len(built)) == ("running", 1)


async def test_a_stream_keeps_it_and_hears_of_its_wake(unload, in_memory, api, clock):
    box = await api.create()
    await unload(box)
    async with box.socket(after=(await box.get())["last_seq"]) as socket:
        await clock.advance(3)
        assert in_memory() == {box.id: 1}
        await box.text("1")
        assert (await socket.receive_json())["change"] == "resumed"


async def test_a_held_cell_keeps_it_also_across_a_restart(unload, api, clock):
    async with new_tenant(api, approve=["6"]) as tenant:
        box = await tenant.box()
        held = await box.run("6 * 7")
        await api.server.restart()
        await clock.advance(3)
        gc.collect()
        assert (await box.get())["state"] == "hibernated"
        [approval] = await tenant.pending()
        (await api.request("POST", f"/v1/approvals/{approval['id']}/approve", {})).expect(200)
        assert (await box.wait(held))["text"].strip() == "42"


async def test_a_notebook_that_comes_back_finds_what_it_missed(unload, in_memory, api, clock):
    box = await api.create()
    async with channels(api, box.id, client="tab") as notebook:
        request_id = await notebook.begin("import time\ntime.sleep(5)\nprint('late')")
    await clock.advance(6)
    await box.post("/hibernate")
    await clock.advance(3)
    assert in_memory() == {box.id: 1}
    async with channels(api, box.id, client="tab") as notebook:
        assert "late" in (await notebook.finish(request_id)).printed()


async def test_a_name_stays_taken_and_a_retry_finds_its_session(unload, api):
    keyed = {"headers": {"Idempotency-Key": "k"}}
    named, other = await api.create(name="one"), await api.create()
    retried = Box(api, (await api.request("POST", "/v1/sessions", {}, **keyed)).expect(201))
    await unload(named, retried)
    assert (await other.request("POST", "/fork", {"name": "one"})).refusal == (409, "session_conflict")
    await unload(named)
    assert (await api.request("POST", "/v1/sessions", {"name": "one"})).expect(200)["id"] == named.id
    assert (await api.request("POST", "/v1/sessions", {}, **keyed)).expect(200)["id"] == retried.id


async def test_a_name_that_is_taken_and_hibernated_while_a_request_waits_is_not_made_twice(
    unload, api, clock, monkeypatch
):
    admit, is_waiting, may_go_on = Admission.admit, asyncio.Event(), asyncio.Event()

    async def admit_first_slowly(*arguments, **options):
        if not is_waiting.is_set():
            is_waiting.set()
            await may_go_on.wait()
        return await admit(*arguments, **options)

    monkeypatch.setattr(Admission, "admit", admit_first_slowly)
    slow = asyncio.create_task(api.create(name="one"))
    await is_waiting.wait()
    await (quick := await api.create(name="one")).post("/hibernate")
    await clock.advance(3)
    gc.collect()
    may_go_on.set()
    assert (await slow).id == quick.id


async def test_quotas_counts_and_a_projects_deletion_see_it(unload, own_server):
    api = await own_server(max_open_sessions=3)
    async with new_tenant(api, max_sessions=2) as tenant:
        runner, boxes = await tenant.client(), [await tenant.box(), await tenant.box()]
        own = await api.create()
        for forget in (lambda: unload(*boxes, own), api.server.restart):
            await forget()
            assert (await runner.request("POST", "/v1/sessions", {})).refusal == (429, "quota_exceeded")
            assert (await api.request("POST", "/v1/sessions", {})).refusal == (429, "too_many_sessions")
            assert (await api.request("DELETE", tenant.path)).refusal == (409, "project_conflict")
            await boxes[0].get()
            metrics = (await runner.request("GET", "/metrics")).body.decode()
            assert f'cellblock_sessions{{project="{tenant.id}",state="hibernated"}} 2.0' in metrics
            assert 'cellblock_sessions{project="default"' not in metrics
        (await boxes[1].request("DELETE")).expect(204)
        await tenant.set_policy(total_memory_mb=1024)
        refused = await runner.request("POST", "/v1/sessions", {"limits": {"memory_mb": 513}})
        assert refused.refusal == (429, "quota_exceeded")
        await tenant.box()
        await tenant.clear()
        (await api.request("DELETE", tenant.path)).expect(204)


async def test_lists_merge_stored_and_loaded_sessions_in_order_and_load_none(
    unload, in_memory, api, monkeypatch
):
    monkeypatch.setattr(directory, "_ROWS_PER_READ", 2)
    monkeypatch.setattr(directory, "_SUMMARIES_PER_READ", 2)
    boxes = [
        await (e2b_sandbox(api, metadata={"n": str(n % 2)}) if n % 3 else api.create()) for n in range(9)
    ]
    stored = [boxes[n] for n in (0, 1, 2, 4, 5, 7)]
    await unload(*stored)
    ids = [box.id for box in boxes]
    for limit in (1, 2, 4, 100):
        assert [found["id"] for found in await listed(api, f"limit={limit}")] == ids
        assert [found["id"] for found in await listed(api, f"limit={limit}&order=newest")] == ids[::-1]
    assert [kernel["id"] for kernel in (await api.request("GET", "/api/kernels")).json] == ids
    assert (await api.request("GET", "/api/status")).json["kernels"] == 9
    first = await api.request("GET", f"{E2B}/v2/sandboxes?metadata=n%3D1&limit=2")
    query = f"metadata=n%3D1&nextToken={first.headers['X-Next-Token']}"
    rest = await api.request("GET", f"{E2B}/v2/sandboxes?{query}")
    assert [found["sandboxID"] for found in first.json + rest.json] == [ids[7], ids[5], ids[1]]
    assert in_memory().keys() == {*ids} - {box.id for box in stored}


async def test_a_token_reaches_only_its_own_stored_sessions(unload, api, tenant):
    own, other, foreign = await tenant.box(name="a"), await tenant.box(name="b"), await api.create()
    bound = await tenant.client(session_id=own.id)
    for client, expected in ((bound, [own.id]), (await tenant.client(), [own.id, other.id])):
        await unload(own, other, foreign)
        assert [found["id"] for found in await listed(client)] == expected
        assert [kernel["id"] for kernel in (await client.request("GET", "/api/kernels")).json] == expected
        for box in (own, other, foreign):
            for path in (box.path, f"/api/kernels/{box.id}", f"/s/{box.id}/api/kernels/{box.id}"):
                assert (await client.request("GET", path)).status == (200 if box.id in expected else 404)


async def test_jupyter_finds_its_kernels_and_notebooks(unload, api):
    notebook = (await api.request("POST", "/api/sessions", {"path": "a.ipynb"})).expect(201)
    box = Box(api, notebook["kernel"])
    second = await box.post("/kernels", language="bash")
    pinned = await api.create(name="pinned")
    pinned_notebook = (await api.request("POST", "/s/pinned/api/sessions", {"path": "a.ipynb"})).expect(201)
    for method, path, body, expected in [
        ("GET", f"/api/kernels/{second['id']}", None, second["id"]),
        ("GET", f"/api/sessions/{notebook['id']}", None, notebook["id"]),
        ("POST", "/api/sessions", {"path": "a.ipynb"}, notebook["id"]),
        ("GET", "/api/sessions", None, [notebook["id"]]),
        ("GET", "/s/pinned/api/sessions", None, [pinned_notebook["id"]]),
        ("GET", "/s/pinned/api/kernels", None, [pinned.id]),
    ]:
        await unload(box, pinned)
        found = (await api.request(method, path, body)).expect(200, 201)
        assert ([each["id"] for each in found] if isinstance(found, list) else found["id"]) == expected
    async with channels(api, box.id) as socket:
        assert (await socket.run("6 * 7")).value == "42"


async def test_its_kernels_are_listed_as_they_are_when_it_is_loaded(unload, in_memory, api):
    box = await api.create()
    second = await box.post("/kernels", language="bash")
    await unload(box)
    stored = (await api.request("GET", "/api/kernels")).json
    assert in_memory() == {}
    assert stored == [(await api.request("GET", f"/api/kernels/{id}")).json for id in (box.id, second["id"])]


async def test_links_and_e2bs_tokens_reach_it(unload, api):
    box = await e2b_sandbox(api)
    await box.upload("a", b"content")
    link = await box.post("/links", path="a")
    async with connect(api.server, token=None) as stranger:
        await unload(box)
        assert (await stranger.request("GET", link["url"].removeprefix(api.server.url))).body == b"content"
        await unload(box)
        headers = {"E2b-Sandbox-Id": box.id, "X-Access-Token": box.session["envdAccessToken"]}
        assert (
            await stranger.request("GET", "/e2b/sandbox/files?path=/workspace/a", headers=headers)
        ).body == b"content"


async def test_it_expires_without_being_asked_for(unload, own_server, clock, monkeypatch):
    monkeypatch.setattr(loader, "_EXPIRED_PER_STEP", 1)
    api = await own_server(idle_timeout_s=300)
    idle, other_idle, mortal = await api.create(), await api.create(), await api.create(limits={"ttl_s": 100})
    killed, paused = await e2b_sandbox(api, timeout=100), await e2b_sandbox(api, timeout=100, autoPause=True)
    boxes = [idle, other_idle, mortal, killed, paused]
    await unload(*boxes)

    def reasons():
        return [api.server.record(box.id)["close_reason"] for box in boxes]

    await clock.advance(90)
    assert reasons() == [None] * 5
    await clock.advance(15)
    assert reasons() == [None, None, "ttl", "ttl", None]
    assert api.server.record(paused.id)["lease"]["ends_at"] is None
    await clock.advance(220)
    assert reasons() == ["idle_timeout", "idle_timeout", "ttl", "ttl", "idle_timeout"]
    await api.server.assert_tidy()


async def test_an_open_notebook_counts_as_use_after_it_has_left_memory(unload, own_server, clock):
    api = await own_server(idle_timeout_s=100)
    box = await api.create()
    async with channels(api, box.id):
        await box.post("/hibernate")
        await clock.advance(80)
    await unload(box)
    await clock.advance(70)
    assert api.server.record(box.id)["close_reason"] is None
    await clock.advance(40)
    assert api.server.record(box.id)["close_reason"] == "idle_timeout"


async def test_its_blobs_image_and_runsc_are_not_collected(unload, api, clock, monkeypatch):
    box = await api.create()
    await box.text("x = 7")
    await unload(box)
    claims, origin = [], SavedState.model_validate(api.server.record(box.id)["saved"]).origin

    async def collect(origins, images):
        claims.append((origins, [image.name for image in images]))

    monkeypatch.setattr(api.server.backend, "collect", collect)
    await clock.advance(130)
    assert claims[-1] == ({origin}, ["default"])
    assert await box.text("x") == "7"
