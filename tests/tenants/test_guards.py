import asyncio
import json
import threading

import pytest

from tests.support.client import ending, eventually
from tests.support.jupyter import channels


@pytest.mark.in_memory
async def test_a_deny_rule_holds_at_every_door(tenant):
    await tenant.set_policy(deny=[r"^\s*rm -rf", r"(?i)drop\s+table", "(a+)+$", r"open\('x'"])
    box, code = await tenant.box(), "open('ran', 'w') # DROP  TABLE"
    rejected = await box.run(code)
    assert ending(rejected) == ("rejected", "policy", False)
    assert "deny[1]" in rejected["text"]
    for fields in (
        {"argv": ["rm", "-rf", "x"]},
        {"argv": ["python", "-c", "open('x', 'w')"]},
        {"argv": ["sh"], "stdin": "touch ran\r\nrm -rf x"},
    ):
        assert (await box.post("/commands", **fields))["status"] == "rejected"
    assert (await box.run("exec(os.environ['C'])", env={"C": code}))["status"] == "rejected"
    assert (await box.run(code, dry_run=True))["status"] == "rejected"
    assert (await box.post("/tools/run_code", code=code))["is_error"]
    async with channels(box.api, box.id) as notebook:
        for cell in (notebook.run(code), notebook.run("", user_expressions={"a": code})):
            assert "Rejected by policy" in (await cell).reply["evalue"]
    call = {"name": "run_code", "arguments": {"code": code, "session": box.id}}
    asked = await box.api.request(
        "POST", "/mcp", {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": call}
    )
    assert asked.json["result"]["isError"]
    scripted = (await box.api.request("POST", "/run_code", {"code": code})).expect(200)
    assert (scripted["status"], "deny[1]" in scripted["message"]) == ("Failed", True)
    # A backtracking engine would never finish this one.
    assert await box.text(f"import os; os.listdir() # {'a' * 100_000}!") == "[]"


@pytest.mark.in_memory
async def test_a_judge_decides_and_any_failure_of_it_rejects(tenant, plain, clock):
    await tenant.set_policy(judge={"url": f"http://me:word@{plain.place}/judge", "timeout_s": 30})
    box = await tenant.box()
    for answer, status, words in (
        (b'{"decision": "allow"}', "ok", "2"),
        (b'{"decision": "deny", "reason": "Looks odd."}', "rejected", "judge said: Looks odd. Nothing"),
        (b'{"decision": "approve"}', "awaiting_approval", "Waiting for an approval"),
        (b'{"allow": true}', "rejected", "no decision"),
        (b" " * 10**5, "rejected", "too long"),
        (lambda request: request.reply(b'{"decision": "allow"}', 500), "rejected", "HTTP 500"),
    ):
        plain.pages["/judge"] = answer
        result = await box.run("1 + 1")
        assert (result["status"], words in result["text"]) == (status, True), result["text"]

    asked, may_answer = threading.Event(), threading.Event()
    plain.pages["/judge"] = lambda request: (asked.set(), may_answer.wait())
    running = asyncio.create_task(box.run("1 + 1"))
    await eventually(asked.is_set)
    await clock.advance(31)
    result = await running
    may_answer.set()
    assert (result["status"], "did not answer in 30 s" in result["text"]) == ("rejected", True)
    question = json.loads(plain.seen[-1].body)
    assert (question["code"], question["language"], question["execution_id"]) == (
        "1 + 1",
        "python",
        result["id"],
    )
    shown = (await (await tenant.client("admin")).request("GET", tenant.path)).body.decode()
    assert "word@" not in shown + json.dumps(await tenant.audit())


async def test_outputs_are_masked_in_results_logs_and_notebooks(tenant):
    await tenant.set_policy(mask=["email", "card", "key"])
    box = await tenant.box()
    await box.upload("data", b"ann@example.com 4111 1111 1111 1111 AKIAIOSFODNN7EXAMPLE 0.4111111111111111")
    masked = "[e-mail] [card number] [key] 0.4111111111111111"
    slowly = "for c in data: print(c, end=''); time.sleep(.02)"
    assert await box.text(f"import time; data = open('data').read()\n{slowly}") == masked
    assert await box.text("data") == repr(masked)
    assert masked in (await box.run("raise ValueError(data)"))["error"]["evalue"]
    assert (await box.command("cat", "data"))["stdout"] == masked
    assert (await box.run("print(data)", dry_run=True))["outputs"][0]["text"] == f"{masked}\n"
    async with channels(box.api, box.id) as notebook:
        assert (await notebook.run("print(data)")).printed() == f"{masked}\n"
    assert "example.com" not in json.dumps([await box.events(), await box.get("/variables")])


@pytest.mark.every_backend
@pytest.mark.also_in_memory
async def test_held_code_waits_for_an_approver_who_alone_sees_its_dry_run(tenant):
    await tenant.set_policy(approve=["remove"])
    box = await tenant.box()
    approver = await tenant.seen_by("approver", box)
    await box.upload("old", b"confidential")
    code = "import os; print(open('old').read()); os.remove('old')"
    held = (await box.request("POST", "/executions", {"code": code})).expect(202)
    path = f"/executions/{held['id']}"
    assert (held["status"], held["outputs"]) == ("awaiting_approval", [])

    approval = (await approver.get(path))["approval"]
    assert (approval["code"], approval["requested_by"]["role"]) == (code, "runner")
    if box.session["saves_memory"]:
        assert approval["preview"]["outputs"][0]["text"] == "confidential\n"
        assert approval["preview"]["files"] == [{"path": "old", "size": 0, "change": "deleted"}]
    else:
        assert "no dry run" in approval["preview"]["text"]
    assert await box.text("import os; os.listdir()") == "['old']"
    await box.post("/hibernate")
    for_runners = [
        await box.get(path),
        await box.get("/executions"),
        await box.events(),
        await tenant.audit(),
    ]
    assert "confidential" not in json.dumps(for_runners)
    assert (await box.request("POST", f"{path}/approve")).status == 403

    done = await approver.post(f"{path}/approve", comment="Fine")
    assert (done["status"], done["outputs"][0]["text"], done["approval"]["status"]) == (
        "ok",
        "confidential\n",
        "approved",
    )
    assert (await approver.request("POST", f"{path}/reject")).refusal == (409, "not_awaiting_approval")
    [settled] = await tenant.audit("approval_settled")
    assert (settled["execution_id"], settled["actor"]["token_id"], settled["comment"]) == (
        held["id"],
        approver.api.token_id,
        "Fine",
    )


@pytest.mark.in_memory
async def test_held_work_can_be_rejected_cancelled_or_expire_and_a_notebook_keeps_its_order(tenant, clock):
    await tenant.set_policy(approve=["touch"])
    box = await tenant.box()
    approver = await tenant.seen_by("approver", box)
    held = await box.command("sh", stdin="echo hi; touch made")
    approval = (await approver.get(f"/commands/{held['id']}"))["approval"]
    assert (approval["code"], approval["preview"]["text"][:3]) == ("sh\necho hi; touch made", "hi\n")
    rejected = await approver.post(f"/commands/{held['id']}/reject", comment="No")
    assert (ending(rejected), "'No'" in rejected["notes"][0]) == (("rejected", "policy", False), True)

    cancelled = await box.post(f"/executions/{(await box.run('touch'))['id']}/cancel")
    assert (cancelled["status"], cancelled["approval"]["status"]) == ("cancelled", "withdrawn")
    await tenant.pending(0)

    async with channels(box.api, box.id) as notebook:
        first, second = await notebook.submit("touch = 41"), await notebook.submit("eval('tou' 'ch') + 1")
        assert "Waiting for an approval" in (await notebook.child(first, "stream"))["content"]["text"]
        [approval] = await tenant.pending()
        assert await box.text("import os; os.listdir()") == "[]"
        (await approver.api.request("POST", f"/v1/approvals/{approval['id']}/approve")).expect(200)
        assert (await notebook.finish(second)).value == "42"

    await tenant.set_policy(approve=["touch"], approval_timeout_s=1000)
    held = await box.run("touch")
    await clock.advance(900)
    await tenant.pending()
    await clock.advance(200)
    expired = await box.get(f"/executions/{held['id']}")
    assert (expired["status"], expired["approval"]["status"]) == ("rejected", "expired")


async def test_an_outbound_request_can_need_an_approval(tenant, plain):
    await tenant.allow(plain.place, {"match": plain.place, "methods": ["DELETE"], "action": "approve"})
    box = await tenant.box()
    approver = await tenant.seen_by("approver", box)
    held = await box.run(f"import requests\n[requests.delete('{plain.url}/' + p).status_code for p in 'ab']")
    path = f"/executions/{held['id']}"
    assert (held["status"], held["approval"]["request"]) == ("awaiting_approval", f"DELETE {plain.url}/a")
    assert plain.seen == []
    again = (await approver.request("POST", f"{path}/approve")).expect(202)
    assert again["approval"]["request"] == f"DELETE {plain.url}/b"
    done = await approver.post(f"{path}/reject")
    assert (done["text"][:10], "an approver rejected it" in done["text"]) == ("[200, 403]", True)
    assert [seen.path for seen in plain.seen] == ["/a"]

    # What the approver has read is dropped, and another request takes its place.
    switched = await box.run(
        f"try: requests.delete('{plain.url}/one', timeout=1)\nfinally: requests.delete('{plain.url}/all')"
    )

    async def has_switched():
        return [a["request"] for a in await tenant.pending()] == [f"DELETE {plain.url}/all"]

    await eventually(has_switched)
    assert (await approver.request("POST", f"/executions/{switched['id']}/approve")).refusal == (
        409,
        "approval_ambiguous",
    )
    await box.post("/interrupt")
    assert len(plain.seen) == 1


@pytest.mark.in_memory
async def test_the_sdk_waits_through_an_approval(tenant):
    from interpreter import AsyncClient

    await tenant.set_policy(approve=["risky"])
    runner, approver = await tenant.client(), await tenant.client("approver")
    async with (
        AsyncClient(runner.server.url, runner.token) as ours,
        AsyncClient(runner.server.url, approver.token) as theirs,
    ):
        running = asyncio.create_task(ours.run("print('risky')"))
        await tenant.pending()
        [approval] = await theirs.admin.approvals()
        assert (await theirs.admin.approval(approval.id)).preview.text.startswith("risky\n")
        await theirs.admin.approve(approval.id)
        assert (await running).text == "risky\n"
