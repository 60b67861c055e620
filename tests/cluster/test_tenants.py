"""Tokens, policies, secrets, quotas, snapshots and the audit log hold across the cluster."""

import asyncio
import json
import os

import aiohttp
import pytest

from interpreter.cluster import audit_reading
from interpreter.store import audit_chain
from interpreter.store.audit_chain import BrokenChain
from tests.cluster.helpers import drain, listed
from tests.support.client import SMALL, Box, connect
from tests.support.tenants import new_tenant


async def test_a_change_holds_on_every_node_by_the_time_that_it_is_answered(a, b):
    async with new_tenant(a.api) as tenant:
        near = await tenant.client()
        async with connect(b, near.token) as far:
            box = await far.create()
            await tenant.set_policy(deny=["forbidden"])
            assert (await box.run("forbidden"))["status"] == "rejected"
            await tenant.set_secret("API_KEY", "a-secret-value", "api.example.com")
            assert [s["name"] for s in await listed(b, f"{tenant.path}/secrets")] == ["API_KEY"]
            async with Box(near, box.session).socket(after=(await box.get())["last_seq"]) as socket:
                (await a.api.request("DELETE", f"/v1/tokens/{near.token_id}")).expect(204)
                assert (await box.request("GET")).refusal == (401, "token_invalid")
                closing = await socket.receive()
                assert (closing.type, closing.data) == (aiohttp.WSMsgType.CLOSE, 1008)
        assert (await a.api.request("DELETE", tenant.path)).refusal == (409, "project_conflict")
        await tenant.clear()
        (await a.api.request("DELETE", tenant.path)).expect(204)
        assert (await b.api.request("GET", tenant.path)).status == 404


async def test_a_node_that_cannot_reach_the_database_still_hears_of_a_revoked_token(a, b):
    async with new_tenant(a.api) as tenant:
        near = await tenant.client()
        b.links.database.refuse()
        await b.notices_outage()
        async with connect(b, near.token) as far:
            (await far.request("GET", "/v1/identity")).expect(200)
            (await a.api.request("DELETE", f"/v1/tokens/{near.token_id}")).expect(204)
            assert (await far.request("GET", "/v1/identity")).status == 401
        await b.come_back()


async def test_a_node_that_was_away_for_long_drops_what_was_removed_meanwhile(cluster, a, b):
    async with new_tenant(a.api) as tenant:
        near = await tenant.client()
    await b.lose_lease()
    (await a.api.request("DELETE", f"/v1/tokens/{near.token_id}")).expect(204)
    cluster.sql(
        "DELETE FROM registry WHERE document IS NULL; UPDATE cluster SET purged_revision = registry_revision"
    )
    async with connect(b, near.token) as far:
        assert (await far.request("GET", "/v1/identity")).refusal == (503, "lease_lapsed")
        await b.come_back()
        assert (await far.request("GET", "/v1/identity")).status == 401


async def test_of_two_projects_that_two_nodes_make_at_once_with_one_name_one_is_refused(a, b):
    made = await asyncio.gather(
        *(n.api.request("POST", "/v1/projects", {"org": "o", "name": "p"}) for n in (a, b) * 2)
    )
    assert sorted(response.status for response in made) == [201, 409, 409, 409]


async def test_quotas_count_the_sessions_of_all_nodes(a, b):
    async with new_tenant(a.api, max_sessions=3) as tenant:
        path, body = f"/v1/sessions?project_id={tenant.id}", {"limits": SMALL}
        made = await asyncio.gather(*(node.api.request("POST", path, body) for node in (a, b) * 3))
        assert sorted(response.status for response in made) == [201] * 3 + [429] * 3
        await tenant.clear()
        await tenant.set_policy(total_memory_mb=1024)
        assert [(await node.api.request("POST", path, body)).status for node in (a, b, b)] == [201, 201, 429]


async def test_saves_on_two_nodes_at_once_share_one_quota(a, b):
    async with new_tenant(a.api, max_saved_mb=5) as tenant:
        path = f"/v1/sessions?project_id={tenant.id}"
        boxes = [Box(node.api, (await node.api.request("POST", path, {})).expect(201)) for node in (a, b)]
        for box in boxes:
            await box.upload("noise", os.urandom(3 << 20))
        answers = await asyncio.gather(*(box.request("POST", "/hibernate") for box in boxes))
        assert sorted(answer.status for answer in answers) == [200, 507]
        first, second = boxes if answers[0].status == 200 else reversed(boxes)
        # What was reserved for the first is not counted again once it is stored.
        await second.upload("noise", os.urandom(1 << 20))
        await second.post("/hibernate")
        assert len(await first.download("noise")) == 3 << 20


async def test_a_drain_moves_a_session_that_its_project_has_no_room_to_save(a, b):
    async with new_tenant(b.api, max_saved_mb=1) as tenant:
        box = Box(a.api, (await a.api.request("POST", f"/v1/sessions?project_id={tenant.id}", {})).json)
        await box.text("kept = 7")
        await box.upload("noise", noise := os.urandom(3 << 20))
        assert (await box.request("POST", "/hibernate")).refusal == (507, "quota_exceeded")
        await drain(b, "a")
        assert (await box.text("kept"), (await box.get())["node"]) == ("7", "b")
        assert await box.download("noise") == noise


async def test_a_projects_idle_session_on_another_node_gives_way_to_its_awake_quota(a, b):
    async with new_tenant(a.api, max_awake_sessions=1) as tenant:
        path = f"/v1/sessions?project_id={tenant.id}"
        first, second = [(await node.api.request("POST", path, {})).expect(201) for node in (a, b)]
        assert (first["node"], second["node"]) == ("a", "b")
        assert [session["state"] for session in await listed(b, path)] == ["hibernated", "running"]


async def test_a_rate_limit_is_shared_out_and_a_forwarded_request_counts_once(a, b):
    async with new_tenant(a.api) as tenant:
        near = await tenant.client()
        box = Box(near, (await a.api.request("POST", f"/v1/sessions?project_id={tenant.id}", {})).json)
        await tenant.set_policy(requests_per_minute=4)
        async with connect(b, near.token) as far:
            asked = [(await api.request("GET", box.path)).status for api in (far, near) for _ in range(3)]
    assert asked == [200, 200, 429] * 2


async def test_a_snapshot_starts_sessions_on_any_node_until_it_is_deleted(a, b):
    box = await a.api.create(env={"A": "a"})
    await box.text("import os; k = 7; open('f', 'w').write('kept')")
    snapshot = await box.post("/snapshots", name="base")
    other = await b.api.create()
    assert (await other.request("POST", "/snapshots", {"name": "base"})).refusal == (409, "snapshot_exists")
    await box.request("DELETE")
    copy = await b.api.create(snapshot_id="base")
    assert (copy.session["node"], await copy.text("k, os.environ['A'], open('f').read()")) == (
        "b",
        "(7, 'a', 'kept')",
    )
    (await b.api.request("DELETE", f"/v1/snapshots/{snapshot['id']}")).expect(204)
    assert await listed(a, "/v1/snapshots") == []


async def test_the_audit_log_covers_all_nodes_and_shows_what_was_altered(cluster, a, b, opened):
    box, other = await a.api.create(), await b.api.create()
    cells = [await box.run("1"), await other.run("2")]
    await drain(a, "a")
    cells.append(await box.run("3"))
    own = await listed(a, f"/v1/audit?session_id={box.id}")
    assert [(r["node"], r["execution_id"]) for r in own if r["type"] == "execution_finished"] == [
        ("a", cells[0]["id"]),
        ("b", cells[2]["id"]),
    ]
    assert len(await listed(a, f"/v1/audit?execution_id={cells[1]['id']}")) == 2
    everything, paged = await listed(b, "/v1/audit"), []
    while page := await listed(a, f"/v1/audit?limit=3&after={paged[-1]['position'] if paged else 0}"):
        paged += page
    assert paged == everything

    exported = (await a.api.request("GET", "/v1/audit/export")).body.decode().splitlines()
    assert list(map(json.loads, exported)) == everything
    head, chains = await audit_reading.verify(opened, None)
    assert (len(chains), sum(chain.seq for chain in chains.values())) == (2, len(everything))
    assert audit_chain.verify_export(exported) == chains
    with pytest.raises(BrokenChain, match="removed or moved"):
        audit_chain.verify_export(exported[1:])

    cluster.sql(f"DELETE FROM audit_segments WHERE number = {head.seq}")
    with pytest.raises(BrokenChain, match="tail was cut"):
        await audit_reading.verify(opened, head)
    cluster.sql("UPDATE audit_segments SET last_hash = repeat('0', 64) WHERE number = 1")
    with pytest.raises(BrokenChain, match="Segment 1 was edited"):
        await audit_reading.verify(opened, None)
    await opened.objects.delete(cluster.objects("audit"))
    with pytest.raises(BrokenChain, match="it is missing"):
        await audit_reading.verify(opened, None)
