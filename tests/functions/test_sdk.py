"""The SDK passes plain functions, and an MCP client's tools, to a cell."""

import asyncio
import datetime
import functools
import threading
from dataclasses import dataclass
from typing import Annotated, Literal

import mcp
import pytest
from mcp.server import MCPServer
from pydantic import BaseModel, Field

from interpreter import AsyncClient, Function, Invalid, mcp_functions
from tests.support.client import SMALL
from tests.support.server import TOKEN


class Address(BaseModel):
    city: str


@dataclass
class Order:
    number: int
    due: datetime.date


def orders(
    since: datetime.date, to: Address, /, json: Literal["a", "b"] = "a", *, most: int = Field(2, ge=1)
):
    """List the orders that are due."""
    return [Order(n, since + datetime.timedelta(n)) for n in range(most) if to.city == "Oslo"]


def test_a_signature_gives_the_schema():
    def anything(first, second: Annotated[int, Field(description="why")] = 2, lock=threading, **more): ...

    declared = Function(orders).declaration
    schema = declared["input_schema"]
    assert (declared["name"], declared["description"]) == ("orders", "List the orders that are due.")
    assert ([*schema["properties"]], schema["required"]) == (["since", "to", "json", "most"], ["since", "to"])
    assert (schema["additionalProperties"], schema["properties"]["most"]["minimum"]) == (False, 1)
    schema = Function(functools.partial(anything, 1)).input_schema
    assert (schema["additionalProperties"], schema["properties"]["second"]["description"]) == (True, "why")

    def locked(lock: threading.Event): ...

    with pytest.raises(Invalid, match="locked has no JSON Schema"):
        Function(locked)


@pytest.mark.quick
def test_plain_functions_get_typed_arguments_and_run_side_by_side(session):
    all_here = threading.Barrier(8, timeout=60)

    def meet(n: int):
        all_here.wait()
        return n

    async def fails():
        raise KeyError("no such order")

    result = session.run("orders('2020-01-01', {'city': 'Oslo'})[1]", functions=[orders])
    assert result.value == "{'number': 1, 'due': '2020-01-02'}"
    code = "import asyncio\nsum(await asyncio.gather(*map(meet, range(8))))"
    assert session.run(code, functions=[Function(meet, awaitable=True)]).value == "28"
    assert session.run("fails()", functions=[fails]).error.evalue == "fails(): KeyError: 'no such order'"


def test_what_cannot_be_sent_is_an_error_in_the_code(session):
    functions = [Function(lambda: "x" * (9 << 20), name="large"), Function(lambda: object(), name="odd")]
    assert "the limit is 8,388,608" in session.run("large()", functions=functions).error.evalue
    assert "which is not JSON" in session.run("odd()", functions=functions).error.evalue
    with pytest.raises(Invalid, match="<lambda>"):
        session.run("1", functions=[lambda: 1])


def test_more_calls_than_may_be_pending_take_turns(session):
    code = "import asyncio\nsum(await asyncio.gather(*(double(n) for n in range(200))))"
    double = Function(lambda n: 2 * n, name="double", awaitable=True)
    assert session.run(code, functions=[double]).value == "39800"


@pytest.mark.in_memory
async def test_another_client_takes_over_and_repeats_no_call(server):
    calls = []

    def step(n):
        calls.append(n)
        return n

    async with AsyncClient(server.url, TOKEN) as client, client.session() as session:
        code = "a = step(n=1)\nb = human()\na + b + step(n=2)"
        cell = await session.start(code, functions=[step, {"name": "human"}])
        [call] = (await cell.result()).function_calls
        await cell.answer_function(call.id, 10)
        again = await session.cell(cell.id, functions=[step])
        assert ((await again.result()).value, calls) == ("13", [1, 2])
        events = [event.type async for event in session.stream("step(n=3)", functions=[step])]
        assert events == ["started", "function_call", "function_result", "output", "finished"]


@pytest.mark.in_memory
async def test_code_in_a_fresh_sandbox_calls_functions_too(server):
    async with AsyncClient(server.url, TOKEN) as client:
        result = await client.run("twice(n=21)", functions=[Function(lambda n: 2 * n, name="twice")])
        assert (result.value, await client.sessions()) == ("42", [])
        assert (await client.run("1", functions=None)).value == "1"


@pytest.mark.in_memory
async def test_cancelling_the_caller_cancels_the_cell_and_its_function(server):
    has_begun, has_ended = asyncio.Event(), asyncio.Event()

    async def endless():
        has_begun.set()
        try:
            await asyncio.Event().wait()
        finally:
            has_ended.set()

    async with AsyncClient(server.url, TOKEN) as client, client.session() as session:
        running = asyncio.create_task(session.run("endless()", functions=[endless]))
        await has_begun.wait()
        running.cancel()
        await asyncio.wait([running])
        await has_ended.wait()
        assert [cell.status for cell in await session.history()] == ["cancelled"]


@pytest.mark.parametrize("how", ["kill", pytest.param("stop", marks=pytest.mark.thorough)])
async def test_a_function_runs_once_although_the_server_restarts_meanwhile(own_server, how):
    server, calls = (await own_server()).server, []

    def restart(n):
        calls.append(n)
        if n == 1:
            getattr(server, how)()
            server.start()
        return n

    async with AsyncClient(server.url, TOKEN) as client, client.session(limits=SMALL) as session:
        result = await session.run("[restart(n) for n in range(3)]", functions=[restart])
    assert (result.value, result.state_lost, calls) == ("[0, 1, 2]", False, [0, 1, 2])


async def test_the_tools_of_an_mcp_client_are_functions(api):
    tools = MCPServer("shop")

    @tools.tool(name="find-address")
    def find_address(customer: int) -> Address:
        if customer < 0:
            raise mcp.server.mcpserver.exceptions.ToolError("no such customer")
        return Address(city="Oslo")

    async with mcp.Client(tools) as shop, AsyncClient(api.server.url, TOKEN) as client:
        session, functions = await client.session("shared"), await mcp_functions(shop)
        assert (await session.run("find_address(1)['city']", functions=functions)).value == "'Oslo'"
        assert "no such customer" in (await session.run("find_address(-1)", functions=functions)).error.evalue
        assert (await session.run("find_address('1')", functions=functions)).error.ename == "TypeError"
