"""An exception that no one expected, anywhere in the core: jobs end, waiters wake, and loops go on."""

import asyncio

import pytest

from interpreter import AsyncClient
from interpreter.sandbox.supervisor import Supervisor
from interpreter.sessions import notes
from interpreter.sessions.copier import Copier
from interpreter.sessions.enforcement.approvals import Approvals
from interpreter.sessions.enforcement.screening import Screener
from interpreter.sessions.execution.previews import Previews
from interpreter.sessions.jobs.executions import Execution
from interpreter.sessions.jobs.job import Job
from interpreter.sessions.lifetime.idle import IdleTracker
from interpreter.sessions.provisioning.admission import Admission
from interpreter.sessions.provisioning.checkpoint_store import CheckpointStore
from interpreter.sessions.provisioning.pool import Pool
from interpreter.sessions.results import text
from interpreter.sessions.state.record import SessionRecord
from interpreter.store.queries import Store
from tests.support.client import connect, ending, eventually
from tests.support.server import TOKEN

pytestmark = pytest.mark.in_memory
SLEEP = "import time; time.sleep(600)"


class Surprise(Exception):
    pass


@pytest.fixture
def surprise(monkeypatch):
    """Makes a function raise, once or until `monkeypatch.undo()`."""

    def install(owner, name, *, once=True):
        real = getattr(owner, name)

        def fail(*_, **__):
            if once:
                monkeypatch.setattr(owner, name, real)
            raise Surprise(name)

        monkeypatch.setattr(owner, name, fail)

    return install


async def readiness(server):
    async with connect(server, token=None) as anyone:
        response = await anyone.request("GET", "/readyz")
    return response.status, response.json


async def is_unharmed(box):
    return not (await box.get())["busy"] and await box.text("kept") == "7"


async def test_deleting_a_kernel_whose_cell_is_stored_but_not_sent_ends_both(server, box, clock, monkeypatch):
    kernel = await box.post("/kernels", language="python")
    write, is_writing, may_write = Store.write, asyncio.Event(), asyncio.Event()

    async def slow_write(self, session, jobs, *rest):
        if any('"running"' in job.document for job in jobs):
            is_writing.set()
            await may_write.wait()
        await write(self, session, jobs, *rest)

    monkeypatch.setattr(Store, "write", slow_write)
    sending = asyncio.create_task(box.run(SLEEP, kernel_id=kernel["id"], wait=False))
    await is_writing.wait()
    deleting = asyncio.create_task(box.request("DELETE", f"/kernels/{kernel['id']}"))

    async def is_deleted():
        return len((await box.get("/kernels"))["items"]) == 1

    await eventually(is_deleted)
    assert server.backend.calls("execute") == []
    may_write.set()
    (await deleting).expect(204)
    assert (await box.wait(await sending))["status"] == "interrupted"
    assert not (await box.get())["busy"]
    assert list(server.sandbox_of(box.id).state.kernels) == [box.id]


@pytest.mark.parametrize(
    ("owner", "name", "options", "status"),
    [
        (Screener, "apply_verdict", {}, "cancelled"),
        (Execution, "supervisor_call", {}, "killed"),
        (Copier, "checkpoint", {"dry_run": True}, "cancelled"),
        (Copier, "checkpoint", {"rollback_on_error": True}, "cancelled"),
        (Execution, "supervisor_call", {"dry_run": True}, "killed"),
        (Execution, "supervisor_call", {"rollback_on_error": True}, "killed"),
    ],
)
async def test_a_fault_before_a_cell_is_sent_ends_it_unrun(
    server, box, surprise, owner, name, options, status
):
    await box.text("kept = 7")
    surprise(owner, name)
    result = await box.run("kept = 0", **options)
    assert (ending(result), result["notes"]) == ((status, None, False), [notes.SERVER_FAULT])
    assert await is_unharmed(box)
    server.expect_error("Surprise")


@pytest.mark.parametrize("path", ["/executions", "/commands"])
async def test_a_fault_after_a_job_is_sent_stops_it_in_the_sandbox(server, box, surprise, path):
    await box.text("kept = 7")
    surprise(Job, "mark_delivered")
    result = await box.post(
        path, **({"code": SLEEP} if path == "/executions" else {"argv": ["sleep", "600"]})
    )
    assert (ending(result), result["notes"][0]) == (("killed", None, False), notes.SERVER_FAULT)
    assert [call["job"] for call in server.backend.calls("stop")] == [result["id"]]
    assert await is_unharmed(box)
    server.expect_error("Surprise")


async def test_a_sandbox_goes_if_a_fault_leaves_code_running_in_it_that_cannot_be_stopped(
    server, box, surprise
):
    surprise(Job, "mark_delivered")
    surprise(Job, "stop_after_fault")
    lost = server.sandbox_of(box.id)
    assert ending(await box.run(SLEEP)) == ("killed", "sandbox_lost", True)
    assert await box.text("1") == "1"
    assert not lost.is_alive
    server.expect_error("Surprise")


async def test_a_result_that_cannot_be_made_costs_the_output_and_not_the_end(
    server, box, surprise, monkeypatch
):
    surprise(text, "render", once=False)
    result = await box.run("kept = 7; print('lost')")
    assert (result["status"], result["truncated"], result["outputs"]) == ("ok", True, [])
    assert result["text"] == notes.SERVER_FAULT
    assert (await box.events())[-1]["type"] == "finished"
    monkeypatch.undo()
    assert await is_unharmed(box)
    server.expect_error("Surprise")


async def test_a_fault_in_a_rollback_says_that_the_cell_stands(server, box):
    server.backend.fail("restore", Surprise())
    result = await box.run("kept = 7; 1 / 0", rollback_on_error=True)
    assert (result["status"], result["rolled_back"]) == ("error", False)
    assert "could NOT be rolled back" in result["text"]
    assert await is_unharmed(box)
    server.expect_error("Surprise")


@pytest.mark.parametrize(("owner", "name"), [(Previews, "start"), (Approvals, "wait")])
async def test_a_fault_around_an_approval_never_runs_the_code(server, tenant, surprise, owner, name):
    await tenant.set_policy(approve=["risky"])
    box = await tenant.box()
    surprise(owner, name)
    result = await box.wait(await box.run("risky = 1", wait=False))
    assert (result["status"], result["approval"]["status"]) == ("cancelled", "withdrawn")
    assert await box.text("'ris' + 'ky' in dir()") == "False"
    assert (await box.events())[-1]["type"] == "finished"
    server.expect_error("Surprise")


async def test_a_fault_in_a_wake_leaves_the_session_hibernated_and_whole(server, box):
    await box.text("kept = 7")
    await box.post("/hibernate")
    server.backend.fail("restore", Surprise())
    assert (await box.request("POST", "/resume")).status == 500
    assert (await box.get())["state"] == "hibernated"
    assert await is_unharmed(box)
    server.expect_error("Surprise")


async def test_a_fault_in_a_save_leaves_the_session_running(server, box):
    await box.text("kept = 7")
    server.backend.fail("checkpoint", Surprise())
    assert (await box.request("POST", "/hibernate")).status == 500
    assert await is_unharmed(box)
    assert (await box.post("/hibernate"))["state"] == "hibernated"
    server.expect_error("Surprise")


@pytest.mark.parametrize("sandbox_dies", [False, True])
async def test_a_hibernation_that_cannot_be_recorded_is_undone(server, box, monkeypatch, sandbox_dies):
    await box.text("kept = 7")
    write, sandbox = Store.write, server.sandbox_of(box.id)

    async def refuse_hibernation(self, session, *rest):
        if '"state":"hibernated"' not in session.document:
            return await write(self, session, *rest)
        if sandbox_dies:
            sandbox.kill()
        raise Surprise

    monkeypatch.setattr(Store, "write", refuse_hibernation)
    assert (await box.request("POST", "/hibernate")).refusal == (503, "storage_failed")
    assert (await box.get())["state"] == "running"

    async def is_ready():
        return (await readiness(server))[0] == 200

    await eventually(is_ready)
    result = await box.run("'kept' in dir()")
    assert (result["state_lost"], result["text"].split()[0]) == (sandbox_dies, str(not sandbox_dies))
    server.expect_error("Surprise")


async def test_a_fault_in_reconnecting_after_a_save_is_told_as_a_loss(server, box, surprise):
    saving = server.backend.hold("checkpoint")
    snapshot = await saving.reached_by(box.post("/snapshots"))
    surprise(Supervisor, "bind")
    saving.release()
    await snapshot
    assert ending(await box.run("1")) == ("ok", None, True)
    server.expect_error("Surprise")


async def test_one_session_that_cannot_be_saved_at_shutdown_costs_no_other_its_save(server, api):
    boxes = [await api.create(), await api.create()]
    for box in boxes:
        await box.text("kept = 7")
    server.backend.fail("checkpoint", Surprise())
    await server.restart()
    assert sorted([(await box.get())["state"] for box in boxes]) == ["hibernated", "running"]
    assert [await is_unharmed(box) for box in boxes] == [True, True]
    server.expect_error("Surprise")


@pytest.mark.parametrize(("owner", "name"), [(Store, "write"), (SessionRecord, "to_row")])
async def test_a_failing_log_writer_wakes_its_waiters_shows_at_readyz_and_loses_nothing(
    server, box, clock, surprise, monkeypatch, owner, name
):
    cell = await box.begin("kept = 7; import time; time.sleep(5); print('done')")
    waiting = asyncio.create_task(box.request("GET", f"/executions/{cell['id']}?wait=true"))
    await clock.settle()
    surprise(owner, name, once=False)
    await clock.advance(6)
    assert (await waiting).refusal == (503, "storage_failed")
    assert (await box.request("POST", "/executions", {"code": "kept = 0"})).refusal == (503, "storage_failed")
    assert (await box.request("POST", "/restart")).refusal == (503, "storage_failed")
    assert await readiness(server) == (503, {"status": "failing", "failing": ["event_log"]})

    monkeypatch.undo()
    await clock.advance(1)
    assert await readiness(server) == (200, {"status": "ready", "failing": []})
    await server.restart()
    assert (await box.wait(cell))["status"] == "ok"
    events = await box.events()
    assert [event["seq"] for event in events] == list(range(1, len(events) + 1))
    assert "done" in str(events)
    assert await is_unharmed(box)
    server.expect_error("Surprise")


@pytest.mark.parametrize(
    ("owner", "name", "loops"),
    [
        (IdleTracker, "expiry", ["idle_sessions"]),
        (Admission, "spare_bytes", ["memory_pressure", "pool"]),
        (Pool, "drop_broken", ["pool"]),
        (Store, "sweep", ["retention"]),
        (CheckpointStore, "collect", ["blob_collection"]),
        (None, "collect", ["asset_collection"]),
    ],
)
async def test_a_failing_loop_is_logged_once_shows_at_readyz_and_recovers(
    server, box, clock, surprise, monkeypatch, owner, name, loops
):
    surprise(owner or server.backend, name, once=False)
    await clock.advance(130)
    assert await readiness(server) == (503, {"status": "failing", "failing": loops})
    assert len(server.errors()) == len(loops)
    assert (await box.api.request("GET", "/healthz")).status == 200
    async with AsyncClient(server.url, TOKEN) as client:
        assert (await client.admin.ready()).failing == loops
        monkeypatch.undo()
        await clock.advance(70)
        assert (await client.admin.ready()).status == "ready"
    await clock.advance(600)
    await box.becomes(state="hibernated")
    server.expect_error("Surprise")


async def test_a_session_whose_timers_fail_keeps_no_other_from_expiring(server, api, clock, monkeypatch):
    await api.create(name="cursed")
    other, expiry = await api.create(limits={"ttl_s": 5}), IdleTracker.expiry

    def expiry_of_all_but_one(self, **options):
        if self._record.name == "cursed":
            raise Surprise
        return expiry(self, **options)

    monkeypatch.setattr(IdleTracker, "expiry", expiry_of_all_but_one)
    await clock.advance(10)
    assert (await other.get())["close_reason"] == "ttl"
    server.expect_error("Surprise")
