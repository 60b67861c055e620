import re
import stat

import aiohttp
import pytest
from openapi_spec_validator import validate

from interpreter.api import console, e2b, mcp, sandbox_fusion
from interpreter.api.app import JUPYTER_ROUTES, ROUTES
from tests.support.client import connect
from tests.support.server import TOKEN


@pytest.fixture
async def stranger(server):
    async with connect(server, token=None) as client:
        yield client


@pytest.mark.quick
@pytest.mark.parametrize("route", ROUTES, ids=lambda route: f"{route.method} {route.path}")
async def test_every_route_but_health_links_and_sign_in_needs_the_token(stranger, route):
    path = re.sub(r"\{\w+\}", "shared", route.path)
    if path == "/healthz":
        assert (await stranger.request("GET", path)).json == {"status": "ok"}
        return
    if path == "/readyz":
        assert (await stranger.request("GET", path)).json == {"status": "ready", "failing": []}
        return
    if path.startswith("/v1/sign-in") and route.method != "DELETE":
        reply = await stranger.request(route.method, path, {})
        assert reply.status in (400, 404) or reply.json == {"has_default": False, "has_organisations": False}
        return
    if path.startswith("/v1/links/"):
        assert (await stranger.request("GET", path)).refusal == (403, "link_invalid")
        return
    assert (await stranger.request(route.method, path, {})).refusal == (401, "token_missing")
    assert (await stranger.request(route.method, f"{path}?token=wrong", {})).refusal == (401, "token_invalid")


@pytest.mark.quick
@pytest.mark.parametrize("route", JUPYTER_ROUTES, ids=lambda route: f"{route.method} {route.path}")
async def test_every_jupyter_route_needs_the_token(stranger, route):
    path = re.sub(r"\{\w+\}", "x", route.path)
    for prefix, reason in (
        ("", "token_missing"),
        ("/s/x", "token_missing"),
        ("/t/wrong/s/x", "token_invalid"),
    ):
        refused = await stranger.request(route.method, prefix + path, {})
        assert (refused.status, refused.json["reason"]) == (401, reason)


@pytest.mark.quick
async def test_every_other_doors_route_needs_a_credential(stranger):
    for route in [
        *mcp.routes,
        *sandbox_fusion.routes,
        *e2b.CONTROL_ROUTES,
        *e2b.SANDBOX_ROUTES,
        *console.routes,
    ]:
        for headers in ({}, {"X-API-Key": "wrong", "X-Access-Token": TOKEN, "E2b-Sandbox-Id": "shared"}):
            path = re.sub(r"\{\w+\}", "shared", route.path)
            assert (await stranger.request(route.method, path, {}, headers=headers)).status == 401, path


@pytest.mark.quick
async def test_the_ways_to_send_a_token(stranger):
    assert (await stranger.request("GET", f"/t/{TOKEN}/v1/sessions")).status == 200
    for header in (f"Bearer {TOKEN}", f"token {TOKEN}", f"bearer  {TOKEN}"):
        assert (
            await stranger.request("GET", "/v1/sessions", headers={"Authorization": header})
        ).status == 200
    assert (await stranger.request("GET", f"/v1/sessions?token={TOKEN}")).status == 200
    for header in (f"Basic {TOKEN}", f"Bearer {TOKEN}x", "Bearer é", "Bearer"):
        assert (
            await stranger.request("GET", "/v1/sessions", headers={"Authorization": header})
        ).status == 401


@pytest.mark.quick
@pytest.mark.parametrize(
    ("query", "origin", "status"),
    [("", None, 401), ("?token=wrong", None, 401), (f"?token={TOKEN}", "https://evil.example", 403)],
)
async def test_the_socket_checks_token_and_origin(stranger, shared, query, origin, status):
    for path in (f"{shared.path}/events", f"/api/kernels/{shared.id}/channels"):
        with pytest.raises(aiohttp.WSServerHandshakeError) as refusal:
            await stranger.http.ws_connect(stranger.url(path + query), origin=origin)
        assert refusal.value.status == status


@pytest.mark.quick
async def test_the_socket_takes_its_token_as_a_subprotocol(stranger, shared):
    url, encoded = stranger.url(f"{shared.path}/events"), TOKEN.replace("-", "%2D")
    async with stranger.http.ws_connect(url, protocols=["cellblock", f"cellblock.token.{encoded}"]) as socket:
        assert (socket.protocol, (await socket.receive_json())["seq"]) == ("cellblock", 1)
    with pytest.raises(aiohttp.WSServerHandshakeError, match="401"):
        await stranger.http.ws_connect(url, protocols=["cellblock", "cellblock.token.%ff"])


@pytest.mark.quick
async def test_the_console_serves_its_own_files_and_no_others(stranger):
    page = await stranger.request("GET", "/")
    assert "unsafe" not in page.headers["Content-Security-Policy"]
    assert (await stranger.request("GET", "/", headers={"If-None-Match": page.headers["Etag"]})).status == 304
    for name in ("../files.py", "%2e%2e/files.py", "/etc/passwd", "app", "index.html"):
        assert (await stranger.request("GET", f"/console/{name}")).refusal == (404, "route_not_found")


@pytest.mark.quick
async def test_only_our_own_and_listed_origins_may_call(server, api, stranger):
    for origin in ("https://evil.example", "null", "https://chat.example.evil.example"):
        refused = await api.request("GET", "/v1/sessions", headers={"Origin": origin})
        assert refused.refusal == (403, "origin_not_allowed")
        assert "Access-Control-Allow-Origin" not in refused.headers
    assert (await api.request("GET", "/v1/sessions", headers={"Origin": server.url})).status == 200

    listed = {"Origin": "https://chat.example"}
    preflight = await stranger.request("OPTIONS", "/v1/sessions", headers=listed)
    assert preflight.status == 204
    assert "Authorization" in preflight.headers["Access-Control-Allow-Headers"]
    for response in (preflight, await api.request("GET", "/v1/sessions/none", headers=listed)):
        assert response.headers["Access-Control-Allow-Origin"] == "https://chat.example"


async def test_a_made_token_is_private_shown_once_and_never_logged(own_server):
    server = (await own_server(operator_token="", use_templates=False, log_level="debug")).server
    path = server.data_dir / "operator-token"
    token = path.read_text().strip()
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    assert stat.S_IMODE(server.data_dir.stat().st_mode) == 0o700
    assert f"CELLBLOCK_TOKEN={token}" in server.log
    server.stop()
    server.start()
    async with connect(server, token=None) as client:
        for target, status in (
            ("/v1/sessions?", 200),
            ("/nowhere?", 404),
            (f"/t/{token}/api/kernels/%ff?", 400),
            ("/v1/sessions/%ff?", 400),
            ("/v1/sessions?after=%ff&", 400),
        ):
            assert (await client.request("GET", f"{target}token={token}")).status == status
    server.stop()
    assert server.log.count('"message": "request"') == 5
    assert f"Console: {server.url}/#token={token}\n" in server.log
    assert f"Console: {server.url}/\n" in server.log
    assert server.log.count(token) == 2


@pytest.mark.quick
async def test_openapi_is_valid_and_has_every_route(api):
    document = (await api.request("GET", "/openapi.json")).json
    validate(document)
    assert sum(map(len, document["paths"].values())) == len(ROUTES)
    assert "timeout_s" in document["components"]["schemas"]["ExecutionRequest"]["properties"]
