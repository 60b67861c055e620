"""Forks and snapshots."""

import asyncio

from tests.support.client import SMALL, eventually
from tests.support.jupyter import channels

DRAW = "random.random(), numpy.random.random()"


async def test_a_fork_has_all_that_its_parent_had_and_then_goes_its_own_way(api):
    parent = await api.create(limits=SMALL, env={"A": "parent's"}, metadata={"chat": 1})
    await parent.text("import numpy, os, random; items = [1]; open('f', 'w').write('both')")
    await parent.text("k=7", language="bash")
    command = await parent.command("cat", keep_stdin_open=True, stdin="before ", wait=False)
    await parent.run("import time; time.sleep(.5); items.append(2)", wait=False)
    twin, other = await asyncio.gather(
        parent.fork(name="twin"), parent.fork(reseed=True, env={"B": "it's own"})
    )

    assert (twin.session["name"], twin.session["metadata"]) == ("twin", {"chat": 1})
    assert twin.session["limits"] == parent.session["limits"]
    assert await parent.text(DRAW) == (drawn := await twin.text(DRAW))
    assert not set(eval(drawn)) & set(eval(await other.text(DRAW)))
    await twin.text("items.append('twin'); os.remove('f')")
    assert await parent.text("items, os.listdir(), os.getenv('B')") == "([1, 2], ['f'], None)"
    assert (
        await other.text("items, os.environ['A'], os.environ['B']") == """([1, 2], "parent's", "it's own")"""
    )
    assert await other.text('echo "$k $B"', language="bash") == "7 it's own"

    ids = [[kernel["id"] for kernel in (await box.get("/kernels"))["items"]] for box in (parent, twin, other)]
    assert [own[0] for own in ids] == [parent.id, twin.id, other.id]
    assert len({kernel_id for own in ids for kernel_id in own}) == 6
    async with channels(api, twin.id) as kernel:
        assert (await kernel.run("items")).value == "[1, 2, 'twin']"
    (await parent.request("POST", f"/commands/{command['id']}/stdin?close=true", data=b"after")).expect(204)
    assert (await parent.wait(command))["stdout"] == "before after"
    assert (await parent.request("POST", "/fork", {"name": "twin"})).refusal == (409, "session_conflict")

    await twin.post("/hibernate")
    assert await (await twin.fork()).text("items") == "[1, 2, 'twin']"


async def test_a_parents_background_output_has_no_gap_or_repeat_across_forks(box):
    counting = "for n in $(seq 400); do echo $n; [ -e stop ] || read -t .05 <> <(:); done; true"
    command = await box.command("bash", "-c", counting, wait=False)
    forks = [await box.fork() for _ in range(2)]
    await box.upload("stop", b"")
    assert (await box.wait(command))["stdout"].split() == [str(n) for n in range(1, 401)]
    assert [event["type"] for event in await forks[0].events()] == ["session"]


async def test_a_snapshot_outlives_its_session_and_the_server_and_starts_many(own_server):
    api = await own_server(max_snapshots=2)
    server, box = api.server, await api.create(env={"A": "a"})
    await box.text("import numpy, os, random; k = 7; open('f', 'w').write('then')")
    snapshot = await box.post("/snapshots", name="loaded", metadata={"step": 1})
    assert (snapshot["session_id"], snapshot["metadata"]) == (box.id, {"step": 1})
    assert 0 < snapshot["size"] < 10 * 2**20
    drawn = await box.text(f"k = 8; {DRAW}")
    assert (await box.request("POST", "/snapshots", {"name": "loaded"})).refusal == (409, "snapshot_exists")
    await box.post("/hibernate")
    later = await box.post("/snapshots")
    assert (await box.request("POST", "/snapshots")).refusal == (429, "too_many_snapshots")
    assert (await box.get("/snapshots"))["items"] == [snapshot, later]
    await box.request("DELETE")
    server.stop()
    server.start()

    first_page = (await api.request("GET", "/v1/snapshots?limit=1")).json
    assert first_page["items"] == [snapshot] == [(await api.request("GET", "/v1/snapshots/loaded")).json]
    assert (await api.request("GET", f"/v1/snapshots?after={first_page['next']}")).json["items"] == [later]
    same = await api.create(snapshot_id="loaded", limits={"execution_timeout_s": 50})
    assert await same.text(DRAW) == drawn
    assert await same.text("k, open('f').read(), os.environ['A']") == "(7, 'then', 'a')"
    assert same.session["limits"]["execution_timeout_s"] == 50
    assert await (await api.create(snapshot_id=snapshot["id"], reseed=True)).text(DRAW) != drawn
    assert await (await api.create(snapshot_id=later["id"])).text("k") == "8"
    unfit = await api.request("POST", "/v1/sessions", {"snapshot_id": "loaded", "limits": {"disk_mb": 9}})
    assert (unfit.refusal, "disk_mb 512, not 9" in unfit.message) == ((409, "snapshot_conflict"), True)

    for name in ("loaded", later["id"]):
        (await api.request("DELETE", f"/v1/snapshots/{name}")).expect(204)
    await eventually(lambda: server.blobs("memory") + server.leftovers() == [])
    assert await same.text("k") == "7"
    assert server.errors() == []
