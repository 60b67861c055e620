"""A token that is bound to a session ends with it."""

import asyncio

import pytest

from interpreter.common import limits
from interpreter.policy.tokens import Tokens
from interpreter.store.registry import Registry
from tests.support.client import Box, server_sent, until

pytestmark = pytest.mark.in_memory


def stored_tokens(server):
    return [key for (key,) in server.query("SELECT id FROM registry WHERE kind = 'token'")]


async def listed_tokens(api):
    return [token["id"] for token in (await api.request("GET", "/v1/tokens")).json["items"]]


@pytest.mark.parametrize("ending", ["deleted", "deletes it", "expired", "expired while hibernated"])
async def test_it_is_refused_removed_and_counted_no_more(api, tenant, server, clock, monkeypatch, ending):
    monkeypatch.setattr(limits, "MAX_TOKENS", 2)
    owner = await tenant.client()
    box = await owner.create(limits={"ttl_s": 100})
    bound = await tenant.client(session_id=box.id)
    if ending == "expired while hibernated":
        await box.post("/hibernate")
    if ending.startswith("expired"):
        await clock.advance(200)
    else:
        (await (bound if ending == "deletes it" else owner).request("DELETE", box.path)).expect(204)
    for _ in range(2):
        refused = await bound.request("GET", box.path)
        assert (refused.refusal, "session has closed" in refused.message) == ((401, "token_invalid"), True)
        assert await listed_tokens(api) == [owner.token_id]
        await clock.settle()
    assert stored_tokens(server) == [owner.token_id]
    [record] = await tenant.audit("token_revoked")
    assert "session_closed" in str(record)
    await tenant.client()


async def test_those_who_were_waiting_hear_how_it_ended(tenant):
    box = await tenant.box()
    bound = Box(await tenant.client(session_id=box.id), box.session)
    async with bound.socket() as events, bound.stream("GET", "/events") as stream:
        cell = asyncio.create_task(bound.run("import time; print(1); time.sleep(100)"))
        await until(events, "output")
        await box.request("DELETE")
        assert (await cell)["status"] == "killed"
        for heard in ([message.json() async for message in events], [e async for e in server_sent(stream)]):
            assert "deleted" in str(heard[-1])


async def test_it_outlives_hibernation_and_a_restart_while_its_session_does(tenant, server):
    box = await tenant.box()
    bound = Box(await tenant.client(session_id=box.id), box.session)
    await server.restart()
    assert await bound.text("1 + 1") == "2"


async def test_one_that_an_earlier_server_left_is_removed_at_start(api, tenant, server, monkeypatch):
    box = await tenant.box()
    bound = await tenant.client(session_id=box.id)
    with monkeypatch.context() as earlier:
        earlier.setattr(Tokens, "remove_with_sessions", lambda *_: asyncio.sleep(0))
        await box.request("DELETE")
        await server.stop()
    assert bound.token_id in stored_tokens(server)
    await server.start()
    assert (await bound.request("GET", "/v1/sessions")).status == 401
    assert stored_tokens(server) == await listed_tokens(api) == [box.api.token_id]


async def test_one_that_is_made_as_its_session_closes_does_not_stay(tenant, server, clock, monkeypatch):
    box, may_store, change = await tenant.box(), asyncio.Event(), Registry.change

    async def change_late(*arguments):
        await may_store.wait()
        await change(*arguments)

    monkeypatch.setattr(Registry, "change", change_late)
    making = asyncio.create_task(tenant.client(session_id=box.id))
    await clock.settle()
    (await box.request("DELETE")).expect(204)
    may_store.set()
    assert (await (await making).request("GET", "/v1/sessions")).status == 401
    await clock.settle()
    assert stored_tokens(server) == [box.api.token_id]
