import asyncio
import re

import aiohttp
import pytest

from interpreter.api import console, e2b, mcp, sandbox_fusion
from interpreter.api.app import JUPYTER_ROUTES, ROUTES
from tests.support.client import SMALL, Box
from tests.support.jupyter import channels

pytestmark = pytest.mark.in_memory

EVERY_ROUTE = [
    *ROUTES,
    *JUPYTER_ROUTES,
    *mcp.routes,
    *console.routes,
    *sandbox_fusion.routes,
    *e2b.CONTROL_ROUTES,
    *e2b.SANDBOX_ROUTES,
]
ROLES = {
    "viewer": {"read"},
    "runner": {"read", "run"},
    "approver": {"read", "approve"},
    "admin": {"read", "run", "approve", "administer"},
}


def fitting_permission(route):
    """Written apart from the routes' own declarations, so that a new one must be right in both."""
    if route.path in ("/healthz", "/readyz") or route.path.startswith("/v1/links/"):
        return "public"
    if re.search(r"^/v1/approvals|/(approve|reject)$", route.path):
        return "approve"
    if route.path.startswith("/v1/sign-in"):
        return "read" if route.method == "DELETE" else "public"
    if route.path.startswith(("/v1/nodes", "/v1/policy-checks")) or route.path.endswith("/alert-key"):
        return "operate"
    if route.path.startswith("/v1/users"):
        return "administer" if route.method == "GET" else "operate"
    if route.path.startswith(("/v1/projects", "/v1/tokens")):
        is_operators = route.method != "GET" and not re.search("tokens|secrets", route.path)
        return "operate" if is_operators else "administer"
    if route.path.startswith("/v1/images") and route.method != "GET":
        return "administer"
    only_reads = route.method == "GET" or route.path.endswith(
        ("/links", "/Stat", "/ListDir", "/List", "/Connect", "/markdown")
    )
    return "read" if only_reads else "run"


async def test_every_route_has_its_permission_and_keeps_to_its_project(api, tenant, shared):
    assert [route for route in EVERY_ROUTE if route.permission != fitting_permission(route)] == []
    snapshot = await shared.post("/snapshots")
    token = (await api.request("POST", "/v1/tokens", {"role": "viewer"})).expect(201)
    foreign = {"session": shared.id, "kernel_id": shared.id, "snapshot": snapshot["id"], "project": "default"}
    foreign["token_id"] = token["id"]
    bodies = {"executions": {"code": "1"}, "commands": {"argv": ["true"]}, "input": {"value": ""}}
    bodies |= {"links": {"path": "a"}, "ports": {"port": 80}, "timeout": {"timeout": 1}}
    bodies["completions"] = {"code": ""}
    for role, permissions in ROLES.items():
        client = await tenant.client(role)
        for route in (route for route in EVERY_ROUTE if route not in e2b.SANDBOX_ROUTES):
            path = re.sub(r"\{(\w+)\}", lambda found: foreign.get(found[1], "x"), route.path)
            body = (
                {"value": "four", "hosts": ["a"]}
                if "/secrets/" in path
                else bodies.get(path.rpartition("/")[2], {})
            )
            if path.endswith("/function-results"):
                body = {"id": "x", "value": 1}
            if "/terminals/" in path:
                body = {"data": ""} if path.endswith("/input") else {"rows": 1, "cols": 1}
            if route.permission not in (*permissions, "public"):
                assert (await client.request(route.method, path, body)).status == 403, (role, path)
            elif any(f"{{{name}}}" in route.path for name in foreign):
                assert (await client.request(route.method, path, body)).status == 404, (role, path)
        for path in (
            "/v1/sessions/shared",
            f"/v1/audit?session_id={shared.id}",
            "/v1/audit?project_id=default",
        ):
            assert (await client.request("GET", path)).status == 404
        for path in ("/v1/sessions", "/v1/snapshots", "/api/kernels", f"/s/{shared.id}/api/kernels"):
            assert (await client.request("GET", path)).json in ([], {"items": [], "next": None})
    for path in (f"{shared.path}/events", f"/api/kernels/{shared.id}/channels"):
        with pytest.raises(aiohttp.WSServerHandshakeError, match="404"):
            await client.http.ws_connect(client.url(path))
    assert (await client.request("POST", "/v1/sessions", {"snapshot_id": snapshot["id"]})).status == 404
    assert (
        await client.request("POST", "/v1/tokens", {"role": "admin", "project_id": "default"})
    ).status == 404
    call = {"name": "list_files", "arguments": {"session": "shared"}}
    asked = await client.request(
        "POST", "/mcp", {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": call}
    )
    assert "is unknown" in asked.json["result"]["content"][0]["text"]
    assert {record["project_id"] for record in (await client.request("GET", "/v1/audit")).json["items"]} == {
        tenant.id
    }
    (await api.request("DELETE", f"/v1/snapshots/{snapshot['id']}")).expect(204)


async def test_a_viewer_watches_on_both_sockets_and_can_send_nothing(tenant):
    box = await tenant.box(name="shared")
    viewer = await tenant.seen_by("viewer", box)
    async with viewer.socket(after=1) as socket, channels(viewer.api, box.id) as notebook:
        await socket.send_json({"type": "execute", "code": "ran = True"})
        assert (await socket.receive_json())["error"]["code"] == "permission_denied"
        for kind, content in (("execute_request", {"code": "ran = True"}), ("shutdown_request", {})):
            assert (await notebook.ask(kind, content)).reply["ename"] == "PermissionDenied"
        assert await box.text("'ran' in dir()") == "False"
        assert (await socket.receive_json())["type"] == "started"
    assert (await viewer.api.request("GET", "/s/new/api/contents")).status == 404
    assert {record["type"] for record in (await viewer.api.request("GET", "/v1/audit")).json["items"]} == {
        *("session_created", "execution_requested", "execution_finished")
    }


async def test_a_bound_token_reaches_its_session_and_makes_no_other(tenant):
    own, other = await tenant.box(name="own"), await tenant.box(name="other")
    bound = await tenant.client(session_id="own")
    assert await (await bound.create(name="own")).text("1 + 1") == "2"
    assert [session["id"] for session in (await bound.request("GET", "/v1/sessions")).json["items"]] == [
        own.id
    ]
    assert [kernel["id"] for kernel in (await bound.request("GET", "/api/kernels")).json] == [own.id]
    for path in (
        other.path,
        "/v1/sessions/other",
        "/s/other/api/contents",
        f"/v1/audit?session_id={other.id}",
    ):
        assert (await bound.request("GET", path)).status == 404
    for path, body in (
        *(("/v1/sessions", body) for body in ({}, {"name": "other"}, {"name": "new"})),
        *((path, {}) for path in (f"{own.path}/fork", f"{own.path}/snapshots", "/api/kernels")),
        ("/v1/run", {"code": "1"}),
        ("/e2b/api/v2/sandboxes", {"templateID": "base"}),
    ):
        assert (await bound.request("POST", path, body)).status == 403, path
    assert (await bound.request("POST", "/run_code", {"code": "1"})).json["status"] == "SandboxError"
    running = await other.request(
        "POST",
        "/executions",
        {"code": "import time; time.sleep(60)", "wait": False},
        headers={"Idempotency-Key": "k"},
    )
    (await bound.request("POST", "/v1/cancel", {"idempotency_key": "k"})).expect(204)
    assert (await other.get(f"/executions/{running.json['id']}"))["finished_at"] is None
    request = {"project_id": tenant.id, "role": "admin", "session_id": own.id}
    assert (await tenant.operator.request("POST", "/v1/tokens", request)).status == 400


async def test_revoking_a_token_ends_its_sockets_streams_and_links(tenant, clock):
    client, admin = await tenant.client(), await tenant.client("admin", ttl_s=3600)
    made = (await client.request("POST", "/e2b/api/v2/sandboxes", {"templateID": "base"})).expect(201)
    box = Box(client, {"id": made["sandboxID"]})
    access = {"E2b-Sandbox-Id": box.id, "X-Access-Token": made["envdAccessToken"]}
    await box.upload("a", b"1")
    link = (await box.post("/links", path="a"))["url"].removeprefix(client.server.url)
    waiting = asyncio.create_task(
        box.request("POST", "/executions", {"code": "import time; time.sleep(600)"})
    )
    await box.becomes(busy=True)
    async with (
        box.socket() as socket,
        channels(client, box.id) as notebook,
        box.stream("GET", "/events") as stream,
    ):
        (await admin.request("DELETE", f"/v1/tokens/{client.token_id}")).expect(204)
        for closing in (socket, notebook.socket):
            async for _ in closing:
                pass
            assert closing.close_code == 1008
        with pytest.raises(aiohttp.ClientPayloadError):
            await stream.read()
    assert (await waiting).refusal == (await box.request("GET")).refusal == (401, "token_invalid")
    assert (await admin.request("GET", link)).refusal == (410, "link_expired")
    assert (await admin.request("GET", "/e2b/sandbox/health", headers=access)).status == 401

    heir = (await admin.request("POST", "/v1/tokens", {"role": "Viewer"})).expect(201)
    listed = (await admin.request("GET", "/v1/tokens")).json["items"]
    assert [token["expires_at"] for token in listed] == [heir["expires_at"]] * 2
    assert admin.token not in str(listed)
    assert not any(
        admin.token.encode() in path.read_bytes() for path in client.server.data_dir.glob("cellblock.db*")
    )
    brief = Box(await tenant.client("viewer", ttl_s=10), box.session)
    async with brief.socket() as socket:
        await clock.advance(10)
        async for _ in socket:
            pass
    assert (socket.close_code, (await brief.request("GET")).status) == (1008, 401)


async def test_quotas_and_rates_hold_for_their_project_alone(api, tenant, shared, clock):
    await tenant.set_policy(max_sessions=1, max_snapshots=0, executions_per_minute=2)
    client = await tenant.client()
    asked = await asyncio.gather(
        *(client.request("POST", "/v1/sessions", {"limits": SMALL}) for _ in range(3))
    )
    assert sorted(answer.status for answer in asked) == [201, 429, 429]
    box = Box(client, next(answer.json for answer in asked if answer.status == 201))
    for path in ("/fork", "/snapshots"):
        assert (await box.request("POST", path, {})).refusal == (429, "quota_exceeded")
    await box.text("1")
    await box.command("true")
    refused = await box.request("POST", "/executions", {"code": "1"})
    assert (refused.refusal, int(refused.headers["Retry-After"]) > 0) == ((429, "rate_limited"), True)
    assert await shared.text("1") == "1"
    await clock.advance(int(refused.headers["Retry-After"]))
    assert await box.text("1") == "1"

    await tenant.set_policy(total_memory_mb=1000, requests_per_minute=3)
    statuses = [(await box.request("GET")).status for _ in range(5)]
    assert (statuses[-1], (await api.request("GET", box.path)).status) == (429, 200)
    assert "total_memory_mb" in (await api.request("POST", f"{box.path}/fork", {})).message

    assert (await api.request("DELETE", tenant.path)).refusal == (409, "project_conflict")
    await tenant.clear()
    (await api.request("DELETE", tenant.path)).expect(204)
    assert (await client.request("GET", "/v1/sessions")).status == 401


@pytest.mark.parametrize(
    ("policy", "words"),
    [
        ({"deny": ["fine", "(unclosed"]}, "deny[1] ((unclosed)"),
        ({"approve": ["(?=ahead)"]}, "approve[0]"),
        ({"deny": ["(\\pL{1000}){1000}"]}, "deny[0]"),
        ({"egress": [{"match": "a.example"}, {"match": "a.*.example"}]}, "egress[1] (a.*.example)"),
        ({"egress": [{"match": "https://me:word@a.example"}]}, "egress[0] (a.example): it cannot hold"),
        ({"egress": [{"match": "a.example", "action": "permit"}]}, "egress.0.action"),
        ({"judge": {"url": "judge.example"}}, "judge.url"),
        ({"max_session": 1}, "max_session: unknown field"),
    ],
)
async def test_an_invalid_policy_is_refused_whole_naming_the_rule(api, tenant, policy, words):
    for method, path, body in (
        ("PUT", f"{tenant.path}/policy", {"mask": ["email"], **policy}),
        ("POST", "/v1/projects", {"org": "acme", "name": "refused", "policy": policy}),
    ):
        refused = await api.request(method, path, body)
        assert (refused.status, words in refused.message) == (400, True), refused.message
    assert (await api.request("GET", tenant.path)).json["policy"]["mask"] == []
    assert (await api.request("GET", "/v1/projects/refused")).status == 404


async def test_metrics_need_a_token_and_show_a_project_only_its_own(api, tenant, shared):
    from prometheus_client.parser import text_string_to_metric_families as parse

    async def samples(client):
        text = (await client.request("GET", "/metrics")).body.decode()
        return [sample for family in parse(text) for sample in family.samples]

    await tenant.set_policy(deny=["x"])
    await (await tenant.box()).run("x")
    await shared.text("1")
    own = await samples(await tenant.client("viewer"))
    assert {sample.labels["project"] for sample in own} == {tenant.id}
    assert [(s.labels["status"], s.value) for s in own if s.name == "cellblock_executions_total"] == [
        ("rejected", 1)
    ]
    assert {"cellblock_http_requests_total", "cellblock_execution_seconds_count", "process_open_fds"} <= {
        sample.name for sample in await samples(api)
    }
