"""What each front door adds to the native API's time for the same work, all on one session."""

import json
import os
import random
import subprocess
import time
from collections import defaultdict
from contextlib import ExitStack

from benchmarks import door_librechat, door_open_terminal
from benchmarks.door_terminals import warm_terminals
from benchmarks.peers import cellblock
from benchmarks.report import figures, percentiles, timed_ms
from interpreter import Client
from interpreter.client.blocking import wait
from tests.support.server import COMMAND, TOKEN, environment

ROUNDS, IN_A_ROW, WARM_UP, FRESH_ROUNDS = 40, 10, 20, 20
TARGET = 1.2


def tool_call(session_id):
    arguments = {"code": "1+1", "session": session_id}
    return {
        "jsonrpc": "2.0",
        "id": 1,
        "method": "tools/call",
        "params": {"name": "run_code", "arguments": arguments},
    }


def warm_cells(ours, sandbox, stack):
    """Ways to get "2", by whether the client is ours or a bare one, and so counts towards the target."""
    import mcp
    from anyio.from_thread import start_blocking_portal

    session_id, call = sandbox.sandbox_id, tool_call(sandbox.sandbox_id)
    session = stack.enter_context(Client(ours.url, TOKEN)).get_session(session_id)
    use = {"type": "function_call", "call_id": "1", "name": "run_code", "arguments": '{"code": "1+1"}'}
    access = {"E2b-Sandbox-Id": session_id, "X-Access-Token": sandbox.traffic_access_token}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 1, "text": True}
    bridge = stack.enter_context(
        subprocess.Popen([*COMMAND, "mcp"], env=environment(url=ours.url, token=TOKEN), **pipes)
    )
    portal = stack.enter_context(start_blocking_portal())
    official = stack.enter_context(portal.wrap_async_context_manager(mcp.Client(f"{ours.url}/t/{TOKEN}/mcp")))

    def over_stdio():
        print(json.dumps(call), file=bridge.stdin)
        return json.loads(bridge.stdout.readline())["result"]["content"][0]["text"]

    def as_e2b():
        return json.loads(
            ours.send("POST", "/e2b/sandbox/execute", {"code": "1+1"}, access).splitlines()[-2]
        )["text"]

    held = {
        "Native API": lambda: ours.call("POST", f"/v1/sessions/{session_id}/executions", {"code": "1+1"})[
            "text"
        ],
        "Python SDK, blocking": lambda: session.run("1+1").value,
        "Python SDK, a tool call": lambda: session.call_tools(use)[0]["output"],
        "MCP over HTTP": lambda: ours.call("POST", "/mcp", call)["result"]["content"][0]["text"],
        "MCP on stdio": over_stdio,
        "E2B": as_e2b,
    }
    theirs = {
        "MCP over HTTP, with the official client": lambda: (
            portal.call(official.call_tool, *call["params"].values()).content[0].text
        ),
        "E2B, with its SDK": lambda: sandbox.run_code("1+1").text,
    }
    return held, theirs


def warm_commands(ours, session_id, stack):
    from interpreter import AsyncClient
    from interpreter.client.inspect_sandbox import CellblockSandbox

    client, argv = AsyncClient(ours.url, TOKEN), ["printf", "2"]
    stack.callback(lambda: wait(client.close()))
    provider = CellblockSandbox(client, wait(client.get_session(session_id)))
    return {
        "Native API, a command": lambda: ours.call(
            "POST", f"/v1/sessions/{session_id}/commands", {"argv": argv}
        )["stdout"],
        "Inspect's `exec`": lambda: wait(provider.exec(argv)).stdout,
    }


def in_turns(ways):
    times, order = defaultdict(list), random.Random(1)
    for way in list(ways.values()) * WARM_UP:
        way()
    for _ in range(ROUNDS):
        for name in order.sample(list(ways), len(ways)):
            # Now and then, IPython first warns that it has trimmed its cache of outputs.
            times[name] += [timed_ms(lambda name=name: ways[name]()[-1], "2") for _ in range(IN_A_ROW)]
    return {name: times[name] for name in ways}


def fresh_sandboxes(ours):
    script = {"code": "print(end='2')"}

    def natively():
        session = ours.start()
        try:
            return ours.call("POST", f"{session.path}/commands", {"argv": ["python3", "-c", script["code"]]})[
                "stdout"
            ]
        finally:
            session.close()

    ways = {
        "Native API, a script in a new session": natively,
        "`/run_code`": lambda: ours.call("POST", "/run_code", script)["run_result"]["stdout"],
    }
    times = defaultdict(list)
    for name, way in list(ways.items()) * FRESH_ROUNDS:
        ours.server.wait_for_stock(ready=2)
        time.sleep(0.3)
        times[name].append(timed_ms(way, "2"))
    return times


def rows(times, without_target=()):
    """The first is what the others are measured against."""
    native = next(iter(times))
    for name, sample in times.items():
        ratio = percentiles(sample)[0] / percentiles(times[native])[0]
        verdict = (
            "" if name in (native, *without_target) else f"{TARGET}x" + ", **missed**" * (ratio > TARGET)
        )
        yield f"| {name} | {figures(sample)} | {'' if name == native else f'{ratio:.2f}x'} | {verdict} |"


def measure():
    from e2b_code_interpreter import Sandbox

    lines = ["| Door | p50 / p95 in ms | Ratio of p50 to the native API | Target |", "|---" * 4 + "|"]
    with cellblock() as ours, ExitStack() as stack:
        os.environ.update(
            E2B_API_KEY=TOKEN, E2B_API_URL=f"{ours.url}/e2b/api", E2B_SANDBOX_URL=f"{ours.url}/e2b/sandbox"
        )
        sandbox = stack.enter_context(Sandbox.create(timeout=3600))
        ours.server.wait_for_stock(ready=2)
        held, theirs = warm_cells(ours, sandbox, stack)
        lines += rows(in_turns(held | theirs), theirs)
        lines += rows(in_turns(warm_commands(ours, sandbox.sandbox_id, stack)))
        lines += rows(in_turns(warm_terminals(ours, sandbox.sandbox_id, stack)))
        lines += rows(in_turns(door_open_terminal.warm_commands(ours)))
        for ways in door_librechat.warm_ways(ours):
            lines += rows(in_turns(ways))
        lines += rows(fresh_sandboxes(ours))
    return "\n".join([*lines, ""])
