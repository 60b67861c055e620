"""With SandboxFusion's own SDK, and with the request that verl sends."""

import asyncio
import base64

import pytest

from interpreter.common import limits
from interpreter.errors import TooMany
from interpreter.sessions.run_queue import RunQueue
from tests.support.client import eventually
from tests.support.server import TOKEN


@pytest.fixture
def run(api):
    from sandbox_fusion import RunCodeRequest, run_code

    def run(code, language="python", **fields):
        request = RunCodeRequest(code=code, language=language, **{"run_timeout": 60, **fields})
        return run_code(request, f"{api.server.url}/t/{TOKEN}", max_attempts=1)

    return run


def as_verl(code, stdin="", **fields):
    common = {"compile_timeout": 60, "run_timeout": 60, "memory_limit_MB": 1024, "language": "python"}
    return {**common, "code": code, "stdin": stdin, "files": {}, "fetch_files": [], **fields}


@pytest.mark.quick
def test_a_script_has_real_stdin_files_and_a_sandbox_of_its_own(run):
    done = run(
        "import sys, lib.helper\nif __name__ == '__main__': open('out', 'wb').write(b'\\xff')\n"
        "print(lib.helper.N + int(input()), sys.stdin.read())",
        stdin="2\né",
        files={"lib/helper.py": base64.encodebytes(b"N = 40" + b" " * 100).decode(), "skipped": None},
        fetch_files=["out", "missing", "lib"],
    )
    assert (done.status, done.run_result.stdout, done.files) == ("Success", "42 é\n", {"out": "/w=="})
    failed = run("\ufeffls out\r\nexit 3\r\n", "bash")
    assert (failed.status, failed.run_result.status, failed.run_result.return_code) == (
        "Failed",
        "Finished",
        3,
    )
    assert "No such file" in failed.run_result.stderr


def test_a_timeout_is_told_from_a_failure(run):
    done = run("sleep 600", "bash", run_timeout=0.5)
    assert (done.status, done.run_result.status, done.run_result.return_code) == (
        "Failed",
        "TimeLimitExceeded",
        None,
    )


async def test_large_input_and_output_are_whole_and_verls_memory_limit_holds(api):
    code = "import sys; sys.stdout.write(sys.stdin.read()[:1_500_000]); bytearray(300 << 20)"
    stdin = "".join(f"{n}\n" for n in range(800_000))
    result = (await api.request("POST", "/run_code", as_verl(code, stdin, memory_limit_MB=256))).json[
        "run_result"
    ]
    assert result["stdout"] == stdin[:1_500_000]
    assert (result["return_code"], result["stderr"].splitlines()[-1]) == (1, "MemoryError")


@pytest.mark.parametrize(
    ("fields", "told"),
    [
        ({"language": "rust"}, "It runs python, bash, c, cpp, nodejs"),
        ({"language": "cpp"}, "'default' cannot run cpp: it has no g++ or c++ or clang++"),
        ({"language": "JavaScript"}, "cannot run nodejs: it has no node or deno"),
        ({"code": None}, "code:"),
        ({"files": {"a": "not base64!"}}, "files.a:"),
        ({"memory_limit_MB": 10**6}, "max_memory_mb"),
    ],
)
async def test_a_bad_request_is_a_sandbox_error_with_its_cause(api, fields, told):
    answer = (await api.request("POST", "/run_code", as_verl("") | fields)).expect(200)
    assert (answer["status"], told in answer["message"]) == ("SandboxError", True)


@pytest.mark.in_memory
async def test_guards_see_stdin_that_is_too_large_for_a_pipe(tenant):
    await tenant.set_policy(deny=["forbidden"])
    request = as_verl("1", "x" * limits.MAX_STDIN_BYTES + " forbidden")
    answer = (await (await tenant.client()).request("POST", "/run_code", request)).expect(200)
    assert (answer["status"], "deny[0]" in answer["message"]) == ("Failed", True)


async def test_a_crowd_waits_its_turn_and_a_shutdown_is_no_verdict(own_server):
    api = await own_server(max_sessions=1, admission_wait_s=0, run_code_concurrency=2)
    asked = [api.request("POST", "/run_code", as_verl("print(input())", str(n))) for n in range(3)]
    assert [reply.expect(200)["run_result"]["stdout"] for reply in await asyncio.gather(*asked)] == [
        "0\n",
        "1\n",
        "2\n",
    ]
    assert (await api.request("GET", "/v1/sessions")).json["items"] == []

    async def is_running():
        return any(found["busy"] for found in (await api.request("GET", "/v1/sessions")).json["items"])

    cut_off = asyncio.create_task(api.request("POST", "/run_code", as_verl("sleep 600", language="bash")))
    await eventually(is_running)
    await asyncio.to_thread(api.server.stop)
    assert (await cut_off).expect(504)["status"] == "SandboxError"


async def test_the_queue_is_fair_and_has_limits():
    queue, order = RunQueue(1), []

    async def take_turn(name, held_bytes=0, within_s=60):
        async with queue.slot("default", held_bytes, within_s):
            order.append(name)

    async with queue.slot("default", 0, 60):
        waiting = [
            asyncio.create_task(take_turn(name, limits.MAX_QUEUED_SCRIPT_BYTES // 3)) for name in "abc"
        ]
        await asyncio.sleep(0)
        with pytest.raises(TooMany, match="full"):
            await take_turn("too large", 3)
        with pytest.raises(TooMany, match="turn did not come"):
            await take_turn("impatient", 0, 0.01)
        waiting[1].cancel()
    await asyncio.wait(waiting)
    await take_turn("d", limits.MAX_QUEUED_SCRIPT_BYTES)
    assert order == ["a", "c", "d"]
