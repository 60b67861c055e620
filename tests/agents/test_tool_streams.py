"""Tool calls as server-sent events, bare and through the SDK."""

import asyncio
from contextlib import aclosing

import pytest

from interpreter import AsyncClient
from tests.support.client import eventually, printed, server_sent
from tests.support.server import TOKEN

SLOW = {"code": "import time; print('one'); time.sleep(20); print('two')"}


async def events_of(box, tool, arguments, **headers):
    async with box.stream("POST", f"/tools/{tool}", arguments, **headers) as response:
        return [event async for event in server_sent(response)]


async def leave_at_the_first_output(box, **headers):
    async with box.stream("POST", "/tools/run_code", SLOW, **headers) as response:
        async for event in server_sent(response):
            if event["type"] == "output":
                return event
    raise AssertionError("there was no output")


async def ends_as(box, status):
    async def has_ended():
        return [cell["status"] for cell in (await box.get("/executions"))["items"]] == [status]

    await eventually(has_ended)


@pytest.mark.in_memory
async def test_a_stream_has_its_jobs_events_and_then_the_result(box):
    *events, last = await events_of(box, "run_code", {"code": "print('hi'); 6 * 7"})
    job_id = last["result"]["execution_id"]
    assert events == [event for event in await box.events() if event["execution_id"] == job_id]
    assert (last["type"], last["seq"], last["result"]["text"]) == ("tool_result", events[-1]["seq"], "hi\n42")

    command = await events_of(box, "run_command", {"command": "echo hi"})
    kinds = [event["type"] for event in command]
    assert (kinds[0], kinds[-2:]) == ("command_started", ["command_finished", "tool_result"])
    assert "hi\n" in [event.get("text") for event in command]
    for tool, is_error in (("list_files", False), ("run_code", True), ("unknown", True)):
        [only] = await events_of(box, tool, {})
        assert (only["execution_id"], only["result"]["is_error"]) == (None, is_error)


@pytest.mark.in_memory
async def test_hanging_up_cancels_a_call_that_has_no_key(box):
    await leave_at_the_first_output(box)
    await ends_as(box, "cancelled")


@pytest.mark.in_memory
async def test_a_call_with_a_key_is_resumed(box, clock):
    key = {"Idempotency-Key": "k"}
    first = await leave_at_the_first_output(box, **key)
    await clock.advance(21)
    *rest, last = await events_of(box, "run_code", SLOW, **key, **{"Last-Event-ID": str(first["seq"])})
    assert (printed([first]), printed(rest), last["result"]["text"]) == ("one\n", "two\n", "one\ntwo\n")
    await ends_as(box, "ok")


@pytest.mark.in_memory
async def test_the_sdks_stream_goes_on_through_a_restart(server, box, clock):
    async with AsyncClient(server.url, TOKEN) as client:
        session, seen = await client.get_session(box.id), []

        async def follow():
            async for event in session.stream_tool("run_code", SLOW):
                seen.append(event)

        following = asyncio.create_task(follow())
        await eventually(lambda: any(event.text for event in seen))
        await server.stop()
        await server.start()
        await clock.advance(25)
        await following
    assert "".join(event.text for event in seen) == seen[-1].result.text == "one\ntwo\n"
    await ends_as(box, "ok")


@pytest.mark.in_memory
async def test_leaving_the_sdks_stream_cancels_the_cell(server, box):
    async with AsyncClient(server.url, TOKEN) as client:
        session = await client.get_session(box.id)
        async with aclosing(session.stream_tool("run_code", SLOW)) as events:
            async for event in events:
                if event.text:
                    break
    await ends_as(box, "cancelled")


@pytest.mark.quick
def test_output_arrives_while_a_real_command_runs(session):
    command, texts = "echo one; until rm /tmp/go-on 2>/dev/null; do sleep 0.05; done; echo two", []
    for event in session.stream_tool("run_command", {"command": command}):
        if event.text == "one\n":
            assert not session.call_tool("write_file", {"path": "/tmp/go-on", "content": ""}).is_error
    assert event.result.text == "one\ntwo\n"
    assert session.process(event.result.execution_id).result().ok

    use = {"type": "function_call", "call_id": "1", "name": "run_code", "arguments": '{"code": "print(7)"}'}
    [message] = session.call_tools(use, on_event=lambda event: texts.append(event.text))
    assert "".join(texts) == message["output"] == "7\n"
