"""Tool calls that stream, through a node that does not hold their session."""

from tests.support.client import SSE, printed, server_sent

CODE = "print('one'); print('two')"


async def test_events_and_progress_come_through_another_node(a, b):
    box = await a.api.create()

    async def stream(path, body):
        async with b.api.http.post(b.api.url(path), json=body, headers=SSE) as response:
            return [event async for event in server_sent(response)]

    *events, last = await stream(f"{box.path}/tools/run_code", {"code": CODE})
    assert printed(events) == last["result"]["text"] == "one\ntwo\n"

    cell = await box.begin("import time; time.sleep(600)")
    arguments = {"id": cell["id"], "session": box.id}
    params = {"name": "wait_for_output", "arguments": arguments, "_meta": {"progressToken": 1}}
    call = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": params}
    async with b.api.http.post(b.api.url("/mcp"), json=call, headers=SSE) as response:
        messages = server_sent(response)
        assert (await anext(messages))["params"]["message"] == "begun\n"
        await box.post("/tools/stop_command", id=cell["id"])
        assert "Cancelled" in [each async for each in messages][-1]["result"]["content"][0]["text"]
