"""A one-shot run is never repeated by a retry, even when nothing is left of it but its key."""

import asyncio

import pytest

from interpreter.errors import Unavailable
from interpreter.sessions.provisioning.admission import Admission
from interpreter.store.queries import Store

CODE = "print('top' + 'secret')"


async def run(api, key="key-of-the-client", **fields):
    body = {"code": CODE, "ephemeral": True, **fields}
    return await api.request("POST", "/v1/run", body, headers={"Idempotency-Key": key})


def sessions_made(server):
    return len(server.query("SELECT DISTINCT session_id FROM audit WHERE session_id IS NOT NULL"))


async def test_an_ephemeral_run_is_not_repeated_after_the_servers_death(own_server):
    api = await own_server()
    first = (await run(api)).expect(200)
    assert (await run(api)).expect(200) == first
    api.server.kill()
    api.server.start()
    assert (await run(api)).refusal == (410, "result_gone")
    assert sessions_made(api.server) == 1
    stored = b"".join(path.read_bytes() for path in api.server.data_dir.glob("cellblock.db*"))
    assert [word for word in (CODE, "topsecret", "key-of-the-client") if word.encode() in stored] == []


@pytest.mark.in_memory
async def test_its_key_outlives_its_result_and_lasts_as_long_as_logs_do(own_server, clock):
    api = await own_server(log_retention_s=1000, ephemeral_idle_timeout_s=300)
    (await run(api)).expect(200)
    for seconds in (120, 300, 500):
        await clock.advance(seconds)
        assert (await run(api)).refusal == (410, "result_gone")
    assert (await run(api, ephemeral=False)).refusal == (410, "result_gone")
    assert sessions_made(api.server) == 1
    await clock.advance(200)
    (await run(api)).expect(200)


@pytest.mark.in_memory
async def test_a_key_belongs_to_one_project(api, tenant):
    (await run(api)).expect(200)
    await api.server.restart()
    (await run(await tenant.client())).expect(200)


@pytest.mark.in_memory
async def test_a_stored_run_is_not_repeated_after_it_was_deleted(api, clock):
    first = (await run(api, ephemeral=False)).expect(200)
    await api.server.restart()
    assert (await run(api, ephemeral=False)).expect(200) == first
    (await api.request("DELETE", f"/v1/sessions/{first['session_id']}")).expect(204)
    await clock.advance(120)
    assert (await run(api, ephemeral=False)).refusal == (410, "result_gone")


@pytest.mark.in_memory
async def test_an_attempt_that_is_overtaken_while_it_waits_for_room_runs_nothing(api, monkeypatch):
    admit, is_waiting, may_go_on = Admission.admit, asyncio.Event(), asyncio.Event()

    async def admit_first_slowly(*arguments, **options):
        if not is_waiting.is_set():
            is_waiting.set()
            await may_go_on.wait()
        return await admit(*arguments, **options)

    monkeypatch.setattr(Admission, "admit", admit_first_slowly)
    slow = asyncio.create_task(run(api))
    await is_waiting.wait()
    quick = (await run(api)).expect(200)
    may_go_on.set()
    assert (await slow).expect(200) == quick
    assert (await api.request("GET", "/v1/sessions")).json["items"] == []


@pytest.mark.in_memory
async def test_a_refused_attempt_does_not_use_up_its_key(api, tenant, clock):
    runner = await tenant.client()
    await tenant.set_policy(executions_per_minute=1)
    (await run(runner, key="first")).expect(200)
    assert (await run(runner)).refusal == (429, "rate_limited")
    await api.server.restart()
    await clock.advance(61)
    (await run(runner)).expect(200)


@pytest.mark.in_memory
@pytest.mark.parametrize("ephemeral", [True, False])
async def test_an_attempt_that_could_not_be_stored_is_run_by_its_retry(api, clock, monkeypatch, ephemeral):
    write = Store.write

    async def refuse_jobs(store, session, jobs, *rest):
        if jobs:
            raise Unavailable("storage_failed", "The disk failed.")
        await write(store, session, jobs, *rest)

    with monkeypatch.context() as patched:
        patched.setattr(Store, "write", refuse_jobs)
        assert (await run(api, ephemeral=ephemeral)).refusal == (503, "storage_failed")
    await clock.advance(2)
    assert (await run(api, ephemeral=ephemeral)).expect(200)["text"] == "topsecret\n"
    api.server.expect_error("cannot store a session")
