import asyncio
from contextlib import AsyncExitStack

import aiohttp
import pytest

from tests.support.client import SSE, ending, eventually, printed, server_sent


@pytest.mark.in_memory
async def test_a_name_gets_one_session_however_many_ask(api):
    body = {"name": "chat 7 <春>", "limits": {"memory_mb": 256}, "metadata": {"user": "a"}}
    responses = await asyncio.gather(*(api.request("POST", "/v1/sessions", body) for _ in range(4)))
    assert sorted(response.status for response in responses) == [200, 200, 200, 201]
    [session_id] = {response.json["id"] for response in responses}

    path = "/v1/sessions/chat%207%20%3C%E6%98%A5%3E"
    session = (await api.request("GET", path)).json
    assert (session["id"], session["state"], session["busy"], session["metadata"]) == (
        session_id,
        "running",
        False,
        {"user": "a"},
    )
    assert session["limits"] == {
        "memory_mb": 256,
        "cpus": 1,
        "pids": 256,
        "disk_mb": 512,
        "execution_timeout_s": 300,
        "ttl_s": None,
    }
    conflict = await api.request("POST", "/v1/sessions", {**body, "limits": {"memory_mb": 512}})
    assert conflict.refusal == (409, "session_conflict")
    assert "256, not 512" in conflict.message

    assert (await api.request("DELETE", path)).status == 204
    for gone in (path, f"/v1/sessions/{session_id}"):
        assert (await api.request("GET", gone)).refusal == (404, "session_not_found")


async def test_sessions_share_nothing_and_are_listed_in_pages(api, box, shared):
    await box.text("only_here = 1; open('/tmp/only-here', 'w').close()")
    assert (
        await shared.text("import os; 'only_here' in dir(), os.path.exists('/tmp/only-here')")
        == "(False, False)"
    )
    assert await box.text("import random; random.random()") != await shared.text(
        "import random; random.random()"
    )
    listed, cursor = [], "0"
    while cursor:
        page = (await api.request("GET", f"/v1/sessions?limit=1&after={cursor}")).json
        listed, cursor = listed + [session["id"] for session in page["items"]], page["next"]
    assert len(listed) == len(set(listed))
    assert {box.id, shared.id} <= set(listed)
    newest = (await api.request("GET", "/v1/sessions?order=newest&limit=1")).json
    rest = (await api.request("GET", f"/v1/sessions?order=newest&after={newest['next']}")).json
    assert [session["id"] for session in newest["items"] + rest["items"]] == listed[::-1]


@pytest.mark.in_memory
async def test_ended_sessions_are_listed_in_either_order(tenant):
    api = await tenant.client()
    ended = [(await api.request("POST", "/v1/run", {"code": "", "ephemeral": n == 1})).json for n in range(3)]

    async def listed(order):
        found, query = [], ""
        while query is not None:
            page = (await api.request("GET", f"/v1/sessions?state=closed&limit=1&order={order}{query}")).json
            found, query = found + [s["id"] for s in page["items"]], page["next"] and f"&after={page['next']}"
        return len(found) == len(ended) and found

    assert await eventually(lambda: listed("oldest")) == [run["session_id"] for run in ended]
    assert await listed("newest") == [run["session_id"] for run in reversed(ended)]


async def test_looking_at_a_session_need_not_count_as_use(box):
    await box.text("k = 7")
    before = await box.get("?usage=true")
    assert before["last_seq"] == (await box.events())[-1]["seq"]
    assert 20 < before["usage"]["memory_mb"] < 512
    assert (await box.get("/variables?wake=false"))["items"][0]["name"] == "k"
    assert (await box.get())["last_activity"] == before["last_activity"]
    await box.post("/hibernate")
    for path in ("/variables?wake=false", "/files?wake=false"):
        assert (await box.request("GET", path)).refusal == (409, "session_hibernated")
    assert (await box.get("?usage=true"))["usage"] is None


async def test_environment_folders_and_thread_counts(api):
    box = await api.create(env={"GREETING": "$(hi) 'é'"}, limits={"cpus": 1.5})
    assert await box.text("import os; print(os.environ['GREETING'])") == "$(hi) 'é'"
    assert (
        await box.text(
            "{os.path.realpath(p) for p in ('.', '/mnt/data', '/home/user', os.path.expanduser('~'))}"
        )
        == "{'/workspace'}"
    )
    threads = "import numpy, threadpoolctl; {pool['num_threads'] for pool in threadpoolctl.threadpool_info()}"
    assert await box.text(threads) == "{2}"
    await box.request("DELETE")


async def test_the_default_image_has_what_it_promises(box):
    modules = (
        "pip numpy pandas scipy matplotlib seaborn plotly sklearn statsmodels.api sympy PIL pyarrow "
        "openpyxl xlsxwriter docx pypdf requests tqdm ipywidgets"
    )
    assert await box.text(f"import {', '.join(modules.split())}") == "[No output]"
    assert await box.text("import os; os.path.exists(pandas.__cached__)") == "True"
    assert (
        await box.text("import threadpoolctl; {p['num_threads'] for p in threadpoolctl.threadpool_info()}")
        == "{1}"
    )
    tools = await box.command(
        "bash", "-ec", "git init -q r; curl --version; pip --version; tqdm --version; awk 1 /dev/null"
    )
    assert tools["exit_code"] == 0, tools["stderr"]


@pytest.mark.in_memory
async def test_history_is_paged_in_order(box):
    ids = [(await box.run(f"{n}"))["id"] for n in range(3)]
    await box.command("true")
    first = await box.get("/executions?limit=2")
    second = await box.get(f"/executions?limit=2&after={first['next']}")
    assert [execution["id"] for execution in first["items"] + second["items"]] == ids
    assert (second["next"], second["items"][0]["text"], second["items"][0]["execution_count"]) == (
        None,
        "2",
        3,
    )


@pytest.mark.quick
async def test_an_idempotency_key_runs_once(box):
    async def send(code, **fields):
        return await box.request(
            "POST", "/executions", {"code": code, **fields}, headers={"Idempotency-Key": "k"}
        )

    await box.text("n = 0")
    responses = [*await asyncio.gather(*(send("n += 1") for _ in range(5))), await send("n += 1", wait=False)]
    assert len({response.json["id"] for response in responses}) == 1
    assert (await send("n += 2")).refusal == (409, "idempotency_conflict")
    assert await box.text("n") == "1"


async def test_bash_is_stateful_and_shares_the_workspace(box):
    await box.text('x=5; greet() { echo "hi $1"; }; mkdir sub; cd sub; PS1=noise; set -e', language="bash")
    failed = await box.run("false; greet $x > out; echo oops >&2; (exit 4)", language="bash")
    assert (failed["status"], failed["error"]["evalue"], failed["text"].split("\n")[0]) == (
        "error",
        "4",
        "oops",
    )
    assert await box.text("open('sub/out').read()") == "'hi 5\\n'"
    assert (await box.run("if then 'unclosed", language="bash"))["status"] == "error"
    assert await box.text("cat <<END\n$PWD !x\nEND", language="sh") == "/workspace/sub !x"
    variables = await box.get(f"/variables?kernel_id={failed['kernel_id']}")
    assert variables["items"] == [{"name": "x", "type": "string", "preview": "5"}]

    exited = await box.run("exit 3", language="bash")
    assert ending(exited) == ("killed", "kernel_exited", True)
    assert "code 3" in exited["text"]
    assert await box.text("echo [$x]", language="bash") == "[]"


async def test_more_kernels_have_their_own_variables_and_queues(box):
    second = (await box.request("POST", "/kernels", {"language": "python3"})).expect(201)
    assert [kernel["id"] for kernel in (await box.get("/kernels"))["items"]] == [box.id, second["id"]]
    blocked = await box.begin("k = 1; import time; time.sleep(600)")
    assert await box.text("'k' in dir()", kernel_id=second["id"]) == "False"
    mismatch = await box.request(
        "POST", "/executions", {"code": "", "kernel_id": second["id"], "language": "bash"}
    )
    assert mismatch.refusal == (400, "language_mismatch")

    for action in ("/interrupt", "/restart"):
        assert (await box.request("POST", action, {"kernel_id": second["id"]})).expect(200)["busy"]
    doomed = await box.begin("import time; time.sleep(600)", kernel_id=second["id"])
    assert (await box.request("DELETE", f"/kernels/{second['id']}")).status == 204
    assert (await box.wait(doomed))["status"] == "interrupted"
    assert (await box.command("pgrep", "-cf", "python_kernel"))["stdout"] == "1\n"
    assert (await box.request("DELETE", f"/kernels/{box.id}")).refusal == (409, "first_kernel")
    assert (await box.get(f"/executions/{blocked['id']}"))["status"] == "running"


async def test_a_kernel_with_an_unusable_folder_is_refused_with_the_cause(box):
    await box.text("import os; os.mkdir('shut', 0); open('file', 'w').close()")
    causes = {"x" * 300: "too long", "file/x": "Not a directory", "shut": "Permission denied"}
    for cwd, cause in causes.items():
        refused = await box.request("POST", "/kernels", {"cwd": cwd})
        assert refused.refusal == (400, "invalid_path")
        assert cause in refused.message
    assert await box.text("6 * 7") == "42"


async def test_variables_are_listed_without_running_user_code(box):
    code = """
import pandas as pd, time
class Trap:
    def __repr__(self): open('sprung', 'w'); return 'trap'
n, words, frame, traps = 3, 'x' * 999, pd.DataFrame({'a': [1, 2]}), {'k': [Trap()] * 9}
total = frame.a.sum()"""
    await box.text(code)
    await box.begin("time.sleep(600)")
    variables = {
        item["name"]: (item["type"], item["preview"]) for item in (await box.get("/variables"))["items"]
    }
    assert variables.keys() == {"pd", "time", "Trap", "n", "words", "frame", "traps", "total"}
    assert (variables["n"], variables["total"]) == (("int", "3"), ("int64", "3"))
    assert variables["frame"] == ("DataFrame", "<DataFrame of shape (2, 1)>")
    assert variables["traps"][1].endswith("<Trap>, ... 9 items]}")
    assert len(variables["words"][1]) < 100
    assert (await box.get("/files"))["items"] == []


async def test_run_uses_a_fresh_sandbox_and_destroys_it(server, api):
    before = {sandbox.id for sandbox in server.sandboxes()}
    body, keyed = (
        {"code": "echo $A $RANDOM$RANDOM", "language": "bash", "env": {"A": "a"}},
        {"Idempotency-Key": "run"},
    )
    first, second = await asyncio.gather(
        *(api.request("POST", "/v1/run", body, headers=keyed) for _ in range(2))
    )
    assert first.expect(200)["text"].startswith("a ")
    await eventually(lambda: {sandbox.id for sandbox in server.sandboxes()} <= before)
    assert first.json == second.json == (await api.request("POST", "/v1/run", body, headers=keyed)).json
    assert (await api.request("POST", "/v1/run", {"code": "2"}, headers=keyed)).status == 409

    async with api.http.post(api.url("/v1/run"), json={"code": "print(1); 1/0"}, headers=SSE) as response:
        events = [event async for event in server_sent(response)]
    assert (printed(events), events[-1]["status"]) == ("1\n", "error")


@pytest.mark.in_memory
async def test_subscribers_are_limited_and_freed(box):
    async with AsyncExitStack() as sockets:
        for _ in range(64):
            await sockets.enter_async_context(box.socket())
        with pytest.raises(aiohttp.WSServerHandshakeError, match="429"):
            await box.socket()
        assert (await box.request("GET", "/events", headers=SSE)).refusal == (429, "too_many_subscribers")

    async def has_room():
        async with box.stream("GET", "/events") as response:
            return response.status == 200

    await eventually(has_room)


async def test_no_call_depth_makes_the_kernel_map_memory_for_each_call(shared):
    code = """
def size(): return int(open('/proc/self/statm').read().split()[0])
def growth(depth): return growth(depth - 1) if depth else size()
growth(800); growth(800) - growth(0)"""
    assert await shared.text(code) == "0"


async def test_a_cells_env_is_gone_after_it_in_bash_too(shared):
    await shared.text("export KEPT='it'\\''s'", language="bash")
    env = {"KEPT": "a b", "ONCE": "$(x)\n"}
    assert await shared.text('printenv KEPT; echo "${ONCE@Q}"', language="bash", env=env) == "a b\n$'$(x)\\n'"
    assert await shared.text('printenv KEPT; echo "${ONCE-gone}"', language="bash") == "it's\ngone"


async def test_an_idle_kernel_completes_code_and_a_mask_holds_there_too(tenant):
    await tenant.set_policy(mask=["email"])
    box = await tenant.box()
    await box.text("people = {'ann@example.com': 1, 'anyone': 2}")
    found = await box.post("/completions", code="'😀'; people['an]", cursor_pos=15)
    assert found == {"matches": ["anyone"], "cursor_start": 13, "cursor_end": 15}
    await box.post("/hibernate")
    assert (await box.post("/completions", code="peop"))["matches"] == ["people"]
    await box.run("import time; time.sleep(600)", wait=False)
    assert (await box.request("POST", "/completions", {"code": ""})).refusal == (409, "kernel_busy")
