"""A cell that waits for a function's result, while time passes and things happen to its session."""

import asyncio

import pytest

from interpreter.common import limits
from interpreter.sessions.jobs.function_calls import FunctionCalls
from tests.functions.helpers import ADD, ASK, answer, audited, post_answer
from tests.support.client import ending, eventually
from tests.support.tenants import new_tenant

pytestmark = pytest.mark.in_memory
TWICE = "x = ask(n=1)\nx + ask(n=2)"


async def test_an_idle_session_hibernates_under_its_waiting_cell_and_does_not_expire(own_server, clock):
    box = await (await own_server(idle_timeout_s=620)).create(limits={"ttl_s": 650})
    cell = await box.run(TWICE, functions=[ASK], timeout_s=5)
    await clock.advance(700)
    assert (await box.get())["state"] == "hibernated"
    cell = await answer(box, await answer(box, cell, value=1), value=2)
    assert (ending(cell), cell["text"]) == (("ok", None, False), "3")


async def test_a_call_that_no_one_answers_ends_its_cell_and_frees_the_kernel(box, clock):
    cell = await box.run("kept = 1\nask()", functions=[ASK], function_timeout_s=1000)
    await clock.advance(990)
    assert (await box.wait(cell))["status"] == "waiting_for_function"
    await clock.advance(100)
    assert await box.text("kept") == "1"
    cell = await box.wait(cell)
    assert ending(cell) == ("timeout", "timeout", False) and "ask() got no answer in 1000 s" in cell["text"]


async def test_a_hibernated_cell_can_be_cancelled(box):
    cell = await box.run(TWICE, functions=[ASK])
    await box.post("/hibernate")
    assert (await box.post(f"/executions/{cell['id']}/cancel"))["status"] == "cancelled"


async def test_a_call_is_not_shown_if_its_cell_is_cancelled_during_the_check(box, monkeypatch):
    check = FunctionCalls._check

    async def cancel_and_check(calls, call):
        calls._job.stop("cancel")
        return await check(calls, call)

    monkeypatch.setattr(FunctionCalls, "_check", cancel_and_check)
    assert (await box.run("ask()", functions=[ASK]))["status"] == "cancelled"
    assert "function_call" not in {event["type"] for event in await box.events()}
    assert [record["verdict"] for record in await audited(box, "function_called")] == ["deny"]


async def test_a_session_that_cannot_be_stored_stays_awake_for_its_waiting_cell(own_server, clock):
    box = await (await own_server(ephemeral_idle_timeout_s=60)).create(ephemeral=True)
    cell = await box.run("ask(secret='s')", functions=[ASK])
    await clock.advance(200)
    assert (await answer(box, cell, value=1))["text"] == "1"
    assert "arguments" not in (await audited(box, "function_called"))[0]


@pytest.mark.parametrize("path", ["/fork", "/snapshots"])
async def test_a_copy_is_refused_with_the_reason(own_server, path):
    box = await (await own_server(busy_wait_s=0.6)).create()
    cell = await box.run("ask()", functions=[ASK])
    refused = await box.request("POST", path, {})
    assert refused.refusal == (409, "session_busy") and "waits for a function's result" in refused.message
    await answer(box, cell, value=1)
    await box.post(path)


async def test_a_dry_run_on_another_kernel_waits_for_the_cell(box, clock):
    cell = await box.run("ask()", functions=[ASK])
    dry = await box.run("echo a", language="bash", dry_run=True, wait=False)
    await clock.advance(5)
    assert (await box.get(f"/executions/{dry['id']}"))["status"] == "queued"
    await answer(box, cell, value=1)
    assert (await box.wait(dry))["status"] == "ok"


@pytest.mark.parametrize("how", ["crash", "stop"])
@pytest.mark.parametrize("is_hibernated", [False, True])
async def test_the_cell_outlives_the_server(box, server, how, is_hibernated):
    cell = await box.run(TWICE, functions=[ASK])
    if is_hibernated:
        await box.post("/hibernate")
    await getattr(server, how)()
    await server.start()
    assert (await box.wait(cell))["function_calls"] == cell["function_calls"]
    assert (await answer(box, await answer(box, cell, value=1), value=2))["text"] == "3"
    assert len(await audited(box, "function_called")) == 2


async def test_of_two_answers_at_once_the_code_gets_one(box):
    cell = await box.run("ask()", functions=[ASK])
    bodies = [{"id": cell["function_calls"][0]["id"], "value": value} for value in (0, 1)]
    replies = await asyncio.gather(*(post_answer(box, cell, body) for body in bodies))
    statuses = [reply.status for reply in replies]
    assert sorted(statuses) == [200, 409]
    assert (await box.wait(cell))["text"] == str(statuses.index(200))


async def test_a_lost_sandbox_ends_the_waiting_cell(box, server, clock):
    cell = await box.run("ask()", functions=[ASK])
    await clock.advance(1)
    server.sandbox_of(box.id).kill()

    async def ended():
        found = await box.wait(cell)
        return found["finished_at"] and found

    assert ending(await eventually(ended)) == ("killed", "sandbox_lost", True)


async def test_bad_declarations_and_answers_are_refused_with_the_cause(box):
    for functions, why in [
        ([{"name": "get-weather"}], "cannot be a function's name in Python"),
        ([{"name": "class"}], "cannot be a function's name in Python"),
        ([ASK, ASK], "2 functions are named 'ask'"),
        ([ASK | {"parameters": {}}], "parameters"),
        ([ASK | {"input_schema": {"type": "objekt"}}], "input_schema of the function ask"),
        ([{"name": f"f{n}"} for n in range(257)], "at most 256"),
        ([{"name": f"f{n}", "description": "x" * 16_000} for n in range(70)], "the limit is 1,048,576"),
    ]:
        refused = await box.request("POST", "/executions", {"code": "1", "functions": functions})
        assert refused.status == 400 and why in refused.message
    refused = await box.request("POST", "/executions", {"code": "ls", "language": "bash", "functions": [ASK]})
    assert refused.message == "Only the python kernel can call functions."

    cell = await box.run("add(a=1, b=2)", functions=[ADD])
    call_id = cell["function_calls"][0]["id"]
    for body, status, why in [
        ({"id": call_id}, 400, "give a value, which may be null, or an error"),
        ({"id": call_id, "value": 1, "error": "e"}, 400, "not both"),
        ({"id": call_id, "error": {"message": "e"}}, 400, "error"),
        ({"id": "call_1", "value": 1}, 409, "No function call 'call_1' is pending"),
    ]:
        refused = await post_answer(box, cell, body)
        assert refused.status == status and why in refused.message
    assert (await answer(box, cell, value=3))["text"] == "3"
    assert (await post_answer(box, cell, {"id": call_id, "value": 3})).refusal == (409, "call_not_pending")


async def test_the_count_of_calls_has_a_limit(box, monkeypatch):
    monkeypatch.setattr(limits, "MAX_FUNCTION_CALLS", 1)
    cell = await answer(box, await box.run(TWICE, functions=[ASK]), value=1)
    assert ending(cell) == ("killed", "output_limit", False) and "function calls" in cell["text"]


async def test_a_projects_policy_and_roles_apply(api):
    async with new_tenant(api, mask=["email"]) as tenant:
        box = await tenant.box()
        cell = await box.run("ask(to=['a@example.com'])", functions=[ASK])
        assert "example.com" not in str([cell["function_calls"], await tenant.audit("function_called")])
        body = {"id": cell["function_calls"][0]["id"], "value": 1}
        assert (await post_answer(await tenant.seen_by("viewer", box), cell, body)).status == 403
        other = await tenant.seen_by("runner", box)
        (await post_answer(other, cell, body)).expect(200)
        [record] = await tenant.audit("function_answered")
        assert record["actor"]["token_id"] == other.api.token_id


async def test_an_approvers_preview_makes_no_call_and_says_so(api):
    async with new_tenant(api, approve=["ask"]) as tenant:
        box = await tenant.box()
        cell = await box.run("ask()", functions=[ASK], timeout_s=1)
        approval = (await api.request("GET", f"/v1/approvals/{cell['approval']['id']}")).expect(200)
        assert any("functions" in line and "ask" in line for line in approval["preview"]["unchecked"])
        assert await tenant.audit("function_called") == []
        await api.request("POST", f"/v1/approvals/{approval['id']}/approve", {})
        assert (await answer(box, await box.wait(cell), value=1))["text"] == "1"
