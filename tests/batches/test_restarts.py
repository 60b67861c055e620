"""A batch outlives its server, and no program of it runs twice."""

import asyncio

import pytest

from interpreter.errors import Unavailable
from interpreter.store.batch_runs import BatchRuns
from tests.support.batches import SLEEP, body_of, has_running, submit
from tests.support.client import eventually

pytestmark = pytest.mark.in_memory


def times_requested(server):
    """How often each run's cell was accepted, in the order of their code."""
    query = (
        "SELECT count(*) FROM audit WHERE document ->> 'type' = 'execution_requested' "
        "GROUP BY document ->> 'code' ORDER BY document ->> 'code'"
    )
    return [count for (count,) in server.query(query)]


@pytest.mark.parametrize("point", ["start", "write_file", "execute", "job_start", "job_end", "destroy"])
async def test_a_crash_at_any_point_loses_nothing_and_repeats_nothing(own_server, point):
    api = await own_server(batch_concurrency=1)
    held = api.server.backend.hold(point)
    batch = await submit(api, [{"code": f"print({number})", "files": {"a": ""}} for number in range(3)])
    await held.reached()
    await api.server.crash()
    held.release()
    await api.server.start()
    assert await batch.printed() == ["0\n", "1\n", "2\n"]
    assert times_requested(api.server) == [1, 1, 1]


async def test_a_result_that_its_batch_lacks_is_taken_from_its_session(server, api, monkeypatch):
    has_ended = asyncio.Event()

    async def never_stored(*_):
        has_ended.set()
        await asyncio.Event().wait()

    with monkeypatch.context() as patch:
        patch.setattr(BatchRuns, "finish", never_stored)
        batch = await submit(api, ["print(0)"])
        await has_ended.wait()
        await server.crash()
    await server.start()
    assert (await batch.printed(), times_requested(server)) == (["0\n"], [1])


async def test_a_shutdown_answers_those_who_wait_and_the_next_server_goes_on(own_server, clock):
    api = await own_server(batch_concurrency=1)
    batch = await submit(api, [f"{SLEEP}; print(0)", "print(1)"])
    await has_running(api, 1)
    waiting = asyncio.create_task(api.request("GET", f"{batch.path}?wait=true"))
    await clock.settle()
    await api.server.restart()
    assert (await waiting).refusal == (503, "shutting_down")
    await clock.advance(101)
    assert (await batch.printed(), times_requested(api.server)) == (["0\n", "1\n"], [1, 1])


@pytest.mark.parametrize("down_s", [0, 10**6])
async def test_a_run_whose_sandbox_died_with_the_server_says_so(own_server, clock, down_s):
    api = await own_server(batch_concurrency=1)
    batch = await submit(api, [SLEEP, "print(1)"])
    await has_running(api, 1)
    await api.server.crash()
    for sandbox_id in list(api.server.backend.sandboxes):
        await api.server.backend.remove(sandbox_id)
    clock.leap(down_s)
    await api.server.start()
    lost, later = await batch.results()
    assert (lost["status"], lost["cause"], later["status"]) == ("killed", "sandbox_lost", "ok")
    assert times_requested(api.server) == [1, 1]


async def test_a_cancellation_is_finished_by_the_next_server(own_server):
    api = await own_server(batch_concurrency=1)
    batch = await submit(api, [SLEEP, "1"])
    await has_running(api, 1)
    stopping = api.server.backend.hold("stop")
    cancelling = await stopping.reached_by(api.request("POST", f"{batch.path}/cancel"))
    await api.server.crash()
    await cancelling
    stopping.release()
    await api.server.start()
    assert (await batch.statuses(), (await batch.get())["state"]) == (["cancelled"] * 2, "cancelled")


@pytest.mark.parametrize("is_retried", [True, False])
async def test_a_submission_that_was_cut_short_runs_nothing_unless_retried(
    server, api, clock, monkeypatch, is_retried
):
    add, key = BatchRuns.add, {"Idempotency-Key": "one"}

    async def add_some(self, runs):
        await add(self, runs[:1])
        raise Unavailable("storage_failed", "It failed.")

    with monkeypatch.context() as patch:
        patch.setattr(BatchRuns, "add", add_some)
        assert (await api.request("POST", "/v1/batches", body_of(["0", "1"]), headers=key)).status == 503
    await server.restart()
    assert (await api.request("GET", "/v1/batches")).json["items"] == times_requested(server) == []
    if is_retried:
        assert await (await submit(api, ["0", "1"], key)).statuses() == ["ok", "ok"]
    else:
        clock.leap(3700)
        await eventually(lambda: not server.query("SELECT * FROM registry WHERE kind = 'batch'"))
        assert server.query("SELECT * FROM batch_runs") == []


async def test_a_server_with_no_batch_asks_the_database_nothing_about_them(api, clock, monkeypatch):
    assert await (await submit(api, ["1"])).statuses() == ["ok"]
    await clock.settle()
    calls = []
    for name in ("held", "claim_next", "has_unfinished", "totals"):
        monkeypatch.setattr(BatchRuns, name, lambda *_, name=name: calls.append(name))
    await clock.advance(130)
    assert calls == []
