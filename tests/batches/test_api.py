"""Submitting, reading, cancelling and deleting batches, on the in-memory backend."""

import asyncio
import base64

import pytest

from interpreter.common import limits
from interpreter.sandbox.contract import SandboxError
from tests.support.batches import SLEEP, Batch, body_of, has_running, submit
from tests.support.tenants import new_tenant

pytestmark = pytest.mark.in_memory
KEYED = {"Idempotency-Key": "one"}


async def listed(api, query=""):
    return [batch["id"] for batch in (await api.request("GET", f"/v1/batches{query}")).expect(200)["items"]]


async def test_results_come_in_pages_in_the_order_of_the_runs(api, clock):
    with_files = {
        "code": "open('b', 'w').write(open('a').read())",
        "files": {"a": "YQ=="},
        "fetch_files": ["b"],
    }
    runs = [SLEEP, "1 / 0", with_files, {"code": "echo hi", "language": "bash", "metadata": {"task": 7}}]
    batch = await submit(api, runs, metadata={"model": "m"})
    await batch.has_counts(running=1, error=1, ok=2)
    first = await batch.get("?limit=3")
    assert (first["state"], first["total"], first["next"], first["finished_at"]) == ("running", 4, "3", None)
    assert [(item["index"], item["status"]) for item in first["items"]] == [
        (0, "running"),
        (1, "error"),
        (2, "ok"),
    ]
    assert (first["items"][1]["error"]["ename"], first["items"][2]["fetched_files"]) == (
        "ZeroDivisionError",
        {"b": "YQ=="},
    )
    waiting = asyncio.create_task(batch.get("?wait=true&after=3"))
    await clock.advance(101)
    last = await waiting
    assert (last["state"], last["counts"], last["metadata"]) == (
        "finished",
        {"ok": 3, "error": 1},
        {"model": "m"},
    )
    assert [(item["text"], item["metadata"]) for item in last["items"]] == [("hi\n", {"task": 7})]
    assert (last["next"], (await batch.get("?after=9"))["items"]) == (None, [])
    assert (await api.request("GET", "/v1/sessions")).json["items"] == []


async def test_a_page_of_large_results_ends_early(api):
    batch = await submit(api, [f"print({number}, 'x' * 600_000)" for number in range(3)])
    page = await batch.get("?wait=true")
    assert (len(page["items"]), page["next"]) == (2, "2")
    assert [text[0] for text in await batch.printed()] == ["0", "1", "2"]


@pytest.mark.parametrize(
    ("bad", "refusal", "told"),
    [
        ({"code": None}, (400, "invalid_request"), "runs.1.code:"),
        ({"files": {"a": "?"}}, (400, "invalid_request"), "runs.1.files.a:"),
        ({"ephemeral": True}, (400, "invalid_request"), "runs.1: A batch keeps its code"),
        ({"functions": [{"name": "f"}]}, (400, "invalid_request"), "runs.1: No caller waits"),
        ({"image": "nope"}, (400, "unknown_image"), "runs.1: There is no image"),
        ({"language": "cobol"}, (400, "unknown_language"), "runs.1: "),
        ({"timeout_s": 10**8}, (400, "limit_exceeded"), "runs.1: timeout_s"),
        ({"volumes": [{"name": "nope"}]}, None, "runs.1: "),
        ({"root": True}, (403, "root_not_allowed"), "runs.1: "),
        ({"limits": {"memory_mb": 4096}}, (403, "quota_exceeded"), "runs.1: This run alone"),
    ],
    ids=range(10),
)
async def test_a_bad_run_is_refused_with_its_index_and_nothing_is_stored(server, tenant, bad, refusal, told):
    await tenant.set_policy(total_memory_mb=3000)
    refused = await (await tenant.client()).request(
        "POST", "/v1/batches", body_of(["1", {"code": "1"} | bad])
    )
    assert (refused.refusal == refusal or refusal is None) and refused.message.startswith(told), refused.body
    assert server.query("SELECT * FROM batch_runs") == await tenant.audit("batch_created") == []


async def test_counts_and_sizes_have_limits(own_server, monkeypatch):
    api = await own_server(max_batch_storage_mb=2, batch_concurrency=1)

    async def refusal(runs):
        return (await api.request("POST", "/v1/batches", body_of(runs))).refusal

    assert await refusal([]) == await refusal(["1"] * (limits.MAX_BATCH_RUNS + 1)) == (400, "invalid_request")
    assert await refusal(["#" * 900_000] * 3) == (507, "batch_storage_full")
    full = await submit(api, ["print('x' * 600_000)"] * 20)
    ended = await full.get("?wait=true&limit=0")
    assert (ended["state"], "max_batch_storage_mb" in ended["note"]) == ("cancelled", True)
    assert ended["counts"]["ok"] >= 3 and ended["counts"]["cancelled"] >= 10
    assert await refusal(["1"]) == (507, "batch_storage_full")
    (await api.request("DELETE", full.path)).expect(204)

    monkeypatch.setattr(limits, "MAX_UNFINISHED_BATCHES", 1)
    monkeypatch.setattr(limits, "MAX_BATCHES", 2)
    for _ in range(2):
        batch = await submit(api, [SLEEP])
        assert await refusal(["1"]) == (429, "too_many_batches")
        await batch.cancel()
    assert await refusal(["1"]) == (429, "too_many_batches")


async def test_a_key_makes_one_batch_and_cancels_it(api):
    first, second = await asyncio.gather(*(submit(api, [SLEEP, "2"], KEYED) for _ in range(2)))
    assert [first.id] == [second.id] == [(await submit(api, [SLEEP, "2"], KEYED)).id] == await listed(api)
    other = await api.request("POST", "/v1/batches", body_of([SLEEP, "3"]), headers=KEYED)
    assert other.refusal == (409, "idempotency_conflict")
    (await api.request("POST", "/v1/cancel", {"idempotency_key": "one"})).expect(204)
    assert (await first.get())["state"] == "cancelled"


async def test_cancelling_stops_the_runs_and_keeps_the_results_so_far(own_server):
    api = await own_server(batch_concurrency=1)
    batch = await submit(api, ["print(1)", f"print(2); {SLEEP}", "print(3)"])
    await batch.has_counts(ok=1, running=1, queued=1)
    await has_running(api, 1)
    cancelled = await batch.cancel()
    assert (cancelled["state"], cancelled["counts"]) == ("cancelled", {"ok": 1, "cancelled": 2})
    _, stopped, unrun = await batch.results()
    assert (bool(stopped["started_at"]), unrun["started_at"], unrun["code"]) == (True, None, "print(3)")
    assert unrun["notes"] == ["Nothing was run, as its batch was cancelled."]
    assert await batch.cancel() == cancelled
    await api.server.assert_tidy()


async def test_deletion_and_retention_leave_no_row(own_server, clock):
    api = await own_server(log_retention_s=50)
    deleted, kept = await submit(api, [SLEEP] * 9), await submit(api, ["1"])
    waiting = asyncio.create_task(api.request("GET", f"{deleted.path}?wait=true"))
    (await api.request("DELETE", deleted.path)).expect(204)
    assert (await waiting).status in (200, 404)
    assert (await api.request("GET", deleted.path)).refusal == (404, "batch_not_found")
    assert (await kept.statuses(), await listed(api)) == (["ok"], [kept.id])
    await clock.advance(80)
    assert await listed(api) == api.server.query("SELECT * FROM batch_runs") == []
    assert api.server.query("SELECT * FROM registry WHERE kind = 'batch'") == []


async def test_a_batch_is_its_projects_alone_and_goes_with_it(server, api, tenant, clock):
    runner, viewer = await tenant.client(), await tenant.client("viewer")
    batch = await submit(runner, [SLEEP])
    box = await tenant.box()
    async with new_tenant(api) as other:
        for stranger in (await other.client("admin"), await tenant.client(session_id=box.id)):
            for method, path in (("GET", ""), ("POST", "/cancel"), ("DELETE", "")):
                assert (await stranger.request(method, batch.path + path)).status == 404
        assert (await stranger.request("POST", "/v1/batches", body_of(["1"]))).status == 403
    assert (await viewer.request("POST", f"{batch.path}/cancel")).status == 403
    assert await listed(viewer) == await listed(api, f"?project_id={tenant.id}") == [batch.id]
    assert await listed(api) == []

    await tenant.clear()
    queued = await submit(runner, [SLEEP])
    assert "batches that are running" in (await api.request("DELETE", tenant.path)).message
    for each in (batch, queued):
        await Batch(api, each.id).cancel()
    records = [record for record in await tenant.audit() if record.get("batch_id") == queued.id]
    assert [record["type"] for record in records if record["type"].startswith("batch")] == [
        "batch_created",
        "batch_cancelled",
        "batch_finished",
    ]
    assert records[0]["actor"]["token_id"] == runner.token_id
    await clock.settle()
    (await api.request("DELETE", tenant.path)).expect(204)
    assert (await api.request("GET", batch.path)).status == 404
    await clock.advance(61)
    assert server.query("SELECT * FROM batch_runs") == []


async def test_a_revoked_token_starts_no_more_runs(own_server, clock):
    api = await own_server(batch_concurrency=1)
    async with new_tenant(api) as tenant:
        runner = await tenant.client()
        batch = Batch(api, (await submit(runner, [SLEEP, "1", "2"])).id)
        await has_running(runner, 1)
        (await api.request("DELETE", f"/v1/tokens/{runner.token_id}")).expect(204)
        await clock.advance(101)
        assert await batch.statuses() == ["ok", "cancelled", "cancelled"]
        assert "was revoked" in (await batch.get())["note"]


async def test_guards_and_masks_hold_for_each_run(tenant):
    await tenant.set_policy(deny=["forbidden"], approve=["risky"], mask=["email"])
    runs = [{"code": "1", "stdin": "forbidden"}, "print('risky')", "print('a@' + 'b.com')"]
    batch = await submit(await tenant.client(), runs)
    [approval] = await tenant.pending()
    (await tenant.operator.request("POST", f"/v1/approvals/{approval['id']}/approve", {})).expect(200)
    assert await batch.statuses() == ["rejected", "ok", "ok"]
    assert "a@b.com" not in str(await batch.results())
    assert {record["batch_id"] for record in await tenant.audit("session_created")} == {batch.id}


async def test_runs_wait_for_the_rate_limit_and_waste_no_sandbox(tenant, clock):
    await tenant.set_policy(executions_per_minute=2)
    batch = await submit(await tenant.client(), ["1"] * 4)
    await batch.has_counts(ok=2, running=2)
    await clock.advance(65)
    assert await batch.statuses() == ["ok"] * 4
    assert len(await tenant.audit("session_created")) == 4


async def test_runs_wait_for_a_quota_and_leave_half_of_it(tenant, clock):
    await tenant.set_policy(max_sessions=2)
    runner, boxes = await tenant.client(), [await tenant.box(), await tenant.box()]
    batch = await submit(runner, [SLEEP, SLEEP])
    await clock.advance(5)
    assert "past its max_sessions of 2" in (await batch.results(wait=False))[0]["notes"][0]
    for box in boxes:
        await box.request("DELETE")
    await clock.advance(5)
    assert [(run["status"], run["notes"]) for run in await batch.results(wait=False)] == [
        ("running", []),
        ("queued", []),
    ]
    assert await (await tenant.box()).text("6 * 7") == "42"
    await batch.cancel()


async def test_a_long_batch_holds_up_neither_another_project_nor_a_session(own_server):
    api = await own_server(batch_concurrency=2, max_sessions=6)
    long = await submit(api, [SLEEP] * 50)
    await long.has_counts(running=2, queued=48)
    async with new_tenant(api) as tenant:
        assert await (await submit(await tenant.client(), ["1"] * 3)).statuses() == ["ok"] * 3
    assert await (await api.create()).text("6 * 7") == "42"
    await long.cancel()


async def test_a_run_that_cannot_start_ends_alone(own_server, clock):
    api = await own_server(batch_concurrency=1)
    for _ in range(3):
        api.server.backend.hold("start").fail(SandboxError("no luck"))
    batch = await submit(api, ["0", {"code": "1", "files": {"a/b": "", "a": ""}}, "2"])
    await clock.advance(10)
    assert await batch.statuses() == ["cancelled", "rejected", "ok"]
    assert "no luck" in (await batch.results())[0]["text"]
    api.server.expect_error("a sandbox could not start")


async def test_env_stdin_and_files_are_sealed_while_they_wait(own_server, clock):
    api = await own_server(batch_concurrency=1)
    content = base64.b64encode(b"the content").decode()
    code = "import os; print(os.environ['WORD'][::-1], open('a').read()[::-1])"
    run = {"code": code, "env": {"WORD": "the password"}, "stdin": "the input", "files": {"a": content}}
    batch = await submit(api, [SLEEP, run])
    await clock.advance(101)
    assert (await batch.printed())[1] == "drowssap eht tnetnoc eht\n"
    stored = b"".join(path.read_bytes() for path in api.server.data_dir.glob("cellblock.db*"))
    assert code.encode() in stored
    assert not [text for text in ("the password", "the input", content) if text.encode() in stored]
