"""Sessions that are held as they start, while others ask for the same name, key or place."""

import asyncio

import pytest

from interpreter.sandbox.contract import SandboxError
from interpreter.sandbox.supervisor import Supervisor
from tests.support.client import SMALL

pytestmark = pytest.mark.in_memory

START_STEPS = ["start", "after start", "bind", "kernel_launch"]


async def listed(api):
    return (await api.request("GET", "/v1/sessions")).json["items"]


async def overlapping(server, clock, step, ask, count):
    """The replies to `count` requests, of which the first is held at the step until all have come."""
    hold = server.backend.hold(step)
    first = await hold.reached_by(ask())
    others = [asyncio.create_task(ask()) for _ in range(count - 1)]
    await clock.settle()
    hold.release()
    return await asyncio.gather(first, *others)


@pytest.mark.parametrize("step", START_STEPS)
async def test_those_who_ask_for_a_name_that_is_starting_get_that_session(server, api, clock, step):
    replies = await overlapping(
        server, clock, step, lambda: api.request("POST", "/v1/sessions", {"name": "n"}), 4
    )
    assert [(reply.status, reply.json["state"]) for reply in replies] == [
        (201, "running"),
        *[(200, "running")] * 3,
    ]
    assert len({reply.json["id"] for reply in replies}) == len(server.backend.calls("start")) == 1


async def test_if_a_start_fails_the_next_who_asked_for_its_name_makes_the_session(server, api, clock):
    hold = server.backend.hold("start")
    first = await hold.reached_by(api.request("POST", "/v1/sessions", {"name": "n"}))
    second = asyncio.create_task(api.request("POST", "/v1/sessions", {"name": "n"}))
    await clock.settle()
    hold.fail(SandboxError("no luck"))
    assert ((await first).refusal, (await second).status) == ((503, "sandbox_start_failed"), 201)
    server.expect_error("a sandbox could not start")


async def test_a_retried_creation_or_fork_makes_one_session(server, api, clock):
    async def twice(step, path, body):
        def ask():
            return api.request("POST", path, body, headers={"Idempotency-Key": "same"})

        replies = [*await overlapping(server, clock, step, ask, 2), await ask()]
        [made] = {reply.expect(200, 201)["id"] for reply in replies}
        return made

    parent = await twice("start", "/v1/sessions", {"limits": SMALL})
    forks = [
        await twice(step, f"/v1/sessions/{parent}/fork", {"name": step}) for step in ("checkpoint", "restore")
    ]
    assert [session["id"] for session in await listed(api)] == [parent, *forks]


async def test_a_session_that_is_starting_counts_against_its_projects_quota(server, tenant, clock):
    await tenant.set_policy(max_sessions=1)
    client = await tenant.client()
    first, *others = await overlapping(
        server, clock, "start", lambda: client.request("POST", "/v1/sessions", {}), 3
    )
    assert (first.status, [reply.refusal for reply in others]) == (201, [(429, "quota_exceeded")] * 2)


@pytest.mark.parametrize("step", START_STEPS)
@pytest.mark.parametrize(
    ("path", "body"), [("/v1/sessions", {}), ("/v1/run", {"code": "1"})], ids=["create", "run"]
)
async def test_a_client_that_leaves_during_creation_leaks_nothing(server, api, clock, path, body, step):
    hold = server.backend.hold(step)
    creating = await hold.reached_by(api.request("POST", path, body))
    creating.cancel()
    await clock.settle()
    assert await listed(api) == []
    hold.release()
    await clock.settle()
    assert server.sandboxes() == server.backend.calls("execute") == []


async def test_a_named_session_is_finished_though_its_client_has_left(server, api, clock):
    hold = server.backend.hold("bind")
    (await hold.reached_by(api.create(name="n"))).cancel()
    await clock.settle()
    hold.release()
    assert (await api.request("POST", "/v1/sessions", {"name": "n"})).expect(200)["state"] == "running"
    assert len(server.backend.calls("start")) == 1


@pytest.mark.parametrize("step", START_STEPS)
async def test_deleting_a_session_as_it_starts_comes_after_the_start(server, api, clock, step):
    hold = server.backend.hold(step)
    creating = await hold.reached_by(api.request("POST", "/v1/sessions", {"name": "n"}))
    deleting = asyncio.create_task(api.request("DELETE", "/v1/sessions/n"))
    await clock.settle()
    assert not deleting.done()
    hold.release()
    assert ((await creating).status, (await deleting).status) == (201, 204)
    await server.assert_tidy()


async def test_a_templates_build_that_is_stopped_as_it_closes_its_link_leaves_no_sandbox(
    own_memory_server, monkeypatch
):
    close, is_closing = Supervisor.close, asyncio.Event()

    async def close_and_wait(supervisor):
        await close(supervisor)
        is_closing.set()
        await asyncio.Future()

    monkeypatch.setattr(Supervisor, "close", close_and_wait)
    server = (await own_memory_server(use_templates=True)).server
    await is_closing.wait()
    monkeypatch.undo()
    assert len(server.sandboxes()) == 1
    await server.stop()
    assert server.sandboxes() == []
