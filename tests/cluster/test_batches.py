"""Batches on a cluster of in-memory nodes."""

import os
from collections import Counter
from unittest import mock

import pytest

from interpreter.cluster.importing import Source, import_folder
from interpreter.settings import Settings
from tests.cluster.helpers import KEYED, drain
from tests.cluster.test_real_nodes import real  # noqa: F401
from tests.fakes.cluster import _RealTime
from tests.fakes.server import MemoryServer
from tests.support.batches import SLEEP, Batch, has_running, submit
from tests.support.client import connect, eventually


@pytest.fixture
async def a(cluster):
    return await cluster.add("a", batch_concurrency=1)


@pytest.fixture
async def b(cluster, a):
    return await cluster.add("b", batch_concurrency=1)


async def test_every_node_works_on_a_batch_and_any_answers_for_it(a, b):
    held = [node.backend.hold("job_start") for node in (a, b)]
    runs = [{"code": "import os; print(os.environ['N'])", "env": {"N": str(n)}} for n in range(8)]
    batch = await submit(a.api, runs, KEYED)
    for hold in held:
        await hold.reached()
    for hold in held:
        hold.release()
    assert await (await submit(b.api, runs, KEYED)).printed() == [f"{n}\n" for n in range(8)]
    assert sum(node.query("SELECT count(*) FROM jobs")[0][0] for node in (a, b)) == 8

    sleeping = Batch(b.api, (await submit(a.api, [SLEEP] * 5)).id)
    await has_running(a.api, 2)
    assert (await sleeping.cancel())["counts"] == {"cancelled": 5}
    for each in (batch, sleeping):
        (await b.api.request("DELETE", each.path)).expect(204)
    assert (await a.api.request("GET", "/v1/batches")).json["items"] == []
    assert a.cluster.sql("SELECT * FROM batch_runs") == []


@pytest.mark.parametrize(("point", "first"), [("start", "ok"), ("job_end", "killed")])
async def test_a_dead_nodes_runs_are_taken_over_and_none_runs_twice(cluster, a, point, first):
    held = a.backend.hold(point)
    batch_id = (await submit(a.api, ["print(0)", "print(1)"])).id
    await held.reached()
    await a.lose_lease()
    b = await cluster.add("b")
    results = await Batch(b.api, batch_id).results()
    assert [result["status"] for result in results] == [first, "ok"]
    assert results[0]["cause"] == (None if first == "ok" else "sandbox_lost")
    ran = b.query("SELECT count(*) FROM audit WHERE document ->> 'type' = 'execution_requested'")
    assert ran == [(2 if first == "ok" else 1,)]
    held.release()
    await a.come_back()
    assert await Batch(a.api, batch_id).results() == results


@pytest.mark.thorough
async def test_a_run_that_a_node_began_while_it_was_cut_off_is_not_run_again(cluster, a):
    uploading, ending = a.backend.hold("write_file"), a.backend.hold("job_end")
    batch_id = (await submit(a.api, [{"code": "1", "files": {"a": ""}}])).id
    await uploading.reached()
    a.links.database.refuse()
    uploading.release()
    await ending.reached()
    await a.lose_lease()
    b = await cluster.add("b")
    assert await Batch(b.api, batch_id).statuses() == ["killed"]
    assert b.query("SELECT * FROM jobs") == []


@pytest.mark.parametrize("reuses", [False, pytest.param(True, marks=pytest.mark.thorough)])
async def test_a_drained_nodes_run_goes_on_on_another(cluster, a, reuses):
    batch = await submit(a.api, ["import time; print(0); time.sleep(1000)"], reuse_sandboxes=reuses)
    await has_running(a.api, 1)
    [session] = (await a.api.request("GET", "/v1/sessions")).json["items"]
    b = await cluster.add("b")
    await drain(b, "a")
    assert await (await submit(a.api, ["1"])).statuses() == ["ok"]
    assert a.backend.sandboxes == {}
    await has_running(b.api, 1)
    await batch.cancel()
    [result] = await batch.results()
    assert (result["session_id"], result["status"], result["text"][0]) == (session["id"], "cancelled", "0")


async def test_a_single_servers_batch_goes_on_in_the_cluster_that_imports_it(cluster, tmp_path):
    single = MemoryServer(tmp_path / "single", _RealTime(), batch_concurrency=1, keys_dir=cluster.keys_dir)
    await single.start()
    async with connect(single) as api:
        done = await submit(api, ["print(0)"])
        await done.results()
        held = single.backend.hold("start")
        unfinished = await submit(api, [{"code": "import os; print(os.environ['N'])", "env": {"N": "1"}}] * 2)
        await held.reached()
        await single.stop()
    source = Source(single.data_dir, cluster.keys_dir, tmp_path / "assets", tmp_path / "volumes")
    with mock.patch.dict(os.environ, cluster.store_environment()):
        await import_folder(Settings(**cluster.settings()), source, print)
    node = await cluster.add("a")
    assert await Batch(node.api, done.id).printed() == ["0\n"]
    assert await Batch(node.api, unfinished.id).printed() == ["1\n", "1\n"]


@pytest.mark.thorough
@pytest.mark.timeout(400)
@pytest.mark.parametrize("reuses", [False, True])
async def test_real_nodes_share_a_batch_and_one_is_killed(real, reuses):  # noqa: F811
    real.skip_image_upload()
    nodes = first, second = [real.add(name, batch_concurrency=2) for name in "ab"]

    def accepted(node):
        query = "SELECT document ->> 'code' FROM audit WHERE document ->> 'type' = 'execution_requested'"
        return [code for (code,) in node.query(query)]

    async with connect(second) as api:
        runs = [f"import time; time.sleep(0.3); print({n})" for n in range(40)]
        batch = await submit(api, runs, reuse_sandboxes=reuses)
        await eventually(lambda: all(len(accepted(node)) >= 3 for node in nodes), within_s=200)
        first.kill()
        real.expire_lease("a")
        results = await batch.results()
    lost = [result for result in results if result["text"] != f"{result['index']}\n"]
    assert len(lost) <= 2 and {(run["status"], run["cause"]) for run in lost} <= {("killed", "sandbox_lost")}
    assert {*Counter(code for node in nodes for code in accepted(node)).values()} == {1}
