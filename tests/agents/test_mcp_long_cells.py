"""Progress, and cells that outlast a client's timeout, with the official Python and TypeScript clients."""

import asyncio
import io
import json
import re
from pathlib import Path

import pytest

from interpreter.client.connection import Connection
from interpreter.client.mcp_bridge import McpBridge
from interpreter.common import limits
from tests.agents.test_mcp import message, official, words
from tests.support import node
from tests.support.client import SMALL, eventually, server_sent
from tests.support.server import COMMAND, TOKEN

BOTH = {"Accept": "application/json, text/event-stream", "User-Agent": "node"}
SLOW = "import time; print('one'); time.sleep(100); print('two')"


def way_on(text):
    found = re.search(r'wait_for_output with id "(.+)" and after (\d+)', text)
    return found and {"id": found[1], "after": int(found[2])}


def rises(numbers):
    return bool(numbers) and numbers == sorted(set(numbers))


async def statuses(box):
    return [cell["status"] for cell in (await box.get("/executions"))["items"]]


@pytest.mark.parametrize(
    ("transport", "mode"),
    [
        ("http", "auto"),
        ("stdio", "legacy"),
        pytest.param("http", "legacy", marks=pytest.mark.thorough),
        pytest.param("stdio", "auto", marks=pytest.mark.thorough),
    ],
)
async def test_the_python_client_gets_progress_and_then_the_result_of_a_long_cell(
    server, shared, transport, mode
):
    from mcp import Client

    code = """
import os, time, PIL.Image
print('begun')
while not os.path.exists('/tmp/finish'): time.sleep(0.05)
os.remove('/tmp/finish'); print('done'); PIL.Image.new('1', (2, 2))"""
    progress = []

    async def on_progress(seconds, _total, text):
        progress.append((seconds, text))

    if transport == "http":
        connecting = Client(f"{server.url}/t/{TOKEN}/s/shared/mcp?wait_s=0.6", mode=mode)
    else:
        connecting = official(server, transport, mode, "", "--session=shared", "--wait-s=0.6")
    async with connecting as client:

        def call(name, arguments):
            return client.call_tool(name, arguments, progress_callback=on_progress)

        result = await call("run_code", {"code": code})
        job_id = result.meta["cellblock/execution_id"]
        assert (result.is_error, result.meta["cellblock/is_running"]) == (False, True)
        while "begun\n" not in [text for _, text in progress]:
            result = await call("wait_for_output", {"id": job_id})
        await shared.upload("/tmp/finish", b"")
        while arguments := way_on(words(result)):
            result = await call("wait_for_output", arguments)
    assert words(result).startswith("begun\ndone\n") and result.content[1].type == "image"
    assert rises([seconds for seconds, _ in progress])
    assert (await shared.get(f"/executions/{job_id}"))["status"] == "ok"


@pytest.mark.timeout(400)
@pytest.mark.parametrize(
    ("sleep_s", "wait_s", "options"),
    [(5, 1, {"timeout": 4500}), pytest.param(100, None, {}, marks=pytest.mark.thorough)],
    ids=["shortened", "with the defaults"],
)
async def test_the_typescript_clients_do_not_lose_a_cell_to_their_timeout(api, sleep_s, wait_s, options):
    folder = await asyncio.to_thread(node.install, Path(__file__).parent / "mcp_clients")
    ways = [("v1", "http", False), ("v2", "http", True), ("v1", "stdio", True)]
    ways += [("v1", "http", True), ("v2", "http", False), ("v2", "stdio", False)] * (wait_s is None)
    boxes = [await api.create(limits=SMALL) for _ in ways]
    code = f"import time; print('begun'); time.sleep({sleep_s}); print('done')"
    plan = {
        "url": f"{api.server.url}/t/{TOKEN}/mcp" + f"?wait_s={wait_s}" * bool(wait_s),
        "bridge": [*map(str, COMMAND), "mcp", *[f"--wait-s={wait_s}"] * bool(wait_s)],
        "options": options,
        "calls": [
            {"sdk": sdk, "transport": transport, "wantsProgress": wants, "session": box.id, "code": code}
            for (sdk, transport, wants), box in zip(ways, boxes, strict=True)
        ],
    }
    server = {"CELLBLOCK_URL": api.server.url, "CELLBLOCK_TOKEN": TOKEN}
    reports = await asyncio.to_thread(
        node.run, folder / "long_cell.js", json.dumps(plan), timeout_s=300, **server
    )
    for (_, _, wants_progress), box, report in zip(ways, boxes, reports, strict=True):
        *earlier, last = report["texts"]
        assert ("".join(earlier).count("begun\n"), last) == (1, "begun\ndone\n[It has ended]")
        assert rises([each["progress"] for each in report["progress"]]) == wants_progress
        assert await statuses(box) == ["ok"]
        # A client handles a notification a moment later than an answer that it reads along with it.
        assert [error for error in report["errors"] if "unknown token" not in error] == []


def tool_call(box, name, token=None, **arguments):
    meta = {"_meta": {"progressToken": token}} if token is not None else {}
    return message("tools/call", name=name, arguments={"session": box.id, **arguments}, **meta)


async def answer_after(clock, seconds, box, body, **headers):
    asking = asyncio.create_task(box.api.request("POST", "/mcp", body, headers=BOTH | headers))
    await clock.advance(seconds)
    assert asking.done()
    return asking.result().expect(200)["result"]["content"][0]["text"]


@pytest.mark.in_memory
async def test_every_call_answers_within_a_minute_and_its_job_can_be_stopped(box, clock):
    first = await answer_after(clock, 50, box, tool_call(box, "run_code", code=SLOW, timeout_s=200))
    assert first.startswith("one\n[Still running.]")
    # One that is sent again has used up most of its client's time.
    repeated = {"Idempotency-Key": "k", "Idempotency-Age": "44"}
    queued = await answer_after(clock, 2, box, tool_call(box, "run_code", code="1"), **repeated)
    assert queued.startswith("[Still queued.]")
    waiting = tool_call(box, "wait_for_output", **way_on(queued), wait_s=3000)
    assert "Still queued" in await answer_after(clock, 47.5, box, waiting)
    stopping = tool_call(box, "stop_command", id=way_on(first)["id"])
    assert "was stopped" in await answer_after(clock, 0.2, box, stopping)
    assert (await answer_after(clock, 1, box, waiting)).startswith("1\n")
    assert await statuses(box) == ["cancelled", "ok"]


@pytest.mark.in_memory
@pytest.mark.parametrize("agent", ["", "python-requests/2.32", "Python/3.11 aiohttp/3.13", "curl/8.5.0"])
async def test_a_script_gets_the_whole_result_of_a_long_cell(box, clock, agent):
    asking = tool_call(box, "run_code", code=SLOW)
    assert await answer_after(clock, 105, box, asking, **{"User-Agent": agent}) == "one\ntwo\n"


@pytest.mark.in_memory
@pytest.mark.parametrize(
    ("name", "wait_s", "is_running"), [("mcp", None, False), ("mcp", 20, True), ("a-host", None, True)]
)
@pytest.mark.parametrize("is_stateless", [False, True])
async def test_the_bridge_waits_for_the_end_only_for_a_script(
    server, box, clock, is_stateless, name, wait_s, is_running
):
    asking, client = tool_call(box, "run_code", code=SLOW), {"name": name, "version": "1"}
    if is_stateless:
        asking["params"]["_meta"] = {"io.modelcontextprotocol/clientInfo": client}
    lines = [message("initialize", clientInfo=client) | {"id": 0}] * (not is_stateless) + [asking]
    output = io.BytesIO()
    bridge = McpBridge(Connection(server.url, TOKEN, 60, None), output, None, None, wait_s)
    serving = asyncio.create_task(bridge.serve(io.BytesIO("\n".join(map(json.dumps, lines)).encode())))
    await eventually(lambda: statuses(box))
    await clock.advance(105)
    await serving
    result = json.loads(output.getvalue().splitlines()[-1])["result"]
    assert result["_meta"]["cellblock/is_running"] == is_running


@pytest.mark.thorough
async def test_the_python_client_gets_the_whole_result_of_a_long_cell_by_default(api, server):
    async def run(transport, mode):
        box = await api.create(limits=SMALL)
        async with official(server, transport, mode) as client:
            code = SLOW.replace("100", "50")
            return words(await client.call_tool("run_code", {"session": box.id, "code": code}))

    calls = [run(transport, mode) for transport in ("http", "stdio") for mode in ("auto", "legacy")]
    assert await asyncio.gather(*calls) == ["one\ntwo\n"] * 4


@pytest.mark.in_memory
@pytest.mark.parametrize("how", ["hanging up", "a notification"])
async def test_cancelling_a_stream_ends_its_own_cell_but_not_one_that_it_only_waits_for(api, box, clock, how):
    other = await box.begin(SLOW)
    headers = BOTH | {"Mcp-Session-Id": "c"}
    cancel = {"jsonrpc": "2.0", "method": "notifications/cancelled", "params": {"requestId": 1}}
    for body, told in (
        (tool_call(box, "wait_for_output", 0, id=other["id"]), "begun\none\n"),
        (tool_call(box, "run_code", 0, code="1"), "[Queued]"),
    ):
        async with api.http.post(api.url("/mcp"), json=body, headers=headers) as response:
            stream = server_sent(response)
            assert {"progressToken": 0, "message": told}.items() <= (await anext(stream))["params"].items()
            if how == "a notification":
                await api.request("POST", "/mcp", cancel, headers=headers)
                assert [each async for each in stream][-1]["error"]["code"] == -32800
        await clock.settle()
    assert await statuses(box) == ["running", "cancelled"]


@pytest.mark.in_memory
async def test_a_call_that_can_have_no_stream_is_answered_all_the_same(box, clock, monkeypatch):
    code = "import time; time.sleep(2); 7"
    assert await answer_after(clock, 3, box, tool_call(box, "run_code", {"not": "a token"}, code=code)) == "7"
    asking = tool_call(box, "run_code", "t", code=code)
    assert await answer_after(clock, 3, box, asking, Accept="application/json") == "7"
    monkeypatch.setattr(limits, "MAX_SUBSCRIBERS", 0)
    assert await answer_after(clock, 3, box, asking) == "7"


@pytest.mark.in_memory
async def test_the_bridge_keeps_a_call_with_progress_through_a_restart(server, box, clock):
    output, code = io.BytesIO(), SLOW.replace("100", "20")
    bridge = McpBridge(Connection(server.url, TOKEN, 60, None), output, None, None)
    source = io.BytesIO(json.dumps(tool_call(box, "run_code", "t", code=code)).encode())
    serving = asyncio.create_task(bridge.serve(source))
    await eventually(output.getvalue)
    await server.restart()
    await clock.advance(25)
    await serving
    *notifications, answer = map(json.loads, output.getvalue().splitlines())
    assert rises([each["params"]["progress"] for each in notifications])
    assert answer["result"]["content"][0]["text"] == "one\ntwo\n"
    assert await statuses(box) == ["ok"]
