"""Batches with `reuse_sandboxes`."""

import pytest

from tests.batches.test_restarts import times_requested
from tests.fakes.holds import Refusal
from tests.support.batches import SLEEP, body_of, has_running, submit
from tests.support.client import printed

TRACES = """
import os, sys
print("x" in dir(), "X" in os.environ, os.getcwd(), os.listdir("."), os.path.exists("/tmp/d"), [*sys.stdin])
x = os.environ["X"] = "x"
os.makedirs("/tmp/d/e"); open("/tmp/d/e/f", "w").close(); open("g", "w").close(); os.chdir("/tmp")
"""
NONE_LEFT = "False False /workspace [] False []\n"
POOL = """
import multiprocessing as m
def f(n): return 2 * n
if __name__ == "__main__":
    with m.Pool(2) as pool: print(pool.map(f, [1, 2]))
"""
LEAVE_PROCESS = "import subprocess; subprocess.Popen(['setsid', 'sleep', '600'])"
LEAVE_SOCKET = """
import socket
server = socket.create_server(("127.0.0.1", 8000))
client = socket.create_connection(("127.0.0.1", 8000))
server.accept()[0].close()
"""
# Each with its status, what its text has, and whether the next run gets its sandbox.
PROGRAMS = [
    ("input()", "error", "EOFError", True),
    ("raise SystemExit(3)", "error", "Exit status 3", True),
    ("import ctypes; ctypes.string_at(0)", "error", "Exit status -11", True),
    ("def f(:", "error", "SyntaxError", True),
    ("print('é')", "ok", "é", True),
    (POOL, "ok", "[2, 4]", True),
    ("import os; os.set_blocking(1, False)", "ok", "", True),
    ("print('x' * 500_000)", "ok", "xxx", True),
    (LEAVE_SOCKET, "ok", "", False),
    ("import os; os.chmod('/tmp/.config', 0o777)", "ok", "", False),
    ("import os; os.mkdir('shut'); open('shut/a', 'w').close(); os.chmod('shut', 0)", "ok", "", False),
    ("for n in range(600): open(str(n), 'w').close()", "ok", "", False),
    ("import os; os.kill(os.getppid(), 9)", "killed", "", False),
    ({"code": "print('begun')\nwhile True: pass", "timeout_s": 3}, "timeout", "begun", False),
    ("b = b'x' * 2**32", "error", "memory", False),
]


def sessions_of(results):
    """Number the sandboxes that runs had, in order of first use."""
    ids = [result["session_id"] for result in results]
    return [[*dict.fromkeys(ids)].index(session_id) for session_id in ids]


@pytest.fixture
async def one_at_a_time(own_server):
    return await own_server(batch_concurrency=1)


@pytest.mark.every_backend
@pytest.mark.thorough(on="docker")
async def test_a_run_finds_nothing_of_the_one_before_it(one_at_a_time):
    code = "import helper; open('out', 'w').write(helper.WORD); 1 / 0"
    with_files = {
        "code": code,
        "files": {"helper.py": "V09SRD0nYSc="},
        "stdin": "unread",
        "fetch_files": ["out"],
    }
    runs = [TRACES, with_files, TRACES, LEAVE_PROCESS, TRACES]
    results = await (await submit(one_at_a_time, runs, reuse_sandboxes=True)).results()
    assert [printed(result["outputs"]) for result in results[::2]] == [NONE_LEFT] * 3, results
    assert (results[1]["status"], results[1]["fetched_files"]) == ("error", {"out": "YQ=="})
    assert "ZeroDivisionError" in printed(results[1]["outputs"], "stderr")
    assert sessions_of(results) == [0, 0, 0, 0, 1]
    assert (await one_at_a_time.request("GET", "/v1/sessions")).json["items"] == []


@pytest.mark.thorough
async def test_a_sandbox_is_given_up_after_whatever_cannot_be_undone(one_at_a_time):
    runs = [*(run for run, *_ in PROGRAMS), TRACES]
    *results, last = await (await submit(one_at_a_time, runs, reuse_sandboxes=True)).results()
    sessions = sessions_of([*results, last])
    for number, (_, status, told, is_kept) in enumerate(PROGRAMS):
        found = results[number]
        seen = found["status"], told in found["text"], sessions[number] == sessions[number + 1]
        assert seen == (status, True, is_kept), (found["code"], found["text"][:1000])
    assert printed(last["outputs"]) == NONE_LEFT


@pytest.mark.in_memory
async def test_only_like_runs_of_one_batch_share_a_sandbox(one_at_a_time):
    other_env = {"code": "1", "env": {"A": "b"}}
    batches = [["1", {"code": "2", "metadata": {"n": 2}}, other_env, other_env, "3"], ["4"]]
    results = [await (await submit(one_at_a_time, runs, reuse_sandboxes=True)).results() for runs in batches]
    results.append(await (await submit(one_at_a_time, ["5", "6"])).results())
    assert sessions_of([result for page in results for result in page]) == [0, 0, 1, 1, 2, 3, 4, 5]
    await one_at_a_time.server.assert_tidy()
    body = body_of(["1", {"code": "true", "language": "bash"}], reuse_sandboxes=True)
    assert "runs.1: It is not Python" in (await one_at_a_time.request("POST", "/v1/batches", body)).message


@pytest.mark.in_memory
@pytest.mark.parametrize("call", ["note_baseline", "reset"])
async def test_a_sandbox_that_cannot_be_reset_is_given_up(one_at_a_time, call):
    one_at_a_time.server.backend.hold(call).fail(Refusal("not_reusable", "no"))
    results = await (await submit(one_at_a_time, ["1"] * 3, reuse_sandboxes=True)).results()
    assert (sessions_of(results), {result["status"] for result in results}) == ([0, 1, 1], {"ok"})


@pytest.mark.in_memory
@pytest.mark.parametrize("point", ["note_baseline", "write_file", "execute", "job_end", "reset"])
async def test_a_crash_repeats_nothing_and_leaves_no_sandbox(one_at_a_time, point):
    server = one_at_a_time.server
    held = server.backend.hold(point)
    runs = [{"code": f"print({number})", "files": {"a": ""}} for number in range(3)]
    batch = await submit(one_at_a_time, runs, reuse_sandboxes=True)
    await held.reached()
    await server.crash()
    held.release()
    await server.start()
    assert (await batch.printed(), times_requested(server)) == (["0\n", "1\n", "2\n"], [1, 1, 1])
    await server.assert_tidy()


@pytest.mark.in_memory
async def test_a_shutdown_and_a_cancellation_reach_a_run_in_a_reused_sandbox(one_at_a_time, clock):
    batch = await submit(one_at_a_time, ["0", f"{SLEEP}; 1", "2", f"{SLEEP}; 3", "4"], reuse_sandboxes=True)
    await batch.has_counts(ok=1, running=1, queued=3)
    await has_running(one_at_a_time, 1)
    await one_at_a_time.server.restart()
    await clock.advance(101)
    await batch.has_counts(ok=3, running=1, queued=1)
    await has_running(one_at_a_time, 1)
    assert (await batch.cancel())["counts"] == {"ok": 3, "cancelled": 2}
    assert sessions_of((await batch.results())[:4]) == [0, 0, 1, 1]
    await one_at_a_time.server.assert_tidy()
