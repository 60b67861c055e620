"""Each API's own client hears of a loss, and of how old the save is."""

import asyncio

import pytest

from tests.agents.test_e2b import e2b, sandbox
from tests.saving.test_losses import lose
from tests.support.client import Box

__all__ = ["e2b", "sandbox"]
TOLD = r"sandbox was lost: it died. The session goes on from its save of .* UTC, \d+ s earlier"


async def lose_a_change(box):
    await box.upload("saved", b"x")
    snapshot = await box.post("/snapshots")
    await box.api.request("DELETE", f"/v1/snapshots/{snapshot['id']}")
    await box.text("open('unsaved', 'w').close()")
    await lose(box)


@pytest.mark.any_runsc
async def test_through_e2bs_sdk(api, e2b, sandbox):
    box = Box(api, {"id": sandbox.sandbox_id})
    for call in (sandbox.files.read, sandbox.files.remove, sandbox.files.exists):
        await lose_a_change(box)
        with pytest.raises(e2b.SandboxException, match=TOLD):
            await asyncio.to_thread(call, "saved")
        await box.run("1")
    await lose_a_change(box)
    assert "goes on from its save" in sandbox.commands.run("true").stderr
    assert "goes on from its save" in sandbox.run_code("1").logs.stderr[0]


@pytest.mark.in_memory
async def test_through_jupyters_contents_and_a_tool_call(api, box):
    await lose_a_change(box)
    listing = await api.request("GET", f"/s/{box.id}/api/contents")
    assert (listing.status, "goes on from its save" in listing.json["message"]) == (409, True)
    await box.run("1")

    await lose_a_change(box)
    called = await box.post("/tools/read_file", path="saved")
    assert (called["is_error"], "goes on from its save" in called["text"]) == (True, True)
