"""Sign-in, usage, alerts and the audit log's filters on a cluster, and its bucket as a server's archive."""

import json
import os
from unittest import mock
from urllib.parse import quote

import pytest
from playwright.async_api import expect

from interpreter.cluster.importing import Source, import_folder
from interpreter.settings import Settings
from interpreter.store import audit_chain
from tests.cluster.helpers import drain, listed
from tests.cluster.test_real_nodes import real  # noqa: F401
from tests.console.page import Console
from tests.console.test_admin import open_admin, rows
from tests.fakes.cluster import _RealTime
from tests.fakes.server import MemoryServer
from tests.support.browser import browser_page
from tests.support.client import SMALL, Box, connect, eventually
from tests.support.company import company_on, identity
from tests.support.provider import code_for
from tests.support.tenants import new_tenant
from tests.support.webhooks import Hook
from tests.trace.test_trace import opened as files_opened
from tests.trace.test_trace import writes_on_record


async def test_a_user_and_their_private_session_are_the_same_on_every_node(cluster, realm):
    a, b = [await cluster.add(name, oidc=json.dumps(realm.setting())) for name in "ab"]
    async with company_on(a.api, realm) as company:
        ana, bo = await company.signed_in("ana", "analysts"), await company.user("bo", "analysts")
        far_ana, far_bo = [await company.with_token(api.token, b) for api in (ana, bo)]
        box = await ana.create(name="notes", limits=SMALL, metadata={"team": "a"})
        await box.text("x = 42")
        namesake = await far_bo.create(name="notes", limits=SMALL)
        assert namesake.id != box.id == (await far_ana.create(name="notes")).id
        assert (await Box(far_bo, box.session).request("GET")).status == 404
        for api in (far_bo, bo):
            assert [s["id"] for s in (await api.request("GET", "/v1/sessions")).json["items"]] == [
                namesake.id
            ]
        assert [s["id"] for s in await listed(b, "/v1/sessions?project_id=data&metadata.team=a")] == [box.id]
        assert box.id not in (await far_bo.request("GET", "/v1/audit")).body.decode()

        (await box.request("PUT", "/sharing", {"users": ["bo@example.com"]})).expect(200)
        await drain(a, "a")
        assert await Box(bo, box.session).text("x") == "42"

        async def counted():
            return {item["user"]: item["executions"] for item in await listed(b, "/v1/usage?group_by=user")}

        await listed(a, "/v1/usage")
        assert (await counted())["ana@example.com"] == 2
        [first, second] = await listed(b, "/v1/audit?type=execution_requested")
        assert await listed(a, f"/v1/audit?type=execution_requested&since={quote(second['time'])}") == [
            second
        ]
        assert await listed(a, f"/v1/audit?type=execution_requested&until={quote(second['time'])}") == [first]

        (await b.api.request("DELETE", "/v1/users/ana@example.com")).expect(204)
        assert (await identity(ana)).status == (await identity(far_ana)).status == 401


async def test_a_sign_in_begun_on_one_node_is_finished_on_another(cluster, realm):
    a, b = [await cluster.add(name, oidc=json.dumps(realm.setting())) for name in "ab"]
    async with company_on(a.api, realm):
        realm.set_groups(ana="analysts")
        request = await code_for(a.api, "ana")
        # A load balancer gives both nodes one name.
        done = await b.api.request(
            "POST", "/v1/sign-in/token", request, headers={"Host": f"127.0.0.1:{a.port}"}
        )
        assert done.expect(200)["user"]["name"] == "ana@example.com"


async def test_an_alert_is_sent_once_by_whichever_node_is_left(cluster, a, b, plain):
    hook = Hook(plain)
    async with new_tenant(b.api, max_sessions=5, alerts=[hook.rule("quota_nearly_spent")]) as tenant:
        far, hook.status = await tenant.client(), 500
        async with connect(a, far.token) as near:
            for api in (near, near, near, near, far):
                await api.create(limits=SMALL)
        await hook.has(1)
        await a.stop()
        hook.status = 200
        await eventually(lambda: cluster.sql("SELECT count(*), count(due_at) FROM alerts") == [["1", "0"]])
        assert len(hook.alerts) > 1 and len({alert["id"] for alert in hook.alerts}) == 1


async def test_a_server_archives_to_a_bucket_and_is_imported_with_that_and_its_usage(cluster, tmp_path):
    archive = {"audit_archive_url": f"s3://{cluster.name}/old"}
    single = MemoryServer(
        tmp_path / "single", _RealTime(), keys_dir=cluster.keys_dir, audit_retention_s=1, **archive
    )
    with mock.patch.dict(os.environ, cluster.store_environment()):
        await single.start()
        async with connect(single) as api:
            (await api.request("POST", "/v1/run", {"code": "'archived'"})).expect(200)
            await eventually(lambda: "archived" not in str(single.query("SELECT document FROM audit")))
            lines = (await api.request("GET", "/v1/audit/export")).body.decode().splitlines()
        await single.stop()
        assert list((cluster.stores.folder / "s3" / cluster.name).glob("old/audit-v1-*"))
        assert "archived" in str(lines) and audit_chain.verify_export(lines)
        source = Source(single.data_dir, cluster.keys_dir, tmp_path / "assets", tmp_path / "volumes")
        await import_folder(Settings(**cluster.settings(), **archive), source, print)
    node = await cluster.add("a")
    assert [record["code"] for record in await listed(node, "/v1/audit?type=execution_requested")] == [
        "'archived'"
    ]
    assert [item["executions"] for item in await listed(node, "/v1/usage")] == [1]


async def test_a_node_is_drained_from_the_console_and_serves_again(a, b):
    await b.api.create(limits=SMALL)
    async with browser_page() as page:
        with Console(page) as console:
            await open_admin(console, a, "nodes")
            await console.press("Drain b")
            await console.confirm("Drain")
            await expect(rows(console, "draining").get_by_role("cell").nth(2)).to_have_text("0")
            await console.press("Serve again on b")
            await expect(rows(console, "serving")).to_have_count(2)


@pytest.mark.thorough
async def test_the_trace_goes_on_when_a_running_cell_moves_to_another_node(real):  # noqa: F811
    real.skip_image_upload()
    first = real.add("a")
    async with connect(first) as api, new_tenant(api, trace=True) as tenant:
        box = await tenant.box()
        real.add("b")
        assert await writes_on_record(box, "before")
        cell = await box.begin(
            "import os, time\nwhile not os.path.exists('go'): time.sleep(0.05)\nopen('moved', 'w')"
        )
        (await api.request("POST", "/v1/nodes/a/drain")).expect(200)
        await box.upload("go", b"")
        assert (await box.wait(cell))["status"] == "ok"
        assert await files_opened(box, cell) == [("write", "/workspace/moved")]
        assert [record["node"] for record in await tenant.audit("file_opened")] == ["a", "b"]
