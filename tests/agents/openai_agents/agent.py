"""Runs a sandbox agent of OpenAI's Agents SDK with a scripted model, and prints what its tools returned."""

import asyncio
import json
import re
import sys
from pathlib import Path

from agents import RunConfig, Runner, set_tracing_disabled
from agents.extensions.sandbox.e2b import E2BSandboxClient, E2BSandboxClientOptions
from agents.sandbox import LocalSnapshotSpec, Manifest, SandboxAgent, SandboxRunConfig
from agents.sandbox.entries import File
from agents.testing import ModelStep, ScriptedModel, assistant_message, function_call
from openai.types.responses import ResponseCustomToolCall

PATCH = """*** Begin Patch
*** Update File: src/answer.py
@@
-print(6 + 7)
+print(6 * 7)
*** End Patch"""


def command(cmd, **arguments):
    return [function_call("exec_command", {"cmd": cmd, "yield_time_ms": 30_000, **arguments}, call_id=cmd)]


def typing(chars):
    """A step that types into the terminal which an earlier tool result has named."""

    def respond(call):
        terminal = int(re.findall(r"session ID (\d+)", str(call.input))[-1])
        arguments = {"session_id": terminal, "chars": chars, "yield_time_ms": 30_000}
        return [function_call("write_stdin", arguments, call_id=chars)]

    return ModelStep(responder=respond)


async def run_agent(config, *steps):
    agent = SandboxAgent(name="Coder", model=ScriptedModel([*steps, [assistant_message("Done.")]]))
    result = await Runner.run(agent, "Mend the script.", run_config=config)
    return [item.output for item in result.new_items if item.type == "tool_call_output_item"]


async def main(snapshots, options, example):
    client = E2BSandboxClient()
    session = await client.create(
        manifest=Manifest(entries={"src/answer.py": File(content=b"print(6 + 7)\n")}),
        snapshot=LocalSnapshotSpec(base_path=Path(snapshots)),
        options=E2BSandboxClientOptions(**options),
    )
    async with session:
        outputs = await run_agent(
            RunConfig(sandbox=SandboxRunConfig(session=session)),
            [
                ResponseCustomToolCall(
                    type="custom_tool_call", name="apply_patch", call_id="patch", input=PATCH
                )
            ],
            command("python src/answer.py | tee out.txt; exit 3"),
            command("read -p 'Name? ' name; test -t 0 && echo Hello, $name", tty=True, yield_time_ms=250),
            # The SDK types its command into a shell, which then has to be left too.
            typing("Ada\nexit\n"),
        )
    first_id = session.state.sandbox_id
    async with await client.resume(session.state) as resumed:
        kept = (await resumed.read(Path("out.txt"))).read().decode()
    exec(example, names := {})
    outputs += await run_agent(names["config"], command("pwd"))
    print(json.dumps({"outputs": outputs, "kept": kept, "is_same": resumed.state.sandbox_id == first_id}))


if __name__ == "__main__":
    set_tracing_disabled(True)
    asyncio.run(main(sys.argv[1], json.loads(sys.argv[2]), sys.argv[3]))
