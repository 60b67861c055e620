"""Users' own tokens, their private sessions, and their approvals."""

import time

import aiohttp
import pytest

from interpreter.common import limits
from tests.support.client import SMALL, Box
from tests.support.company import identity
from tests.support.librechat import User

pytestmark = pytest.mark.in_memory


async def ids(api, path):
    listed = (await api.request("GET", path)).expect(200)
    return {item["id"] for item in (listed if isinstance(listed, list) else listed["items"])}


async def test_a_removed_users_own_tokens_end_at_once_and_stay_ended(company):
    ana, lead = await company.signed_in("ana", "analysts"), await company.user("lead", "leads")
    jwt, own = await company.user("ana", "analysts"), await company.own_token(ana, name="script")
    for request in ({"role": "approver"}, {"role": "runner", "personal": False}):
        assert (await ana.request("POST", "/v1/tokens", request)).refusal == (403, "permission_denied")
    assert (await own.request("POST", "/v1/tokens", {"role": "runner"})).status == 403
    leads_own, for_project = (
        await company.own_token(lead, "admin"),
        await company.own_token(lead, personal=False),
    )
    assert len(await ids(ana, "/v1/tokens")) == 2
    # Not her sign-in, which reaches her other projects too.
    assert len(await ids(lead, "/v1/tokens")) == 3
    [leads_id] = (
        await ids(lead, "/v1/tokens")
        - await ids(ana, "/v1/tokens")
        - {t["id"] for t in (await lead.request("GET", "/v1/tokens")).json["items"] if t["user"] is None}
    )
    assert (await ana.request("DELETE", f"/v1/tokens/{leads_id}")).status == 404

    box = await own.create(limits=SMALL)
    assert (await lead.request("DELETE", "/v1/users/ana@example.com")).status == 403
    async with Box(jwt, box.session).socket(after=(await box.get())["last_seq"]) as socket:
        for name in ("ana", "lead"):
            (await company.operator.request("DELETE", f"/v1/users/{name}@example.com")).expect(204)
        assert (await socket.receive()).type == aiohttp.WSMsgType.CLOSE
    await company.server.restart()
    assert [(await identity(api)).status for api in (ana, own, leads_own, for_project)] == [
        401,
        401,
        401,
        200,
    ]
    assert (await identity(await company.user("ana", "analysts leads"))).refusal == (403, "user_removed")
    assert {r["reason"] for r in await company.data.audit("token_revoked")} == {"user_removed"}

    (await company.operator.request("POST", "/v1/users/ana@example.com/restore")).expect(200)
    assert await Box(jwt, box.session).text("1 + 1") == "2"
    assert (await identity(own)).status == 401


async def test_a_later_jwt_takes_a_role_away_and_an_earlier_one_cannot_bring_it_back(company, clock):
    earlier = await company.user("ana", "analysts leads")
    unseen = await company.user("ana", "leads")
    as_admin, as_runner = await company.own_token(earlier, "admin"), await company.own_token(earlier)
    clock.leap(5)
    (await identity(await company.user("ana", "analysts"))).expect(200)
    assert [(await identity(api)).status for api in (as_admin, as_runner, unseen)] == [401, 200, 403]
    assert (await identity(earlier)).json["role"] == "runner"

    clock.leap(7 * 24 * 3600)
    assert "must sign in again" in (await identity(as_runner)).message
    (await identity(await company.user("ana", "analysts", exp=int(time.time()) + 60))).expect(200)
    (await identity(as_runner)).expect(200)


async def test_a_users_session_is_theirs_and_the_admins_alone_at_every_door(company):
    ana, lead = await company.user("ana", "analysts"), await company.user("lead", "leads")
    others = [await company.user("bo", "analysts reviewers"), await company.data.client("runner")]
    everyones = await company.data.box(name="prepared")
    box, asleep, ended = [await ana.create(name=name, limits=SMALL) for name in ("notes", "asleep", "ended")]
    cell = await box.run("private = 'salaries'")
    snapshot = await box.post("/snapshots", name="mine")
    fork = await Box(await company.data.client("admin"), box.session).fork()
    await asleep.post("/hibernate")
    (await ended.request("PATCH", "", {"limits": {"ttl_s": 3000}})).expect(200)
    (await ana.request("POST", "/v1/run", {"code": "1"}, headers={"Idempotency-Key": "k"})).expect(200)
    batch = (await ana.request("POST", "/v1/batches", {"runs": [{"code": "2"}]})).expect(201, 202)
    (await ana.request("GET", f"/v1/batches/{batch['id']}?wait=true")).expect(200)
    await company.server.restart()

    private = {box.id, asleep.id, ended.id, fork.id}
    for api in (ana, lead):
        assert await ids(api, "/v1/sessions") == await ids(api, "/api/kernels") == private | {everyones.id}
        assert len(await ids(api, "/v1/sessions?state=closed")) == 2
        assert (await Box(api, box.session).get())["owner"]["name"] == "ana@example.com"
        assert "salaries" in (await api.request("GET", "/v1/audit/export")).body.decode()
    for api in others:
        assert await ids(api, "/v1/sessions") == await ids(api, "/api/kernels") == {everyones.id}
        for path in ("/v1/sessions?state=closed", "/v1/snapshots", "/v1/batches", f"/s/{box.id}/api/kernels"):
            assert await ids(api, path) == set()
        for path in (
            *(f"/v1/sessions/{key}" for key in (*private, "notes")),
            *(f"/v1/snapshots/{key}" for key in (snapshot["id"], "mine")),
            *(f"/v1/audit?session_id={box.id}", f"/v1/audit?execution_id={cell['id']}"),
            *(f"/api/kernels/{box.id}", f"/s/{box.id}/api/contents", f"/v1/batches/{batch['id']}"),
        ):
            assert (await api.request("GET", path)).status == 404, path
        assert (await api.request("POST", "/v1/sessions", {"snapshot_id": snapshot["id"]})).status == 404
        assert {r["session_id"] for r in (await api.request("GET", "/v1/audit")).json["items"]} == {
            everyones.id
        }
        with pytest.raises(aiohttp.WSServerHandshakeError, match="404"):
            await Box(api, box.session).socket()

    for api in others:
        namesake = await api.create(name="notes", limits=SMALL)
        assert (await namesake.run("private"))["status"] == "error"
        rerun = await api.request("POST", "/v1/run", {"code": "3"}, headers={"Idempotency-Key": "k"})
        assert rerun.expect(200)["text"].strip() == "3"
    assert (
        (await ana.create(name="notes")).id
        == (await ana.request("GET", "/v1/sessions/notes")).json["id"]
        == box.id
    )
    assert await (await ana.create(snapshot_id="mine")).text("private") == "'salaries'"


async def test_two_users_notebooks_of_one_path_are_kept_apart(company):
    users = [await company.user("ana", "analysts"), await company.user("lead", "leads")]
    request = {"path": "Untitled.ipynb", "type": "notebook", "name": "", "kernel": {"name": "python3"}}
    opened = [(await api.request("POST", "/api/sessions", request)).expect(201)["id"] for api in users * 2]
    assert opened[:2] == opened[2:] and opened[0] != opened[1]
    assert [await ids(api, "/api/sessions") for api in users] == [{opened[0]}, {opened[1]}]


async def test_sharing_opens_a_session_to_those_named_and_taking_it_back_cuts_them_off(company):
    ana, bo, cy = [
        await company.user(*each) for each in (("ana", "analysts"), ("bo", "analysts"), ("cy", "readers"))
    ]
    for api in (bo, cy, await company.user("seller", "sellers")):
        (await identity(api)).expect(200)
    box = await ana.create(limits=SMALL)
    await box.text("x = 41")
    as_bo, as_cy = Box(bo, box.session), Box(cy, box.session)

    async def share(by=box, **request):
        return await by.request("PUT", "/sharing", request)

    assert (await share(users=["seller@example.com"])).refusal == (404, "user_not_found")
    shared = (await share(users=[" BO@example.com"])).expect(200)
    assert [user["name"] for user in shared["shared_with"]] == ["bo@example.com"]
    await box.post("/hibernate")
    await company.server.restart()
    assert await ids(bo, "/v1/sessions") == {box.id} and await ids(cy, "/v1/sessions") == set()
    assert await as_bo.text("x + 1") == "42"
    assert (await share(as_bo, project=True)).refusal == (403, "permission_denied")
    bos_copy = await as_bo.fork()
    assert (await Box(ana, bos_copy.session).request("GET")).status == 404
    senders = (await bo.request("GET", f"/v1/audit?session_id={box.id}&type=execution_requested")).json[
        "items"
    ]
    assert [record["actor"]["user_name"] for record in senders] == ["ana@example.com", "bo@example.com"]

    bound = await company.own_token(bo, session_id=box.id)
    after = (await box.get())["last_seq"]
    async with as_bo.socket(after) as lost, box.socket(after) as kept:
        (await share(users=["cy@example.com"])).expect(200)
        assert (await lost.receive()).type == aiohttp.WSMsgType.CLOSE
        await box.text("1")
        assert (await kept.receive_json())["type"] == "started"
    assert (await as_bo.request("GET")).status == (await Box(bound, box.session).request("GET")).status == 404
    assert (await as_cy.request("POST", "/executions", {"code": "1"})).status == 403
    (await share(project=True)).expect(200)
    assert await ids(await company.data.client("viewer"), "/v1/sessions") == {box.id}
    assert (await share(await company.data.box(), project=True)).refusal == (409, "session_not_private")


async def test_no_one_approves_their_own_code_by_any_token(company):
    await company.data.set_policy(approve=["held"])
    lead, reviewer = await company.user("lead", "leads"), await company.user("rev", "reviewers")
    made_for_project = await company.own_token(lead, "admin", personal=False)
    own = [
        lead,
        await company.own_token(lead, "approver"),
        await company.own_token(made_for_project, "approver"),
    ]
    for sender in (lead, made_for_project):
        box = await sender.create(limits=SMALL)
        cell = await box.run("'held'")
        path = f"/v1/approvals/{cell['approval']['id']}"
        for api in own:
            assert (await api.request("POST", f"{path}/approve")).refusal == (403, "own_approval")
        assert (
            await Box(lead, box.session).request("POST", f"/executions/{cell['id']}/approve")
        ).status == 403
        assert (await reviewer.request("GET", path)).expect(200)["code"] == "'held'"
        (await reviewer.request("POST", f"{path}/approve")).expect(200)
        assert (await box.wait(cell))["status"] == "ok"
    withdrawn = (await box.run("'held'"))["approval"]["id"]
    (await lead.request("POST", f"/v1/approvals/{withdrawn}/reject")).expect(200)
    deciders = [record["actor"]["user_name"] for record in await company.data.audit("approval_settled")]
    assert deciders == ["rev@example.com", "rev@example.com", "lead@example.com"]


async def test_usage_is_by_user_and_a_user_sees_only_their_own(company):
    ana, bo, lead = [
        await company.user(*each) for each in (("ana", "analysts"), ("bo", "analysts"), ("lead", "leads"))
    ]
    for api, cells in ((ana, 2), (await company.own_token(ana), 1), (bo, 5)):
        box = await api.create(limits=SMALL)
        for _ in range(cells):
            await box.text("1")

    async def executions(api):
        items = (await api.request("GET", "/v1/usage?group_by=user")).expect(200)["items"]
        return {item["user"]: item["executions"] for item in items}

    assert await executions(lead) == {"ana@example.com": 3, "bo@example.com": 5}
    assert await executions(ana) == {"ana@example.com": 3}
    [ana_id, bo_id] = [(await identity(api)).json["user"]["id"] for api in (ana, bo)]
    own, all_users = [(await api.request("GET", "/metrics")).body.decode() for api in (ana, lead)]
    assert f'cellblock_usage_executions_total{{project="{company.data.id}",user="{ana_id}"}} 3.0' in own
    assert bo_id in all_users and bo_id not in own


async def test_a_user_works_through_the_other_apis_and_their_links_end_with_them(company):
    ana, bo = await company.user("ana", "analysts sellers"), await company.user("bo", "sellers")
    ana = await company.with_token(f"{ana.token}~sales")
    made = (await ana.request("POST", "/e2b/api/v2/sandboxes", {"templateID": "base"})).expect(201)
    box, path = Box(ana, {"id": made["sandboxID"]}), f"/e2b/api/sandboxes/{made['sandboxID']}"
    assert [(await api.request("GET", path)).status for api in (ana, bo)] == [200, 404]
    assert (await bo.request("GET", "/e2b/api/v2/sandboxes")).expect(200) == []
    assert (await bo.request("POST", f"{path}/connect", {"timeout": 60})).status == 404

    # LibreChat sends a JWT of its own too, which is no issuer's.
    for api, name in ((ana, "hers"), (bo, "his")):
        await User(company.server, "same-id", (await company.own_token(api)).token).upload({name: b"1"})
    assert len(await ids(ana, "/v1/sessions") ^ await ids(bo, "/v1/sessions")) == 3

    await box.upload("a", b"1")
    link = (await box.post("/links", path="a"))["url"].removeprefix(company.server.url)
    access = {"E2b-Sandbox-Id": box.id, "X-Access-Token": made["envdAccessToken"]}
    anyone = await company.with_token(None)

    async def statuses():
        return [
            (await anyone.request("GET", url, headers=access)).status for url in (link, "/e2b/sandbox/health")
        ]

    assert await statuses() == [200, 204]
    (await company.operator.request("DELETE", "/v1/users/ana@example.com")).expect(204)
    assert await statuses() == [410, 401]


async def test_sign_ins_leave_a_project_room_for_its_tokens(company, monkeypatch):
    monkeypatch.setattr(limits, "MAX_TOKENS", 2)
    monkeypatch.setattr(limits, "MAX_USER_TOKENS", 2)
    sign_ins = [await company.signed_in("ana", "analysts") for _ in range(3)]
    assert [(await identity(api)).status for api in sign_ins] == [401, 200, 200]
    for status in (201, 201, 429):
        (await sign_ins[-1].request("POST", "/v1/tokens", {"role": "runner"})).expect(status)
