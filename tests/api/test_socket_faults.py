"""An unexpected exception in one of the API's tasks is logged, and never leaves a client waiting."""

import aiohttp
import pytest

from interpreter.api.base_handlers import BaseHandler
from interpreter.api.jupyter import framing
from interpreter.api.mcp.tools import McpTools
from interpreter.api.route_handler import RouteHandler
from interpreter.sessions.jobs.history import JobHistory
from tests.support.jupyter import channels

pytestmark = [pytest.mark.in_memory, pytest.mark.timeout(20)]
FAULT = "a planted fault"
INTERNAL_ERROR = 1011


def fail(*_, **__):
    raise RuntimeError(FAULT)


async def fail_later(*_, **__):
    fail()


async def fail_after_a_page(*_):
    yield []
    fail()


async def close_code(socket):
    async for _ in socket:
        pass
    return socket.close_code


async def test_the_event_socket_closes_if_its_sender_fails(server, box, monkeypatch):
    monkeypatch.setattr(JobHistory, "follow_all", fail_after_a_page)
    async with box.socket() as socket:
        assert await close_code(socket) == INTERNAL_ERROR
    server.expect_error(FAULT)


@pytest.mark.parametrize("step", ["encode_legacy", "decode"])
async def test_a_kernel_socket_closes_if_sending_or_receiving_fails(server, api, box, monkeypatch, step):
    with monkeypatch.context() as patch:
        patch.setattr(framing, step, fail)
        async with channels(api, box.id) as kernel:
            await kernel.submit("1 + 1")
            assert await close_code(kernel.socket) == INTERNAL_ERROR
    server.expect_error(FAULT)
    async with channels(api, box.id) as kernel:
        assert (await kernel.run("2 + 2")).value == "4"


async def test_an_event_stream_is_broken_off_if_its_source_fails(server, box, monkeypatch):
    monkeypatch.setattr(JobHistory, "follow_all", fail_after_a_page)
    async with box.stream("GET", "/events") as response:
        with pytest.raises(aiohttp.ClientPayloadError):
            await response.read()
    server.expect_error(FAULT)


async def test_an_event_stream_is_broken_off_if_its_keep_alive_fails(server, box, clock, monkeypatch):
    async with box.stream("GET", "/events") as response:
        await clock.settle()
        with monkeypatch.context() as patch:
            patch.setattr(RouteHandler, "write", fail)
            await clock.advance(16)
        with pytest.raises(aiohttp.ClientPayloadError):
            await response.read()
    server.expect_error(FAULT)


@pytest.mark.parametrize("headers", [{}, {"Mcp-Session-Id": "cancellable"}])
async def test_an_mcp_call_that_fails_is_answered(server, api, monkeypatch, headers):
    monkeypatch.setattr(McpTools, "call", fail_later)
    call = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": {"name": "reset"}}
    response = await api.request("POST", "/mcp", call, headers=headers)
    assert response.expect(500)["error"]["data"] == {"code": "internal_error"}
    server.expect_error(FAULT)


async def test_a_request_whose_error_reply_fails_does_not_pass_for_a_success(server, api, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(BaseHandler, "format_error", fail)
        with pytest.raises(aiohttp.ServerDisconnectedError):
            await api.request("POST", "/v1/sessions/missing/hibernate", {})
    server.expect_error(FAULT)
