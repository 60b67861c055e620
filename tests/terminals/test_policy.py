"""Who may have a terminal, what the audit log says of it, and its masks."""

import aiohttp
import pytest

from tests.support.client import eventually
from tests.terminals.screen import attached, has_process, shell


@pytest.mark.in_memory
@pytest.mark.parametrize(
    "policy",
    [
        {"deny": ["rm"]},
        {"approve": ["rm"]},
        {"judge": {"url": "http://127.0.0.1:1/"}},
        {"mask": ["card"]},
        {"allow_terminals": False},
    ],
)
async def test_a_project_with_guards_has_no_terminals(tenant, policy):
    await tenant.set_policy(**policy)
    box = await tenant.box()
    refused = await box.request("POST", "/terminals", {})
    assert refused.refusal == (403, "terminals_not_allowed") and "allow_terminals" in refused.message
    through_jupyter = await box.api.request("POST", f"/s/{box.id}/api/terminals")
    assert through_jupyter.expect(403)["reason"] == "terminals_not_allowed"
    assert await tenant.audit("terminal_opened") == []


@pytest.mark.in_memory
async def test_the_guards_still_see_the_program_that_is_asked_for(tenant):
    await tenant.set_policy(deny=["rm -rf"], approve=["curl"], allow_terminals=True)
    box = await tenant.box()
    for argv in (["rm", "-rf", "/workspace"], ["curl"]):
        assert (await box.request("POST", "/terminals", {"argv": argv})).refusal == (403, "terminal_rejected")
    assert [record["code"] for record in await tenant.audit("terminal_rejected")] == [
        "rm -rf /workspace",
        "curl",
    ]


async def test_roles_masks_the_audit_log_and_a_change_of_policy(tenant):
    await tenant.set_policy(mask=["email", "card"], allow_terminals=True)
    box = await tenant.box()
    viewer, other = await tenant.seen_by("viewer", box), await tenant.seen_by("runner", box)
    await box.upload("a", b"ann@example.com 4111111111111111 done\n")
    async with shell(box) as screen, attached(viewer, screen.terminal) as watcher:
        await screen.type("head")
        await screen.shows("head")
        await screen.type(" -c 22 a; sleep .2; tail -c +23 a\r")
        await screen.shows(r"\[e-mail\] \[card number\] done")
        await watcher.shows(r"\[e-mail\] \[card number\] done")
        end = screen.position
        for after in range(end - 75, end - 20, 6):
            async with attached(viewer, screen.terminal, after) as late:
                await late.shows("done|\\$ ")
                assert "1111" not in late.text and "example" not in late.text

        await watcher.type("touch by-viewer\r")
        assert (await watcher.next("error"))["error"]["code"] == "permission_denied"
        for method, path, body in (
            ("POST", "/terminals", {}),
            ("POST", f"{screen.path}/input", {"data": "x"}),
            ("PATCH", screen.path, {"rows": 1, "cols": 1}),
            ("DELETE", screen.path, None),
        ):
            assert (await viewer.request(method, path, body)).refusal == (403, "permission_denied")
        (await other.request("POST", f"{screen.path}/input", {"data": "sleep 6003\r"})).expect(204)
        await eventually(lambda: has_process(box, "sleep 6003"))

        (await tenant.operator.request("DELETE", f"/v1/tokens/{viewer.api.token_id}")).expect(204)
        while (closing := await watcher.socket.receive()).type is aiohttp.WSMsgType.TEXT:
            pass
        assert closing.data == 1008

        await tenant.set_policy(mask=["email"])
        refused = await box.request("POST", f"{screen.path}/input", {"data": "x"})
        assert refused.refusal == (403, "terminals_not_allowed")
        assert (await screen.next("ended"))["end_reason"] == "policy"
    await eventually(lambda: tenant.audit("terminal_closed"))
    assert not await has_process(box, "sleep 6003")
    opened, joined, closed = await tenant.audit("terminal_opened", "terminal_joined", "terminal_closed")
    assert {record["terminal_id"] for record in (opened, joined, closed)} == {screen.terminal["id"]}
    assert (opened["actor"]["token_id"], joined["actor"]["token_id"]) == (
        box.api.token_id,
        other.api.token_id,
    )
    assert (closed["reason"], closed["actor"]) == ("policy", None)
