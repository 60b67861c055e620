"""Files that go in or out of a session leave an audit record, through every door."""

import asyncio
import base64

import pytest

from interpreter.common import limits
from interpreter.store import audit
from tests.support.client import eventually

pytestmark = pytest.mark.in_memory
TYPES = ("file_uploaded", "file_downloaded", "file_deleted", "file_moved")


async def test_each_transfer_names_its_actor_and_a_refused_one_is_not_recorded(tenant):
    box = await (await tenant.client(name="ingest")).create()
    contents = f"/s/{box.id}/api/contents"
    await box.upload("a", b"12")
    await box.download("a")
    async with box.api.http.get((await box.post("/links", path="a"))["url"]) as through_link:
        assert await through_link.read() == b"12"
    await box.post("/tools/write_file", path="b", content="123")
    await box.post("/tools/read_file", path="b")
    saved = {"type": "file", "format": "base64", "content": base64.b64encode(b"1").decode()}
    (await box.api.request("PUT", f"{contents}/c", saved)).expect(201)
    (await box.api.request("PATCH", f"{contents}/c", {"path": "d"})).expect(200)
    (await box.api.request("DELETE", f"{contents}/d")).expect(204)
    for method in ("GET", "DELETE"):
        (await box.file(method, "missing")).expect(404)

    records = await tenant.audit(*TYPES)
    assert {record["actor"]["name"] for record in records} == {"ingest"}
    assert [(r["type"][5:], r["path"], r.get("size", r.get("to")), r.get("by_link")) for r in records] == [
        ("uploaded", "a", 2, None),
        ("downloaded", "a", 2, False),
        ("downloaded", "a", 2, True),
        ("uploaded", "b", 3, None),
        ("downloaded", "b", 3, False),
        ("uploaded", "c", 1, None),
        ("moved", "c", "d", None),
        ("deleted", "d", None, None),
    ]


async def test_an_ephemeral_sessions_records_have_no_path(tenant):
    box = await tenant.box(ephemeral=True)
    await box.upload("private-name", b"12")
    await box.file("DELETE", "private-name")
    records = await tenant.audit(*TYPES)
    assert len(records) == 2
    assert "private-name" not in str(records)


async def test_hanging_up_does_not_avoid_the_record(server, tenant):
    box = await tenant.box()
    await box.upload("a", b"")
    deleting = server.backend.hold("delete_file")
    request = await deleting.reached_by(box.file("DELETE", "a"))
    request.cancel()
    await asyncio.wait([request])
    await box.get()
    deleting.release()
    [record] = await eventually(lambda: tenant.audit("file_deleted"))
    assert record["path"] == "a"


async def test_transfers_go_on_while_the_log_fails_until_too_many_records_wait(server, tenant, monkeypatch):
    box = await tenant.box()

    def fail(*_):
        raise OSError("the disk is away")

    monkeypatch.setattr(limits, "MAX_UNSTORED_AUDIT_RECORDS", 2)
    with monkeypatch.context() as while_failing:
        while_failing.setattr(audit, "append", fail)
        await box.upload("a", b"12")
        assert await box.download("a") == b"12"
        assert (await box.file("GET", "a")).refusal == (503, "storage_failed")

    async def both_are_stored():
        return len(await tenant.audit(*TYPES)) == 2

    await eventually(both_are_stored)
    server.expect_error("cannot store a session")
