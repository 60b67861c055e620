"""Runs a sandbox agent of OpenAI's Agents SDK with a scripted model, and prints what its tools returned."""

import asyncio
import json
import sys
from pathlib import Path

from agents import RunConfig, Runner, set_tracing_disabled
from agents.extensions.sandbox.e2b import E2BSandboxClient, E2BSandboxClientOptions
from agents.sandbox import LocalSnapshotSpec, Manifest, SandboxAgent, SandboxRunConfig
from agents.sandbox.entries import File
from agents.testing import ScriptedModel, assistant_message, function_call
from openai.types.responses import ResponseCustomToolCall

PATCH = """*** Begin Patch
*** Update File: src/answer.py
@@
-print(6 + 7)
+print(6 * 7)
*** End Patch"""


def command(cmd, **arguments):
    return [function_call("exec_command", {"cmd": cmd, "yield_time_ms": 30_000, **arguments}, call_id=cmd)]


async def run_agent(session, *steps):
    agent = SandboxAgent(name="Coder", model=ScriptedModel([*steps, [assistant_message("Done.")]]))
    config = RunConfig(sandbox=SandboxRunConfig(session=session), tracing_disabled=True)
    result = await Runner.run(agent, "Mend the script.", run_config=config)
    return [item.output for item in result.new_items if item.type == "tool_call_output_item"]


async def main(snapshots, options):
    client = E2BSandboxClient()
    session = await client.create(
        manifest=Manifest(entries={"src/answer.py": File(content=b"print(6 + 7)\n")}),
        snapshot=LocalSnapshotSpec(base_path=Path(snapshots)),
        options=E2BSandboxClientOptions(**options),
    )
    async with session:
        outputs = await run_agent(
            session,
            [
                ResponseCustomToolCall(
                    type="custom_tool_call", name="apply_patch", call_id="patch", input=PATCH
                )
            ],
            command("python src/answer.py | tee out.txt; exit 3"),
        )
    first_id = session.state.sandbox_id
    async with await client.resume(session.state) as resumed:
        kept = (await resumed.read(Path("out.txt"))).read().decode()
    print(json.dumps({"outputs": outputs, "kept": kept, "is_same": resumed.state.sandbox_id == first_id}))


if __name__ == "__main__":
    set_tracing_disabled(True)
    asyncio.run(main(sys.argv[1], json.loads(sys.argv[2])))
