"""Any node answers for any session."""

import asyncio

from interpreter.api.jupyter import notebook_sessions
from interpreter.cluster.peers import PROOF_HEADER
from tests.cluster.helpers import KEYED, drain, listed, through
from tests.support.client import connect, eventually, printed, server_sent, until
from tests.support.jupyter import channels
from tests.support.tenants import new_tenant


async def test_cells_files_streams_and_sockets_reach_a_session_through_another_node(a, b):
    box = await a.api.create(name="kept")
    far = through(b, box)
    assert (box.session["node"], (await far.get())["node"]) == ("a", "a")
    assert await far.text("x = 6; x * 7") == "42"
    await far.upload("large", data := bytes(range(256)) * 8192)
    assert await far.download("large") == await box.download("large") == data
    async with far.stream("POST", "/executions", {"code": "print(x)"}) as response:
        assert printed([event async for event in server_sent(response)]) == "6\n"
    async with far.socket(after=(await far.get())["last_seq"]) as socket:
        await socket.send_json({"type": "execute", "code": "print(x + 1)"})
        assert printed(await until(socket, "finished")) == "7\n"
    second = (await far.post("/kernels"))["id"]
    async with channels(b.api, second) as notebook:
        assert (await notebook.run("1 + 2")).value == "3"
        kernels = {k["id"]: k["connections"] for k in (await b.api.request("GET", "/api/kernels")).json}
        assert kernels == {box.id: 0, second: 1}
    assert (await b.api.request("GET", "/v1/sessions/kept")).json["id"] == box.id
    for unknown in ("nothing", "a%00b", "0" * 36):
        assert (await b.api.request("GET", f"/v1/sessions/{unknown}")).refusal == (404, "session_not_found")
    assert b.backend.sandboxes == {}


async def test_a_name_is_one_sessions_however_many_nodes_are_asked_for_it_at_once(a, b):
    made = await asyncio.gather(
        *(node.api.request("POST", "/v1/sessions", {"name": "n"}) for node in (a, b) * 4)
    )
    assert sorted(response.status for response in made) == [200] * 7 + [201]
    [first] = {response.json["id"] for response in made}
    other = await b.api.create()
    assert (await other.request("POST", "/fork", {"name": "n"})).refusal == (409, "session_conflict")

    # Each node has remembered where the name was.
    for node in (a, b, a):
        (await node.api.request("DELETE", "/v1/sessions/n")).expect(204)
        again = await node.api.create(name="n")
        assert again.id != first
        assert [(await n.api.request("GET", "/v1/sessions/n")).json["id"] for n in (a, b)] == [again.id] * 2


async def test_a_retry_through_another_node_finds_what_the_first_attempt_made(a, b):
    for path, body in (("/v1/sessions", {}), ("/v1/run", {"code": "print(1)"})):
        first, second = [(await node.api.request("POST", path, body, headers=KEYED)).json for node in (a, b)]
        assert first["id"] == second["id"]


async def test_lists_show_every_nodes_sessions_as_they_are_now(a, b):
    boxes = [
        await node.api.create(metadata={"n": n}, ephemeral=n == 3) for n, node in enumerate((a, b, a, b))
    ]
    running = await boxes[1].begin("import time; time.sleep(600)")
    await boxes[2].post("/hibernate")
    for node in (a, b):
        shown = [(s["metadata"]["n"], s["node"], s["state"], s["busy"]) for s in await listed(node)]
        assert shown == [
            (0, "a", "running", False),
            (1, "b", "running", True),
            (2, "a", "hibernated", False),
            (3, "b", "running", False),
        ]
        first = (await node.api.request("GET", "/v1/sessions?limit=3&order=newest")).json
        rest = await listed(node, f"/v1/sessions?order=newest&after={first['next']}")
        assert [s["id"] for s in first["items"] + rest] == [box.id for box in reversed(boxes)]
    await boxes[1].post(f"/executions/{running['id']}/cancel")
    run = (await b.api.request("POST", "/v1/run", {"code": "1"})).expect(200)
    assert [s["id"] for s in await eventually(lambda: listed(a, "/v1/sessions?state=closed"))] == [
        run["session_id"]
    ]


async def test_an_ephemeral_session_leaves_nothing_of_its_user_in_the_stores(cluster, a, b):
    box = await a.api.create(ephemeral=True, name="hush-name", metadata={"hush": 1}, env={"HUSH": "hush"})
    assert await through(b, box).text("'hush'") == "'hush'"
    assert (await b.api.request("GET", "/v1/sessions/hush-name")).json["metadata"] == {"hush": 1}
    assert "hush" not in str(cluster.sql("SELECT * FROM sessions; SELECT * FROM aliases")).lower()
    assert (await drain(b, "a"))["sessions"] == 1
    assert await through(b, box).text("1") == "1"
    await box.request("DELETE")
    assert cluster.objects("history") == []


async def test_approvals_are_listed_and_decided_through_any_node(a, b):
    async with new_tenant(a.api, approve=["risky"]) as tenant:
        runner = await tenant.client()
        async with connect(b, runner.token) as far_runner:
            boxes = [await api.create() for api in (runner, far_runner, runner)]
            held = [await box.run(f"{n} # risky") for n, box in enumerate(boxes)]
            for node in (a, b):
                first = (await node.api.request("GET", "/v1/approvals?limit=2")).json
                rest = await listed(node, f"/v1/approvals?after={first['next']}")
                assert [p["id"] for p in first["items"] + rest] == [cell["approval"]["id"] for cell in held]
            for node, cell, decision in ((b, held[0], "approve"), (a, held[1], "reject")):
                (await node.api.request("POST", f"/v1/approvals/{cell['approval']['id']}/{decision}")).expect(
                    200
                )
            await drain(a, "a")
            (await a.api.request("POST", f"/v1/approvals/{held[2]['approval']['id']}/approve")).expect(200)
            assert [(await box.wait(cell))["status"] for box, cell in zip(boxes, held, strict=True)] == [
                "ok",
                "rejected",
                "ok",
            ]


def tool_call(number, code, session):
    params = {"name": "run_code", "arguments": {"code": code, "session": session}}
    return {"jsonrpc": "2.0", "id": number, "method": "tools/call", "params": params}


async def test_an_mcp_batch_for_two_nodes_runs_each_call_once(a, b):
    for name, node in (("near", a), ("far", b)):
        await (await node.api.create(name=name)).text("n = 0")
    batch = [tool_call(number, "n += 1; n", name) for number, name in enumerate(("near", "far", "near"))]
    answers = (await a.api.request("POST", "/mcp", batch)).expect(200)
    assert [answer["result"]["content"][0]["text"] for answer in answers] == ["1", "1", "2"]


async def test_a_cancellation_finds_its_job_on_another_node(a, b):
    box, sleep = await a.api.create(), "import time; time.sleep(600)"
    connection = {"Mcp-Session-Id": "c"}
    notification = {"jsonrpc": "2.0", "method": "notifications/cancelled", "params": {"requestId": 1}}
    for start, cancel in (
        ((f"{box.path}/executions", {"code": sleep}, KEYED), ("/v1/cancel", {"idempotency_key": "one"}, {})),
        (("/mcp", tool_call(1, sleep, box.id), connection), ("/mcp", notification, connection)),
    ):
        waiting = asyncio.create_task(a.api.request("POST", *start[:2], headers=start[2]))
        await box.becomes(busy=True)
        (await b.api.request("POST", *cancel[:2], headers=cancel[2])).expect(202, 204)
        await waiting
        await box.becomes(busy=False)
    assert [cell["status"] for cell in (await box.get("/executions"))["items"]] == ["cancelled"] * 2


async def test_a_notebook_that_two_nodes_are_asked_for_at_once_gets_one_kernel(a, b, monkeypatch):
    # These nodes share a process, and would share its locks.
    monkeypatch.setattr(notebook_sessions, "_lock", lambda *_: asyncio.Lock())
    body = {"path": "n.ipynb"}
    asking = [
        await node.backend.hold("start").reached_by(node.api.request("POST", "/api/sessions", body))
        for node in (a, b)
    ]
    for node in (a, b):
        node.backend.release_all()
    made = [response.expect(201) for response in await asyncio.gather(*asking)]
    kernels = (await a.api.request("GET", "/api/kernels")).expect(200)
    assert [notebook["kernel"]["id"] for notebook in made] == [kernel["id"] for kernel in kernels] * 2


async def test_a_notebook_can_change_to_a_kernel_on_another_node(a, b):
    kernel = (await b.api.request("POST", "/api/kernels", {})).expect(201)
    async with channels(b.api, kernel["id"]) as notebook:
        await notebook.run("kept = 7")
    made = (await a.api.request("POST", "/api/sessions", {"path": "n.ipynb"})).expect(201)
    assert (await b.api.request("POST", "/api/sessions", {"path": "n.ipynb"})).json["id"] == made["id"]
    change = {"kernel": {"id": kernel["id"]}}
    (await b.api.request("PATCH", f"/api/sessions/{made['id']}", change)).expect(200)
    assert [s["kernel"]["id"] for s in (await b.api.request("GET", "/api/sessions")).json] == [kernel["id"]]
    async with channels(b.api, kernel["id"]) as notebook:
        assert (await notebook.run("kept")).value == "7"


async def test_a_new_session_goes_to_a_node_with_much_more_room(cluster):
    small = await cluster.add("small", max_sessions=2)
    await cluster.add("large")
    assert [(await small.api.create()).session["node"] for _ in range(3)] == ["small", "large", "large"]


async def test_only_a_node_can_speak_as_one_and_no_project_learns_of_anothers_session(a, b):
    box = await a.api.create()
    forged = {PROOF_HEADER: "1 9999999999 a b"}
    assert (await through(b, box).request("GET", headers=forged)).refusal == (403, "permission_denied")
    assert (await a.api.request("POST", "/cluster/v1/seal_audit", {}, headers=forged)).status == 403
    assert (await a.api.request("POST", "/cluster/v1/seal_audit", {})).status == 404
    async with new_tenant(b.api) as tenant:
        stranger = await tenant.client("admin")
        assert (await stranger.request("GET", box.path)).refusal == (404, "session_not_found")
        assert (await stranger.request("POST", "/v1/nodes/a/drain")).status == 403
