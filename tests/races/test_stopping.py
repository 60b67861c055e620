"""A cell, held at every step from its queue to its end, meets a stop or the loss of its sandbox."""

import asyncio

import pytest

from tests.support.client import ending

pytestmark = pytest.mark.in_memory

STOPS = pytest.mark.parametrize(
    ("path", "status"),
    [("/interrupt", "interrupted"), ("/executions/{id}/cancel", "cancelled")],
    ids=["interrupt", "cancel"],
)


async def stop_at(step, path, server, box, clock):
    """The result of a cell that sets `k` to 8, if it is held at the step until a stop has come."""
    await box.text("k = 7")
    hold = server.backend.hold(step)
    cell = await box.run("k = 8", wait=False)
    await hold.reached()
    stopping = asyncio.create_task(box.post(path.format(**cell)))
    await clock.settle()
    hold.release()
    await stopping
    return await box.wait(cell)


@STOPS
async def test_a_stop_before_the_code_starts_keeps_it_from_running(server, box, clock, path, status):
    assert ending(await stop_at("job_start", path, server, box, clock)) == (status, None, False)
    assert await box.text("k") == "7"


@STOPS
async def test_a_stop_after_the_code_has_ended_changes_nothing_and_spares_the_next(
    server, box, clock, path, status
):
    assert ending(await stop_at("job_end", path, server, box, clock)) == ("ok", None, False)
    assert await box.text("k") == "8"


@STOPS
async def test_a_stop_does_not_overtake_a_cell_on_its_way_to_the_sandbox(server, box, clock, path, status):
    hold = server.backend.hold("execute")
    cell = await box.run("import time; time.sleep(600)", wait=False)
    await hold.reached()
    stopping = asyncio.create_task(box.post(path.format(**cell)))
    await clock.settle()
    hold.release()
    await stopping
    assert ending(await box.wait(cell)) == (status, None, False)


@STOPS
async def test_a_stop_does_not_wait_for_a_kernel_that_is_starting(server, box, path, status):
    hold = server.backend.hold("kernel_launch")
    cell = await box.run("touch ran", language="bash", wait=False)
    await hold.reached()
    await box.post(path.format(**cell))
    assert ending(await box.wait(cell)) == (status, None, False)
    hold.release()
    assert await box.text("ls; echo end", language="bash") == "end"


async def test_a_cell_that_is_cancelled_while_it_waits_for_a_save_never_runs(server, box):
    await box.text("k = 7")
    hold = server.backend.hold("checkpoint")
    hibernating = await hold.reached_by(box.post("/hibernate"))
    cell = await box.run("k = 8", wait=False)
    cancelled = await box.post(f"/executions/{cell['id']}/cancel")
    assert (cancelled["status"], cancelled["started_at"]) == ("cancelled", None)
    hold.release()
    await hibernating
    assert await box.text("k") == "7"


@pytest.mark.parametrize("step", ["execute", "after execute", "job_start", "job_end"])
async def test_a_cell_whose_sandbox_dies_is_killed_and_the_next_gets_a_new_one(server, box, step):
    hold = server.backend.hold(step)
    code = "1" if step == "job_end" else "import time; time.sleep(600)"
    cell, queued = await box.run(code, wait=False), await box.run("2", wait=False)
    await hold.reached()
    server.sandbox_of(box.id).kill()
    assert ending(await box.wait(cell)) == ("killed", "sandbox_lost", True)
    result = await box.wait(queued)
    assert (ending(result), result["text"]) == (("ok", None, False), "2")


async def test_a_cell_sent_during_a_restart_runs_after_it(server, box, clock):
    await box.text("k = 7")
    hold = server.backend.hold("restart_kernel")
    restarting = await hold.reached_by(box.post("/restart"))
    cell = await box.run("'k' in dir()", wait=False)
    await clock.settle()
    assert (await box.get(f"/executions/{cell['id']}"))["status"] == "queued"
    hold.release()
    await restarting
    assert (await box.wait(cell))["text"] == "False"


async def test_a_retry_that_comes_while_its_cell_runs_joins_it(server, box, clock):
    def send():
        return box.request("POST", "/executions", {"code": "1"}, headers={"Idempotency-Key": "k"})

    hold = server.backend.hold("job_end")
    first, retry = await hold.reached_by(send()), asyncio.create_task(send())
    await clock.settle()
    hold.release()
    assert (await first).expect(200) == (await retry).expect(200)
    assert len(server.backend.calls("execute")) == 1
