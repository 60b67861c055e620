"""With the official client, on both transports and in both eras of the protocol."""

import asyncio
import base64
import json
import re
import subprocess
import sys

import pytest

from tests.support.client import connect, eventually
from tests.support.server import COMMAND, TOKEN, environment

SLEEP = "import time; time.sleep(600) # to be cancelled"


def official(server, transport, mode="auto", prefix="", *arguments):
    from mcp import Client, StdioServerParameters

    if transport == "http":
        return Client(f"{server.url}/t/{TOKEN}{prefix}/mcp", mode=mode)
    env = environment(url=server.url, token=TOKEN)
    return Client(
        StdioServerParameters(command=sys.executable, args=[*COMMAND[1:], "mcp", *arguments], env=env),
        mode=mode,
    )


def words(result):
    return "\n".join(block.text for block in result.content if block.type == "text")


@pytest.mark.quick
@pytest.mark.parametrize("transport", ["http", "stdio"])
@pytest.mark.parametrize(("mode", "version"), [("auto", "2026-07-28"), ("legacy", "2025-11-25")])
async def test_a_conversation(server, shared, transport, mode, version):
    async with official(server, transport, mode) as client, connect(server, token=None) as stranger:

        def call(name, **arguments):
            return client.call_tool(name, {"session": "shared", **arguments})

        assert client.protocol_version == version
        tools = {tool.name: tool for tool in (await client.list_tools()).tools}
        assert (len(tools), tools["read_file"].annotations.read_only_hint) == (12, True)
        assert tools["run_code"].input_schema["required"] == ["code"]

        await call("write_file", path="rain.csv", content="city,mm\nOslo,763\n")
        await call("run_code", code="import pandas; table = pandas.read_csv('rain.csv')")
        plot = await call(
            "run_code", code="table.plot.bar().figure.savefig('a plot.png'); print(table.mm[0])"
        )
        text, image, link = plot.content
        assert (plot.is_error, text.text[:4], image.mime_type, link.name) == (
            False,
            "763\n",
            "image/png",
            "a plot.png",
        )
        assert base64.b64decode(image.data).startswith(b"\x89PNG")
        assert str(link.uri) in text.text and TOKEN not in text.text
        assert (await stranger.request("GET", str(link.uri).removeprefix(server.url))).body.startswith(
            b"\x89PNG"
        )
        assert (await call("read_file", path="a plot.png")).content[1].type == "image"
        assert "rain.csv (17 bytes)" in words(await call("list_files"))
        assert words(await call("run_command", command="wc -l < rain.csv")) == "2\n"
        assert (await call("run_code", cod="1")).is_error

        running = asyncio.create_task(call("run_code", code=SLEEP))

        async def status_of_the_sleeper():
            last = (await shared.events())[-1]
            return "running" if last.get("code") == SLEEP else last.get("status")

        async def has(status):
            return await status_of_the_sleeper() == status

        await eventually(lambda: has("running"))
        running.cancel()
        await eventually(lambda: has("cancelled"))


async def test_calls_that_name_no_session_share_nothing_and_a_name_keeps_state(api):
    async with official(api.server, "http") as client:
        first = await client.call_tool("run_code", {"code": "secret = 1; open('f', 'w').close()"})
        name = re.search(r'pass session "(.+)"', words(first))[1]
        assert "NameError" in words(await client.call_tool("run_code", {"code": "secret"}))
        assert words(await client.call_tool("run_code", {"code": "secret", "session": name})) == "1"
        for arguments in ({}, {"session": "never-made"}, {"session": 5}):
            assert (await client.call_tool("list_files", arguments)).is_error
        assert "cannot" in words(await client.call_tool("run_code", {"code": "1", "session": "a/b"}))

        await client.call_tool("reset", {"session": name})
        assert "NameError" in words(await client.call_tool("run_code", {"code": "secret", "session": name}))
        assert words(await client.call_tool("list_files", {"session": name})) == "f (0 bytes)"
        await client.call_tool("reset", {"session": name, "delete_files": True})
        assert "empty" in words(await client.call_tool("list_files", {"session": name}))

        await api.request("DELETE", f"/v1/sessions/{name}")
        assert "had ended" in words(await client.call_tool("run_code", {"code": "1", "session": name}))


async def test_a_pinned_url_reaches_one_session_only(server, shared):
    await shared.run("pinned = 5")
    async with official(server, "http", "auto", "/s/shared") as client:
        assert all(
            "session" not in tool.input_schema["properties"] for tool in (await client.list_tools()).tools
        )
        assert words(await client.call_tool("run_code", {"code": "pinned"})) == "5"
        assert "one sandbox only" in words(
            await client.call_tool("run_code", {"code": "1", "session": "other"})
        )


def message(method, request_id=1, **params):
    return {"jsonrpc": "2.0", "id": request_id, "method": method, "params": params}


def test_stdio_has_a_session_of_its_own_and_answers_every_line(api):
    counting = {"name": "run_code", "arguments": {"code": "n = globals().get('n', 0) + 1; n"}}
    lines = [json.dumps(message("tools/call", number, **counting)) for number in (1, 2)]
    lines += ["", "{not json", "x" * 9_000_000, json.dumps(message("prompts/list", 3))]
    env = environment(url=api.server.url, token=TOKEN)
    done = subprocess.run(
        [*COMMAND, "mcp"],
        input="\r\n".join(lines).encode("utf-8-sig"),
        env=env,
        capture_output=True,
        check=True,
    )
    replies = list(map(json.loads, done.stdout.splitlines()))
    assert sorted(reply["result"]["content"][0]["text"] for reply in replies if "result" in reply) == [
        "1",
        "2",
    ]
    assert sorted(reply["error"]["code"] for reply in replies if "error" in reply) == [-32700, -32700, -32601]
    assert done.stderr == b""


MODERN = {"io.modelcontextprotocol/protocolVersion": "2026-07-28"}


@pytest.mark.parametrize(
    ("body", "headers", "status", "code"),
    [
        ("{", {}, 400, -32700),
        ([], {}, 400, -32600),
        ({"id": 1, "method": "ping"}, {}, 400, -32600),
        (message("ping", True), {}, 400, -32600),
        (message("prompts/list"), {}, 200, -32601),
        (message("prompts/list", _meta=MODERN), {}, 404, -32601),
        (message("tools/call", name="python"), {}, 200, -32602),
        (message("ping"), {"MCP-Protocol-Version": "1999-01-01"}, 400, -32022),
        (message("ping", _meta=MODERN), {"MCP-Protocol-Version": "2025-11-25"}, 400, -32020),
        (message("tools/call", name="reset", _meta=MODERN), {"Mcp-Name": "read_file"}, 400, -32020),
        (message("ping"), {"Origin": "https://evil.example"}, 403, -32000),
    ],
)
async def test_a_bad_message_gets_the_protocols_error(api, body, headers, status, code):
    refused = await api.request(
        "POST", "/mcp", data=body if body == "{" else json.dumps(body), headers=headers
    )
    assert refused.refusal == (status, code)


async def test_an_old_client_gets_batches_and_no_content_that_it_cannot_read(api, shared):
    writing = message(
        "tools/call", 2, name="write_file", arguments={"session": "shared", "path": "o", "content": ""}
    )
    notice = {"jsonrpc": "2.0", "method": "notifications/initialized"}
    batch = [message("initialize", protocolVersion="2025-03-26"), notice, writing]
    greeting, written = (await api.request("POST", "/mcp", batch)).json
    assert greeting["result"]["protocolVersion"] == "2025-03-26"
    assert [block["type"] for block in written["result"]["content"]] == ["text"]
    assert [(await api.request(method, "/mcp", notice)).status for method in ("POST", "GET")] == [202, 405]
