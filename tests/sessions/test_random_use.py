"""A real server under random, overlapping use: sessions keep to their state machine, and nothing hangs."""

import asyncio
import tempfile
from pathlib import Path

from hypothesis import given, settings
from hypothesis import strategies as st

from interpreter.models import UNFINISHED
from interpreter.sandbox.contract import SandboxError
from tests.fakes.clock import movable_clock
from tests.fakes.server import MemoryServer
from tests.support.client import connect

SLEEP = "import time; time.sleep(3)"
REQUESTS = {
    "cell": ("POST", "/executions", {"code": SLEEP}),
    "second kernel's cell": ("POST", "/executions", {"code": "sleep 3", "language": "bash"}),
    "dry run": ("POST", "/executions", {"code": SLEEP, "dry_run": True}),
    "rollback": ("POST", "/executions", {"code": f"{SLEEP}; 1 / 0", "rollback_on_error": True}),
    "command": ("POST", "/commands", {"argv": ["sleep", "3"]}),
    "files": ("GET", "/files", None),
    "hibernate": ("POST", "/hibernate", None),
    "resume": ("POST", "/resume", None),
    "fork": ("POST", "/fork", {}),
    "snapshot": ("POST", "/snapshots", {}),
    "interrupt": ("POST", "/interrupt", None),
    "restart": ("POST", "/restart", None),
}
POINTS = ["start", "restore", "checkpoint", "pack", "before_save", "execute", "job_end", "restart_kernel"]
steps = st.one_of(
    st.tuples(st.just("request"), st.sampled_from(sorted(REQUESTS))),
    st.tuples(st.just("request"), st.sampled_from(["hibernate", "cell", "rollback"])),
    st.tuples(st.just("hold"), st.sampled_from(POINTS)),
    st.tuples(st.just("fail"), st.sampled_from(POINTS[:3])),
    st.tuples(st.just("wait"), st.sampled_from([1, 4, 25])),
    st.tuples(st.sampled_from(["release", "kill", "hang up", "delete kernel", "stop", "crash"]), st.none()),
)


async def take_step(kind, detail, server, box, clock, requests):
    def send(*request):
        requests.append(asyncio.create_task(box.request(*request)))

    if kind == "request":
        send(*REQUESTS[detail])
    elif kind == "hold":
        server.backend.hold(detail)
    elif kind == "fail":
        server.backend.fail(detail, SandboxError("it failed"))
    elif kind == "wait":
        await clock.advance(detail)
    elif kind == "release":
        server.backend.release_all()
    elif kind == "kill":
        for sandbox in server.sandboxes():
            sandbox.kill()
    elif kind == "hang up" and requests:
        requests.pop().cancel()
    elif kind == "delete kernel":
        for kernel in (await box.get("/kernels"))["items"][1:]:
            send("DELETE", f"/kernels/{kernel['id']}")
    elif kind in ("stop", "crash"):
        server.backend.release_all()
        while requests:
            requests.pop().cancel()
        stopping = asyncio.create_task(server.stop() if kind == "stop" else server.crash())
        # A shutdown's own waits are timers, which would otherwise take real time.
        while not stopping.done():
            await asyncio.wait([stopping], timeout=0.01)
            clock.leap(0.2)
        stopping.result()
        await server.start()
    await clock.settle()


async def play(folder, saves_memory, script):
    with movable_clock() as clock:
        async with MemoryServer(folder, clock, saves_memory) as server, connect(server) as api:
            box, requests = await api.create(), []
            for kind, detail in script:
                await take_step(kind, detail, server, box, clock, requests)
            server.backend.release_all()
            await clock.advance(120)

            assert [request for request in requests if not request.done()] == []
            assert [request.result().body for request in requests if request.result().status == 500] == []
            for path in ("/executions", "/commands"):
                assert [job for job in (await box.get(path))["items"] if job["status"] in UNFINISHED] == []
            events = await box.events()
            assert [event["seq"] for event in events] == list(range(1, len(events) + 1))
            assert (await box.run("1"))["status"] == "ok"
            sessions = (await api.request("GET", "/v1/sessions")).expect(200)["items"]
            assert [session["id"] for session in sessions if session["busy"]] == []
            awake = [session for session in sessions if session["state"] == "running"]
            assert len(server.sandboxes()) <= len(awake)
            # Any other error, such as a transition that the table lacks, fails the test as the server stops.
            if any("could not start" in line for line in server.errors()):
                server.expect_error("could not start")


@settings(max_examples=25)
@given(st.sampled_from([True, True, True, False]), st.lists(steps, min_size=4, max_size=14))
def test_any_mix_of_requests_faults_and_restarts_ends_with_every_job_ended(saves_memory, script):
    with tempfile.TemporaryDirectory() as folder:
        asyncio.run(play(Path(folder), saves_memory, script))
