"""What an approver learns from a held job's dry run, and the order in which things then run."""

import asyncio

import pytest

from interpreter import Client
from tests.support.server import TOKEN

pytestmark = pytest.mark.in_memory
RISKY = "import os; os.remove(target)"


@pytest.fixture
async def box(tenant):
    await tenant.set_policy(approve=["remove"])
    box = await tenant.box()
    await box.text("target = 'one'; open('one', 'w').close(); open('two', 'w').close()")
    return box


async def preview_of(api, held):
    return (await api.request("GET", f"/v1/approvals/{held['approval']['id']}")).expect(200)["preview"]


async def decide(api, held, verb, **body):
    return await api.request("POST", f"/v1/approvals/{held['approval']['id']}/{verb}", body)


CHANGES = {
    "a cell": lambda box: box.run("1"),
    "a command": lambda box: box.command("true"),
    "an upload": lambda box: box.upload("new", b""),
    "a deletion": lambda box: box.file("DELETE", "two"),
}


@pytest.mark.parametrize("change", CHANGES)
async def test_a_change_makes_the_preview_stale_and_an_approval_of_it_is_refused(api, box, change):
    preview = await preview_of(api, held := await box.run(RISKY))
    assert (preview["is_stale"], preview["files_complete"]) == (False, True)
    await CHANGES[change](box)
    assert (await preview_of(api, held))["is_stale"]
    assert (await decide(api, held, "approve", preview_id=preview["id"])).refusal == (409, "preview_stale")
    assert (await decide(api, held, "reject", preview_id=preview["id"])).json["status"] == "rejected"


async def test_looking_sleeping_and_a_new_server_leave_it_as_it_was(server, api, box):
    preview = await preview_of(api, held := await box.run(RISKY))
    await preview_of(api, await box.run("import os; os.remove('two')"))
    await box.run("target = 'two'", dry_run=True)
    await box.download("one")
    await box.get("/variables")
    await box.fork()
    await box.post("/hibernate")
    await server.restart()
    await box.post("/resume")
    assert await preview_of(api, held) == preview

    await box.text("target = 'two'")
    await server.restart()
    assert await preview_of(api, held) == preview | {"is_stale": True}


async def test_a_stale_preview_is_made_again_and_only_the_new_one_can_be_approved(server, api, box):
    old = await preview_of(api, held := await box.run(RISKY))
    await box.text("target = 'two'")
    with Client(server.url, TOKEN) as client:
        new = (await asyncio.to_thread(client.admin.renew_preview, held["approval"]["id"])).preview
        assert ([file.path for file in new.files], new.is_stale) == (["two"], False)
        assert (await decide(api, held, "approve", preview_id=old["id"])).refusal == (409, "preview_stale")
        await asyncio.to_thread(client.admin.approve, held["approval"]["id"], preview_id=new.id)
    assert (await box.wait(held))["files"] == [file.model_dump() for file in new.files]


async def test_a_dry_run_whose_copy_is_lost_does_not_claim_to_know_the_files(server, api, box):
    before = set(server.backend.sandboxes)
    running = server.backend.hold("job_end")
    held = await box.run(RISKY)
    await running.reached()
    [copy] = set(server.backend.sandboxes) - before
    server.backend.sandboxes[copy].kill()
    running.release()
    preview = await preview_of(api, held)
    assert (preview["status"], preview["files"], preview["files_complete"]) == ("killed", [], False)
    assert "More may change than are listed" in " ".join(preview["unchecked"])


async def test_the_notebook_and_the_audit_log_give_the_order_run(api, tenant, box):
    held = await box.run(RISKY)
    await box.text("target = 'two'")
    assert [job["id"] for job in (await box.get("/executions?unfinished=true"))["items"]] == [held["id"]]
    await decide(api, held, "approve")
    await box.wait(held)
    await box.text("'last'")
    in_order = [cell["source"] for cell in (await box.get("/notebook"))["cells"]]
    assert in_order[1:] == ["target = 'two'", RISKY, "'last'"]
    code = {record["execution_id"]: record["code"] for record in await tenant.audit("execution_requested")}
    ends = sorted(await tenant.audit("execution_finished"), key=lambda record: record["started_at"])
    assert [code[record["execution_id"]] for record in ends] == in_order
