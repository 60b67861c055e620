"""What is guaranteed of admission, expiry and the log's quota. test_expiry.py has the rest, in memory."""

import asyncio
import time
from datetime import datetime

import pytest

from tests.support.client import eventually, printed


async def closed(box):
    async def is_closed():
        return (await box.get())["close_reason"]

    return await eventually(is_closed)


@pytest.mark.any_runsc
async def test_past_the_session_ceiling_a_request_waits_then_gets_429(own_server):
    api = await own_server(max_sessions=1, admission_wait_s=1.5)
    first = await api.create(name="first")
    for path, body in (("/v1/sessions", {}), ("/v1/run", {"code": "1"})):
        refused = await api.request("POST", path, body)
        assert refused.refusal == (429, "too_many_sessions")
        assert int(refused.headers["Retry-After"]) > 0
    assert (await api.create(name="first")).id == first.id

    waiting = asyncio.create_task(api.create())
    await asyncio.sleep(0.2)
    await first.request("DELETE")
    assert await (await waiting).text("1") == "1"


async def test_a_working_session_is_not_idle_and_an_expired_one_says_so(own_server):
    api = await own_server(idle_timeout_s=1.5)
    cell_box = await api.create(name="cell")
    cell = await cell_box.run("import time; time.sleep(5); 'done'", wait=False)
    command_box = await api.create()
    command = await command_box.command("sleep", "4", wait=False)

    assert await closed(cell_box) == await closed(command_box) == "idle_timeout"
    assert (await cell_box.wait(cell))["text"] == "'done'"
    assert (await command_box.wait(command))["status"] == "ok"
    for method, path, body in (
        ("POST", "/executions", {"code": "1"}),
        ("GET", "/files", None),
        ("POST", "/restart", None),
    ):
        refused = await api.request(method, f"/v1/sessions/cell{path}", body)
        assert refused.refusal == (410, "session_expired")
        assert "idle" in refused.message
    await eventually(lambda: not api.server.sandboxes())
    assert len((await api.request("GET", "/v1/sessions?state=closed")).json["items"]) == 2


@pytest.mark.any_runsc
async def test_a_lifetime_lets_running_work_finish_and_takes_no_more(api):
    box = await api.create(limits={"ttl_s": 10})
    running = await box.begin("import time; time.sleep(600)")
    await asyncio.sleep(datetime.fromisoformat(box.session["created_at"]).timestamp() + 11 - time.time())
    assert (await box.request("POST", "/executions", {"code": "1"})).refusal == (410, "session_expired")
    assert (await box.wait(await box.post(f"/executions/{running['id']}/cancel")))["status"] == "cancelled"
    assert await closed(box) == "ttl"


@pytest.mark.any_runsc
async def test_the_quota_drops_the_oldest_events_and_counts_them(own_server):
    box = await (await own_server(log_quota_mb=2)).create()
    keyed = ("POST", "/executions", {"code": "runs = globals().get('runs', 0) + 1; print('a' * 400_000)"})
    first = (await box.request(*keyed, headers={"Idempotency-Key": "k"})).expect(200)
    for letter in "bcd":
        await box.run(f"print('{letter}' * 400_000)")

    gap, *rest = await box.events()
    assert (gap["type"], gap["missing"]) == ("gap", gap["seq"])
    assert [event["seq"] for event in rest] == list(range(gap["seq"] + 1, gap["seq"] + 1 + len(rest)))
    assert printed(rest).endswith("d" * 400_000 + "\n")
    assert "a" not in printed(rest)

    again = (await box.request(*keyed, headers={"Idempotency-Key": "k"})).expect(200)
    assert (again["id"], again["status"], again["outputs"], again["truncated"]) == (
        first["id"],
        "ok",
        [],
        True,
    )
    assert "quota" in again["text"]
    assert await box.text("runs") == "1"
