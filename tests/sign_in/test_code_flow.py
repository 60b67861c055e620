"""Signing in at the provider: over HTTP, with the command, and as an MCP host."""

import asyncio
import json
import re
import stat
from urllib.parse import parse_qsl, urlencode, urlsplit

import pytest

from tests.support.client import connect, eventually
from tests.support.company import company_on, identity, new_company
from tests.support.provider import Realm, browse, code_for, sign_in
from tests.support.server import COMMAND, TOKEN, environment

pytestmark = pytest.mark.in_memory


async def test_a_code_gives_a_token_once_and_only_to_whoever_began_the_sign_in(company, realm, clock):
    realm.set_groups(ana="analysts", outsider="unknown")
    anyone = await company.with_token(None)

    async def finish(request):
        return await anyone.request("POST", "/v1/sign-in/token", request)

    own, other = await code_for(anyone, "ana"), await code_for(anyone, "ana")
    for request, reason in (
        (own | {"code_verifier": other["code_verifier"]}, "begun by another client"),
        (own | {"code": other["code"]}, "refused the code (invalid_grant"),
        (own | {"state": own["state"][1:]}, "not this server's"),
    ):
        refused = await finish(request)
        assert (refused.refusal, reason in refused.message) == ((401, "sign_in_failed"), True), (
            refused.message
        )
    done = (await finish(own)).expect(200)
    assert (done["user"]["name"], done["user"]["projects"][0]["roles"]) == ("ana@example.com", ["runner"])
    assert (await finish(own)).refusal == (401, "sign_in_failed")
    assert (await finish(await code_for(anyone, "outsider"))).refusal == (403, "no_grant")

    ana = await company.with_token(done["token"])
    assert (await identity(ana)).json["role"] == "runner"
    stored = str(company.server.query("SELECT document FROM registry"))
    assert done["token"] not in stored and "sealed_refresh_token" in stored
    (await ana.request("DELETE", "/v1/sign-in")).expect(204)
    assert (await identity(ana)).status == 401

    late = await code_for(anyone, "ana")
    clock.leap(601)
    assert "over 10 minutes" in (await finish(late)).message


async def test_each_organisation_signs_in_at_its_own_issuer_and_no_other_can_answer(
    own_server, realm, provider_url
):
    theirs = Realm(provider_url)
    of_org = theirs.setting(
        org="Acme Ltd", client_secret=None, grants=[{"group": "all", "project": "x", "role": "viewer"}]
    )
    operator = await own_server(oidc=json.dumps([realm.setting(), of_org]), base_path="/tools")
    (await operator.request("POST", "/v1/projects", {"org": "Acme Ltd", "name": "x"})).expect(201)
    async with company_on(operator, realm) as company:
        theirs.register(operator.server.url, org="Acme%20Ltd", secret=None)
        theirs.set_groups(ana="all")
        assert (await operator.request("GET", "/v1/sign-in")).json == {
            "has_default": True,
            "has_organisations": True,
        }
        ana = await company.with_token(await sign_in(operator, "ana", org="acme ltd"))
        assert (await identity(ana)).json["project_name"] == "x"
        assert (await operator.request("POST", "/v1/sign-in", {"org": "none"})).refusal == (
            404,
            "issuer_not_found",
        )

        state = (await operator.request("POST", "/v1/sign-in", {"org": "Acme Ltd"})).json["state"]
        for path, more in (("", {}), ("/Acme%20Ltd", {"iss": realm.issuer})):
            query = urlencode({"state": state, "code": "x", **more})
            mixed_up = await operator.request(
                "GET", f"/v1/sign-in/callback{path}?{query}", allow_redirects=False
            )
            assert mixed_up.status == 401 and "another provider" in mixed_up.message
        async with connect(operator.server, None) as host:
            challenge = (await host.request("POST", "/mcp?org=Acme%20Ltd", {})).headers["WWW-Authenticate"]
            path = re.search('resource_metadata="(.+)"', challenge)[1].removeprefix(operator.server.url)
            assert (await host.request("GET", path)).json["authorization_servers"] == [theirs.issuer]


async def test_the_command_logs_in_by_loopback_or_a_pasted_code_and_logs_out(company, realm, tmp_path):
    realm.set_groups(ana="analysts sellers")
    # `true` stands in for a browser that opens.
    env = environment(operator_token=None) | {"XDG_CONFIG_HOME": str(tmp_path), "BROWSER": "true"}
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), asyncio.subprocess.PIPE)

    async def start(*arguments):
        return await asyncio.create_subprocess_exec(*COMMAND, *arguments, env=env, **pipes)

    async def finish(command, typed=""):
        output = b"".join(await command.communicate(typed.encode())).decode()
        return command.returncode, output

    async def shown_url(command):
        while not (line := (await command.stderr.readline()).decode()).startswith("http"):
            assert line
        return line.strip()

    refused = await start("login", company.server.url)
    await browse(await shown_url(refused), "ana", refuse="1")
    assert await finish(refused) == (2, "\nError: The sign-in failed: <b>No</b>.\n")

    login = await start("login", company.server.url)
    assert "You are signed in" in (await browse(await shown_url(login), "ana"))[1]
    assert await finish(login) == (0, "\nYou are signed in as ana@example.com, in data as runner.\n")
    assert stat.S_IMODE((tmp_path / "cellblock/logins.json").stat().st_mode) == 0o600
    assert await finish(await start("run", "6 * 7")) == (0, "42\n")

    pasted = await start("login", "--no-browser", "--project", "sales")
    page = (await browse(await shown_url(pasted), "ana"))[1]
    assert "in sales as runner" in (await finish(pasted, page.split("\n")[2] + "\r\n"))[1]
    [token] = json.loads((tmp_path / "cellblock/logins.json").read_text())["tokens"].values()
    assert re.search(
        r"acme +data +runner.*acme +sales +runner", (await finish(await start("whoami")))[1], re.S
    )
    assert await finish(await start("logout")) == (0, "")
    assert (await identity(await company.with_token(token))).status == 401


async def test_an_mcp_host_finds_the_issuer_registers_and_runs_code_as_its_user(company, realm):
    import httpx2
    from mcp import Client
    from mcp.client.auth import OAuthClientProvider
    from mcp.client.streamable_http import streamable_http_client
    from mcp.shared.auth import AuthorizationCodeResult, OAuthClientMetadata

    class Storage:
        tokens = client = None

        async def get_tokens(self):
            return self.tokens

        async def set_tokens(self, tokens):
            self.tokens = tokens

        async def get_client_info(self):
            return self.client

        async def set_client_info(self, client):
            self.client = client

    realm.set_groups(ana="analysts")
    url, back, answer = f"{company.server.url}/mcp", f"{company.server.url}/never-opened", {}

    async def open_browser(authorization_url):
        answer.update(parse_qsl(urlsplit((await browse(authorization_url, "ana", stop_at=back))[0]).query))

    async def receive_code():
        return AuthorizationCodeResult(**answer)

    metadata = OAuthClientMetadata(redirect_uris=[back], token_endpoint_auth_method="none")
    auth = OAuthClientProvider(url, metadata, Storage(), open_browser, receive_code)
    async with (
        httpx2.AsyncClient(auth=auth) as http,
        Client(streamable_http_client(url, http_client=http)) as host,
    ):
        assert "42" in (await host.call_tool("run_code", {"code": "6 * 7"})).content[0].text
    [record] = await company.data.audit("execution_requested")
    assert record["actor"]["user_name"] == "ana@example.com"


async def test_a_user_who_loses_a_group_or_their_account_at_the_provider_loses_their_tokens(
    own_server, realm
):
    async with new_company(own_server, realm, recheck_every_s=1) as company:
        ana, bo = (
            await company.signed_in("ana", "analysts sellers"),
            await company.signed_in("bo", "analysts"),
        )
        in_data, in_sales = [await company.own_token(ana, project_id=name) for name in ("data", "sales")]
        script = await company.own_token(bo)
        realm.set_groups(ana="sellers", bo=None)

        async def have_ended():
            return [(await identity(api)).status for api in (in_data, bo, script)] == [401] * 3

        await eventually(have_ended)
        assert (
            (await identity(ana)).json["project_name"]
            == (await identity(in_sales)).json["project_name"]
            == "sales"
        )
        assert "must sign in again" in (await identity(script)).message
        [revoked] = await company.data.audit("token_revoked")
        assert (revoked["reason"], revoked["token"]["user"]["name"]) == ("role_lost", "ana@example.com")
        assert [r["user"]["name"] for r in await company.data.audit("user_suspended")] == ["bo@example.com"]

        await company.signed_in("ana", "analysts sellers")
        await company.signed_in("bo", "analysts")
        assert [(await identity(api)).status for api in (in_data, script)] == [401, 200]


async def test_the_commands_share_report_and_remove(company):
    ana, bo = await company.user("ana", "analysts"), await company.user("bo", "analysts")
    (await identity(bo)).expect(200)
    box = await ana.create(name="notes", metadata={"team": "data", "n": 2})
    await box.text("1")

    async def cellblock(*arguments, token=TOKEN):
        env = environment(operator_token=None, url=company.server.url, token=token)
        command = await asyncio.create_subprocess_exec(
            *COMMAND, *arguments, env=env, stdout=asyncio.subprocess.PIPE
        )
        output = (await command.communicate())[0].decode()
        assert command.returncode == 0
        return output

    await cellblock("sessions", "share", "notes", "bo@example.com", token=ana.token)
    assert box.id in await cellblock("sessions", "list", "-m", "team=data", "-m", "n=2", token=bo.token)
    assert re.search(
        r"data +ana@example.com", await cellblock("usage", "--by", "user", "--since", "2001-01-01")
    )
    assert '"ana@example.com",' in await cellblock("usage", "--by", "user", "--csv")
    shared = json.loads(await cellblock("audit", "list", "--type", "session_shared", "--since", "2001-01-01"))
    assert (shared["actor"]["user_name"], shared["users"][0]["name"]) == ("ana@example.com", "bo@example.com")
    assert (await cellblock("project", "alert-key", "data")).startswith("whsec_")
    await cellblock("user", "remove", "bo@example.com")
    assert re.search(r"bo@example.com.*removed", await cellblock("user", "list"))
